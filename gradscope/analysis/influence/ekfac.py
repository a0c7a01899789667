"""EK-FAC (George et al., 2018): for each weight, G is taken to be diagonal in a Kronecker basis.

One pass sums the covariances of the two factors of G's square root, whose eigenvectors are the
basis. A second sums the squares of the square root in that basis, which gives G's diagonal there.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import scipy.linalg
import tensorflow as tf

from gradscope.analysis.influence.inner import RowGradients, dense_rows
from gradscope.data import Batch
from gradscope.engine.curvature.products import columns, width
from gradscope.engine.factors.terms import Outer, Scattered
from gradscope.engine.request import Request, Results
from gradscope.models.forward import Feed
from gradscope.models.loading import load_weights_into
from gradscope.run.job import Arrays, BatchResult, Job, Passes
from gradscope.run.loop import Loop, feed_rows
from gradscope.run.operators import Penalty, not_finite
from gradscope.run.programs import as_arrays
from gradscope.run.reducers import Sum, Totals, merged
from gradscope.run.setup import Setup

MOST_ENTRIES = 5000  # along a side of a covariance: 200 MB, and half a minute to decompose
_SIDES = ("left", "right")
_DRAWS = 32
_BLOCK = 2**23  # values of rows' gradients that are formed at once


class Roots(Job):
    """Sums over the columns of G's square root: covariances or, given `bases`, squares in those."""

    def __init__(
        self, setup: Setup, weights: tuple[str, ...], checkpoint: list[str], bases: Arrays | None
    ) -> None:
        super().__init__(setup)
        self._bases, self._columns_loop = bases, Loop()
        for path in checkpoint:  # a worker has the model's own weights, and is made for this pass
            load_weights_into(self.engine.network.model, path)
        self._columns = columns(width(self.engine.objective, setup.like()))
        request = Request(weights, frozenset(["kronecker"]), "root")
        self.program = self.engine.program(request, self._feed(setup.first()))

    @property
    def batch_size(self) -> int:
        return self.setup.options["batch_size"] or max(1, super().batch_size // self._columns)

    def step(self, batch: Batch) -> BatchResult:
        columns = feed_rows(self._feed(batch))  # even one row's may not fit at once
        return BatchResult(totals=self._columns_loop.fold(self._sums, columns, merged))

    def _sums(self, feed: Feed) -> Totals:
        totals: Totals = {}
        for name, form in forms(as_arrays(self.program(feed))).items():
            if self._bases is not None:
                totals["diagonal", name] = Sum(_squares(rotated(form, self._bases, name)))
                continue
            for side, factor in _factors(form).items():
                if factor.shape[2] <= MOST_ENTRIES:
                    flat = factor.reshape(-1, factor.shape[2])
                    totals[side, name] = Sum(flat.T @ flat)
        return totals

    def _feed(self, batch: Batch) -> Feed:
        rows, column = np.divmod(
            np.arange(len(batch) * self._columns, dtype=np.int32), self._columns
        )
        return replace(self.engine.feed(batch.take(rows)), column=tf.constant(column))


def fit(passes: Passes, weights: tuple[str, ...], checkpoint: list[str], title: str) -> Arrays:
    """Each weight's "left" and "right" basis, where it has one, and G's "diagonal" in them."""

    def sums(of: str, bases: Arrays | None) -> Totals:
        return passes.totals(of + title, Roots, weights=weights, checkpoint=checkpoint, bases=bases)

    def bases() -> Arrays:
        totals = sums("Covariances", None)
        dtype = passes.setup.engine.network.dtype.name
        return {key: _eigenvectors(totals.pop(key).value).astype(dtype) for key in list(totals)}

    def diagonals() -> Arrays:
        totals = sums("Eigenvalues", found)
        return {key: total.value / len(passes.setup.data) for key, total in totals.items()}

    found = passes.kept(bases)
    return found | passes.kept(diagonals)


def with_penalty(fitted: Arrays, penalty: Penalty, seed: int) -> Arrays:
    """With the penalty's Hessian added to the diagonals, by Hutchinson's estimate in each basis.

    One draw is exact for L1 and L2, whose Hessians are multiples of the identity.
    """
    random, size = np.random.default_rng(seed), penalty.shape[0]
    diagonals = {name: fitted["diagonal", name] for name in penalty.penalised}

    def draw() -> dict[str, np.ndarray]:
        vector = random.choice([-1, 1], size).astype(penalty.dtype)
        parts, signs = penalty.split(vector), {}
        for name, diagonal in diagonals.items():
            signs[name] = parts[name].reshape(1, *diagonal.shape).copy()
            turned = np.asarray(rotated(signs[name], fitted, name, back=True))
            parts[name][...] = turned.reshape(parts[name].shape)
        products = penalty.split(penalty @ vector)
        return {
            name: (sign * np.asarray(rotated(products[name].reshape(sign.shape), fitted, name)))[0]
            for name, sign in signs.items()
        }

    sums = draw() if diagonals else {}
    even = all(np.ptp(values) <= 1e-3 * np.abs(values).max() for values in sums.values())
    count = 1 if even else _DRAWS
    for _ in range(count - 1):
        sums = {name: sums[name] + values for name, values in draw().items()}
    return fitted | {
        ("diagonal", name): diagonals[name] + np.maximum(values / count, 0)
        for name, values in sums.items()
    }


def mean_eigenvalue(fitted: Arrays) -> float:
    diagonals = [values for key, values in fitted.items() if key[0] == "diagonal"]
    return float(sum(d.sum(dtype=float) for d in diagonals) / sum(d.size for d in diagonals))


def solved(fitted: Arrays, damping: float, results: Results) -> dict[str, np.ndarray]:
    """The damped inverse times each row's gradient."""
    found = {}
    for name, form in forms(results).items():
        diagonal = fitted["diagonal", name]
        rows = dense_rows(rotated(_shaped(form, diagonal), fitted, name)).reshape(
            -1, *diagonal.shape
        )
        found[name] = rotated(
            rows / (diagonal + damping).astype(rows.dtype), fitted, name, back=True
        )
    return {name: np.asarray(rows) for name, rows in found.items()}


def self_influence(fitted: Arrays, damping: float, results: Results) -> np.ndarray:
    total = np.zeros(len(results.loss))
    for name, form in forms(results).items():
        inverse = 1 / (fitted["diagonal", name] + damping)
        match form := rotated(_shaped(form, inverse), fitted, name):
            case Outer(left, right) if left.shape[1] == 1:
                total += ((left[:, 0] ** 2 @ inverse) * right[:, 0] ** 2).sum(axis=1)
            case Scattered(ids, values):
                total += (values**2 * inverse[ids]).sum(axis=(1, 2))
            case _:
                total += np.concatenate([rows**2 @ inverse.ravel() for rows in _blocks(form)])
    return total


def approximations(fitted: Arrays) -> dict[str, list[str]]:
    """The weights that have a basis on both sides, on one, and on none."""
    found: dict[str, list[str]] = {"kronecker": [], "one-sided": [], "diagonal": []}
    for name in (key[1] for key in fitted if key[0] == "diagonal"):
        found[list(found)[sum((side, name) not in fitted for side in _SIDES)]].append(name)
    return found


def forms(results: Results) -> dict[str, RowGradients]:
    return {**results.per_example, **results.factors}


def rotated(
    form: RowGradients, bases: Mapping[tuple[str, ...], np.ndarray], name: str, back: bool = False
) -> RowGradients:
    left, right = (bases.get((side, name)) for side in _SIDES)

    def turned(values: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
        if basis is None:
            return values
        return (values.reshape(-1, len(basis)) @ (basis.T if back else basis)).reshape(values.shape)

    if isinstance(form, Outer):
        return Outer(turned(form.left, left), turned(form.right, right))
    if isinstance(form, Scattered):
        return replace(form, values=turned(form.values, right))
    if left is not None:
        form = (left if back else left.T) @ form
    return turned(form, right)


def _shaped(form: RowGradients, like: np.ndarray) -> RowGradients:
    """Rows of another length may have come formed."""
    return form.reshape(-1, *like.shape) if isinstance(form, np.ndarray) else form


def _factors(form: RowGradients) -> dict[str, np.ndarray]:
    """A lookup's left factor is one-hot, so its covariance is diagonal already."""
    if isinstance(form, Outer):
        return {"left": form.left, "right": form.right}
    return {"right": form.values} if isinstance(form, Scattered) else {}


def _squares(form: RowGradients) -> np.ndarray:
    """The sum over rows of their gradients' squares: a matrix, where there are factors."""
    match form:
        case Scattered(ids, values, size):
            np.add.at(total := np.zeros((size, values.shape[2]), values.dtype), ids, values**2)
            return total
        case Outer(left, right) if left.shape[1] == 1:
            return np.asarray((left[:, 0] ** 2).T @ right[:, 0] ** 2)
    total = np.asarray(sum(np.einsum("np,np->p", rows, rows) for rows in _blocks(form)))
    return total.reshape(form.sizes[1:]) if isinstance(form, Outer) else total


def _blocks(form: RowGradients) -> Iterator[np.ndarray]:
    if not isinstance(form, Outer):
        yield dense_rows(form)
        return
    step = max(1, _BLOCK // math.prod(form.sizes[1:]))
    for start in range(0, len(form.left), step):
        yield dense_rows(Outer(form.left[start : start + step], form.right[start : start + step]))


def _eigenvectors(covariance: np.ndarray) -> np.ndarray:
    if not np.isfinite(covariance).all():
        raise not_finite()
    if len(covariance) == 1:  # SciPy 1.12 fails on that
        return np.ones((1, 1))
    return np.asarray(
        scipy.linalg.eigh(covariance.astype(float, copy=False), overwrite_a=True, driver="evd")[1]
    )
