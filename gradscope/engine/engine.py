"""The engine: a model, an objective and rows of one shape, with a program for each request."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from gradscope.base.spec import Batch
from gradscope.engine.graphs import Traced, map_tensors, outermost, rows_of
from gradscope.engine.program import Program
from gradscope.engine.request import Request, Results
from gradscope.engine.trace.batch import BatchGradients, trace_batch, trace_penalty
from gradscope.engine.trace.classes import ClassScore
from gradscope.engine.trace.objectives import Loss, Objective, StepLoss
from gradscope.engine.trace.outputs import LayerSum, OutputSum, OwnFunction
from gradscope.engine.trace.plan import Plan, make_plan
from gradscope.engine.trace.structure import Structure
from gradscope.models.failures import explained
from gradscope.models.forward import Feed
from gradscope.models.network import Example, Network, Settings


class Engine:
    """Reads the model's variables at every call, so it follows training without tracing again."""

    def __init__(self, model: keras.Model, example: Example, settings: Settings) -> None:
        self.network = Network(model, example, settings)
        self.names = self.network.names
        self.structure = Structure(self.network)
        self.objective = _objective(self.structure)
        self.signature = self.objective.signature()
        self.direction: dict[str, tf.Variable] = {}  # that curvature is multiplied by
        self._plans: dict[Hashable, Plan] = {}
        self._programs: dict[Hashable, Program] = {}
        self._batch_graphs: dict[Hashable, Traced[Feed, BatchGradients]] = {}

    def feed(self, batch: Batch) -> Feed:
        pairs = zip(batch.y, batch.sample_weight, strict=True)
        weights = tuple(None if y is None else weight for y, weight in pairs)
        index = batch.index.astype(np.int64, copy=False)
        feed = Feed(index, tuple(batch.x), batch.y, weights, lengths=batch.lengths)
        return map_tensors(tf.constant, feed)

    def program(self, request: Request, like: Feed) -> Program:
        layout = _layout(like)
        if (request, layout) not in self._programs:
            key = replace(request, forms=frozenset(), project=None), layout
            if key not in self._plans:
                with explained("the gradient cannot be computed"):
                    self._plans[key] = make_plan(self.objective, request, like, self.direction)
            self._programs[request, layout] = Program(self.objective, self._plans[key], request)
        return self._programs[request, layout]

    def aim(self, direction: Mapping[str, np.ndarray]) -> None:
        for name, values in direction.items():
            if name not in self.direction:
                make = partial(tf.Variable, values, False, dtype=self.network.dtype)
                self.direction[name] = outermost(make)
            self.direction[name].assign(values)

    def run(self, request: Request, feed: Feed) -> Results:
        return self.program(request, feed)(feed)

    def penalty(
        self, weights: tuple[str, ...], feed: Feed, curved: bool = False
    ) -> dict[str, tf.Tensor]:
        """The penalty's gradient, or its Hessian times the direction, where a weight has one."""
        if not isinstance(self.objective, Loss) or not self.structure.has_penalty:
            return {}
        key = (weights, _layout(feed), curved)
        with explained("the weight penalty cannot be computed"), self.structure.guarded():
            if key not in self._batch_graphs:
                self._batch_graphs[key] = trace_penalty(
                    self.objective, weights, feed, self.direction if curved else None
                )
            return self._batch_graphs[key](rows_of(feed, 0, 1)).gradients

    def as_one_batch(
        self, weights: Sequence[str], feed: Feed, penalty: bool = True, as_rows: bool = False
    ) -> BatchGradients:
        """The loss and its gradients as a training step computes them.

        `as_rows` leaves out what no row has alone: the penalty, and a batch's statistics.
        """
        key = (tuple(weights), _layout(feed), penalty, as_rows, feed.index.shape[0])
        with explained("the model failed with the rows as one batch"), self.structure.guarded():
            if key not in self._batch_graphs:
                self._batch_graphs[key] = trace_batch(
                    self.objective, weights, feed, penalty and not as_rows, not as_rows
                )
            return self._batch_graphs[key](feed)


def _objective(structure: Structure) -> Objective:
    of = structure.network.settings.of
    if of.function:
        return OwnFunction(structure, of.function)
    if of.is_loss:
        return Loss(structure) if of == "loss" else StepLoss(structure)
    return {"class": ClassScore, "layer": LayerSum, "output": OutputSum}[of.kind](structure)


def _layout(feed: Feed) -> str:
    return repr(map_tensors(lambda tensor: (tensor.dtype, tuple(tensor.shape)[1:]), feed))


def clipping(feed: Feed, clip: float | tf.Tensor | None) -> Feed:
    if clip is None:
        return feed
    if tf.executing_eagerly():
        return replace(feed, clip=tf.constant(np.full(len(feed), clip, float)))
    most = tf.cast(tf.convert_to_tensor(clip, dtype_hint=tf.float64), tf.float64)
    return replace(feed, clip=tf.fill(tf.shape(feed.index), most))
