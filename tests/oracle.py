"""Independent answers: a plain tape on a batch of one, with no gradscope code."""

import zlib

import numpy as np
import tensorflow as tf


def row_of(data, row):
    return tf.nest.map_structure(
        lambda array: None if array is None else tf.constant(array[row : row + 1]), data
    )


def count(x):
    return len(tf.nest.flatten(x)[0])


def dense(gradient):
    return None if gradient is None else tf.convert_to_tensor(gradient).numpy()


def penalty(model):
    if hasattr(model, "_callable_losses"):
        return sum(loss() for layer in model._flatten_layers() for loss in layer._callable_losses)
    return sum(w.regularizer(w) for w in model.trainable_weights if w.regularizer is not None)


def example_loss(model, x, y, sample_weight=None):
    """Keras's own loss for these rows, without the weight penalty."""
    loss = model.compute_loss(x, y, model(x, training=False), sample_weight)
    return tf.reduce_sum(loss) - penalty(model)


def per_example(model, x, y=None, sample_weight=None, weights=None):
    """An (N, ...) array, or None, for each trainable weight."""
    weights = weights or model.trainable_weights
    rows = []
    for row in range(count(x)):
        with tf.GradientTape() as tape:
            loss = example_loss(model, *row_of((x, y, sample_weight), row))
        rows.append([dense(gradient) for gradient in tape.gradient(loss, weights)])
    return [stacked(column) for column in zip(*rows, strict=True)]


def stacked(gradients):
    """A row that takes no branch with the weight has zeros."""
    like = next((g for g in gradients if g is not None), None)
    return None if like is None else np.stack([0 * like if g is None else g for g in gradients])


def input_gradients(objective, x):
    """`objective(x_row, row)` differentiated at each row of a single float input."""
    rows = []
    for row in range(len(x)):
        point = row_of(x, row)
        with tf.GradientTape() as tape:
            tape.watch(point)
            value = objective(point, row)
        rows.append(tape.gradient(value, point).numpy()[0])
    return np.stack(rows)


def norms(gradients):
    return np.linalg.norm(np.asarray(gradients, np.float64).reshape(len(gradients), -1), axis=1)


def assert_close(got, want, tolerance=1e-4, floor=0.0):
    """Relative error in the L2 norm. `floor` is for gradients that are zero on paper."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want) + floor


def assert_all_close(got, want, tolerance=1e-4):
    """Compare a result's tensors, in order, with those of the oracle's that exist."""
    want = [array for array in want if array is not None]
    assert len(got) == len(want) > 0
    largest = max(np.linalg.norm(array) for array in want)
    assert largest > 0
    for name, array in zip(got, want, strict=True):
        try:
            assert_close(got[name], array, tolerance, floor=1e-2 * tolerance * largest)
        except AssertionError as error:
            raise AssertionError(f"{name} differs from the oracle") from error


def at_layer(model, layer, x, y):
    """Each row's gradient at the output of the layer's first call."""
    kept, call, rows = [], layer.call, []

    def keeping(*args, **kwargs):
        kept.append(call(*args, **kwargs))
        tape.watch(kept[-1])
        return kept[-1]

    vars(layer)["call"] = keeping
    for row in range(count(x)):
        kept.clear()
        with tf.GradientTape() as tape:
            loss = example_loss(model, *row_of((x, y), row))
        rows.append(dense(tape.gradient(loss, kept[0]))[0])
    del vars(layer)["call"]
    return np.stack(rows)


def sketch(gradients, size, seed=0):
    """The count sketch of {name: (N, ...)} that result files hold, one entry at a time."""
    total = np.zeros((len(next(iter(gradients.values()))), size))
    for name, rows in gradients.items():
        flat = rows.reshape(len(rows), -1)
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        order = random.permutation(-(-flat.shape[1] // size) * size)
        signs = random.integers(0, 2, len(order), dtype=np.int8) * 2 - 1
        for place, entry in enumerate(order):
            if entry < flat.shape[1]:
                total[:, place % size] += signs[place] * flat[:, entry]
    return total
