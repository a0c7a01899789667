"""A function of one row, run on many: vectorised where its operations allow, or else in a loop.

Vectorising and optimising a large graph takes seconds, which a few rows would not repay. Those go
through the graph of one row as it is.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias

import numpy as np
import tensorflow as tf

from gradscope.engine.graphs import Out, Traced, map_tensors, rows_of, tensors_in
from gradscope.engine.rows.batching import NotVectorizable
from gradscope.engine.rows.vectorize import looped, singly, vectorized
from gradscope.engine.trace.structure import Structure
from gradscope.models.failures import cause, explained
from gradscope.models.forward import Feed

FEW_ROWS = 64
LARGE_GRAPH = 1000  # operations

# Takes the rows and the numbers of some. Gives the results, and those rows' before `finish`.
Showing: TypeAlias = Traced[tuple[Feed, tf.Tensor], tuple[Out, list[tf.Tensor]]]


class Mapped(Generic[Out]):
    """`finish` takes the results of all the rows. `place` names an operation's layer.

    The first batch's first and last rows are compared with the graph of one row. If they differ, or
    if a kernel refuses the extra axis, the loop takes over.
    """

    def __init__(
        self,
        row: Traced[Feed, Out],
        structure: Structure,
        finish: Callable[[Out], Out],
        place: Callable[[tf.Operation], str | None] = lambda _: None,
    ) -> None:
        self._row, self._structure, self._finish, self._place = row, structure, finish, place
        self._rows_tried = 0  # together, up to 2
        with tf.init_scope():
            self._no_rows = tf.zeros(0, tf.int32)
        self.why_loop = "the model assigns to its variables" if structure.written else None
        self.why_loop = "the rows differ in length" if row.inputs.lengths else self.why_loop
        # How many more rows may go singly. A first row is often run twice, so it is twice FEW_ROWS.
        self._spare = 2 * FEW_ROWS
        if row.graph.version < LARGE_GRAPH:
            self.build()

    @property
    def is_built(self) -> bool:
        return self._spare < 0

    def build(self) -> None:
        """Get ready for many rows."""
        if not self.is_built:
            try:
                self._traced = self._trace(looped if self.why_loop else vectorized)
            except NotVectorizable as error:
                self.why_loop = f"{self._place(error.op) or 'the model'} has {error.what}"
                self._traced = self._trace(looped)
            self._spare = -1

    @property
    def is_settled(self) -> bool:
        return bool(self.why_loop) or self._rows_tried == 2

    def __call__(self, feed: Feed) -> Out:
        if tf.executing_eagerly() and 0 < len(feed) <= min(FEW_ROWS, self._spare):
            self._spare -= len(feed)
            return self._finish(singly(self._row, feed))
        self.build()
        if tf.executing_eagerly() and not self.why_loop:
            try:
                return self._tried(self._traced, feed)
            except _Doubt as doubt:
                loop = self._trace(looped)
                results, _ = loop((feed, self._no_rows))  # fails too, if the data is at fault
                self._traced, self.why_loop = loop, str(doubt)
                return results
        if not self.is_settled:  # the caller's graph cannot change its course once it runs
            try:
                with tf.init_scope():
                    self._tried(self._traced.unoptimised, made_up(feed))
            except _Doubt as doubt:
                self._traced, self.why_loop = self._trace(looped), f"on made-up rows, {doubt}"
        return self._traced((feed, self._no_rows))[0]

    def _tried(
        self, run: Callable[[tuple[Feed, tf.Tensor]], tuple[Out, list[tf.Tensor]]], feed: Feed
    ) -> Out:
        together = min(len(feed), 2)
        compare = together > self._rows_tried and not self._structure.unseeded
        chosen = sorted({0, len(feed) - 1}) if compare else []
        try:
            results, shown = run((feed, tf.constant(chosen) if chosen else self._no_rows))
            for place, row in enumerate(chosen):
                with tf.init_scope():  # out of sight of the caller's tape
                    want = tensors_in(self._row.unoptimised(rows_of(feed, row, row + 1)))
                got = [np.asarray(tensor)[place] for tensor in shown]
                if not agree(got, want, halves=self._structure.precision == 2):
                    raise _Doubt("a row gave other numbers in a batch than alone")
        except tf.errors.ResourceExhaustedError:
            raise  # a smaller batch is the remedy
        except tf.errors.OpError as error:
            raise _Doubt(f"TensorFlow refused the rows together ({cause(error)})") from error
        self._rows_tried = max(self._rows_tried, together)
        return results

    def _trace(self, over_rows: Callable[[Traced[Feed, Out], Feed], Out]) -> Showing[Out]:
        def run(given: tuple[Feed, tf.Tensor]) -> tuple[Out, list[tf.Tensor]]:
            rows, axis = over_rows(self._row, given[0]), tf.constant(0)
            shown = tensors_in(rows) if over_rows is vectorized else []
            shown = [tf.raw_ops.GatherV2(params=t, indices=given[1], axis=axis) for t in shown]
            return self._finish(rows), shown

        with explained("the gradient cannot be computed", unless=NotVectorizable):
            return Traced(run, (self._row.inputs, self._no_rows), rows=None, ours=True)


class _Doubt(Exception):
    """Why the vectorised graph must not be used."""


def agree(got: Sequence[np.ndarray], want: Sequence[tf.Tensor], halves: bool) -> bool:
    """Whether rounding explains the difference. It may flip a ReLU, so the bounds are wide."""
    relative, noise = (0.25, 1e-2) if halves else (1e-2, 1e-5)
    gaps, sizes, largest = [], [], 0.1
    with np.errstate(all="ignore"):
        for a, tensor in zip(got, want, strict=True):
            b = np.asarray(tensor, np.float64 if tensor.dtype.size > 4 else np.float32)[0]
            gaps.append(np.abs(a - b).sum(dtype=float) / max(b.size, 1))
            sizes.append(np.abs(b).sum(dtype=float) / max(b.size, 1))
            largest = max(largest, sizes[-1]) if tensor.dtype.is_floating else largest
    if not np.isfinite(sizes).all():
        return True  # kernels differ in how far they carry a NaN
    # A gradient that is zero on paper holds nothing but the rounding of larger tensors.
    return bool(np.all(np.array(gaps) <= relative * np.array(sizes) + noise * largest))


def made_up(like: Feed) -> Feed:
    """Two rows that differ, with values that nearly every model and loss accepts."""
    random = np.random.default_rng(0)

    def rows(tensor: tf.Tensor) -> tf.Tensor:
        values = random.random((2, *tensor.shape[1:]))
        if tensor.dtype == tf.string:
            return tf.constant(np.where(values < 0.5, "0", "1"))
        return tf.cast(values if tensor.dtype.is_floating else values.round(), tensor.dtype)

    return map_tensors(rows, like)
