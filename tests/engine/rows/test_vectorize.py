"""Each operation and its gradient, vectorised, against the graph of one row run row by row."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from gradscope.engine.graphs import Traced
from gradscope.engine.rows import batching, vectorize
from gradscope.engine.rows.vectorize import vectorized
from tests import oracle
from tests.engine.rows.operations import TABLES, X


def both(functions, rows=X):
    """For one row and for many: each function's value, and its gradients at x and any weights."""

    def with_gradients(row):
        found, graph = {}, row.graph
        for name, function in functions.items():
            x, known = tf.identity(row), len(graph.inputs)
            found[name] = [y := function(x)]
            if y.dtype.is_floating:
                # From the row's values, or a linear function's gradient would be shared by all.
                seed = tf.cos(y + np.arange(y.shape.num_elements()).reshape(y.shape))
                sources = [x, *(t for t in graph.inputs[known:] if t.dtype == tf.resource)]
                found[name] += [g for g in tf.gradients(y, sources, seed) if g is not None]
        return {name: [tf.convert_to_tensor(t)[None] for t in found[name]] for name in found}

    row = Traced(with_gradients, rows, rows=1)
    return row, Traced(partial(vectorized, row), rows, rows=None)


@pytest.mark.long
def test_every_rule_and_every_operation_keeps_rows_apart(monkeypatch):
    used, alone, wrong = set(), [], []

    def spied(rule, op, *inputs):
        result = rule(op, *inputs)
        used.update([] if result is None else [op.type])
        return result

    def spied_alone(op, *arguments):
        alone.append(op.type)
        return batching.alone(op, *arguments)

    rules = {name: partial(spied, rule) for name, rule in batching.RULES.items()}
    monkeypatch.setattr(vectorize, "RULES", rules)
    monkeypatch.setattr(vectorize, "alone", spied_alone)
    for table, (rows, functions, ordinary) in TABLES.items():
        alone.clear()
        row, batch = both(functions(), rows)
        together = batch.unoptimised(tf.constant(rows))
        each = [row.unoptimised(tf.constant(x[None])) for x in rows]
        for name, results in together.items():
            for number, got in enumerate(results):
                want = np.concatenate([found[name][number] for found in each])
                rounding = 3e-5 * (1 + np.abs(want.astype(float)).max())
                if got.shape != want.shape or not np.allclose(got, want, 1e-4, rounding):
                    wrong.append(f"{table}: {name}, result {number}")
        wrong += [f"{table}: {kind} ran alone" for kind in alone if ordinary]
    assert not wrong
    untested = sorted(set(rules) - used)
    assert not untested, f"these rules need a case in operations.py: {untested}"


def test_unseeded_draws_differ_from_row_to_row():
    _, batch = both({"": lambda x: x * tf.random.normal((2,))})
    assert len(np.unique(batch(tf.ones_like(X))[""][0])) == 2 * len(X)


def test_assertions_still_hold():
    def checked(x):
        tf.debugging.assert_less(x, 10.0)
        return x

    _, batch = both({"": checked})
    oracle.assert_close(batch(tf.constant(X))[""][0][:, 0], X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assertions"):
        batch(tf.constant(X * np.float32([1, 1, 100])[:, None, None, None]))


def test_a_segment_past_the_last_never_reaches_the_next_row():
    def summed(x):
        return tf.math.unsorted_segment_sum(x[0], tf.cast(x[0], tf.int32), 2)

    rows = tf.constant([[0.0, 2.0], [0.0, 1.0]])
    row = Traced(lambda x: summed(x)[None], rows, rows=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        Traced(partial(vectorized, row), rows, rows=None)(rows)
