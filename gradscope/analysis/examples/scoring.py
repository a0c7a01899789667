"""What `rank` and `influence` share: scores from weight gradients, and the best rows by them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.checkpoints import checkpoint_files, find_checkpoints
from gradscope.analysis.examples.snapshots import Snapshots
from gradscope.engine.request import Form, Request
from gradscope.errors import GradscopeError, listing
from gradscope.models.loading import copy_model, open_model
from gradscope.models.patterns import Patterns, choose_weights
from gradscope.run.job import Job
from gradscope.run.reducers import Reducer, Size
from gradscope.run.setup import Setup
from gradscope.store import Writer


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
    def __init__(
        self,
        setup: Setup,
        weights: Patterns,
        checkpoints: list[str] | None,
        form: Form | None,
        project: int | None = None,
    ) -> None:
        super().__init__(setup)
        self.snapshots = Snapshots(self.engine, checkpoints)
        self.predictions = setup.predictions
        self._left_out: dict[str, str] = {}
        if not (form or project):  # the loss alone
            self.program = setup.program(self.predictions.request)
            return
        chosen, self._left_out = choose_weights(
            self.engine.names, weights, setup.options["include_frozen"]
        )
        self.program = setup.program(Request(chosen, frozenset([form] if form else []), project))
        reasons = self.program.plan.remarks.no_gradient
        if len(reasons) == len(chosen):
            raise GradscopeError(
                f"none of the chosen weights has a gradient ({chosen[0]}: {reasons[chosen[0]]}).\n"
                "Choose others with --weights."
            )
        self._left_out |= reasons

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        return checkpoint_files([Path(path) for path in arguments["checkpoints"] or ()])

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
        describe.list_missing_weights(writer, self.engine, "norms", self._left_out)
        weights = self.engine.names.weights
        if names := [name for name in self._left_out if not weights[name].is_state]:
            writer.note(f"Frozen or without a gradient, so left out: {listing(names, 3)}.")
        if problem := describe.size_attributes(size)["note"]:
            writer.warn(
                f"Scores are {problem}." + " Those rows are not listed." * bool(size.bad_rows)
            )
        describe.note_method(writer, self.setup, self.program)
