import keras
import numpy as np
from keras import layers

import gradscope
from tests.building import classes, floats

ROWS = 64
SPARSE = "sparse_categorical_crossentropy"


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


def findings(model, data, **options):
    return gradscope.doctor(model, data, **options).records["findings"]


def only(found, code):
    matching = [finding for finding in found if finding["code"] == code]
    assert len(matching) == 1, found
    return matching[0]


def facts(finding):
    return finding["severity"], finding["where"], finding["examples"]


def alarms(found):
    return [finding for finding in found if finding["severity"] != "note"]
