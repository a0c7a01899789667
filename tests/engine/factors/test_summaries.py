"""Compact storage, projections and variance."""

import h5py
import numpy as np
import pytest

import gradscope
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids


def test_compact_is_smaller_and_reads_back_dense(tmp_path):
    x, y = ids(6), classes()
    model = classifier(x, lambda L, x: L.Embedding(500, 8, name="table")(x))
    path = tmp_path / "out.h5"
    gradscope.per_example(model, (x, y), store="compact", batch_size=2, output=path).close()
    with h5py.File(path) as file:
        assert file["compact/table.embeddings/values"].shape == (5, 6, 8)
        assert file["compact/head.kernel/left"].shape == (5, 1, 48)
        assert list(file["per_example"]) == ["head.bias"]
    want = oracle.per_example(model, x, y)
    with gradscope.open(path) as result:
        oracle.assert_all_close(result, want)
        oracle.assert_close(result["table.embeddings"][3], want[0][3])
        total = np.sqrt(sum(oracle.norms(gradient) ** 2 for gradient in want))
        oracle.assert_close(result["examples/grad_norm"], total)


def test_a_projection_keeps_inner_products():
    x, y = floats(64), classes()
    model = classifier(x, lambda L, x: chain(L.Dense(128, "tanh"), L.Dense(64, "tanh"))(x))
    flat = np.hstack([gradient.reshape(5, -1) for gradient in oracle.per_example(model, x, y)])
    lengths = np.linalg.norm(flat, axis=1)

    def project(**options):
        return gradscope.per_example(model, (x, y), project=2048, **options)["projected"]

    sketch = project()
    errors = (sketch @ sketch.T - flat @ flat.T) / np.outer(lengths, lengths)
    assert sketch.shape == (5, 2048)
    assert abs(errors).max() < 4 * np.sqrt(2 / 2048)
    oracle.assert_close(project(batch_size=2), sketch)
    assert not np.allclose(project(seed=1), sketch)


@pytest.mark.parametrize("batch_size", [1, 7, 40])
def test_variance_survives_a_large_mean(batch_size):
    x, y = floats(6, rows=40), np.full((40, 3), -3000.0, "float32")
    model = classifier(x, lambda _, x: x)
    model.get_layer("head").activation = lambda x: x
    model.compile(loss="mse")
    rows = oracle.per_example(model, x, y)[1].astype("float64")
    result = gradscope.aggregate(model, (x, y), stats=True, batch_size=batch_size)
    oracle.assert_close(result["variance/head.bias"], rows.var(axis=0), 1e-3)
    snr = next(t["snr"] for t in result.tensors if t["path"] == "aggregate/head.bias")
    oracle.assert_close(snr, np.linalg.norm(rows.mean(0)) / np.sqrt(rows.var(0).sum()), 1e-3)
