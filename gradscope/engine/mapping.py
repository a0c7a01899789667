"""A function of one row, run on many: vectorised where its operations allow, or else in a loop."""

from collections.abc import Callable
from typing import Generic

import tensorflow as tf

from gradscope.engine.graphs import Out, Traced
from gradscope.engine.structure import Structure
from gradscope.engine.vectorize import NotVectorizable, looped, vectorized
from gradscope.models.failures import cause, explained
from gradscope.models.forward import Feed


class Mapped(Generic[Out]):
    """`finish` takes the results of all the rows. `place` names an operation's layer."""

    def __init__(
        self,
        row: Traced[Feed, Out],
        structure: Structure,
        finish: Callable[[Out], Out],
        place: Callable[[tf.Operation], str | None] = lambda _: None,
    ) -> None:
        self._row, self._finish = row, finish
        self.why_loop = "the model assigns to its variables" if structure.written else None
        self.why_loop = "the rows differ in length" if row.inputs.lengths else self.why_loop
        try:
            self.traced = self._trace(looped if self.why_loop else vectorized)
        except NotVectorizable as error:
            self.why_loop = f"{place(error.op) or 'the model'} has {error.what}"
            self.traced = self._trace(looped)

    def __call__(self, feed: Feed) -> Out:
        try:
            return self.traced(feed)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if self.why_loop:
                raise
            # Either the data is at fault, and the loop fails too, or a kernel has a limit.
            loop = self._trace(looped)
            results = loop(feed)
            self.traced = loop
            self.why_loop = f"TensorFlow refused the rows together ({cause(error)})"
            return results

    def _trace(self, over_rows: Callable[[Traced[Feed, Out], Feed], Out]) -> Traced[Feed, Out]:
        with explained("the gradient cannot be computed", unless=NotVectorizable):
            row = self._row
            return Traced(lambda feed: self._finish(over_rows(row, feed)), row.inputs, rows=None)
