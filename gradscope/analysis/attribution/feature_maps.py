"""The layer at which Grad-CAM can explain, and where that layer's positions lie in the input."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.engine import graphs
from gradscope.engine.trace.channels import channels_first
from gradscope.engine.trace.objectives import Objective
from gradscope.models.dialect import is_float
from gradscope.models.forward import Call, Forward

if TYPE_CHECKING:
    import keras

_PICKING = ("StridedSlice", "Slice", "GatherV2", "GatherNd", "Split", "SplitV", "Unpack")
_GATING = ("Max", "Min", "Relu", "Select", "TopK")
_REORDERING = ("Gather", "Reverse", "Roll")

Calls = list[tuple[str, Call]]


def chosen_layer(objective: Objective) -> tuple[str, str]:
    """Its name, and what it is."""
    run = objective.structure.run
    ends = _ends(objective)
    live = graphs.upstream(ends) & graphs.downstream(run.feed.x)
    calls = [
        (name, call)
        for name, own in run.calls.items()
        for call in own
        if call.outputs and is_float(call.outputs[0]) and call.outputs[0].op in live
    ]
    calls.sort(key=lambda item: (item[1].ops.stop, item[1].ops.start))
    maps = [
        c for _, c in calls if _is_convolution(c.layer) and _positions(c.layer, c.outputs[0]) > 1
    ]
    mixing = [op for op in run.graph.get_operations() if op in live and _attends(op, live)]
    maps = [call for call in maps if not _is_gate(call, live)] or maps
    is_dense = any(map(_has_positions, ends))
    later = not maps or (mixing and mixing[-1] in graphs.downstream(maps[-1].outputs[:1]))
    if mixing and later and (found := _of_tokens(calls, mixing[-1], live, is_dense)):
        return found
    what, heads = "the last feature map", set[tf.Operation]()
    if is_dense and maps and not _is_weighed_later(maps[-1], calls):
        # Its channels are the classes, so its map would only repeat the prediction.
        heads = graphs.downstream(maps.pop().outputs[:1])
        what = "the last feature map before the output layer"
    if not maps:
        raise GradscopeError.of(
            "{--gradcam} found no convolution or attention {}.\n"
            "Name a layer whose output has positions and channels with {--layer=}, or use: "
            "gradscope input {--method integrated}",
            "before the output layer" if heads else "in the model",
        )
    before = graphs.upstream(maps[-1].outputs[:1])
    what += "" if all(call.outputs[0].op in before for call in maps[-2:]) else ", in one branch"
    # With the normalisation, activation and sums that follow it.
    last, after = maps[-1].outputs[0], graphs.downstream(maps[-1].outputs[:1]) - heads
    outputs = ((name, call.outputs[0]) for name, call in reversed(calls))
    return next(
        n for n, x in outputs if x.op in after and tuple(x.shape) == tuple(last.shape)
    ), what


def _ends(objective: Objective) -> list[tf.Tensor]:
    run = objective.structure.run
    if objective.layers:
        ends = [x for name in objective.layers for call in run.calls[name] for x in call.outputs]
    elif (position := objective.scored if objective.head is None else objective.head) is not None:
        ends = [run.outputs[position]]
    else:
        ends = [task.loss for task in run.step.tasks] if run.step else run.outputs
    return list(filter(is_float, ends))


def _has_positions(output: tf.Tensor) -> bool:
    """Beside its classes, which may be one."""
    sizes = tuple(output.shape[1:])
    return sum(size != 1 for size in sizes) > (not sizes[1:] or sizes[-1] != 1)


def _is_gate(call: Call, live: set[tf.Operation]) -> bool:
    """It has one channel, which weighs the places of a wider map."""
    output = call.outputs[0]
    count, after = output.shape.num_elements() or 0, graphs.downstream([output]) & live
    return output.shape[1 if _is_first(call.layer) else -1] == 1 and any(
        op.type == "Mul"
        and all(x.op in live for x in op.inputs)
        and (op.outputs[0].shape.num_elements() or 0) > count
        for op in after
    )


def _attends(op: tf.Operation, live: set[tf.Operation]) -> bool:
    """It multiplies two matrices that both come from the row, as attention does."""
    is_product = op.type.startswith(("Einsum", "BatchMatMul")) and len(op.inputs) == 2
    return is_product and all(x.op in live for x in op.inputs)


def _of_tokens(
    calls: Calls, attention: tf.Operation, live: set[tf.Operation], is_dense: bool
) -> tuple[str, str] | None:
    """After the last attention, a head that takes one token has no gradient at the others."""
    after = graphs.downstream(attention.outputs) & live
    before = graphs.upstream(attention.inputs[:1]) & graphs.upstream(attention.inputs[1:])
    tokens = [(n, c.outputs[0]) for n, c in calls if c.outputs[0].shape.rank == 3]
    tokens = [(n, x) for n, x in tokens if 1 not in tuple(x.shape[1:])]
    if not (entering := [(name, x) for name, x in tokens if x.op in before]):
        return None
    name, given = entering[-1]
    pooled = [n for n, x in tokens if x.op in after and x.shape[:2] == given.shape[:2]]
    if pooled and not is_dense and not any(map(_picks, after)):
        return pooled[-1], "the last layer with tokens"
    return name, "the input of the last attention"


def _picks(op: tf.Operation) -> bool:
    """It may leave some positions out, and not only some channels."""
    if op.type not in _PICKING or not is_float(given := op.inputs[op.type == "Split"]):
        return False
    return given.shape.rank > 2 and tuple(op.outputs[0].shape[:-1]) != tuple(given.shape[:-1])


def _is_weighed_later(call: Call, calls: Calls) -> bool:
    after = graphs.downstream(call.outputs[:1])
    later = (c for _, c in calls if c.ops.start >= call.ops.stop and c.outputs[0].op in after)
    return any(len(weight.shape) > 1 for other in later for weight in other.layer.weights)


def call_of(run: Forward, name: str) -> Call:
    if name in run.calls:
        return run.calls[name][0]
    layer, _, number = name.rpartition(":")
    return [call for call in run.calls[layer] for _ in call.outputs][int(number)]


def zero_means_unread(objective: Objective, name: str) -> bool:
    """Behind max pooling or a ReLU, a position that is read may have no gradient all the same."""
    call = call_of(objective.structure.run, name)
    after = graphs.downstream(filter(is_float, [*call.outputs, *call.activated]))
    after &= graphs.upstream(_ends(objective))
    own_loss = any(loss and loss.kind == "other" for loss in objective.losses)
    chooses = objective.chooses or (own_loss and objective.network.settings.of.is_loss)
    return (
        chooses or any(map(_picks, after)) or not any(op.type.startswith(_GATING) for op in after)
    )


@dataclass(frozen=True)
class Grid:
    """The patches of a picture, among a transformer's tokens."""

    start: int
    height: int
    width: int

    def of(self, tokens: np.ndarray) -> np.ndarray:
        patches = tokens[:, self.start : self.start + self.height * self.width]
        return patches.reshape(len(tokens), self.height, self.width)


