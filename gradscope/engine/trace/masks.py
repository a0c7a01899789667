"""Which positions of a tensor are padding.

Keras attaches a mask to some tensors, and loses it at a convolution, at any plain operation and, in
3.16.0, at a recurrent layer. So a mask is followed here for as long as positions keep their places.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.models import dialect
from gradscope.models.forward import Call, Forward

MASK_NAMES = ("padding_mask", "attention_mask", "decoder_padding_mask")  # of a model's inputs
_LIBRARIES = ("keras.", "tf_keras.", "keras_hub.")
# The arguments by which their layers take the mask of the first input. True is a real position.
_ARGUMENTS = ("mask", "query_mask", "padding_mask", "decoder_padding_mask")
# Layers that keep positions in place, though the operations inside them do not.
_STEPWISE_LAYERS = """RNN Bidirectional TimeDistributed Dense Conv1D SeparableConv1D DepthwiseConv1D
    MultiHeadAttention GroupQueryAttention LayerNormalization BatchNormalization"""
_STEPWISE_OPS = frozenset(
    """Abs Add AddN AddV2 BiasAdd Cast ConcatV2 Cos Div DivNoNan Elu Erf Erfc Exp IdentityN
    LeakyRelu Log Log1p LogSoftmax Maximum Minimum Mul Neg Pow RealDiv Reciprocal Relu Relu6 Rsqrt
    Select SelectV2 Selu Sigmoid Sin Softmax Softplus Softsign Split SplitV Sqrt Square
    SquaredDifference StopGradient Sub Tanh""".split()  # noqa: SIM905
)
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod")


@dataclass(frozen=True, eq=False)
class Mask:
    """True at the real positions, along the first axes of the tensors that it describes."""

    tensor: tf.Tensor
    shape: tuple[int | None, ...]  # the tensor's, but for an axis of 1 that attention adds
    backwards: bool = False

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "Mask":
        return cls(tensor, _shape(tensor))

    def fits(self, value: tf.Tensor) -> bool:
        return len(self.shape) > 1 and _shape(value)[: len(self.shape)] == self.shape

    def over(self, value: tf.Tensor) -> tf.Tensor:
        """In the shape of a value that it fits."""
        real, rank = tf.cast(self.tensor, tf.bool), len(self.shape)
        real = real[:, 0] if real.shape.rank > rank else real
        real = tf.reverse(real, [1]) if self.backwards else real
        if None in self.shape:  # only now is it known whether the lengths agree
            given, wanted = real, tf.shape(value)[:rank]
            agree = tf.reduce_all(tf.shape(given) == wanted)
            real = tf.cond(agree, lambda: given, lambda: tf.ones(wanted, tf.bool))
            real.set_shape(self.shape)
        for _ in range(value.shape.rank - rank):
            real = real[..., None]
        return real & tf.ones_like(value, tf.bool)


class Masks:
    """The masks of a pass's tensors. Where several meet, a position is real if any says so."""

    def __init__(self, run: Forward) -> None:
        calls = [call for calls in run.calls.values() for call in calls]
        ends = [*run.outputs, *(output for call in calls for output in call.outputs)]
        self._attached = {
            id(value): [mask]
            for value, given in [*((end, dialect.mask_of(end)) for end in ends), *run.masks]
            if (mask := _describing(value, given))
        }
        self._found: dict[int, list[Mask]] = defaultdict(list)
        for call in calls:
            for mask in _arguments(call):
                self._found[id(call.input)].append(mask)
        self._found.update(self._attached)
        if self._found:
            self._follow(run, calls)

    def attached(self, value: tf.Tensor) -> list[Mask]:
        """The one that Keras itself gave this tensor, if any."""
        return self._attached.get(id(value), [])

    def of(self, value: tf.Tensor) -> list[Mask]:
        return self._found.get(id(value), [])

    def all(self) -> list[Mask]:
        return list(dict.fromkeys(mask for masks in self._found.values() for mask in masks))

    def real(self, value: tf.Tensor) -> tf.Tensor | None:
        """Whether each of the value's entries is at a real position. None if it has no mask."""
        masks = [mask.over(value) for mask in self.of(value)]
        return reduce(tf.logical_or, masks) if masks else None

    def _follow(self, run: Forward, calls: list[Call]) -> None:
        kinds = _STEPWISE_LAYERS.split()
        stepwise = {
            id(output): call
            for call in calls
            if dialect.is_a(call.layer, *kinds)
            and getattr(call.layer, "data_format", None) != "channels_first"
            for output in [*call.outputs, *call.activated]
        }
        for op in run.graph.get_operations():
            for value in op.outputs:
                if id(value) in self._found:
                    continue
                call = stepwise.get(id(value))
                given = self._through_layer(call, value) if call else self._through_op(op, value)
                if masks := [mask for mask in dict.fromkeys(given) if mask.fits(value)]:
                    self._found[id(value)] = masks

    def _through_layer(self, call: Call, output: tf.Tensor) -> Iterator[Mask]:
        x = tf.nest.flatten(call.input)[0]
        reverses = dialect.is_a(call.layer, "RNN") and call.layer.go_backwards
        for mask in self.of(x):
            # Without an axis for features, a size that equals the length is a coincidence.
            if min(len(_shape(x)), len(_shape(output))) > len(mask.shape):
                yield replace(mask, backwards=not mask.backwards) if reverses else mask

    def _through_op(self, op: tf.Operation, output: tf.Tensor) -> Iterator[Mask]:
        for number, x in enumerate(op.inputs):
            for mask in self.of(x):
                if _keeps_places(op, number, output, len(mask.shape)):
                    yield mask


