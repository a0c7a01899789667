"""Inner products of two sets of per-example gradients, taken from their factors."""

import numpy as np

from gradscope.base.factors import outer_rows, scattered_rows
from gradscope.engine.factors.terms import Outer, Scattered
from gradscope.engine.request import Results

RowGradients = np.ndarray | Outer | Scattered


def forms(results: Results) -> dict[str, RowGradients]:
    return {**results.per_example, **results.factors}


def inner_products(queries: Results, rows: Results) -> np.ndarray:
    """(Q, N), summed over the weights. Both hold arrays."""
    if queries.projected is not None and rows.projected is not None:
        return np.asarray(queries.projected @ rows.projected.T)
    total = np.zeros((len(queries.loss), len(rows.loss)))
    others = forms(rows)
    for name, query in forms(queries).items():
        if name in others:
            total += _of_weight(query, others[name])
    return total


def _of_weight(a: RowGradients, b: RowGradients) -> np.ndarray:
    if isinstance(a, Scattered) and isinstance(b, Scattered):
        return _of_tables(a, b)
    if isinstance(a, Outer) and isinstance(b, Outer):
        return _of_outers(a, b)
    # Queries of another length may have come in another form.
    return np.asarray(dense_rows(a) @ dense_rows(b).T)


def _of_outers(a: Outer, b: Outer) -> np.ndarray:
    # A sum over positions can cancel.
    dtype = np.float64 if a.sizes[0] * b.sizes[0] > 1 else a.left.dtype
    left, right = (part.reshape(-1, part.shape[2]).astype(dtype) for part in (b.left, b.right))
    total = np.zeros((len(a.left), len(b.left)))
    for position in range(a.sizes[0]):
        products = (a.left[:, position] @ left.T) * (a.right[:, position] @ right.T)
        total += products.reshape(*total.shape, -1).sum(axis=2)
    return total


def _of_tables(a: Scattered, b: Scattered) -> np.ndarray:
    """Only the ids that two rows share count. Each row has an id at most once."""
    rows, places = np.nonzero(b.ids >= 0)
    order = np.argsort(b.ids[rows, places], kind="stable")
    rows, places = rows[order], places[order]
    ids, values = b.ids[rows, places], b.values[rows, places]
    starts, stops = (np.searchsorted(ids, a.ids, side) for side in ("left", "right"))
    total = np.zeros((len(a.ids), len(b.ids)))
    for query, counts in enumerate(stops - starts):
        own = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(own)) + (starts[query] - np.cumsum(counts) + counts)[own]
        products = np.einsum("kd,kd->k", a.values[query, own], values[theirs])
        total[query] = np.bincount(rows[theirs], products, len(b.ids))
    # A gradient that is not finite spoils its scores, whichever ids it shares.
    finite = [np.isfinite(x.values).all(axis=(1, 2)) for x in (a, b)]
    return np.where(np.outer(*finite), total, np.nan)


def dense_rows(form: RowGradients) -> np.ndarray:
    """(N, the weight's size)."""
    if isinstance(form, Outer):
        form = outer_rows(form.left, form.right)
    elif isinstance(form, Scattered):
        form = scattered_rows(form.ids, form.values, form.size)
    assert isinstance(form, np.ndarray)
    return form.reshape(len(form), -1)
