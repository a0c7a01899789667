"""What a GPU needs, as far as a CPU can show it."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import gradscope
from gradscope import device
from gradscope.engine.mapping import Mapped
from tests import oracle
from tests.building import classes, classifier, floats
from tests.engine.test_every_form import Own

X, Y = floats(6, rows=12), classes(rows=12)


def test_tf32_is_off_while_we_compute_and_restored_after():
    config, seen = tf.config.experimental, []

    def looking(x):
        one = tf.numpy_function(
            lambda: seen.append(config.tensor_float_32_execution_enabled()) or np.float32(1),
            [],
            tf.float32,
        )
        return x * tf.reshape(one, ())

    model = classifier(X, lambda _, x: Own(looking)(x))
    seen.clear()
    assert config.tensor_float_32_execution_enabled()
    gradscope.aggregate(model, (X, Y))
    assert seen and not any(seen) and config.tensor_float_32_execution_enabled()


def test_the_batch_size_follows_the_devices_memory(monkeypatch):
    model = classifier(X, lambda L, x: L.Dense(50)(x))
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    largest = []
    for limit in (2**16, 2**30):
        monkeypatch.setattr(device, "_memory_limit", lambda _, limit=limit: limit)
        sizes = []
        progress = SimpleNamespace(note=print, start=print, advance=sizes.append)
        result = gradscope.per_example(model, (X, Y), progress=progress)
        oracle.assert_all_close(result, oracle.per_example(model, X, Y))
        largest.append(max(sizes))
    assert largest[0] < largest[1] == len(X)


@pytest.fixture
def room_for(monkeypatch):
    """Make the device run out of memory above a number of rows."""
    call = Mapped.__call__

    def limit(rows):
        def limited(self, feed):
            if len(feed) > rows:
                raise tf.errors.ResourceExhaustedError(None, None, "OOM")
            return call(self, feed)

        monkeypatch.setattr(Mapped, "__call__", limited)

    return limit


def test_running_out_of_memory_halves_the_batch(room_for):
    model = classifier(X, lambda L, x: L.Dense(5, "tanh")(x))
    want, scope = oracle.per_example(model, X, Y), gradscope.Scope(model)
    room_for(2)
    result = gradscope.aggregate(model, (X, Y), stats=True)
    oracle.assert_all_close({n: result[f"variance/{n}"] for n in result}, [g.var(0) for g in want])
    oracle.assert_all_close(gradscope.per_example(model, (X, Y)), want)
    oracle.assert_all_close(scope.aggregate(X, Y), [g.mean(0) for g in want])
    oracle.assert_all_close(scope.per_example(X, Y), want)
    assert not scope.slow
    room_for(0)
    with pytest.raises(gradscope.GradscopeError, match="out of memory"):
        gradscope.per_example(model, (X, Y))
