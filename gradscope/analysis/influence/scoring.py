"""What `rank` and `influence` share: scores from weight gradients, and the best rows by them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.checkpoints import checkpoint_files, find_checkpoints
from gradscope.analysis.influence.snapshots import Snapshots
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.engine.request import Curvature, Form, Request
from gradscope.models.loading import copy_model, open_model
from gradscope.models.patterns import choose_weights
from gradscope.run.job import Job
from gradscope.run.passes import Arrays, Passes
from gradscope.run.reducers import Reducer, Size
from gradscope.run.setup import Setup
from gradscope.store import Writer

if TYPE_CHECKING:
    from gradscope.analysis.influence.inverse import Inverse


def with_checkpoints(model: Any, pattern: Any) -> tuple[Any, list[str] | None]:
    """The model to run, and the checkpoints' paths. They are never loaded into a live model."""
    if pattern is None:
        return model, None
    paths = [str(path) for path in find_checkpoints(pattern)]
    if not isinstance(model, str | os.PathLike):
        model = copy_model(open_model(model).model)
    return model, paths


@dataclass(frozen=True)
class Top(Reducer):
    """For each of several lists, the `count` highest scores, best first. Ties go by row."""

    count: np.ndarray
    scores: np.ndarray  # (lists, at most count)
    rows: np.ndarray

    @classmethod
    def of(cls, count: Any, scores: np.ndarray, rows: np.ndarray) -> Self:
        scores = np.where(np.isfinite(scores), scores, -np.inf)
        rows = np.broadcast_to(rows, scores.shape)
        best = np.lexsort((rows, -scores))[:, : int(count)]
        return cls(np.asarray(count), *(np.take_along_axis(a, best, 1) for a in (scores, rows)))

    def merge(self, other: Self) -> Self:
        scores, rows = np.hstack([self.scores, other.scores]), np.hstack([self.rows, other.rows])
        return self.of(self.count, scores, rows)

    def above(self, floor: float, number: int = 0) -> list[tuple[int, float]]:
        """The rows and scores of one list."""
        pairs = zip(self.rows[number].tolist(), self.scores[number].tolist(), strict=True)
        return [(row, score) for row, score in pairs if score > floor]


class Scoring(Job):
    about_training = True

    def __init__(
        self,
        setup: Setup,
        weights: Patterns,
        checkpoints: list[str] | None,
        form: Form | None,
        project: int | None = None,
        method: str = "dot",
        damping: float | None = None,
        prepared: list[Arrays] | None = None,
    ) -> None:
        super().__init__(setup)
        self.method, self._damping, self._states = method, damping, prepared or []
        self.snapshots = Snapshots(self.engine, checkpoints)
        if checkpoints:  # MODEL's own weights may be untrained ones
            with self.snapshots.at(len(checkpoints) - 1):
                setup.check_classes(setup.data)
        self.predictions = setup.predictions
        self._left_out: dict[str, str] = {}
        self._inverses: dict[int, Inverse] = {}
        if not (form or project):  # the loss alone
            self.program = setup.program(self.predictions.request)
            return
        chosen, self._left_out = choose_weights(
            self.engine.names, weights, setup.options["include_frozen"]
        )
        forms: list[Form] = [form, "norms"] if form == "kronecker" else [form] if form else []
        curvature: Curvature | None = None if method == "dot" else "balanced"
        self.program = setup.program(Request(chosen, frozenset(forms), curvature, project=project))
        reasons = self.program.plan.remarks.no_gradient
        if len(reasons) == len(chosen):
            raise GradscopeError(
                f"none of the chosen weights has a gradient ({chosen[0]}: "
                f"{reasons[chosen[0]]}).\n" + Message("Choose others with {--weights=}.")
            )
        self._left_out |= reasons

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        return checkpoint_files([Path(path) for path in arguments["checkpoints"] or ()])

    def prepare(self, passes: Passes) -> list[Arrays]:
        if self.method != "dot":
            from gradscope.analysis.influence import inverse  # SciPy takes a while to import

            paths, solves = [str(path) for path in self.snapshots.paths], self.solves()
            for number in self.snapshots:
                title = f", checkpoint {number + 1} of {len(paths)}" * bool(paths)
                with self.snapshots.at(number):
                    state = inverse.prepare(
                        passes,
                        self.setup,
                        self._measured,
                        paths[number : number + 1],
                        self.method,
                        self._damping,
                        solves,
                        title,
                    )
                self._states.append(state)
        return self._states

    def solves(self) -> int:
        """To how many gradients the inverse is applied."""
        return len(self.setup.data)

    def inverse(self, number: int) -> "Inverse | None":
        """At a snapshot, once prepared."""
        if not self._states:
            return None
        if number not in self._inverses:
            from gradscope.analysis.influence.inverse import INVERSES

            kind = INVERSES[self.method]
            self._inverses[number] = kind(self.setup, self._measured, self._states[number])
        return self._inverses[number]

    @property
    def _measured(self) -> tuple[str, ...]:
        return tuple(self.program.plan.row.outputs.gradients)

    def position(self, row: int) -> int:
        return int(np.searchsorted(self.setup.data.index, row))

    def remark(self, writer: Writer, size: Size) -> None:
        """Say what the scores are summed over, and which rows have none."""
        if paths := self.snapshots.paths:
            writer.note(
                f"Summed over {len(paths):,} checkpoint{'s' * (len(paths) > 1)} "
                f"({listing((path.name for path in paths), most=3)}). "
                "Losses and predictions are the model's own."
            )
        if inverses := list(filter(None, map(self.inverse, self.snapshots))):
            from gradscope.analysis.influence import inverse

            inverse.describe(writer, self.setup, inverses, self.method, bool(self._damping))
        describe.list_missing_weights(writer, self.engine, "norms", self._left_out)
        weights = self.engine.names.weights
        if names := [name for name in self._left_out if not weights[name].is_state]:
            writer.note(f"Frozen or without a gradient, so left out: {listing(names, 3)}.")
        if problem := describe.size_attributes(size)["note"]:
            writer.warn(
                f"Scores are {problem}." + " Those rows are not listed." * bool(size.bad_rows)
            )
        describe.note_method(writer, self.setup, self.program)
