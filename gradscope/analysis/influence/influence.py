"""`influence`: inner products of training and query gradients, plain or through the curvature."""

import weakref
from functools import partial
from typing import Any

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.influence.factors import FactorsFile
from gradscope.analysis.influence.inner import inner_products
from gradscope.analysis.influence.origin import Origin
from gradscope.analysis.influence.queries import for_query, open_queries
from gradscope.analysis.influence.scoring import Scoring
from gradscope.analysis.influence.snapshots import Memo
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import listing
from gradscope.base.messages import Message
from gradscope.base.options import File, Patterns
from gradscope.data import Batch
from gradscope.engine.request import Form, Results
from gradscope.engine.trace.objectives import Loss
from gradscope.run.job import Arrays, BatchResult, Passes
from gradscope.run.loop import Loop, Rows
from gradscope.run.programs import as_arrays
from gradscope.run.reducers import Size, Top, Totals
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
        factors: File | None,
        prepared: list[Arrays] | None = None,
        **choice: Any,
    ) -> None:
        choice = {name.removeprefix("query_"): value for name, value in choice.items()}
        self._queries = queries = open_queries(setup, query, choice)
        self._close = weakref.finalize(self, queries.close)
        form: Form | None = None if project else "inner"
        super().__init__(setup, weights, checkpoints, form, project, method, damping, prepared)
        self._top, self._project = top, project
        self._file = None if factors is None else FactorsFile(factors)
        self._was_read = self._was_written = False
        self.fingerprints["query"] = queries.fingerprint()
        self._memo: Memo[Results] = Memo()
        self._query_loop, self._query_rows = Loop(super().batch_size), Rows(len(queries), slice)

    @property
    def batch_size(self) -> int:
        return max(1, min(super().batch_size, _MOST_SCORES // len(self._queries)))

    def solves(self) -> int:
        return len(self._queries)

    def fit(self, passes: Passes, known: list[Arrays] | None = None) -> list[Arrays]:
        if not self._file:
            return super().fit(passes, known)
        known = self._file.read(origin := Origin.of(self))
        factors = super().fit(passes, known)
        self._was_read = bool(known)
        self._was_written = not known and self._file.write(origin, factors)
        return factors

    def prepare(self, passes: Passes) -> list[Arrays]:
        states = super().prepare(passes)
        self._memo = Memo()  # it may hold gradients from before there was an inverse
        # A solution takes many passes, so each is found once, for all workers and all resumptions.
        for number in self.snapshots:
            if (inverse := self.inverse(number)) and inverse.is_slow:
                with self.snapshots.at(number):
                    inverse.keep(passes, partial(self._solutions, number))
        return states

    def _solutions(self, number: int) -> dict[str, np.ndarray]:
        parts = self._query_loop.each(partial(self._query_gradients, number), self._query_rows)
        names = parts[0].per_example
        return {name: np.concatenate([part.per_example[name] for part in parts]) for name in names}

    def nbytes(self) -> int:
        return len(self.setup.data) * (8 + (len(self._queries) + 1) * self.dtype.itemsize)

    def step(self, batch: Batch) -> BatchResult:
        total = np.zeros((len(self._queries), len(batch)))
        with np.errstate(all="ignore"):  # non-finite rows are reported, not warned of
            for number in self.snapshots:
                with self.snapshots.at(number):
                    out, results = self.run(batch)
                    products = partial(self._products, number, results)
                    total += np.concatenate(self._query_loop.each(products, self._query_rows))
            scores = total.astype(self.dtype)
        if self.snapshots.paths:
            out.rows["examples", "loss"] = self.predictions.losses(batch)
        out.rows["influence", "scores"] = scores.T
        finite = np.isfinite(scores)
        squares = describe.row_squares(np.where(finite, scores, 0).T)
        out.totals = {
            ("helps",): Top.of(self._top, scores, batch.index),
            ("hurts",): Top.of(self._top, -scores, batch.index),
            ("size",): Size.of(np.where(finite.any(axis=0), squares, np.nan), batch.index),
        }
        return out

    def _products(self, number: int, results: Results, queries: slice) -> np.ndarray:
        make = partial(self._query_gradients, number, queries)
        return inner_products(self._memo.get((number, queries.start, queries.stop), make), results)

    def _query_gradients(self, number: int, queries: slice) -> Results:
        inverse = self.inverse(number)
        if inverse and (solved := inverse.kept(queries)):
            return Results(self._queries.index[queries], per_example=solved)
        # Queries of another length, or with no sample weights, get a program of their own.
        batch = self._queries.read(queries.start, queries.stop)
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
        if queries.split:
            writer.attribute("query_split", queries.split)
        writer.put(("queries", "index"), queries.index)
        if (names := queries.names(queries.index)) is not None:
            writer.put(("queries", "name"), names)
        listed = (entry["row"] for one in found for entry in one["helps"] + one["hurts"])
        keep_samples(writer, self.setup, map(self.setup.data.position, listed))
        keep_samples(writer, self.setup, range(len(queries)), queries, "query_samples")
        self.remark(writer, totals["size",])
        self._remark_on_queries(writer, totals["helps",])
        self._remark_on_factors(writer)
        self._close()

    def _listed(self, best: list[tuple[int, float]], sign: int) -> list[dict[str, Any]]:
        data, labelled = self.setup.data, self.predictions.labelled
        return [labelled(data, data.position(row)) | {"score": sign * score} for row, score in best]

    def _remark_on_factors(self, writer: Writer) -> None:
        if not self._file:
            return
        path = self._file.path
        if self._was_read or self._was_written:
            done = "read from" if self._was_read else "written to"
            writer.note(f"EK-FAC's factors were {done} {path}.")
        else:
            writer.warn(f"EK-FAC's factors were not written, as {path} appeared during the run.")

    def _remark_on_queries(self, writer: Writer, helps: Top) -> None:
        queries, data = self._queries, self.setup.data
        where = "In the query: "
        writer.note(*(where + for_query(t) for t in queries.notes if t not in data.notes))
        writer.warn(*(where + for_query(t) for t in queries.warnings if t not in data.warnings))
        if len(bad := queries.index[np.isinf(helps.scores[:, 0])]):
            writer.warn(f"Every score is NaN or infinite for query {listing(bad)}.")
        if self._project:
            writer.warn(
                f"The scores are approximate: gradients were projected to {self._project:,} "
                f"numbers. A score's typical error is {self._project**-0.5:.1%} of the product of "
                "the two gradients' norms. " + Message("Leave out {--project=} for exact ones.")
            )
        if not isinstance(self.engine.objective, Loss):
            writer.warn(
                f"The scores compare gradients of {self.engine.objective.description}, not of the "
                "loss: read 'helps' as 'points the same way', and 'hurts' as the opposite."
            )
