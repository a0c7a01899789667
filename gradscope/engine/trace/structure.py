"""A first trace on a batch of one, to learn what the model takes, gives and does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import tensorflow as tf

from gradscope.base import device
from gradscope.base.errors import GradscopeError
from gradscope.base.spec import Input
from gradscope.engine import graphs
from gradscope.engine.graphs import Out, Traced
from gradscope.engine.rows.vectorize import rowwise
from gradscope.engine.trace.endings import ending
from gradscope.engine.trace.writes import Writes, run_on_copies
from gradscope.models import dialect, ports
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, Hooks, forward
from gradscope.models.losses import overrides
from gradscope.models.network import Network

Item = TypeVar("Item")

_SCALING_OPS = {"Mul", "RealDiv", "Sub", "DivNoNan"}
_UNSEEDED_OPS = {
    "Multinomial",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "RngReadAndSkip",
    "TruncatedNormal",
}


class Structure:
    def __init__(self, network: Network) -> None:
        self.network = network
        # Of the model, and of its loss once that has been traced.
        self.op_types: set[str] = set()
        self._assigned: dict[int, tf.Variable] = {}
        self.written = False  # whether a result depends on an assignment, so rows go one by one
        self.hooks = Hooks(tokenise=_tokenise)  # for every pass over one row
        declared = ports.declared_inputs(network.model)
        if declared is None:
            arrays = ports.flatten_example(network.example)
            inputs = [Input(name, None, _dtype(array, network)) for name, array in arrays.items()]
            shapes = [array.shape[1:] for array in arrays.values()]
        else:
            inputs, shapes = list(declared), [np.shape(array)[1:] for array in network.example]

        what = "the model's train_step" if network.settings.of == "step" else "the model"
        with explained(f"{what} cannot run on rows of shape {', '.join(map(str, shapes))}"):
            try:
                self.run = self._trace(inputs, shapes)
            except (TypeError, ValueError, AttributeError):
                if declared and ports.takes_composites(network.model):
                    self.hooks = replace(self.hooks, composites=True)
                elif not declared and any(tf.as_dtype(port.dtype).is_integer for port in inputs):
                    inputs = [_as_float(port, network) for port in inputs]  # integer pixels
                else:
                    raise
                self.run = self._trace(inputs, shapes)

        run = self.run
        network.names.called = list(run.calls)
        lost = [term for term in run.terms if term.graph is not run.graph]
        if lost and network.settings.of == "loss" and not overrides(network.model, "compute_loss"):
            raise GradscopeError(
                "a layer has an activity regulariser, or calls add_loss, inside a loop, a branch "
                "or a tf.function. That term cannot leave it, here or in `fit` without "
                "run_eagerly.\nFor a recurrent cell, give its layer unroll=True."
            )
        self.output_names = (
            _label_names(network) if run.step else ports.output_names(network.model, run.nested)
        )
        writes = self.protect(self.traced)
        self.op_types |= writes.op_types
        from_data = writes.downstream(run.feed.x)
        self.constant_terms = {n for n, t in enumerate(run.terms) if t.op not in from_data}
        self.hooks = replace(self.hooks, constant_terms=self.constant_terms)
        # A recurrent layer draws its dropout masks even in inference, where it does not use them.
        ends = [task.loss for task in run.step.tasks] if run.step else run.outputs
        results = [value for value in [*ends, *run.terms] if isinstance(value, tf.Tensor)]
        drawn = writes.downstream([run.feed.index])
        self.seeded = any(result.op in drawn for result in results)
        self.inputs = tuple(map(self._described, inputs, run.feed.x))

    def _trace(self, inputs: list[Input], shapes: list[tuple[int, ...]]) -> Forward:
        runs = []

        def call(feed: Feed) -> list[tf.Tensor]:
            with forward(self.network, feed, self.hooks) as run:
                runs.append(run)
                self.endings = list(map(ending, run.outputs))
            return list(filter(is_float, run.outputs))

        x = tuple(tf.zeros((0, *s), port.dtype) for port, s in zip(inputs, shapes, strict=True))
        labels = self.network.settings.labels if self.network.settings.of == "step" else []
        y = tuple(map(tf.constant, labels.values() if isinstance(labels, dict) else labels))
        self.traced = Traced(call, Feed(tf.zeros(0, tf.int64), x, y), rows=1)
        return runs[-1]

    def _described(self, port: Input, x: tf.Tensor) -> Input:
        copies = graphs.copies(x)
        sizes = [
            call.layer.input_dim
            for calls in self.run.calls.values()
            for call in calls
            if dialect.is_a(call.layer, "Embedding") and any(call.input is c for c in copies)
        ]
        rescales = any(op.type in _SCALING_OPS for c in copies for op in c.consumers()) or any(
            dialect.is_a(layer, "Rescaling", "Normalization")
            for layer in self.network.names.layers.values()
        )
        return replace(port, vocabulary=min(sizes, default=None), rescales=rescales)

    @property
    def has_own_terms(self) -> bool:
        """Whether some `add_loss` term is one number for the batch, with no row's share known."""
        return len(self.run.terms) - len(self.constant_terms) > self.run.activities

    @property
    def unseeded(self) -> bool:
        return bool(self.op_types & _UNSEEDED_OPS)

    def protect(self, traced: Traced[Feed, Out]) -> Writes:
        """Have a trace of the model assign only to copies, and note what it does."""
        writes, results = run_on_copies(traced), graphs.tensors_in(traced.outputs)
        self.op_types |= writes.op_types & (_UNSEEDED_OPS | graphs.PYTHON_OPS)
        self.written |= writes.reach(results)
        self._assigned |= {id(v): v for v in traced.graph.variables if writes.assigns(v)}
        return writes

    @contextmanager
    def undone(self) -> Iterator[list[tf.Variable]]:
        """Put back, and list, the variables that change although the model is not to."""
        python, training = self.op_types & graphs.PYTHON_OPS, self.network.settings.training
        weights = self.network.names.weights.values()
        variables = [w.variable for w in weights if python or (training and w.is_state)]
        watched = self._assigned | {id(variable): variable for variable in variables}
        before = [(v, np.array(v.numpy())) for v in watched.values() if tf.executing_eagerly()]
        changed: list[tf.Variable] = []
        try:
            yield changed
        finally:
            for variable, value in before:
                if not np.array_equal(variable.numpy(), value, equal_nan=value.dtype.kind == "f"):
                    changed.append(variable)
                    variable.assign(value)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around each run: use full precision, and undo what `protect` has not prevented."""
        with self.undone() as changed, device.full_precision():
            yield
        if changed and self.op_types & graphs.PYTHON_OPS:
            raise GradscopeError(
                "the model assigns to a weight inside a tf.py_function, so one row would see what "
                "another wrote.\nAssign to it outside the py_function."
            )

    @property
    def has_penalty(self) -> bool:
        return bool(self.constant_terms) or dialect.has_regularizers(self.network.names.everything)

    @property
    def precision(self) -> int:
        """The size in bytes of the coarsest floats that a layer gives."""
        outputs = (t for calls in self.run.calls.values() for call in calls for t in call.outputs)
        return min([self.network.dtype.size, *(t.dtype.size for t in outputs if is_float(t))])


def _tokenise(call: Callable[[tf.Tensor], tf.Tensor], text: tf.Tensor) -> tf.Tensor:
    """A tokeniser keeps rows apart, though the shapes inside it depend on the text."""
    if isinstance(text, tf.Tensor) and text.shape.is_fully_defined():
        spec = tf.TensorSpec((None, *text.shape[1:]), text.dtype)
        function = tf.function(lambda x: [call(x)], autograph=False).get_concrete_function(spec)
        result = function.structured_outputs[0]
        if isinstance(result, tf.Tensor) and result.shape[1:].is_fully_defined():
            return rowwise(function, text)[0]
    return call(text)


def numbered(name: str, items: list[Item]) -> dict[str, Item]:
    """Name a layer's several calls or outputs name:0, name:1 and so on."""
    if len(items) == 1:
        return {name: items[0]}
    return {f"{name}:{number}": item for number, item in enumerate(items)}


def _label_names(network: Network) -> list[str]:
    if isinstance(labels := network.settings.labels, dict):
        return list(labels)
    return list(numbered("labels", labels)) or ["labels"]


def _dtype(array: np.ndarray, network: Network) -> str:
    if array.dtype.kind in "OSU":
        return "string"
    return str(array.dtype.name if array.dtype.kind in "iub" else network.dtype.name)


def _as_float(port: Input, network: Network) -> Input:
    return replace(port, dtype=network.dtype.name) if tf.as_dtype(port.dtype).is_integer else port
