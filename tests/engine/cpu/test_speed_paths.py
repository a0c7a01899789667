"""The paths that only large batches, large weights and repeated calls take."""

import numpy as np
import pytest
import tensorflow as tf

import gradscope
from gradscope.base.device import on_cpu
from gradscope.engine.cpu import microbatches
from gradscope.run import setup
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids
from tests.engine.rows.test_nesting import steps
from tests.engine.test_every_form import Own

pytestmark = [
    pytest.mark.skipif(not on_cpu(), reason="these paths are for the CPU"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]

ROWS = 21
Y = classes(rows=ROWS)


def text_model(x):
    def body(L, x):
        x = L.GRU(4, return_sequences=True)(L.Embedding(12, 4, mask_zero=True)(x))
        x = L.LSTM(4)(L.LayerNormalization()(x + L.MultiHeadAttention(2, 2)(x, x)))
        return chain(L.Dense(100, "tanh"), L.Dense(90, "tanh"))(x)

    return classifier(x, body)


@pytest.fixture
def compiled_calls(monkeypatch):
    """Makes micro-batches small, and collects the rows of each batch that they compute."""
    seen, call = [], microbatches.Compiled.__call__

    def counted(self, feed):
        seen.append(len(feed))
        return call(self, feed)

    monkeypatch.setattr(microbatches.Compiled, "__call__", counted)
    monkeypatch.setattr("gradscope.engine.cpu.microbatches._size", lambda *_: 4)
    return seen


@pytest.mark.slow
def test_a_loop_is_compiled_and_follows_the_weights(compiled_calls):
    x = ids(6, rows=ROWS)
    model = text_model(x)
    scope = gradscope.Scope(model)
    first, second = scope.per_example(x, Y), scope.per_example(x, Y)
    assert compiled_calls[-1] == ROWS
    assert list(first) == list(second)
    oracle.assert_all_close(second, [np.asarray(gradient) for gradient in first.values()])

    for weight in model.weights:
        weight.assign(weight * 0.9)
    want = oracle.per_example(model, x[:7], Y[:7])
    for rows in (7, 4, 1):  # with padding, as one micro-batch, and too few for one
        oracle.assert_all_close(scope.per_example(x[:rows], Y[:rows]), [g[:rows] for g in want])
    assert compiled_calls[-2:] == [7, 4]


def test_memory_is_used_again_only_once_nothing_refers_to_it():
    x = ids(6, 200, rows=2 * ROWS)
    model = classifier(x, lambda L, x: L.Embedding(200, 4)(x))
    want, scope = oracle.per_example(model, x, np.tile(Y, 2))[0], gradscope.Scope(model)
    table = lambda x: np.asarray(next(iter(scope.per_example(x, Y).values())))  # noqa: E731
    kept = [table(x[:ROWS])[3:] for _ in range(3)]
    for part in (slice(ROWS, None), slice(ROWS)) * 2:
        oracle.assert_close(table(x[part]), want[part])
    oracle.assert_close(kept, [want[3:ROWS]] * 3)


def test_a_long_run_is_compiled(compiled_calls, monkeypatch):
    x = ids(6, rows=ROWS)
    model = classifier(x, lambda L, x: L.Dense(4)(L.Embedding(40, 4)(x)))
    plain = gradscope.per_example(model, (x, Y), store="compact", project=8)
    assert not compiled_calls
    monkeypatch.setattr(setup, "_LONG_RUN_BYTES", 0)
    monkeypatch.setattr(setup, "FEW_ROWS", 0)
    compiled = gradscope.per_example(model, (x, Y), store="compact", project=8, batch_size=10)
    assert compiled_calls.count(10) == 2
    oracle.assert_all_close(compiled, oracle.per_example(model, x, Y))
    oracle.assert_close(compiled["projected"], plain["projected"])


def test_ids_inside_a_loop_are_never_clamped(compiled_calls):
    def look_up(x, table):
        step = lambda _, h: h + tf.gather(table, tf.cast(abs(x[:, 0]), tf.int32))  # noqa: E731
        return steps(2, step, x)

    x = floats(4, rows=ROWS)
    scope = gradscope.Scope(classifier(x, lambda _, x: Own(look_up, (9, 4))(x)))
    scope.norms(x, Y), scope.norms(x, Y)
    with pytest.raises(gradscope.GradscopeError, match="not in"):
        scope.norms(x + 50, Y)
    assert not compiled_calls


def test_ids_that_the_model_computes_are_never_clamped(compiled_calls):
    x = ids(6, rows=ROWS)
    scope = gradscope.Scope(classifier(x, lambda L, x: L.Embedding(13, 4)(x + 1)))
    scope.norms(x, Y), scope.norms(x, Y)
    with pytest.raises(gradscope.GradscopeError, match="not in"):
        scope.norms(x + 5, Y)
    assert not compiled_calls


@pytest.mark.parametrize(
    ("shape", "kernel", "padding"),
    [((28, 28, 1), 5, "valid"), ((9, 11, 2), (2, 6), "same"), ((12, 12, 6), 5, "same")],
)
def test_convolutions_on_many_rows(shape, kernel, padding):
    x = floats(*shape, rows=ROWS)
    model = classifier(x, lambda L, x: L.Conv2D(8, kernel, 1, padding, activation="tanh")(x * 0.1))
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(x, Y), oracle.per_example(model, x, Y))
    assert all(method.startswith("rule") for method in scope.methods.values())
