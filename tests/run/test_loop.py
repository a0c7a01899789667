"""Every pass goes through one loop, so none fails where a smaller batch would fit."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradscope
from gradscope.engine.graphs import Traced
from gradscope.engine.rows.mapping import Mapped
from gradscope.models.failures import OutOfMemory
from gradscope.models.forward import Feed
from gradscope.run.loop import Loop, Rows

ROOM = 3
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(10, 2, 1)).astype("float32"), np.arange(10) % 4
QUERY = {"query": (X[:5], Y[:5])}


@pytest.fixture(scope="module")
def model():
    """Four classes, so that EK-FAC's columns for even one row do not fit."""
    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv1D(1, 1, activation="tanh"), keras.layers.Flatten()
    made = keras.Sequential([keras.Input((2, 1)), *layers, keras.layers.Dense(4, "softmax")])
    made.compile("sgd", "sparse_categorical_crossentropy")
    return made


@pytest.fixture
def run_out(monkeypatch):
    """From this call on, the device fails above ROOM rows. The list gets each failure."""
    failures = []

    def limit(kind):
        call = kind.__call__

        def limited(self, feed):
            if isinstance(feed, Feed) and tf.executing_eagerly() and len(feed) > ROOM:
                failures.append(len(feed))
                raise tf.errors.ResourceExhaustedError(None, None, "OOM")
            return call(self, feed)

        monkeypatch.setattr(kind, "__call__", limited)

    def begin():
        limit(Mapped)
        limit(Traced)
        return failures

    return begin


def command(name, labels=Y, **options):
    def numbers(model):
        result = getattr(gradscope, name)(model, (X, labels), **options)
        found = {t["path"]: np.asarray(result[t["path"]]) for t in result.tensors}
        return found | {"kinds": [entry["kind"] for entry in result.records.get("shapes", ())]}

    return numbers


def scope(model):
    made = gradscope.Scope(model)
    methods = "aggregate", "per_example", "norms", "intermediate", "input_gradients"
    found = {(m, name): g for m in methods for name, g in getattr(made, m)(X, Y).items()}
    operator = made.operator(X, Y)
    return found | {"product": operator @ np.ones(operator.shape[0], "float32")}


def logger(model):
    callback = gradscope.GradientLogger((X, Y), output="log.h5")
    callback.set_model(model)
    callback.set_params({})
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    callback.on_train_end()
    with gradscope.open("log.h5") as result:
        found = {name: result[name][0] for name in result}
    os.remove("log.h5")
    return found


CASES = {
    "shapes": command("shapes"),
    "aggregate": command("aggregate", stats=True),
    "per-example, wrong rows": command("per_example", rows="wrong"),
    "grad-cam": command("intermediate", gradcam=True),
    "smoothgrad": command("input_gradients", method="smoothgrad", steps=2),
    "integrated": command("input_gradients", method="integrated", baseline="mean", steps=4),
    "compare": command("compare", labels=Y % 2),
    "guessed classes": command("rank", labels=np.array([*"abcd"])[Y], by="loss"),
    "ekfac": command("rank", method="ekfac"),
    "influence": command("influence", **QUERY),
    "cg": command("influence", method="cg", **QUERY),
    "curvature": command("curvature", top=2),
    "track": command("track", steps=0),
    "doctor": command("doctor", budget=0),
    "logger": logger,
    "scope": scope,
}


@pytest.mark.parametrize("case", CASES)
def test_too_little_memory_changes_no_number(model, run_out, case):
    expected = CASES[case](model)
    failures = run_out()
    found = CASES[case](model)
    assert failures and found.keys() == expected.keys()
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, 1e-4, 1e-5, err_msg=str(name))
        else:
            np.testing.assert_array_equal(found[name], values, str(name))


def test_what_is_one_batch_by_definition_says_so(model, run_out):
    run_out()
    with pytest.raises(gradscope.GradscopeError, match=r"reduction='batch' takes 10 rows as one"):
        gradscope.aggregate(model, (X, Y), reduction="batch")
    stability = gradscope.curvature(model, (X, Y), top=1).records["stability"]
    assert stability["reason"] == "out of memory: the limit takes 10 rows as one batch."


def test_a_listener_needs_only_three_methods_and_hears_of_every_pass(model):
    class Listener:
        def __init__(self):
            self.left = []

        def note(self, text):
            pass

        def start(self, rows, nbytes, done):
            self.left.append(rows - done)

        def advance(self, rows):
            self.left[-1] -= rows

    listener = Listener()
    gradscope.rank(model, (X, Y), by="loss", rows="wrong", batch_size=4, progress=listener)
    assert listener.left == [0, 0]


@pytest.mark.parametrize("ahead", [False, True])
def test_halving_takes_each_row_once_and_stops_at_one(ahead):
    def step(rows):
        if 9 in rows and len(rows) > room:
            raise MemoryError
        return list(rows)

    room, rows = 2, Rows(20, range, 3, ahead)
    assert Loop(5).fold(step, rows, list.__add__) == [*range(3, 20)]
    room = 0
    with pytest.raises(OutOfMemory):
        Loop(5).each(step, rows)
