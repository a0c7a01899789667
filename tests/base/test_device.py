"""What a GPU needs, as far as a CPU can show it."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.wrap_function import VariableHolder, WrappedFunction

import gradscope
from gradscope.base import device, machine
from gradscope.engine import graphs
from gradscope.engine.rows.mapping import Mapped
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


def test_the_batch_size_follows_the_memory_of_device_and_host(monkeypatch):
    model = classifier(X, lambda L, x: L.Dense(50)(x))
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    largest = []
    for limit, host in (2**16, 2**30), (2**30, 2**16), (2**30, 2**30):
        monkeypatch.setattr(machine, "total_memory", lambda host=host: host)
        monkeypatch.setattr(device, "_memory_limit", lambda _, limit=limit: limit)
        sizes = []
        progress = SimpleNamespace(note=print, start=print, advance=sizes.append)
        result = gradscope.per_example(model, (X, Y), progress=progress)
        oracle.assert_all_close(result, oracle.per_example(model, X, Y))
        largest.append(max(sizes))
    assert max(largest[:2]) < largest[2] == len(X)


def test_the_devices_memory_is_read_with_the_settings_of_the_process():
    assert device._memory_limit("CPU") > 0


def test_ids_are_checked_where_a_lookup_would_not(monkeypatch):
    table = tf.Variable(floats(3, rows=2))
    lookups = [  # each with the first id that is too large
        (lambda ids: tf.gather(table, ids), 2),
        (lambda ids: tf.gather(2 * table, ids, axis=-1), 3),
        (lambda ids: tf.gather_nd(2 * table, tf.pad(ids[:, None], [(0, 0), (1, 0)])), 3),
    ]
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    for lookup, size in lookups:
        traced = graphs.Traced(lookup, np.int32([0]), None)
        [check] = [op.inputs[0] for op in traced.graph.get_operations() if op.type == "Assert"]
        # A CPU's own kernel raises too, so the check runs without it.
        graph = traced.graph
        passes = WrappedFunction(graph, VariableHolder(None)).prune(graph.inputs[0], check)
        found = [bool(passes(tf.constant([0, n]))) for n in (-1, 0, size - 1, size)]
        assert found == [False, True, True, False]


def test_tf32_is_refused_where_it_cannot_be_turned_off(monkeypatch):
    scope = gradscope.Scope(classifier(X, lambda _, x: x))
    config = tf.config.experimental
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a card"])
    monkeypatch.setattr(config, "get_device_details", lambda _: {"compute_capability": (8, 6)})
    monkeypatch.setattr(device, "_memory_limit", lambda _: 2**30)
    with pytest.raises(gradscope.GradscopeError, match="enable_tensor_float_32_execution"):
        tf.function(scope.norms)(X, Y)
    want = scope.norms(X, Y)["head.kernel"]
    with device.full_precision():
        oracle.assert_close(tf.function(scope.norms)(X, Y)["head.kernel"], want)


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
