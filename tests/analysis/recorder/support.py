import warnings

import keras
import numpy as np
import tensorflow as tf

import gradscope

ROWS, BATCH = 1280, 16  # 80 steps an epoch
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.5, 2, (ROWS, 4)).astype("float32")
Y = (X[:, :1] - X[:, 1:2] + 0.1 * RANDOM.normal(size=(ROWS, 1))).astype("float32")


def applying(function, lib=keras):
    class Applied(lib.layers.Layer):
        def call(self, x):
            return function(x)

    return Applied(name="own")


def net(front=lambda lib: [], optimizer=None, lib=keras, declared=True, **compiled):
    lib.utils.set_random_seed(0)
    body = [*front(lib), lib.layers.Dense(8, "relu", name="a"), lib.layers.Dense(1, name="b")]
    model = lib.Sequential([*([lib.Input((4,))] if declared else []), *body])
    model.compile(optimizer() if optimizer else lib.optimizers.SGD(0.02), "mse", **compiled)
    return model


def logarithm(lib):
    return [applying(tf.math.log, lib)]


def noisy(lib):
    return [lib.layers.Dense(8), lib.layers.BatchNormalization(), lib.layers.Dropout(0.2)]


def spoilt(array, row, value):
    array = array.copy()
    array[row, 0] = value
    return array


def fly(model, folder, *data, rows=None, stop=True, callbacks=(), **fitting):
    """The recorder after a run, and what it warned of."""
    recorder = gradscope.FlightRecorder(folder / "failure.h5", rows, stop)
    fitting = {"shuffle": False, "verbose": 0} | fitting
    fitting |= {"batch_size": BATCH} if len(data) > 1 else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(*data, callbacks=[*callbacks, recorder], **fitting)
    return recorder, [str(w.message) for w in caught if "FlightRecorder" in str(w.message)]


def told(recorder):
    """The kind, the step, and the first finding's code, place and rows."""
    failure, first = recorder.result.records["failure"], recorder.result.records["findings"][0]
    return failure["kind"], failure["step"], first["code"], first["names"][0], first["examples"]


def message(recorder):
    return " ".join(finding["message"] for finding in recorder.result.records["findings"])
