"""A few rows of a large model go one by one. The results are those of many rows at once."""

import numpy as np
import pytest

import gradscope
from gradscope.engine.rows import mapping
from tests import oracle
from tests.building import classes, classifier, ids

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

X, Y = ids(4, 60), classes()


@pytest.fixture
def singly(monkeypatch):
    """Makes every graph count as large, and collects the sizes of the batches that go singly."""
    seen, run = [], mapping.singly
    monkeypatch.setattr(mapping, "LARGE_GRAPH", 0)
    monkeypatch.setattr(mapping, "singly", lambda *a: seen.append(len(a[1])) or run(*a))
    return seen


@pytest.fixture(scope="module")
def model():
    def body(L, x):
        x = L.Dropout(0.3)(L.Dense(24, "tanh", name="seen")(L.Embedding(60, 24, mask_zero=True)(x)))
        return L.GRU(24, recurrent_dropout=0.2)(x)

    return classifier(X, body)


def test_every_form_matches_batches_of_one(model, singly):
    want = oracle.per_example(model, X, Y)
    got = gradscope.per_example(model, (X, Y), store="compact")
    oracle.assert_all_close(got, want)
    oracle.assert_all_close({n: got[f"norms/{n}"] for n in got}, list(map(oracle.norms, want)))
    assert singly[:2] == [1, 4]  # the first row is not computed again
    stats = gradscope.aggregate(model, (X, Y), stats=True, batch_size=2)
    oracle.assert_all_close(stats, [g.mean(0) for g in want])
    oracle.assert_all_close({n: stats[f"variance/{n}"] for n in got}, [g.var(0) for g in want])
    at_layer = gradscope.intermediate(model, (X, Y), layer="seen")["seen"]
    oracle.assert_close(at_layer, oracle.at_layer(model, model.get_layer("seen"), X, Y))


def test_a_scope_changes_over_on_its_second_call(model, singly):
    scope = gradscope.Scope(model)
    first, second = (scope.aggregate(X, Y, clip=0.5) for _ in range(2))
    assert singly == [len(X)]
    oracle.assert_all_close(second, list(map(np.asarray, first.values())))


def test_dropout_is_the_same_either_way(model, singly, monkeypatch):
    few = gradscope.per_example(model, (X, Y), training=True)
    monkeypatch.setattr(mapping, "LARGE_GRAPH", 10**9)
    singly.clear()
    many = gradscope.per_example(model, (X, Y), training=True)
    assert not singly
    oracle.assert_all_close(many, [few[name][:] for name in few])
    plain = oracle.per_example(model, X, Y)
    assert not np.allclose(next(iter(many.values()))[:], plain[0], atol=1e-4)
