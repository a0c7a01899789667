"""`rank`: the examples with the largest gradients, which are often mislabelled or unusual."""

import numpy as np

from gradscope.analysis.influence.scoring import Scoring
from gradscope.analysis.samples import keep_samples
from gradscope.base.options import Patterns
from gradscope.data import Batch
from gradscope.engine.request import Form, Results
from gradscope.run.job import Arrays, BatchResult
from gradscope.run.reducers import Size, Top, Totals
from gradscope.run.setup import Setup
from gradscope.store import Writer


class Rank(Scoring):
    command = "rank"

    def __init__(
        self,
        setup: Setup,
        by: str,
        top: int,
        weights: Patterns,
        checkpoints: list[str] | None,
        method: str,
        damping: float | None,
        prepared: list[Arrays] | None = None,
    ) -> None:
        form: Form | None = None if by == "loss" else "norms" if method == "dot" else "kronecker"
        super().__init__(setup, weights, checkpoints, form, None, method, damping, prepared)
        self._by, self._top = by.replace("-", "_"), top

    def step(self, batch: Batch) -> BatchResult:
        out, results = self.run(batch)
        squares = _squares(results)
        scores = {"norm": np.sqrt(squares), "self_influence": squares}
        scores = {"loss": results.loss} if self._by == "loss" else scores
        if self.snapshots.paths or self.solver:
            scores["self_influence"] = np.zeros(len(batch))
            for number in self.snapshots:
                with self.snapshots.at(number):
                    there = self.run(batch)[1] if self.snapshots.paths else results
                    inverse = self.inverse(number)
                    scores["self_influence"] += (
                        inverse.self_influence(there) if inverse else _squares(there)
                    )
        with np.errstate(over="ignore"):
            for name in dict.fromkeys([self._by, *scores]):
                out.rows["scores", name] = scores[name].astype(self.dtype)
        chosen = out.rows["scores", self._by]
        out.totals["top",] = Top.of(self._top, chosen[None], batch.index)
        out.totals["size",] = Size.of(np.square(chosen, dtype=np.float64), batch.index)
        return out

    def finish(self, writer: Writer, totals: Totals) -> None:
        data, best = self.setup.data, totals["top",].above(-np.inf)
        positions = [data.position(row) for row, _ in best]
        records = [
            {"row": row, "score": score} | self.predictions.describe(data, position)
            for (row, score), position in zip(best, positions, strict=True)
        ]
        writer.record("top", records)
        keep_samples(writer, self.setup, positions)
        self.remark(writer, totals["size",])


def _squares(results: Results) -> np.ndarray:
    return np.square(list(results.norms.values()), dtype=np.float64).sum(axis=0)
