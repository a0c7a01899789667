"""Measuring the aggregate gradient on the same rows again and again, as the weights change."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradscope.analysis import describe
from gradscope.analysis.aggregate import Aggregate
from gradscope.analysis.chance import chance_loss
from gradscope.base.options import Patterns
from gradscope.engine.graphs import Traced
from gradscope.run.reducers import Totals, merged
from gradscope.run.setup import Setup
from gradscope.store import Writer

Arrays = dict[str, np.ndarray]  # by weight


@dataclass(frozen=True)
class Reading:
    """The model at one moment. Only weights that have a gradient appear."""

    loss: float
    gradients: Arrays
    weights: Arrays
    chance: float | None


class Probe(Aggregate):
    """Traced once: every reading is of the model's current weights."""

    def __init__(self, setup: Setup, weights: Patterns, reduction: str) -> None:
        super().__init__(setup, weights, reduction, stats=False)
        self._values = Traced(self._trace_values, None, rows=None)
        self.chance = chance_loss(setup)
        self._trial = self.engine.feed(setup.first())

    def read(self) -> Reading:
        data, progress = self.setup.data, self.setup.progress
        totals: Totals = {}
        loss = 0.0
        with np.errstate(all="ignore"):
            for start in range(0, len(data), self.batch_size):
                batch = data.read(start, start + self.batch_size)
                step = self.step_within_memory(batch)
                totals = merged(totals, step.totals)
                loss += np.sum(step.rows.get(("examples", "loss"), 0), dtype=np.float64)
                if progress:
                    progress.advance(len(batch))
            if self.needs_batch:
                feed = self.engine.feed(self.setup.first(len(data)))
                whole = self.engine.as_one_batch((), feed, penalty=False)
                loss = len(data) * np.asarray(whole.loss).item()
            reduced = self._reduced(totals, self.engine.penalty(self.weights, self._trial))
            gradients = {name: np.asarray(value, self.dtype) for name, value in reduced.items()}
        values = {name: np.array(value) for name, value in self._values(None).items()}
        weights = {name: values[name] for name in gradients}
        return Reading(loss / len(data), gradients, weights, self.chance)

    def describe(self, writer: Writer, measured: Container[str]) -> None:
        """Say what a history cannot: the rows, the remarks, and why weights are not `measured`."""
        writer.put(("examples", "index"), self.setup.data.index)
        if (names := self.setup.data.names(self.setup.data.index)) is not None:
            writer.put(("examples", "name"), names)
        self.setup.add_remarks(writer)
        for name, reason in (self.left_out | self.program.plan.remarks.no_gradient).items():
            if name not in measured:
                attributes = describe.weight_attributes(self.engine, name)
                writer.describe(("history", "norm", name), **attributes)
                writer.missing(("history", "norm", name), reason)
        if self.reduction != "batch":
            describe.note_method(writer, self.setup, self.program)
            self._compare_with_batch(writer)

    def _trace_values(self, _: None) -> dict[str, tf.Tensor]:
        """All the weights in one call: reading each eagerly would be slower."""
        variables = {name: self.engine.names.weights[name].variable for name in self.weights}
        dtype = self.engine.network.dtype
        return {name: tf.cast(value.read_value(), dtype) for name, value in variables.items()}
