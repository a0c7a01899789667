"""(G + P + λI)⁻¹ for `influence` and `rank`: by EK-FAC, or solved by SciPy.

G is the Gauss-Newton matrix, P the weight penalty's Hessian, and λ the damping.
"""

from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.sparse import identity
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg

from gradscope.analysis.curvature import operator_for, traces
from gradscope.analysis.influence import ekfac
from gradscope.analysis.influence.inner import dense_rows
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.engine.curvature.products import MOST_COLUMNS, width
from gradscope.engine.request import Results
from gradscope.run.operators import Penalty, not_finite, stand_in
from gradscope.run.passes import Arrays, Passes
from gradscope.run.setup import Setup
from gradscope.store import Writer

DAMPING = 2.0  # by default, times G's mean eigenvalue
_TOLERANCE, _MOST_STEPS, _USUAL_STEPS = 1e-4, 1000, 50
_MOST_EXPLICIT = 10_000  # weights: a G of 800 MB


class Inverse:
    """For one set of weights, which the model must have while it is used. It includes 1/N."""

    def __init__(self, setup: Setup, weights: tuple[str, ...], state: Arrays) -> None:
        self._setup, self._weights, self.state = setup, weights, state
        self.damping, self._rows = float(state["damping",]), len(setup.data)

    def times(self, results: Results) -> Results:
        found = {name: rows / self._rows for name, rows in self._solved(results).items()}
        return Results(results.loss, per_example=found)

    def self_influence(self, results: Results) -> np.ndarray:
        raise NotImplementedError

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        raise NotImplementedError


class ByEkfac(Inverse):
    def self_influence(self, results: Results) -> np.ndarray:
        return ekfac.self_influence(self.state, self.damping, results) / self._rows

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        return ekfac.solved(self.state, self.damping, results)


class BySolving(Inverse):
    """With the state's Cholesky factor if it has one, and else by conjugate gradients."""

    def self_influence(self, results: Results) -> np.ndarray:
        solved, forms = self.times(results).per_example, ekfac.forms(results)
        products = (dense_rows(forms[name]) * dense_rows(solved[name]) for name in forms)
        return np.asarray(sum(product.sum(axis=1, dtype=float) for product in products))

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        forms = ekfac.forms(results)
        rows = np.hstack([dense_rows(forms[name]) for name in self._weights]).astype(float)
        if ("factor",) in self.state:
            factor = self.state["factor",], True
            rows = scipy.linalg.cho_solve(factor, rows.T, check_finite=False).T
        else:
            rows = np.array([self._iterated(r) if np.isfinite(r).all() else r for r in rows])
        return self._penalty.split(rows.astype(self._penalty.dtype))

    def _iterated(self, row: np.ndarray) -> np.ndarray:
        found, unfinished = cg(self._damped, row, rtol=_TOLERANCE, maxiter=_MOST_STEPS)
        if unfinished:
            raise GradscopeError(
                Message(
                    "conjugate gradients did not converge in {:,} steps.\n"
                    "A {--damping=} above {:.3g} takes fewer.",
                    _MOST_STEPS,
                    self.damping,
                )
            )
        return np.asarray(found)

    @cached_property
    def _penalty(self) -> Penalty:
        return _penalty(self._setup, self._weights)

    @cached_property
    def _damped(self) -> LinearOperator:
        operator = operator_for(self._setup, self._weights, "ggn", "Conjugate gradients")
        damping = self.damping * aslinearoperator(identity(operator.shape[0]))
        return operator + self._penalty + damping


INVERSES: dict[str, type[Inverse]] = {"ekfac": ByEkfac, "cg": BySolving}


def _penalty(setup: Setup, weights: tuple[str, ...]) -> Penalty:
    """Beside a loss that sums, the rows share one penalty, as they would in one batch."""
    engine = setup.engine
    sums = {loss.function.reduction for loss in engine.objective.losses if loss} == {"sum"}
    return Penalty(engine, weights, engine.feed(setup.first()), 1 / len(setup.data) if sums else 1)


def prepare(
    passes: Passes,
    setup: Setup,
    weights: tuple[str, ...],
    checkpoint: list[str],
    method: str,
    damping: float | None,
    solves: int,
    title: str,
) -> Arrays:
    """The state of an `Inverse` that will be applied to this many gradients."""
    penalty = _penalty(setup, weights)

    def damped(mean: float) -> Arrays:
        if not np.isfinite(mean):
            raise not_finite()
        if not (damping or mean > 0):
            raise GradscopeError(
                Message(
                    "G's mean eigenvalue is not above zero, so it suggests no damping. Give "
                    "{--damping=}."
                )
            )
        return {("damping",): np.array(damping or DAMPING * mean)}

    def for_solving() -> Arrays:
        operator = operator_for(setup, weights, "ggn", f"Measuring G{title}")
        size = operator.shape[0]
        # Forming G takes a product for each weight, which many solutions would take anyway.
        if size > min(_MOST_EXPLICIT, _USUAL_STEPS * solves):
            return damped(
                1.0 if damping else traces(operator, setup.options["seed"]).sum(1).mean() / size
            )
        matrix, trace = np.zeros((size, size)), 0.0
        for number, row in enumerate(matrix):
            unit = np.eye(1, size, number)[0]
            row[:] = operator @ unit
            trace += row[number]
            row += penalty @ unit
        state = damped(trace / size)
        matrix[np.diag_indices(size)] += state["damping",]
        try:
            return state | {("factor",): scipy.linalg.cholesky(matrix.T, True, overwrite_a=True)}
        except ValueError as error:
            raise GradscopeError(
                Message(
                    "the curvature is not positive with {--damping {:.3g}}. Give a larger one.",
                    state["damping",],
                )
            ) from error

    if method == "cg":
        return passes.kept(for_solving)
    fitted = ekfac.fit(passes, setup, weights, checkpoint, title)
    state = damped(ekfac.mean_eigenvalue(fitted))
    return ekfac.with_penalty(fitted, penalty, setup.options["seed"]) | state


def describe(
    writer: Writer, setup: Setup, inverses: list[Inverse], method: str, given: bool
) -> None:
    dampings = [inverse.damping for inverse in inverses]
    source = "" if given else f", which is {DAMPING:g} times G's mean eigenvalue"
    writer.note(f"The damping λ is {listing(f'{value:.3g}' for value in dampings)}{source}.")
    record: dict[str, object] = {"method": method, "damping": dampings}
    like = setup.engine.feed(setup.first())
    if text := stand_in(setup.engine, like):
        writer.warn(text)
    if method == "ekfac":
        record |= (kinds := ekfac.approximations(inverses[0].state))
        if kinds["one-sided"]:
            writer.note(
                "Diagonal along one side, as a table of ids or as longer than "
                f"{ekfac.MOST_ENTRIES:,}: {listing(kinds['one-sided'], 4)}."
            )
        if kinds["diagonal"]:
            writer.note(
                f"With no factors, or too large, so diagonal: {listing(kinds['diagonal'], 4)}."
            )
        if width(setup.engine.objective, like) > MOST_COLUMNS:
            writer.note(
                f"With over {MOST_COLUMNS} outputs, G rests on one random draw for each row."
            )
    writer.record("inverse", record)