def _keeps_places(op: tf.Operation, number: int, output: tf.Tensor, axes: int) -> bool:
    """Whether the first axes of this input of the operation are also the output's."""
    rank = len(_shape(op.inputs[number]))
    if op.type in _STEPWISE_OPS:
        return rank == output.shape.rank
    if op.type in graphs.RESHAPING_OPS or op.type in ("Pack", "Unpack"):
        return op.type not in ("Pack", "Unpack") or _all_from(op.get_attr("axis"), axes, op)
    if op.type == "Einsum":
        given, result = op.get_attr("equation").decode().split("->")
        letters = given.split(",")[number]
        return number == 0 and rank > axes and letters[:axes] == result[:axes]
    if op.type.startswith("BatchMatMul"):
        return number == 0 and rank > axes and not op.get_attr("adj_x")
    if op.type in _REDUCTIONS:
        return _all_from(graphs.constant(op.inputs[1]), axes, op)
    if op.type == "Transpose":
        order = graphs.constant(op.inputs[1])
        return order is not None and order[:axes].tolist() == list(range(axes))
    if op.type == "StridedSlice":
        strides, leading = graphs.constant(op.inputs[3]), 2**axes - 1
        dots = op.get_attr("ellipsis_mask") & leading
        cuts = op.get_attr("shrink_axis_mask") & leading
        return strides is not None and min(strides) > 0 and rank > axes and bool(dots or not cuts)
    return False


def _all_from(given: object, first: int, op: tf.Operation) -> bool:
    """Whether none of the axes on which the operation acts comes before `first`."""
    rank = max(len(_shape(op.inputs[0])), len(_shape(op.outputs[0])))
    return given is not None and bool((np.asarray(given) % rank >= first).all())


def _describing(value: object, mask: object) -> Mask | None:
    """A mask with as many axes as the value may have outlived its own, or be one of classes."""
    if not (isinstance(value, tf.Tensor) and isinstance(mask, tf.Tensor)):
        return None
    found = Mask.of(mask)
    return found if found.fits(value) and value.shape.rank > len(found.shape) else None


def _arguments(call: Call) -> Iterator[Mask]:
    """What a user's own layer means by its mask is unknown: it may be True at the padding."""
    if not (call.args or call.kwargs) or not type(call.layer).call.__module__.startswith(
        _LIBRARIES
    ):
        return
    given = call.masks
    for name in _ARGUMENTS:
        if mask := _describing(call.input, given.get(name)):
            yield mask
    keys = given.get("attention_mask")
    values = call.args[1] if call.args[1:] else call.kwargs.get("value", call.input)
    if isinstance(keys, tf.Tensor) and _shape(keys)[1:-1] == (1,) and values is call.input:
        mask = Mask(keys, _shape(keys)[::2])
        if mask.fits(call.input):
            yield mask


def _shape(value: object) -> tuple[int | None, ...]:
    return tuple(value.shape) if isinstance(value, tf.Tensor) and value.shape.rank else ()
