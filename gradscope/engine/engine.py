"""The engine: a model, an objective and rows of one shape, with a program for each request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.data import Batch, Input, Signature, Source, synthetic
from gradscope.engine import whole
from gradscope.engine.failures import explained
from gradscope.engine.graphs import Tensors, Traced, take
from gradscope.engine.objectives import Loss, NoLoss, make_objective
from gradscope.engine.program import Program
from gradscope.engine.reasons import FROZEN
from gradscope.engine.request import Request
from gradscope.engine.subject import Settings, Subject
from gradscope.engine.survey import Survey
from gradscope.errors import GradscopeError
from gradscope.models import ports
from gradscope.models.dialect import is_a
from gradscope.models.loading import Opened
from gradscope.models.patterns import Patterns, choose_weights
from gradscope.store import Key


class Engine:
    """Reads the model's variables at every call, so it follows training without tracing again."""

    def __init__(self, model: Any, example: Any, settings: Settings) -> None:
        self.subject = Subject(model, example, settings)
        self.names = self.subject.names
        self.survey = Survey(self.subject)
        self.objective = make_objective(self.survey)
        self.signature = self.objective.signature()
        self._programs: dict[Any, Program] = {}
        self._batches: dict[Any, Traced] = {}
        self._penalties: dict[Any, Traced | None] = {}

    def weights(
        self, patterns: Patterns, include_frozen: bool
    ) -> tuple[tuple[str, ...], dict[str, str]]:
        """The weights to differentiate, and the reason for each other one that matches."""
        chosen, left_out = [], {}
        for weight in choose_weights(self.names, patterns, include_frozen):
            if not weight.variable.dtype.is_floating:
                left_out[weight.name] = f"it holds {weight.variable.dtype.name} values"
            elif weight.trainable or (include_frozen and not weight.is_state):
                chosen.append(weight.name)
            else:
                left_out[weight.name] = "a statistic, never trained" if weight.is_state else FROZEN
        if not chosen:
            raise GradscopeError(
                "none of the chosen weights is trainable.\nAdd --include-frozen for frozen ones."
                if left_out
                else "the model has no weights.\nFor its input's gradient, use: gradscope input"
            )
        return tuple(chosen), left_out

    def feed(self, batch: Batch, changes: Mapping[Key, Any] | None = None) -> Tensors:
        """A batch as tensors. `changes` holds ("point", input) and ("classes",) arrays."""
        feed: Tensors = {("index",): batch.index.astype(np.int64, copy=False)}
        for port, x in zip(self.signature.inputs, batch.x, strict=True):
            feed["x", port.name] = x
        for output, y, weight in zip(
            self.signature.outputs, batch.y, batch.sample_weight, strict=True
        ):
            if y is not None:
                feed["y", output.name] = y
                if weight is not None:
                    feed["w", output.name] = weight
        for key, value in (changes or {}).items():
            if key[0] == "point" and ("x", key[1]) in feed and not self.survey.stand_ins(key[1]):
                key, value = ("x", key[1]), _as_dtype(np.asarray(value), feed["x", key[1]].dtype)
            feed[key] = value
        return {key: tf.constant(value) for key, value in feed.items()}

    def program(self, request: Request, feed: Tensors) -> Program:
        key = (request, *_layout(feed))
        if key not in self._programs:
            self._programs[key] = Program(self.objective, request, take(feed, [0]))
        return self._programs[key]

    def run(
        self, request: Request, batch: Batch, changes: Mapping[Key, Any] | None = None
    ) -> Tensors:
        feed = self.feed(batch, changes)
        program = self.program(request, feed)
        if not program.methods:
            program.verify(feed)
        return program(feed)

    def penalty(self, weights: Sequence[str], feed: Tensors) -> dict[str, Any]:
        """The penalty's gradient, for each of the weights that has one."""
        key = (tuple(weights), *_layout(feed))
        if key not in self._penalties:
            self._penalties[key] = whole.penalty_program(self.objective, weights, feed)
        traced = self._penalties[key]
        with self.survey.restored():
            results = traced(take(feed, [0])) if traced else {}
        return {key[1]: value for key, value in results.items() if key[0] == "penalty"}

    def as_one_batch(self, weights: Sequence[str], feed: Tensors, penalty: bool = True) -> Tensors:
        """The loss and its gradients as a training step computes them: see `batch_program`."""
        key = (tuple(weights), penalty, len(feed["index",]), *_layout(feed))
        with explained("the model failed with the rows as one batch"), self.survey.restored():
            if key not in self._batches:
                self._batches[key] = whole.batch_program(self.objective, weights, feed, penalty)
            return self._batches[key](feed)

    def notes(self) -> list[str]:
        found = list(self.objective.notes)
        if self.survey.has_penalty and not isinstance(self.objective, Loss):
            found.append("The weight penalty belongs to the loss, so it is left out.")
        layers = self.names.layers.values()
        if self.subject.settings.training and any(is_a(x, "BatchNormalization") for x in layers):
            found.append(
                "BatchNormalization uses its moving statistics, because a batch's would mix rows. "
                "Only `aggregate --reduction batch` uses a batch's."
            )
        return found

    def warnings(self) -> list[str]:
        return self.survey.warnings() + self.objective.warnings


def engine_for(opened: Opened, source: Source | None, settings: Settings) -> Engine:
    """Finish loading the model on the source's first rows, and study it on their shapes."""
    declared = ports.declared_inputs(opened.model)
    example = None if source is None else source.example(declared)
    packed = (
        example if not (declared and example) else ports.pack_inputs(opened.model, None, example)
    )
    opened.finish(packed)
    now = ports.declared_inputs(opened.model)
    if source is None:
        example = _stand_in(now or ports.built_inputs(opened.model))
    elif now != declared:
        example = source.example(now)
    try:
        return Engine(opened.model, example, replace(settings, loss_problem=opened.loss_problem))
    except NoLoss as error:
        error.args = (error.message(_labels(source, error)),)
        raise


def _stand_in(inputs: tuple[Input, ...] | None) -> tuple[Any, ...]:
    if inputs is None:
        raise GradscopeError(
            "this model does not declare the shape of its input.\nGive it some data to run on."
        )
    return synthetic(Signature(inputs, (), "unused"), 1).read(0, 1).x


def _labels(source: Source | None, error: NoLoss) -> np.ndarray | None:
    """Some labels, if there are any, to tell which loss would fit."""
    if source is None:
        return None
    try:
        output = replace(error.output, loss="other")
        labels = source.bind(Signature(error.inputs, (output,), "optional")).read(0, 256).y[0]
    except GradscopeError:
        return None
    return None if labels is None or labels.dtype.kind not in "biuf" else labels.astype(float)


def _layout(feed: Tensors) -> list[Any]:
    return [(key, value.dtype, *tuple(value.shape)[1:]) for key, value in feed.items()]


def _as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":  # a model that takes integer pixels can only be shown the nearest ones
        values = np.clip(values.round(), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)
