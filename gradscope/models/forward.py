"""One forward pass, with every layer call recorded. The model is not rebuilt."""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

import keras
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from gradscope.models import dialect, losses, ports, private
from gradscope.models.draws import seed_draws
from gradscope.models.isolation import isolate
from gradscope.models.loops import loop_counters, read_before_loops
from gradscope.models.network import Network
from gradscope.models.shadow import Shadows
from gradscope.models.states import Tap, tap_states
from gradscope.models.step import Taped, run_step

Function = Callable[..., tf.Tensor]
Rewrite = Callable[[tf.Tensor], tf.Tensor]  # an operation's output, to what the model gets for it


@dataclass(frozen=True)
class Feed:
    """A batch as tensors, by input and by output."""

    index: tf.Tensor  # the rows' numbers, which seed their random draws
    x: tuple[tf.Tensor, ...]
    y: tuple[tf.Tensor | None, ...] = ()
    sample_weight: tuple[tf.Tensor | None, ...] = ()
    embedded: dict[str, tf.Tensor] = field(default_factory=dict)  # in place of ids or integers
    real: tuple[tf.Tensor, ...] = ()  # x before it was moved, whose masks are kept
    # In place of those that a class score would choose, as in Results.
    classes: dict[str, tf.Tensor] = field(default_factory=dict)
    column: tf.Tensor | None = None  # of the curvature's square root, for each row
    clip: tf.Tensor | None = None  # for each row, the most that its gradient's norm may be
    lengths: tuple[tf.Tensor | None, ...] = ()  # as in a Batch

    def __len__(self) -> int:
        return int(self.index.shape[0])


@dataclass
class Call:
    """One call of a layer."""

    layer: keras.Layer
    args: tuple[tf.Tensor, ...]
    kwargs: dict[str, tf.Tensor]
    outputs: list[tf.Tensor] = field(default_factory=list)
    activated: list[tf.Tensor] = field(default_factory=list)  # what went into layer.activation
    ops: range = range(0)  # positions of its operations in the graph

    @property
    def input(self) -> tf.Tensor:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    @cached_property
    def masks(self) -> dict[str, tf.Tensor]:
        """The arguments that are masks, by their names."""
        names = inspect.signature(self.layer.call).parameters
        given = dict(list(zip(names, self.args, strict=False))[1:]) | self.kwargs
        return {name: value for name, value in given.items() if name.endswith("mask")}

    @property
    def pre_activation(self) -> tf.Tensor | None:
        return self.activated[0] if len(self.activated) == 1 else None


@dataclass(frozen=True)
class Hooks:
    """How a pass departs from a plain call of the model."""

    # Layers whose outputs get a tensor of their own: Dropout returns its input itself.
    watched: Collection[str] = ()
    # Values that replace the output of (layer, call number).
    replaced: Mapping[tuple[str, int], tf.Tensor] = field(default_factory=dict)
    encoders: Collection[str] = ()  # layers whose whole numbers are passed on as floats
    # Positions among the add_loss terms of those that do not depend on the data.
    constant_terms: Collection[int] = ()
    with_penalty: bool = False
    batch_statistics: bool = False
    own_draws: bool = False  # from the model's own seeds, as its next training step would
    reads_once: bool = False  # a variable that a loop uses is read before the loop
    composites: bool = False  # give sparse and ragged inputs as such, where dense ones fail
    tokenise: Callable[[Function, tf.Tensor], tf.Tensor] | None = None  # calls each tokeniser
    longest: int = 0  # the most positions in a row, where the model makes their number differ
    rewrites: tuple[Rewrite, ...] = ()  # for each operation of the model's that has one output