def grid_of(run: Forward, name: str) -> Grid | None:
    """From the last operation that lays a grid out as a sequence, row by row."""
    tokens = call_of(run, name).outputs[0]
    if not is_float(tokens) or tokens.shape.rank != 3:
        return None
    before = graphs.upstream([tokens]) & graphs.downstream(run.feed.x)
    for op in reversed(run.graph.get_operations()):
        if op in before and op.type == "Reshape" and (sides := _sides(run, op)):
            since = graphs.downstream(op.outputs) & before
            start, length = 0, math.prod(sides)
            for join in sorted((o for o in since if o.type == "ConcatV2"), key=run.positions.get):  # type: ignore[arg-type]
                if join.outputs[0].shape.rank == 3 and join.outputs[0].shape[1] != length:
                    parts = list(join.inputs[:-1])
                    fits = [x.op in since and x.shape[1] == length for x in parts]
                    if fits.count(True) != 1:
                        return None
                    own = fits.index(True)
                    start += sum(x.shape[1] or 0 for x in parts[:own])
                    length = join.outputs[0].shape[1]
            reordered = any(o.type.startswith(_REORDERING) for o in since)
            if length == tokens.shape[1] and not reordered:
                return Grid(start, *sides)
    return None


def _sides(run: Forward, reshape: tf.Operation) -> tuple[int, int] | None:
    given, result = reshape.inputs[0].shape, reshape.outputs[0].shape
    if not (given.is_fully_defined() and given.rank > 3 and result.rank == 3 and given[0] == 1):
        return None
    source = graphs.origin(reshape.inputs[0]).op
    order = graphs.constant(source.inputs[1]) if source.type == "Transpose" else None
    by_columns = bool(order is not None and order[1] > order[2])
    first = channels_first(run, reshape.inputs[0])  # a transposition then follows
    by_columns &= not first
    height, width = given[1 + first : 3 + first]
    fits = min(height, width) > 1 and result[1 + first] == height * width
    return (height, width) if fits and not by_columns else None


def _is_convolution(layer: "keras.Layer") -> bool:
    return all(hasattr(layer, name) for name in ("kernel_size", "strides", "data_format"))


def _is_first(layer: "keras.Layer") -> bool:
    return bool(layer.data_format == "channels_first")


def _positions(layer: "keras.Layer", output: tf.Tensor) -> int:
    """A squeeze-and-excite block or a convolutional head has only one."""
    shape = tuple(output.shape)
    return math.prod(size or 2 for size in (shape[2:] if _is_first(layer) else shape[1:-1]))
