"""(G + P + λI)⁻¹ for `influence` and `rank`: by EK-FAC, or solved by SciPy.

G is the Gauss-Newton matrix, P the weight penalty's Hessian, and λ the damping.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.sparse import identity
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg

from gradscope.analysis.curvature import operator_for, traces
from gradscope.analysis.influence import ekfac
from gradscope.analysis.influence.bases import MOST_ENTRIES
from gradscope.analysis.influence.inner import dense_rows, forms
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.engine.curvature.products import MOST_COLUMNS, width
from gradscope.engine.request import Results
from gradscope.run.job import Arrays, Passes
from gradscope.run.operators import Penalty, not_finite, stand_in
from gradscope.run.setup import Setup
from gradscope.store import Writer

DAMPING = 2.0  # by default, times G's mean eigenvalue
_TOLERANCE, _MOST_STEPS, _USUAL_STEPS = 1e-4, 1000, 50
_MOST_EXPLICIT = 10_000  # weights: a G of 800 MB


class Inverse:
    """For one set of weights, which the model must have while it is used. It includes 1/N.

    All that `fit` finds lies in `state`, which is saved for resuming and sent to workers.
    """

    is_slow = False  # so that solutions are worth keeping

    def __init__(self, setup: Setup, weights: tuple[str, ...], state: Arrays) -> None:
        self._setup, self._weights, self.state, self._rows = setup, weights, state, len(setup.data)
        self.factors: Arrays = {}  # EK-FAC's, before the penalty and the damping

    def fit(
        self, passes: Passes, checkpoint: list[str], damping: float | None, solves: int, title: str
    ) -> None:
        """Get ready for `solves` gradients. Workers must first load the `checkpoint`, if any."""
        raise NotImplementedError

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        raise NotImplementedError

    @property
    def damping(self) -> float:
        return float(self.state["damping",])

    def times(self, results: Results) -> Results:
        found = {name: rows / self._rows for name, rows in self._solved(results).items()}
        return Results(results.loss, per_example=found)

    def self_influence(self, results: Results) -> np.ndarray:
        solved, own = self.times(results).per_example, forms(results)
        products = (dense_rows(own[name]) * dense_rows(solved[name]) for name in own)
        return np.asarray(sum(product.sum(axis=1, dtype=float) for product in products))

    def keep(self, passes: Passes, solve: Callable[[], dict[str, np.ndarray]]) -> None:
        """Hold all the solutions that will be needed, in place of the means to find more."""
        found = passes.kept(lambda: {("solved", name): rows for name, rows in solve().items()})
        damping = self.state["damping",]
        self.state.clear()
        self.state |= found | {("damping",): damping}

    def kept(self, rows: slice) -> dict[str, np.ndarray]:
        return {key[1]: found[rows] for key, found in self.state.items() if key[0] == "solved"}

    def describe(self, writer: Writer, dampings: list[float], given: bool) -> dict[str, object]:
        """Add the notes, and return what else the result should record."""
        source = "" if given else f", which is {DAMPING:g} times G's mean eigenvalue"
        writer.note(f"The damping λ is {listing(f'{value:.3g}' for value in dampings)}{source}.")
        if text := stand_in(self._setup.engine, self._setup.like()):
            writer.warn(text)
        return {}

    @cached_property
    def _penalty(self) -> Penalty:
        """Beside a loss that sums, the rows share one penalty, as they would in one batch."""
        engine = self._setup.engine
        sums = {loss.function.reduction for loss in engine.objective.losses if loss} == {"sum"}
        return Penalty(engine, self._weights, self._setup.like(), 1 / self._rows if sums else 1)


class ByEkfac(Inverse):
    def fit(
        self, passes: Passes, checkpoint: list[str], damping: float | None, solves: int, title: str
    ) -> None:
        penalty = self._penalty  # if it fails, that is before the passes
        self.factors = fitted = self.factors or ekfac.fit(passes, self._weights, checkpoint, title)
        damped = _damped(damping, ekfac.mean_eigenvalue(fitted))
        self.state = ekfac.with_penalty(fitted, penalty, self._setup.options["seed"]) | damped

    def self_influence(self, results: Results) -> np.ndarray:
        return ekfac.self_influence(self.state, self.damping, results) / self._rows

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        return ekfac.solved(self.state, self.damping, results)

    def describe(self, writer: Writer, dampings: list[float], given: bool) -> dict[str, object]:
        super().describe(writer, dampings, given)
        kinds = ekfac.approximations(self.state)
        if kinds["one-sided"]:
            writer.note(
                "Diagonal along one side, as a table of ids or as longer than "
                f"{MOST_ENTRIES:,}: {listing(kinds['one-sided'], 4)}."
            )
        if kinds["diagonal"]:
            writer.note(
                f"With no factors, or too large, so diagonal: {listing(kinds['diagonal'], 4)}."
            )
        if width(self._setup.engine.objective, self._setup.like()) > MOST_COLUMNS:
            writer.note(
                f"With over {MOST_COLUMNS} outputs, G rests on one random draw for each row."
            )
        return {**kinds}


class BySolving(Inverse):
    """With the state's Cholesky factor if it has one, and else by conjugate gradients."""

    is_slow = True

    def fit(
        self, passes: Passes, checkpoint: list[str], damping: float | None, solves: int, title: str
    ) -> None:
        self.state = passes.kept(lambda: self._measured(damping, solves, f"Measuring G{title}"))

    def _measured(self, damping: float | None, solves: int, title: str) -> Arrays:
        penalty, operator = self._penalty, operator_for(self._setup, self._weights, "ggn", title)
        size, seed = operator.shape[0], self._setup.options["seed"]
        # Forming G takes a product for each weight, which many solutions would take anyway.
        if size > min(_MOST_EXPLICIT, _USUAL_STEPS * solves):
            return _damped(damping, 1.0 if damping else traces(operator, seed).sum(1).mean() / size)
        matrix, trace = np.zeros((size, size)), 0.0
        for number, row in enumerate(matrix):
            unit = np.eye(1, size, number)[0]
            row[:] = operator @ unit
            trace += row[number]
            row += penalty @ unit
        state = _damped(damping, trace / size)
        matrix[np.diag_indices(size)] += state["damping",]
        try:
            return state | {("factor",): scipy.linalg.cholesky(matrix.T, True, overwrite_a=True)}
        except ValueError as error:
            text = "the curvature is not positive with {--damping {:.3g}}. Give a larger one."
            raise GradscopeError.of(text, state["damping",]) from error

    def _solved(self, results: Results) -> dict[str, np.ndarray]:
        own = forms(results)
        rows = np.hstack([dense_rows(own[name]) for name in self._weights]).astype(float)
        if ("factor",) in self.state:
            factor = self.state["factor",], True
            rows = scipy.linalg.cho_solve(factor, rows.T, check_finite=False).T
        else:
            rows = np.array([self._iterated(r) if np.isfinite(r).all() else r for r in rows])
        return self._penalty.split(rows.astype(self._penalty.dtype))

    def _iterated(self, row: np.ndarray) -> np.ndarray:
        found, unfinished = cg(self._matrix, row, rtol=_TOLERANCE, maxiter=_MOST_STEPS)
        if unfinished:
            seen = f"conjugate gradients did not converge in {_MOST_STEPS:,} steps.\n"
            advice = Message("A {--damping=} above {:.3g} takes fewer.", self.damping)
            raise GradscopeError(seen + advice)
        return np.asarray(found)

    @cached_property
    def _matrix(self) -> LinearOperator:
        operator = operator_for(self._setup, self._weights, "ggn", "Conjugate gradients")
        damping = self.damping * aslinearoperator(identity(operator.shape[0]))
        return operator + self._penalty + damping


INVERSES: dict[str, type[Inverse]] = {"ekfac": ByEkfac, "cg": BySolving}


def _damped(damping: float | None, mean: float) -> Arrays:
    """The user's damping, or else the one that G's mean eigenvalue suggests."""
    if not np.isfinite(mean):
        raise not_finite()
    if not (damping or mean > 0):
        seen = "G's mean eigenvalue is not above zero, so it suggests no damping."
        raise GradscopeError.of("{} Give {--damping=}.", seen)
    return {("damping",): np.array(damping or DAMPING * mean)}
