import keras
import numpy as np
from keras import layers

import gradscope
from tests.building import classes, floats
from tests.models.helpers import SAMPLES

ROWS = 64
SPARSE = "sparse_categorical_crossentropy"

with np.load(SAMPLES / "lenet5" / "data.npz") as file:
    DIGITS = file["x"][:256].reshape(-1, 784), file["y"][:256]


def mlp(optimizer, start=lambda: "glorot_uniform", lib=keras, head=None):
    """For the digits."""
    lib.utils.set_random_seed(0)
    hidden = [lib.layers.Dense(n, "relu", kernel_initializer=start()) for n in (64, 32, 32)]
    last = lib.layers.Dense(10, "softmax", kernel_initializer=head or start())
    model = lib.Sequential([lib.Input((784,)), *hidden, last])
    model.compile(optimizer, SPARSE)
    return model


def data():
    return floats(8, rows=ROWS), classes(rows=ROWS)


def dense(name, activation="relu", units=16, **settings):
    return layers.Dense(units, activation, name=name, **settings)


def head():
    return dense("head", "softmax", 3)


def stack(build, loss=SPARSE, shape=(8,), dtype="float32"):
    """A compiled model of the layers that `build` gives, made from a fixed seed."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *build()])
    model.compile(loss=loss)
    return model


def wired(body, loss=SPARSE, shape=(8,), dtype="float32"):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, dtype=dtype, name="x")
    model = keras.Model(x, body(x))
    model.compile(loss=loss)
    return model


def constant(value):
    return keras.initializers.Constant(np.asarray(value, "float32").tolist())


def findings(model, data, budget=0, **options):
    """Without trials, unless a test is about them."""
    return gradscope.doctor(model, data, budget=budget, **options).records["findings"]


def only(found, code):
    matching = [finding for finding in found if finding["code"] == code]
    assert len(matching) == 1, found
    return matching[0]


def facts(finding):
    return finding["severity"], finding["where"], finding["examples"]


def alarms(found):
    return [finding for finding in found if finding["severity"] != "note"]
