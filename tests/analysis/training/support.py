"""Small models of each kind that people train, and what their gradients should be."""

import keras
import numpy as np
import tensorflow as tf

from tests import oracle
from tests.building import classes, floats, ids

ROWS = 8
SPARSE = "sparse_categorical_crossentropy"


def dense(library=keras, optimizer="adam", **settings):
    """With dropout, batch statistics and a penalty."""
    library.utils.set_random_seed(0)
    layers = library.layers
    model = library.Sequential(
        [
            library.Input((4,)),
            layers.Dense(6, "tanh", kernel_regularizer="l2", name="hidden"),
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.3),
            layers.Dense(3, "softmax", name="head"),
        ]
    )
    model.compile(optimizer, SPARSE, **settings)
    return model, (floats(4, rows=ROWS), classes(rows=ROWS))


def plain():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(5, "tanh", name="hidden"), keras.layers.Dense(3, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, (floats(4, rows=ROWS), classes(rows=ROWS))


def two_by_two():
    """Two inputs, one of repeated ids; an auxiliary output; sample weights."""
    keras.utils.set_random_seed(0)
    inputs = {"ids": keras.Input((5,), dtype="int32", name="ids")}
    inputs["more"] = keras.Input((2,), name="more")
    words = keras.layers.Flatten()(keras.layers.Embedding(12, 3, name="table")(inputs["ids"]))
    joined = keras.layers.Concatenate()([words, inputs["more"]])
    outputs = {
        "aux": keras.layers.Dense(1, name="aux")(words),
        "main": keras.layers.Dense(3, "softmax", name="main")(joined),
    }
    model = keras.Model(inputs, outputs)
    model.compile("rmsprop", {"aux": "mse", "main": SPARSE}, loss_weights={"aux": 0.2, "main": 1})
    x = {"ids": ids(5, rows=ROWS), "more": floats(2, rows=ROWS)}
    y = {"aux": floats(1, rows=ROWS, seed=1), "main": classes(rows=ROWS)}
    weights = np.linspace(0.5, 2, ROWS, dtype="float32")
    return model, (x, y, {"aux": weights, "main": weights[::-1].copy()})


class Autoencoder(keras.Model):
    """Subclassed, with no labels, and a layer that draws its seed only when it is built."""

    def build(self, shape):
        self.encoder, self.decoder = keras.layers.Dense(2), keras.layers.Dense(shape[-1])
        self.drop = keras.layers.Dropout(0.2)

    def call(self, x, training=False):
        rebuilt = self.decoder(self.drop(self.encoder(x), training=training))
        self.add_loss(keras.ops.mean((rebuilt - x) ** 2))
        return rebuilt


def unbuilt():
    keras.utils.set_random_seed(0)
    model = Autoencoder()
    model.compile("sgd")
    return model, (floats(4, rows=ROWS),)


def gradients(model, data):
    """The mean of batches of one, plus the penalty's gradient, for each trainable weight."""
    with tf.GradientTape() as tape:
        penalty = tf.convert_to_tensor(oracle.penalty(model), "float32")
    extras = tape.gradient(penalty, model.trainable_weights)
    rows = oracle.per_example(model, *data)
    return [r.mean(0) + (0 if p is None else p.numpy()) for r, p in zip(rows, extras, strict=True)]


def values(model):
    return [weight.numpy() for weight in model.trainable_weights]


def state(model):
    own = model.optimizer.variables
    return [v.numpy().tobytes() for v in [*model.variables, *(own() if callable(own) else own)]]


def assert_record(result, position, want):
    """One record's statistics, against the oracle's gradients."""
    norms = [np.linalg.norm(gradient) for gradient in want]
    oracle.assert_close([result[name][position] for name in result], norms)
    oracle.assert_close(result["history/global_norm"][position], np.linalg.norm(norms))
    got = [result[f"history/mean_abs/{name}"][position] for name in result]
    oracle.assert_close(got, [np.abs(gradient).mean() for gradient in want])
