"""Measuring the aggregate gradient on the same rows again and again, as the weights change."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradscope.analysis import describe
from gradscope.analysis.aggregate import Aggregate
from gradscope.analysis.chance import chance_loss
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.engine.graphs import Traced
from gradscope.run.loop import data_rows, one_batch
from gradscope.run.reducers import Totals, merged
from gradscope.run.result_file import add_remarks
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
        super().__init__(setup, weights, reduction, stats=False, clip=None)
        self._values = Traced(self._trace_values, None, rows=None)
        self.chance = chance_loss(setup)
        self._trial = setup.like()

    def read(self) -> Reading:
        data = self.setup.data
        totals: Totals = {}
        loss = 0.0
        with np.errstate(all="ignore"):
            for _, _, out in self.loop.steps(self.step, data_rows(data)):
                totals = merged(totals, out.totals)
                loss += np.sum(out.rows.get(("examples", "loss"), 0), dtype=np.float64)
            if self.needs_batch:
                with one_batch(Message("{--reduction batch}"), len(data)):
                    whole = self.engine.as_one_batch((), self.setup.whole(), penalty=False)
                loss = len(data) * np.asarray(whole.loss).item()
            reduced = self._reduced(totals, self.engine.penalty(self.weights, self._trial))
            gradients = {name: np.asarray(value, self.dtype) for name, value in reduced}
        values = {name: np.array(value) for name, value in self._values(None).items()}
        weights = {name: values[name] for name in gradients}
        return Reading(loss / len(data), gradients, weights, self.chance)

    def describe(self, writer: Writer, measured: Container[str]) -> None:
        """Say what a history cannot: the rows, the remarks, and why weights are not `measured`."""
        writer.put(("examples", "index"), self.setup.data.index)
        if (names := self.setup.data.names(self.setup.data.index)) is not None:
            writer.put(("examples", "name"), names)
        add_remarks(writer, self.setup)
        for name, reason in self.missing_weights.items():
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
