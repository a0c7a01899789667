"""EK-FAC (George et al., 2018): for each weight, G is taken to be diagonal in a Kronecker basis.

One pass sums the covariances of the two factors of G's square root, whose eigenvectors are the
basis. A second sums the squares of the square root in that basis, which gives G's diagonal there.
"""

import math
from collections.abc import Iterator

import numpy as np

from gradscope.analysis.influence.bases import SIDES, rotated
from gradscope.analysis.influence.inner import RowGradients, dense_rows, forms
from gradscope.analysis.influence.roots import Roots
from gradscope.engine.factors.terms import Outer, Scattered
from gradscope.engine.request import Results
from gradscope.run.job import Arrays, Passes
from gradscope.run.operators import Penalty
from gradscope.run.reducers import Totals

_DRAWS = 32
_BLOCK = 2**23  # values of rows' gradients that are formed at once


def fit(passes: Passes, weights: tuple[str, ...], checkpoint: list[str], title: str) -> Arrays:
    """Each weight's "left" and "right" basis, where it has one, and G's "diagonal" in them."""

    def sums(of: str, bases: Arrays | None) -> Totals:
        return passes.totals(of + title, Roots, weights=weights, checkpoint=checkpoint, bases=bases)

    def bases() -> Arrays:
        totals = sums("Covariances", None)
        dtype = passes.setup.engine.network.dtype.name
        return {key: totals.pop(key).eigenvectors().astype(dtype) for key in list(totals)}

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
        found[list(found)[sum((side, name) not in fitted for side in SIDES)]].append(name)
    return found


def _shaped(form: RowGradients, like: np.ndarray) -> RowGradients:
    """Rows of another length may have come formed."""
    return form.reshape(-1, *like.shape) if isinstance(form, np.ndarray) else form


def _blocks(form: RowGradients) -> Iterator[np.ndarray]:
    if not isinstance(form, Outer):
        yield dense_rows(form)
        return
    step = max(1, _BLOCK // math.prod(form.sizes[1:]))
    for start in range(0, len(form.left), step):
        yield dense_rows(Outer(form.left[start : start + step], form.right[start : start + step]))
