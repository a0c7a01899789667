"""Small seeded models and data for tests."""

import keras
import numpy as np

ROWS = 5


def floats(*shape, rows=ROWS, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, *shape)).astype("float32")


def ids(length, size=12, rows=ROWS, seed=0):
    """Ids with repeats, and zeros for padding at the start, the middle and the end."""
    values = np.random.default_rng(seed).integers(1, size, (rows, length))
    values[0, -2:] = values[1 % rows, :2] = values[2 % rows, length // 2] = 0
    return values.astype("int32")


def classes(count=3, rows=ROWS):
    return np.arange(rows) % count


def shaken(model, x=None):
    """Move every weight off its initial zeros and ones, which would hide mistakes."""
    if x is not None:
        model(x)
    random = np.random.default_rng(1)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            weight.assign(
                weight
                + random.uniform(0.05, 0.2, weight.shape) * random.choice([-1, 1], weight.shape)
            )
    return model


def classifier(x, body, library=keras):
    """A compiled three-class model around `body(library.layers, input)`."""
    library.utils.set_random_seed(0)
    layers = library.layers
    start = library.Input(x.shape[1:], dtype="string" if x.dtype == object else x.dtype.name)
    end = layers.Dense(3, "softmax", name="head")(layers.Flatten()(body(layers, start)))
    model = library.Model(start, end)
    model.compile(loss="sparse_categorical_crossentropy")
    return shaken(model)


def chain(*layers):
    def apply(x):
        for layer in layers:
            x = layer(x)
        return x

    return apply
