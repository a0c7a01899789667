"""`aggregate`: one gradient for each weight, over all the rows."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gradscope.analysis import describe
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.data import Batch
from gradscope.engine.engine import clipping
from gradscope.engine.request import Form, Request
from gradscope.engine.trace.objectives import Loss
from gradscope.models.forward import Feed
from gradscope.run.job import BatchResult, Job
from gradscope.run.loop import Loop, data_rows, one_batch
from gradscope.run.reducers import Spread, Sum, TableSpread, Totals
from gradscope.run.setup import Setup
from gradscope.store import Writer

_COMPARED_ROWS = 64


class Aggregate(Job):
    command = "aggregate"

    def __init__(
        self, setup: Setup, weights: Patterns, reduction: str, stats: bool, clip: float | None
    ) -> None:
        super().__init__(setup)
        self.reduction, self.stats, self.clip = reduction, stats, clip
        self.weights = self.chosen_weights(weights)
        form: Form = "moments" if stats else "sum"
        self.program = setup.program(
            Request(self.weights, frozenset([form])),
            self.feed(setup.first()),
            by_batch=reduction == "batch" and not stats,
        )
        self.needs_batch = bool((found := setup.coupling(self.program)) and found.needs_batch)
        if found and found.size not in (None, len(setup.data)):
            raise GradscopeError(
                f"the model is written for batches of exactly {found.size} rows, and this one has "
                f"{len(setup.data):,}.\n"
                + Message("Choose that many, as with {--slice 0:{}}.", found.size)
            )

    def feed(self, batch: Batch) -> Feed:
        return clipping(super().feed(batch), self.clip)

    def nbytes(self) -> int:
        return super().nbytes() + self.weight_bytes() * (1 + self.stats)

    def step(self, batch: Batch) -> BatchResult:
        if self.needs_batch:
            return BatchResult({("examples", "index"): batch.index})
        out, results = self.run(batch)
        if results.clip is not None:
            out.totals["examples", "clipped"] = Sum(results.clip.sum())
        for name, total in results.sums.items():
            out.totals[name,] = Sum(total)
        for name, found in results.moments.items():
            parts = found.count, found.total, found.deviations
            out.totals[name,] = (
                Spread(*parts) if found.ids is None else TableSpread(found.ids, *parts)
            )
        return out

    def finish(self, writer: Writer, totals: Totals) -> None:
        engine, rows = self.engine, len(self.setup.data)
        penalty = engine.penalty(self.weights, self.setup.like())
        for key, reducer in totals.items():
            if isinstance(reducer, TableSpread):
                totals[key] = reducer.over(rows, engine.names.weights[key[0]].shape)
        if clipped := totals.pop(("examples", "clipped"), None):
            writer.record("clipped", {"norm": self.clip, "share": clipped.value / rows})
        if self.stats and rows > 1:
            writer.attribute("noise_scale", _noise_scale(totals.values(), rows))
        methods, reasons = self.program.methods, self.missing_weights
        for name, gradient in self._reduced(totals, penalty):
            attributes: dict[str, Any] = {}
            reasons.pop(name, None)
            # Each sum goes as its result comes, since either is as large as the model.
            if (moments := totals.pop((name,), None)) is None and not self.needs_batch:
                attributes["note"] = "from the weight penalty alone"
            elif self.stats:
                with np.errstate(all="ignore"):
                    noise = np.sqrt(moments.deviations.sum() / rows)
                    attributes["snr"] = float(np.linalg.norm(moments.total / rows) / noise)
                attributes["method"] = methods[name]
                variance = moments.deviations / rows
                describe.put_weight(writer, engine, ("variance", name), variance, note=None)
            describe.put_weight(writer, engine, ("aggregate", name), gradient, **attributes)
        for name, gradient in penalty.items():
            describe.put_weight(writer, engine, ("penalty", name), gradient, note=None)
        describe.list_missing_weights(writer, engine, "aggregate", reasons)
        if self.reduction != "batch":
            describe.note_method(writer, self.setup, self.program)
        self._compare_with_batch(writer)

    def _reduced(self, totals: Totals, penalty: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        rows = len(self.setup.data)
        if self.reduction == "batch":
            with one_batch(Message("{--reduction batch}"), rows):
                whole = self.engine.as_one_batch(self.weights, self.setup.whole())
            yield from whole.gradients.items()
            return
        for name in self.weights:
            parts = [np.asarray(penalty[name])] if name in penalty else []
            if reducer := totals.get((name,)):
                total = reducer.total if self.stats else reducer.value
                parts.append(total / rows if self.reduction == "mean" else total)
            if parts:
                yield name, sum(parts)

    def _compare_with_batch(self, writer: Writer) -> None:
        """Warn where Keras's loss for a batch is not the mean of its rows' losses."""
        engine, structure = self.engine, self.engine.structure
        if self.needs_batch:
            writer.note("The loss needs a batch, so the examples have no losses of their own.")
            return
        if not isinstance(engine.objective, Loss):
            return

        def losses(batch: Batch) -> tuple[int, float, float] | None:
            if len(batch) < 2 or batch.lengths:
                return None
            mean = self.run(batch)[1].loss.mean(dtype=np.float64)
            whole = engine.as_one_batch((), engine.feed(batch), penalty=False)
            return len(batch), mean, np.asarray(whole.loss).item()

        size = min(_COMPARED_ROWS, max(2, self.program.batch_size))
        if not (found := Loop().first(losses, data_rows(self.setup.data, stop=size))):
            return
        rows, mean, together = found
        random = structure.seeded or structure.unseeded
        tolerance = 0.5 if random else 1e-2 if structure.precision == 2 else 1e-4
        if abs(together - mean) > tolerance * max(abs(together), abs(mean)) + 1e-6:
            writer.warn(
                Message("{--reduction mean} and batch differ for this model: ")
                + f"on the first {rows} rows the mean loss is {mean:.5g}, and Keras's loss for "
                f"them as one batch is {together:.5g}. Masks, ignored classes, a summed loss or "
                "add_loss term, and losses such as Dice can do this. "
                + Message("Training follows {--reduction batch}.")
            )


def _noise_scale(moments: Collection[Spread], rows: int) -> float:
    """tr Σ / ‖mean‖² (McCandlish et al., 2018). Infinite where the mean is lost in the noise."""
    with np.errstate(all="ignore"):
        trace = sum(part.deviations.sum(dtype=float) for part in moments) / (rows - 1)
        signal = sum(np.square(part.total / rows, dtype=float).sum() for part in moments)
        return float(np.divide(trace, np.maximum(signal - trace / rows, 0)))
