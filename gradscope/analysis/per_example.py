"""`per-example`: each row's gradient for each weight."""

import math

import numpy as np

from gradscope.analysis import describe
from gradscope.base.messages import Message
from gradscope.base.options import Patterns, Store
from gradscope.data import Batch
from gradscope.engine.request import Request, Results
from gradscope.run.job import BatchResult, Job
from gradscope.run.reducers import Joined, Size, Totals
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer

_PERCENTS, _MOST_SORTED = (10, 25, 50, 75, 90, 99), 100_000


class PerExample(Job):
    command = "per-example"
    cheaper = Message(
        "Smaller: {--store compact} (lossless), {--store norms}, {--project 1024}, {--weights "
        "last}, or fewer rows with {--slice=} or {--sample=}."
    )

    def __init__(self, setup: Setup, weights: Patterns, store: Store, project: int | None) -> None:
        super().__init__(setup)
        self.weights = self.chosen_weights(weights)
        self.group = "norms" if store == "norms" else "per_example"
        self.program = setup.program(
            Request(self.weights, frozenset([store, "norms"]), project=project)
        )

    def step(self, batch: Batch) -> BatchResult:
        out, results = self.run(batch)
        total = np.zeros(len(batch))
        for name, norms in results.norms.items():
            squares = np.square(norms, dtype=np.float64)
            out.totals[name,] = Size.of(squares, batch.index)
            total += squares
        out.rows["examples", "grad_norm"] = np.sqrt(total).astype(self.dtype)
        stride = math.ceil(len(self.setup.data) / _MOST_SORTED)
        kept = np.searchsorted(self.setup.data.index, batch.index) % stride == 0
        out.totals["examples", "grad_norm"] = Joined(np.sqrt(total[kept & np.isfinite(total)]))
        out.rows |= _paths(results, self.weights)
        return out

    def finish(self, writer: Writer, totals: Totals) -> None:
        engine, methods = self.engine, self.program.methods
        if len(norms := totals["examples", "grad_norm"].values) > 1:
            writer.record("norm_percentiles", {str(n): np.percentile(norms, n) for n in _PERCENTS})
        for key in self.first_step.rows:
            if key[0] in ("per_example", "compact", "norms"):
                name = key[1]
                writer.describe(
                    key[:2],
                    method=methods[name],
                    **describe.weight_attributes(engine, name),
                    **describe.size_attributes(totals[name,]),
                )
        for name, gradient in engine.penalty(self.weights, self.setup.like()).items():
            describe.put_weight(writer, engine, ("penalty", name), gradient, note=None)
            writer.note("The weight penalty belongs to no example: its gradient is under penalty/.")
        describe.list_missing_weights(writer, engine, self.group, self.missing_weights)
        describe.note_method(writer, self.setup, self.program)


def _paths(results: Results, weights: tuple[str, ...]) -> dict[Key, np.ndarray]:
    found: dict[Key, np.ndarray] = {}
    for name in weights:
        if name in results.factors:
            for part, values in vars(results.factors[name]).items():
                if isinstance(values, np.ndarray):
                    found["compact", name, part] = values
        if name in results.per_example:
            found["per_example", name] = results.per_example[name]
        if name in results.norms:
            found["norms", name] = results.norms[name]
    if results.projected is not None:
        found["projected",] = results.projected
    return found
