"""EK-FAC's passes over the data, which sum over the columns of G's square root.

Their products are TensorFlow's, because NumPy's threads spin while they wait, and so take the cores
from the model. They stay on the host, which has room for the bases.
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.analysis.influence.bases import MOST_ENTRIES, SIDES, Covariance
from gradscope.analysis.influence.inner import RowGradients, forms
from gradscope.data import Batch
from gradscope.engine import graphs
from gradscope.engine.curvature.products import columns, width
from gradscope.engine.factors.terms import Outer, Scattered, Term, Windowed
from gradscope.engine.request import Request
from gradscope.models.failures import explained
from gradscope.models.forward import Feed
from gradscope.models.loading import load_weights_into
from gradscope.run.job import Arrays, BatchResult, Job
from gradscope.run.loop import Loop, feed_rows
from gradscope.run.reducers import Sum, Totals, merged
from gradscope.run.setup import Setup

_BLOCK = 2**21  # values of gradients that are formed at once


class Roots(Job):
    """Sums the factors' covariances or, given `bases`, the gradients' squares in those."""

    def __init__(
        self, setup: Setup, weights: tuple[str, ...], checkpoint: list[str], bases: Arrays | None
    ) -> None:
        super().__init__(setup)
        self._columns_loop = Loop()
        with tf.device("CPU"):
            self._bases = None if bases is None else {k: tf.constant(b) for k, b in bases.items()}
        for path in checkpoint:  # a worker has the model's own weights, and is made for this pass
            load_weights_into(self.engine.network.model, path)
        self._columns = columns(width(self.engine.objective, setup.like()))
        request = Request(weights, frozenset(["kronecker"]), "root")
        self.program = self.engine.program(request, self._feed(setup.first()))
        self._shared = self._shared_sides()

    @property
    def batch_size(self) -> int:
        return self.setup.options["batch_size"] or max(1, super().batch_size // self._columns)

    def step(self, batch: Batch) -> BatchResult:
        columns = feed_rows(self._feed(batch))  # even one row's may not fit at once
        return BatchResult(totals=self._columns_loop.fold(self._sums, columns, merged))

    def _shared_sides(self) -> dict[str, str]:
        """By weight, the factor that all of a row's columns share: as a rule, its input."""
        if self.engine.structure.unseeded:  # each column has draws of its own
            return {}
        row = self.program.plan.flat
        varying = graphs.downstream([row.inputs.column])

        def is_shared(term: Term, side: str) -> bool:
            if isinstance(term, Windowed):
                return (term.x if side == "left" else term.g).op not in varying
            return isinstance(term, Outer) and getattr(term, side).op not in varying

        return {
            name: side
            for name, gradient in row.outputs.gradients.items()
            for side in SIDES
            if all(is_shared(term, side) for term in gradient.terms)
        }

    def _sums(self, feed: Feed) -> Totals:
        found, column = forms(self.program(feed)), np.asarray(feed.column)
        with explained("EK-FAC's factors cannot be computed"), tf.device("CPU"):
            if self._bases is None:
                return self._covariances(found, np.flatnonzero(column == 0))
            # Where memory ran out, a row's columns may have been parted.
            count = self._columns if column[0] == len(feed) % self._columns == 0 else 1
            totals: Totals = {}
            for name, form in found.items():
                bases = [self._bases.get((side, name)) for side in SIDES]
                squares = _squares(form, bases, self._shared.get(name), count)
                totals["diagonal", name] = Sum(np.asarray(squares))
            return totals

    def _covariances(self, found: dict[str, RowGradients], firsts: np.ndarray) -> Totals:
        """A shared factor counts once for each row, since scale does not change eigenvectors."""
        return {
            (side, name): Covariance.of(
                tf.gather(factor, firsts) if side == self._shared.get(name) else factor
            )
            for name, form in found.items()
            for side, factor in _factors(form).items()
            if factor.shape[2] <= MOST_ENTRIES
        }

    def _feed(self, batch: Batch) -> Feed:
        rows, column = np.divmod(
            np.arange(len(batch) * self._columns, dtype=np.int32), self._columns
        )
        return replace(self.engine.feed(batch.take(rows)), column=tf.constant(column))


def _factors(form: RowGradients) -> dict[str, tf.Tensor]:
    """A lookup's left factor is one-hot, so its covariance is diagonal already."""
    if isinstance(form, Outer):
        return {"left": form.left, "right": form.right}
    return {"right": form.values} if isinstance(form, Scattered) else {}


def _squares(
    form: RowGradients, bases: list[tf.Tensor | None], shared: str | None, count: int
) -> tf.Tensor:
    """Of the gradients in the bases, summed. Each `count` of them have one `shared` factor."""
    if isinstance(form, Scattered):
        return replace(form, values=tf.square(_turned(form.values, bases[1]))).total()
    if not isinstance(form, Outer):
        return tf.reshape(tf.reduce_sum(tf.square(form), 0), [-1])
    positions, inputs, outputs = form.sizes
    # Both become (rows, columns or 1, positions, their side).
    left, right = (
        part[::count, None] if side == shared else tf.reshape(part, (-1, count, *part.shape[1:]))
        for side, part in _factors(form).items()
    )
    # Each side turns where it has fewer vectors: in its factor, or in the formed gradients.
    left_basis, right_basis = bases
    if left.shape[1] * positions <= count * outputs:
        left, left_basis = _turned(left, left_basis), None
    if right.shape[1] * positions <= count * inputs:
        right, right_basis = _turned(right, right_basis), None
    if positions == 1:
        left, right = tf.square(left[:, :, 0]), tf.square(right[:, :, 0])
        if shared:
            left, right = (tf.reduce_sum(part, 1, keepdims=True) for part in (left, right))
        return Outer(left, right).total()
    total, step = 0, max(1, _BLOCK // (count * inputs * outputs))
    for at in range(0, len(left), step):
        formed = tf.matmul(left[at : at + step], right[at : at + step], transpose_a=True)
        if left_basis is not None:
            formed = tf.matmul(left_basis, formed, transpose_a=True)
        total += tf.reduce_sum(tf.square(_turned(formed, right_basis)), (0, 1))
    return total


def _turned(values: tf.Tensor, basis: tf.Tensor | None) -> tf.Tensor:
    if basis is None:
        return values
    return tf.reshape(tf.reshape(values, (-1, len(basis))) @ basis, values.shape)