class Forward:
    """What one pass recorded. It also answers the layers, as an isolation Listener."""

    def __init__(self, network: Network, feed: Feed, hooks: Hooks) -> None:
        x, y, weights = _unpadded(feed)
        self.network, self.hooks = network, hooks
        self.feed = replace(feed, y=y, sample_weight=weights)
        self.graph = tf.compat.v1.get_default_graph()
        self.inputs = ports.pack_inputs(
            network.model,
            network.example,
            ports.as_composites(network.model, x) if hooks.composites else x,
        )
        self.step: Taped | None = None
        self.taps: dict[str, list[Tap]] = defaultdict(list)  # by cell
        self.nested: object = None  # the outputs, as the model returns them
        self.outputs: list[tf.Tensor] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.hidden: set[str] = set()  # layers called inside a loop or another graph
        # Layers' inputs, each with the mask that it came with: some layers take it off.
        self.masks: list[tuple[tf.Tensor, tf.Tensor]] = []
        self.terms: list[tf.Tensor] = []
        self.activities = 0  # how many of the terms are activity regularisers'
        self.penalties: list[tf.Tensor] = []
        self._seeds_drawn = 0
        self._open: list[Call] = []

    def term(self, value: tf.Tensor) -> tf.Tensor:
        value = tf.reduce_sum(tf.cast(value, self.network.dtype))
        self.terms.append(value)
        if len(self.terms) - 1 in self.hooks.constant_terms:
            return self.penalty(lambda: value)
        return value

    def activity(self, regularizer: Function, output: tf.Tensor) -> tf.Tensor:
        self.activities += 1
        return regularizer(output)

    def penalty(self, compute: Function) -> tf.Tensor:
        value = compute() if self.hooks.with_penalty else None
        if value is None:
            return tf.zeros((), self.network.dtype)
        self.penalties.append(tf.reduce_sum(tf.cast(value, self.network.dtype)))
        return self.penalties[-1]

    def seed(self) -> tf.Tensor:
        """A seed from the row's number, so that a row's mask does not depend on its batch."""
        self._seeds_drawn += 1
        draw = zlib.crc32(f"{self.network.settings.seed} {self._seeds_drawn}".encode()) >> 1
        for counter in loop_counters(self.graph):  # a loop's body is traced once
            draw = tf.multiply(draw, 1_000_003) + counter + 1
        return tf.stack([tf.cast(self.feed.index[0], tf.int32), draw])

    @cached_property
    def positions(self) -> dict[tf.Operation, int]:
        """The order of the operations. Read it only once the layers have been called."""
        return {op: position for position, op in enumerate(self.graph.get_operations())}

    @cached_property
    def computes_in_half(self) -> bool:
        return any(layer.compute_dtype == "float16" for layer in self.network.names.everything)

    def as_given_to_fit(self) -> object:
        """x, the labels and the sample weights, as `fit` hands them to `train_step`."""
        keys = self.network.settings.labels

        def packed(flat: Sequence[tf.Tensor | None]) -> object:
            given = [
                tf.cast(t, self.network.dtype) if t.dtype.is_floating else t
                for t in flat
                if t is not None
            ]
            if given and isinstance(keys, dict):
                return dict(zip(keys, given, strict=True))
            return tuple(given) if given[1:] else given[0] if given else None

        pack = dialect.keras_of(self.network.model).utils.pack_x_y_sample_weight
        return pack(self.inputs, packed(self.feed.y), packed(self.feed.sample_weight))

    def layer_of(self, op: tf.Operation) -> str | None:
        """The innermost layer that made this operation."""
        around = [
            (len(call.ops), name)
            for name, calls in self.calls.items()
            for call in calls
            if self.positions.get(op, -1) in call.ops
        ]
        return min(around)[1] if around else None

    def record(
        self, name: str, layer: keras.Layer, function: Function, /, *args: object, **kwargs: object
    ) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self.graph:
            self.hidden.add(name)
            return function(*args, **kwargs)
        call = Call(layer, args, kwargs)
        given = dialect.tree_of(layer).flatten([args, kwargs])
        self.masks += [(x, mask) for x in given if (mask := dialect.mask_of(x)) is not None]
        start = self.graph.version
        self._open.append(call)
        try:
            result = function(*args, **kwargs)
        finally:
            self._open.pop()
        if name in self.hooks.encoders and not dialect.is_float(result):
            result = tf.cast(result, self.network.dtype)
        replacement = self.hooks.replaced.get((name, len(self.calls[name])))
        if replacement is not None:
            if None in tuple(result.shape) and replacement.shape.rank == result.shape.rank:
                replacement = tf.slice(replacement, [0] * result.shape.rank, tf.shape(result))
            replacement = tf.cast(tf.reshape(replacement, tf.shape(result)), result.dtype)
            result = dialect.annotated(replacement, dialect.mask_of(result), None)
        tree = dialect.tree_of(layer)
        if name in self.hooks.watched:
            result = tree.map_structure(_watched, result)
        call.outputs = tree.flatten(result)
        call.ops = range(start, self.graph.version)
        self.calls[name].append(call)
        return result

    def activate(
        self, name: str, layer: keras.Layer, activation: Function, x: tf.Tensor, /, **kwargs: object
    ) -> tf.Tensor:
        if (
            tf.compat.v1.get_default_graph() is self.graph
            and self._open
            and self._open[-1].layer is layer
        ):
            x = _watched(x) if name in self.hooks.watched else x
            self._open[-1].activated.append(x)
        return activation(x, **kwargs)


