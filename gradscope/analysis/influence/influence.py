"""`influence`: inner products of training and query gradients, plain or through the curvature."""

import os
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.influence.inner import inner_products
from gradscope.analysis.influence.queries import for_query, open_queries
from gradscope.analysis.influence.scoring import Scoring, Top
from gradscope.analysis.influence.snapshots import Memo
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import listing
from gradscope.base.messages import Message
from gradscope.base.options import (
    Patterns,
)
from gradscope.data import Batch
from gradscope.engine.request import Results
from gradscope.engine.trace.objectives import Loss
from gradscope.run.job import Step, as_arrays
from gradscope.run.passes import Arrays, Passes
from gradscope.run.reducers import Size, Totals
from gradscope.run.setup import Setup
from gradscope.store import Writer

_MOST_SCORES = 2**24  # in one step


class Influence(Scoring):
    command = "influence"
    cheaper = Message(
        "Choose fewer queries with {--query-slice=}, or fewer rows with {--slice=} or {--sample=}."
    )

    def __init__(
        self,
        setup: Setup,
        query: object,
        top: int,
        weights: Patterns,
        checkpoints: list[str] | None,
        project: int | None,
        method: str,
        damping: float | None,
        prepared: list[Arrays] | None = None,
        **choice: Any,
    ) -> None:
        choice = {name.removeprefix("query_"): value for name, value in choice.items()}
        self._queries = queries = open_queries(setup, query, choice)
        self._close = weakref.finalize(self, queries.close)
        super().__init__(
            setup,
            weights,
            checkpoints,
            None if project else "inner",
            project,
            method,
            damping,
            prepared,
        )
        self._top, self._project = top, project
        self.fingerprints["query"] = queries.fingerprint()
        self._memo: Memo[Results] = Memo()

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        labels = np.ravel(arguments["query_y"] or [])
        given = [arguments["query"], *(str(key).rpartition("=")[2] for key in labels)]
        files = [Path(path) for path in given if isinstance(path, str | os.PathLike)]
        return [*super().inputs(arguments), *files]

    @property
    def batch_size(self) -> int:
        return max(1, min(super().batch_size, _MOST_SCORES // len(self._queries)))

    def solves(self) -> int:
        return len(self._queries)

    def prepare(self, passes: Passes) -> list[Arrays]:
        states = super().prepare(passes)
        self._memo = Memo()  # it may hold gradients from before there was an inverse
        # A solution takes many passes, so each is found once, for all workers and all resumptions.
        for number, state in enumerate(states if self.method == "cg" else ()):
            with self.snapshots.at(number):
                solved = passes.kept(partial(self._solutions, number))
            state.pop(("factor",), None)
            state |= solved
        return states

    def _solutions(self, number: int) -> Arrays:
        size = super().batch_size
        starts = range(0, len(self._queries), size)
        parts = [self._query_gradients(number, n, n + size).per_example for n in starts]
        return {
            ("solved", name): np.concatenate([part[name] for part in parts]) for name in parts[0]
        }

    def nbytes(self) -> int:
        return len(self.setup.data) * (8 + (len(self._queries) + 1) * self.dtype.itemsize)

    def step(self, batch: Batch) -> Step:
        total = np.zeros((len(self._queries), len(batch)))
        size = super().batch_size
        with np.errstate(all="ignore"):  # non-finite rows are reported, not warned of
            for number in self.snapshots:
                with self.snapshots.at(number):
                    step, results = self.run(batch)
                    for start in range(0, len(total), size):
                        make = partial(self._query_gradients, number, start, start + size)
                        queries = self._memo.get((number, start), make)
                        total[start : start + size] += inner_products(queries, results)
            scores = total.astype(self.dtype)
        if self.snapshots.paths:
            step.rows["examples", "loss"] = self.predictions.losses(batch)
        step.rows["influence", "scores"] = scores.T
        finite = np.isfinite(scores)
        squares = describe.row_squares(np.where(finite, scores, 0).T)
        step.totals = {
            ("helps",): Top.of(self._top, scores, batch.index),
            ("hurts",): Top.of(self._top, -scores, batch.index),
            ("size",): Size.of(np.where(finite.any(axis=0), squares, np.nan), batch.index),
        }
        return step

    def _query_gradients(self, number: int, start: int, stop: int) -> Results:
        inverse = self.inverse(number)
        state = inverse.state if inverse else {}
        if solved := {
            key[1]: rows[start:stop] for key, rows in state.items() if key[0] == "solved"
        }:
            return Results(self._queries.index[start:stop], per_example=solved)
        # Queries of another length, or with no sample weights, get a program of their own.
        batch = self._queries.read(start, stop)
        results = as_arrays(self.engine.run(self.program.request, self.engine.feed(batch)))
        return inverse.times(results) if inverse else results

    def finish(self, writer: Writer, totals: Totals) -> None:
        queries = self._queries
        found = [
            {
                "helps": self._listed(totals["helps",].above(0, number), 1),
                "hurts": self._listed(totals["hurts",].above(0, number), -1),
            }
            for number in range(len(queries))
        ]
        records = [self.predictions.describe(queries, n) | one for n, one in enumerate(found)]
        writer.record("queries", records)
        writer.put(("queries", "index"), queries.index)
        if (names := queries.names(queries.index)) is not None:
            writer.put(("queries", "name"), names)
        listed = (entry["row"] for one in found for entry in one["helps"] + one["hurts"])
        keep_samples(writer, self.setup, map(self.position, listed))
        keep_samples(writer, self.setup, range(len(queries)), queries, "query_samples")
        self.remark(writer, totals["size",])
        self._remark_on_queries(writer, totals["helps",])
        self._close()

    def _listed(self, best: list[tuple[int, float]], sign: int) -> list[dict[str, Any]]:
        data, labelled = self.setup.data, self.predictions.labelled
        return [labelled(data, self.position(row)) | {"score": sign * score} for row, score in best]

    def _remark_on_queries(self, writer: Writer, helps: Top) -> None:
        queries, data = self._queries, self.setup.data
        for said, known, say in (
            (queries.notes, data.notes, writer.note),
            (queries.warnings, data.warnings, writer.warn),
        ):
            for text in said:
                if text not in known:
                    say("In the query: " + for_query(text))
        if len(bad := queries.index[np.isinf(helps.scores[:, 0])]):
            writer.warn(f"Every score is NaN or infinite for query {listing(bad)}.")
        if self._project:
            writer.warn(
                Message(
                    "The scores are approximate: gradients were projected to {:,} numbers. A "
                    "score's typical error is {:.1%} of the product of the two gradients' norms. "
                    "Leave out {--project=} for exact ones.",
                    self._project,
                    self._project ** (-0.5),
                )
            )
        if not isinstance(self.engine.objective, Loss):
            writer.warn(
                f"The scores compare gradients of {self.engine.objective.description}, not of the "
                "loss: read 'helps' as 'points the same way', and 'hurts' as the opposite."
            )