@contextmanager
def forward(network: Network, feed: Feed, hooks: Hooks) -> Iterator[Forward]:
    """Call the model inside a traced function. It stays isolated until the block ends."""
    run = Forward(network, feed, hooks)
    with Shadows() as shadows:
        shadows.wrap_call(network.model, lambda call, *args, **kwargs: call(*args, **kwargs))
        for name, layer in network.names.layers.items():
            if f"{name}.cell" in hooks.watched:
                tap_states(shadows, layer, run.taps[f"{name}.cell"])
            if hooks.tokenise and dialect.plain_type(layer) == "TextVectorization":
                shadows.wrap_call(layer, hooks.tokenise)
            shadows.wrap_call(layer, partial(run.record, name, layer))
            if callable(vars(layer).get("activation")):
                shadows.set(layer, activation=partial(run.activate, name, layer, layer.activation))
        # In inference, BatchNormalization is left as the model calls it, even with training=True.
        moving = network.settings.training and not hooks.batch_statistics
        isolate(shadows, network.names.everything, run, moving_statistics=moving)
        if not hooks.own_draws:
            seed_draws(shadows, network.names.everything, run.seed)
        if hooks.reads_once:
            read_before_loops(shadows)
        model, settings = network.model, network.settings
        with _rewriting(run.graph, hooks.rewrites):
            if settings.of == "step":
                find = partial(losses.output_losses, model, settings=settings, dtype=network.dtype)
                losses.compile_with(shadows, model, find)
                run.step = run_step(model, network.names, run.as_given_to_fit())
                run.outputs = [None] * max(1, len(settings.labels))  # a place for each label
            else:
                run.nested = model(run.inputs, training=settings.training and takes_training(model))
                run.outputs = dialect.tree_of(model).flatten(run.nested)
        yield run


@contextmanager
def _rewriting(graph: tf.Graph, rewrites: Sequence[Rewrite]) -> Iterator[None]:
    """Pass the output of each new operation of this graph through `rewrites`."""

    def rewritten(outputs: Sequence[tf.Tensor]) -> tf.Tensor | None:
        if len(outputs) != 1 or not tf.is_symbolic_tensor(outputs[0]) or outputs[0].graph != graph:
            return None
        output = reduce(lambda tensor, rewrite: rewrite(tensor), rewrites, outputs[0])
        return None if output is outputs[0] else output

    def callback(
        kind: str, inputs: object, attrs: object, outputs: Sequence[tf.Tensor], **_: object
    ) -> list[tf.Tensor] | None:
        return None if (output := rewritten(outputs)) is None else [output]

    def create_op(*args: object, **kwargs: object) -> tf.Operation:
        """An exported model's operations are copied in this way, which runs no callback."""
        op = type(graph).create_op(graph, *args, **kwargs)
        return op if (output := rewritten(op.outputs)) is None else tf.identity(output).op

    with ExitStack() as undo:
        if rewrites:
            graph.create_op = create_op
            undo.callback(delattr, graph, "create_op")
            op_callbacks.add_op_callback(callback)
            undo.callback(op_callbacks.remove_op_callback, callback)
        yield


def takes_training(model: keras.Model) -> bool:
    """Keras 3's `fit` calls a model in inference mode unless its `call` names `training`."""
    return bool(private.optional(model, "_call_has_training_arg", True))


def _unpadded(feed: Feed) -> tuple[tuple[tf.Tensor, ...], ...]:
    lengths = iter(feed.lengths)

    def cut(rows: tf.Tensor) -> tf.Tensor:
        if (length := next(lengths, None)) is None or rows is None:
            return rows
        return rows[:, : length[0]] if len(feed) == 1 else tf.RaggedTensor.from_tensor(rows, length)

    return tuple(tuple(map(cut, role)) for role in (feed.x, feed.y, feed.sample_weight))


def _watched(value: tf.Tensor) -> tf.Tensor:
    return dialect.twin(value) if dialect.is_float(value) else value
