"""How each common operation of one row runs on many rows.

A rule takes the operation and its inputs, of which at least one is `Batched`. It returns results
with the row as a new first axis, or `Batched` ones, or None to have the operation run `alone`.
tests/engine/test_vectorize.py fails for a rule that none of its cases uses.
"""

import math
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.factors.convolution import FILTER_GRADIENTS, Convolution
from gradscope.engine.factors.einsums import subscripts
from gradscope.engine.factors.terms import summed_by
from gradscope.engine.graphs import Shape, remake


class NotVectorizable(Exception):
    def __init__(self, op: tf.Operation, what: str) -> None:
        super().__init__(what)
        self.op, self.what = op, what


class Batched:
    """A tensor of `shape` for each of `count` rows, one after another in `tensor`."""

    def __init__(self, tensor: tf.Tensor, shape: Shape, count: tf.Tensor) -> None:
        self.tensor, self.shape, self.count = tensor, shape, count

    @property
    def dtype(self) -> tf.DType:
        return self.tensor.dtype

    def view(self, *shape: int) -> tf.Tensor:
        same = self.tensor.shape[1:] == shape
        return self.tensor if same else tf.reshape(self.tensor, (-1, *shape))

    @property
    def stacked(self) -> tf.Tensor:
        return self.view(*self.shape)

    @property
    def folded(self) -> tf.Tensor:
        """With the rows joined along their own first axis, as in an ordinary batch."""
        return self.view(*self.shape[1:])

    def holding(self, tensor: tf.Tensor, shape: Sequence[int]) -> "Batched":
        return Batched(tensor, tuple(map(int, shape)), self.count)


# A value that is not `Batched` is the same for every row. An array is known while tracing.
Value: TypeAlias = Batched | tf.Tensor | np.ndarray
Result: TypeAlias = Batched | tf.Tensor | Sequence[Batched | tf.Tensor] | None


def batched(value: Value, count: tf.Tensor) -> Batched:
    if isinstance(value, Batched):
        return value
    shape = tuple(value.shape)
    return Batched(tf.broadcast_to(value, [count, *shape]), shape, count)


def _first(inputs: Sequence[Value]) -> Batched:
    return next(value for value in inputs if isinstance(value, Batched))


def _arrays(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)


def _aligned(value: Value, rank: int) -> Shape:
    return (1,) * (rank - len(value.shape)) + tuple(value.shape)


def _reshape(op: tf.Operation, x: Value, *rest: Value) -> Result:
    shape = op.outputs[0].shape
    if not isinstance(x, Batched) or not shape.is_fully_defined():
        return None
    return x.holding(x.tensor, shape)


def _elementwise(op: tf.Operation, *inputs: Value) -> Result:
    if not all(None not in tuple(value.shape) for value in inputs):
        return None
    shape = np.broadcast_shapes(*(tuple(value.shape) for value in inputs))
    skip = int(shape[:1] == (1,))  # the rows take the place of a first axis of 1
    views = [
        x.view(*_aligned(x, len(shape))[skip:]) if isinstance(x, Batched) else x for x in inputs
    ]
    return _first(inputs).holding(remake(op, views)[0], shape)


def _same_shapes(op: tf.Operation, *inputs: Value) -> Result:
    """An elementwise operation that does not broadcast."""
    if len({tuple(value.shape) for value in inputs}) > 1:
        return None
    return _elementwise(op, *(batched(value, _first(inputs).count) for value in inputs))


def _lookup(op: tf.Operation, table: Value, keys: Value, default: Value) -> Result:
    if isinstance(keys, Batched) and not isinstance(default, Batched) and not len(default.shape):
        return remake(op, [table, keys.stacked, default])
    return None


def _folding(places: Sequence[int], op: tf.Operation, *inputs: Value) -> Result:
    """An operation whose inputs at these places are batches already, of images for example."""
    if any(isinstance(x, Batched) for n, x in enumerate(inputs) if n not in places):
        return None
    if len({tuple(inputs[place].shape[:1]) for place in places}) > 1:  # one is broadcast
        return None
    views, count = list(inputs), _first(inputs).count
    for place in places:
        views[place] = (x := batched(inputs[place], count)).folded
    if places[0] == 0:
        results = remake(op, views)
    else:  # a gradient, whose first input is the shape of its result
        shape = inputs[0]
        if not isinstance(shape, np.ndarray) or len(shape) != len(x.shape):
            return None
        results = remake(op, [tf.stack([count * x.shape[0], *shape[1:].tolist()]), *views[1:]])
        results[0].set_shape((None, *shape[1:]))
    return [x.holding(result, (x.shape[0], *result.shape[1:])) for result in results]


def _softmax(op: tf.Operation, x: Batched) -> Result:
    return x.holding(remake(op, [x.folded if x.shape[1:] else x.stacked])[0], x.shape)


def _bias(op: tf.Operation, x: Value, bias: Value) -> Result:
    """Keras's `add` takes any vector for a bias, so it may differ from row to row."""
    if not isinstance(bias, Batched):
        return _folding([0], op, x, bias)
    if op.get_attr("data_format") != b"NHWC":
        return None
    return batched(x, bias.count).stacked + bias.view(*_aligned(bias, len(x.shape)))


def _bias_gradient(op: tf.Operation, g: Batched) -> Result:
    channels = len(g.shape) - 1 if op.get_attr("data_format") == b"NHWC" else 1
    return _reduced(tf.reduce_sum, g, [axis for axis in range(len(g.shape)) if axis != channels])


def _reduce(op: tf.Operation, x: Value, axes: Value) -> Result:
    if not (isinstance(x, Batched) and isinstance(axes, np.ndarray)):
        return None
    gone = {axis % len(x.shape) for axis in axes.ravel().tolist()}
    result = _reduced(lambda *inputs: remake(op, inputs, keep_dims=False)[0], x, sorted(gone))
    if op.get_attr("keep_dims"):
        return x.holding(result.tensor, [1 if n in gone else s for n, s in enumerate(x.shape)])
    return result


def _reduced(reduce: Callable[..., tf.Tensor], x: Batched, axes: Sequence[int]) -> Batched:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if math.prod(shape) == math.prod(x.shape):
        return x.holding(x.tensor, shape)
    if x.shape[0] == 1:
        return x.holding(reduce(x.folded, [axis for axis in axes if axis]), shape)
    return x.holding(reduce(x.stacked, [axis + 1 for axis in axes]), shape)


def _after_rows(axes: np.ndarray) -> np.ndarray:
    return np.where(axes < 0, axes, axes + 1).astype(axes.dtype)


def _before(first: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: np.insert(values, 0, first, axis=0)


def _shifting(
    changes: dict[int, Callable[[np.ndarray], np.ndarray]], op: tf.Operation, *inputs: Value
) -> Result:
    """An operation that makes room for the rows when its axes or sizes get these changes."""
    changes = {place % len(inputs): change for place, change in changes.items()}
    if not _arrays(*(inputs[place] for place in changes)):
        return None
    count = _first(inputs).count
    views = [
        changes[n](np.asarray(x)) if n in changes else batched(x, count).stacked
        for n, x in enumerate(inputs)
    ]
    if op.type in ("OneHot", "Pack", "Unpack"):
        return remake(op, views, axis=_after_rows(np.asarray(op.get_attr("axis"))).item())
    return remake(op, views)


def _transpose(op: tf.Operation, x: Value, order: Value) -> Result:
    if not (isinstance(x, Batched) and isinstance(order, np.ndarray)):
        return None
    long = [axis for axis in (order % len(order)).tolist() if x.shape[axis] > 1]
    moved = x.tensor
    if long != sorted(long):
        squeezed = x.view(*(size for size in x.shape if size > 1))
        moved = tf.transpose(squeezed, [0, *(sorted(long).index(axis) + 1 for axis in long)])
    return x.holding(moved, [x.shape[axis] for axis in order])


def _broadcast(op: tf.Operation, x: Value, shape: Value) -> Result:
    if not (isinstance(x, Batched) and isinstance(shape, np.ndarray)):
        return None
    sizes, skip = shape.tolist(), int(shape[:1].tolist() == [1])
    view = x.view(*_aligned(x, len(sizes))[skip:])
    return x.holding(tf.broadcast_to(view, [x.count, *sizes[skip:]]), sizes)


def _strided(op: tf.Operation, *inputs: Value) -> Result:
    """StridedSlice, or its gradient, which takes a shape first and the gradient last."""
    first, *bounds = inputs[:4]
    x = inputs[4] if op.type == "StridedSliceGrad" else first
    shared = not any(isinstance(bound, Batched) for bound in bounds)
    if not (isinstance(x, Batched) and shared and _arrays(*inputs[:-4])):
        return None
    if not (_arrays(*bounds) or op.outputs[0].shape.is_fully_defined()):
        return None
    masks = {
        f"{name}_mask": op.get_attr(f"{name}_mask") << 1 | (name in ("begin", "end"))
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    bounds = [
        _before(n)(own) if isinstance(own, np.ndarray) else tf.pad(own, [(1, 0)], constant_values=n)
        for n, own in zip((0, 0, 1), bounds, strict=True)
    ]
    if op.type == "StridedSlice":
        return remake(op, [x.stacked, *bounds], **masks)
    sizes = np.asarray(first).tolist()
    shape = tf.stack([tf.cast(x.count, op.inputs[0].dtype), *sizes])
    return x.holding(remake(op, [shape, *bounds, x.stacked], **masks)[0], sizes)


def _gather(op: tf.Operation, table: Value, ids: Value, *rest: Value) -> Result:
    axis, depth = rest[0] if rest else np.array(0), op.get_attr("batch_dims")
    if not isinstance(axis, np.ndarray) or depth < 0:
        return None
    if not isinstance(table, Batched) and isinstance(ids, Batched) and axis == depth == 0:
        return remake(op, [table, ids.stacked, *rest])
    if not isinstance(table, Batched):
        return None
    if isinstance(ids, Batched) or depth:
        ids, depth = batched(ids, table.count).stacked, depth + 1
    return remake(op, [table.stacked, ids, axis % len(table.shape) + 1], batch_dims=depth)


def _with_row(places: Batched) -> tf.Tensor:
    """The indices of a GatherNd or ScatterNd, each after the number of its row."""
    rows = tf.cast(tf.range(places.count), places.tensor.dtype)
    rows = tf.reshape(rows, (-1, *[1] * len(places.shape)))
    return tf.concat([rows + tf.zeros_like(places.stacked[..., :1]), places.stacked], -1)


def _gather_nd(op: tf.Operation, table: Value, places: Value) -> Result:
    places = batched(places, _first([table, places]).count)
    if isinstance(table, Batched):
        return remake(op, [table.stacked, _with_row(places)])
    return remake(op, [table, places.stacked])


def _scatter_nd(op: tf.Operation, places: Value, values: Value, shape: Value) -> Result:
    if not isinstance(shape, np.ndarray):
        return None
    places, values = (batched(x, _first([places, values]).count) for x in (places, values))
    sizes = tf.stack([tf.cast(places.count, op.inputs[0].dtype), *shape.tolist()])
    return remake(op, [_with_row(places), values.stacked, sizes])


def _matmul(op: tf.Operation, a: Value, b: Value) -> Result:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    turn_a, turn_b = map(op.get_attr, flags)
    if not (op.inputs[0].dtype.is_floating and op.inputs[0].dtype == op.outputs[0].dtype):
        return None
    if isinstance(a, Batched) and not isinstance(b, Batched) and len(b.shape) == 2 and not turn_a:
        product = tf.matmul(a.view(a.shape[-1]), b, transpose_b=turn_b)
        return a.holding(product, (*a.shape[:-1], product.shape[1]))
    rank = max(len(a.shape), len(b.shape))
    views = [x.view(*_aligned(x, rank)) if isinstance(x, Batched) else x for x in (a, b)]
    return tf.matmul(*views, adjoint_a=turn_a, adjoint_b=turn_b)


def _einsum(op: tf.Operation, *inputs: Value) -> Result:
    """Without the axes of size 1, which lets them broadcast, and keeps oneDNN on its fast path."""
    *sources, target = subscripts(op)
    row = next(letter for letter in string.ascii_letters if letter not in "".join(sources))
    views, labels, sizes = [], [], dict[str, int]()
    for source, x in zip(sources, inputs, strict=True):
        long = [(label, size) for label, size in zip(source, x.shape, strict=True) if size != 1]
        shape, sizes = [size for _, size in long], sizes | dict(long)
        views.append(x.view(*shape) if isinstance(x, Batched) else tf.reshape(x, shape))
        labels.append(row * isinstance(x, Batched) + "".join(label for label, _ in long))
    equation = f"{','.join(labels)}->{row}{''.join(n for n in target if n in sizes)}"
    result = remake(op, views, equation=equation)[0]
    return _first(inputs).holding(result, [sizes.get(label, 1) for label in target])


def _filter_gradient(op: tf.Operation, x: Value, _: Value, g: Value) -> Result:
    x, g = (batched(value, _first([x, g]).count) for value in (x, g))
    convolution = Convolution.of(op)
    return convolution and x.holding(convolution.dense(x.stacked, g.stacked), convolution.shape)


def _convolve(op: tf.Operation, x: Value, kernel: Value) -> Result:
    if not isinstance(x, Batched) or isinstance(kernel, Batched):
        return None
    result = (own := Convolution.of(op)) and own.one_channel(x.stacked, kernel)
    shape = op.outputs[0].shape
    return _folding([0], op, x, kernel) if result is None else x.holding(result, shape)


def _blocks(op: tf.Operation, x: Value, block: Value, margins: Value) -> Result:
    """SpaceToBatchND or its inverse. The rows are one more axis of space, in blocks of 1."""
    if not (isinstance(x, Batched) and _arrays(block, margins)):
        return None
    order = [1, 0, *range(2, len(x.shape) + 1)]
    sizes = _before(1)(np.asarray(block)), _before(0)(np.asarray(margins))
    return tf.transpose(remake(op, [tf.transpose(x.stacked, order), *sizes])[0], order)


def _segment_sum(op: tf.Operation, values: Value, ids: Value, size: Value) -> Result:
    if not isinstance(size, np.ndarray):
        return None
    values, ids = (batched(x, _first([values, ids]).count) for x in (values, ids))
    places = tf.cast(ids.view(positions := math.prod(ids.shape)), tf.int64)
    # An id that is too large must stay an error, and not land in the next row.
    places = tf.where(places < size.item(), places, tf.cast(ids.count, tf.int64) * size.item())
    return summed_by(places, values.view(positions, *values.shape[len(ids.shape) :]), size.item())


def alone(op: tf.Operation, inputs: Sequence[Value], count: tf.Tensor) -> list[tf.Tensor]:
    """Any operation, once for each row. It never sees two rows, so it cannot mix them."""

    def one(rows: list[tf.Tensor]) -> list[tf.Tensor]:
        given = iter(rows)
        return remake(op, [next(given) if isinstance(x, Batched) else x for x in inputs])

    def loop(*rows: tf.Tensor) -> list[tf.Tensor]:
        return tf.map_fn(one, list(rows), fn_output_signature=[t.dtype for t in op.outputs])

    rows = [x.stacked for x in inputs if isinstance(x, Batched)] or [tf.range(count)]
    if op.op_def.is_stateful or not all(isinstance(x, Batched | np.ndarray) for x in inputs):
        return loop(*rows)
    # A loop is slow to trace, and a model repeats its operations: dropout's draws, for example.
    fixed = [None if isinstance(x, Batched) else (x.shape, *x.ravel().tolist()) for x in inputs]
    attributes = sorted((name, str(value)) for name, value in op.node_def.attr.items())
    loops = graphs.current_graph().get_collection_ref((op.type, *fixed, *attributes))
    loops[:] = loops or [tf.function(loop, autograph=False)]
    return list(loops[0](*rows))


_ELEMENTWISE = """
    Abs Acos Acosh Add AddV2 AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil CheckNumerics Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag IsFinite IsInf
    IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Mul MulNoNan Neg NotEqual Pow Real RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StringToHashBucketFast Sub
    Tan Tanh TruncateMod Xdivy Xlog1py Xlogy
"""
_SAME_SHAPES = """
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad Select SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""
_FOLDING = {
    (0,): """
        AvgPool AvgPool3D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches LRN
        MaxPool MaxPool3D ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
        SpaceToDepth
    """,
    (0, 1): "ResizeBilinearGrad SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    (0, 1, 2): "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad",
    (1,): "AvgPool3DGrad AvgPoolGrad",
    (2,): "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
}
_AXIS_LAST = "ArgMax ArgMin ConcatV2 Cumprod Cumsum ReverseV2"
_LAST_AXES = "Bitcast Cholesky FFT FFT2D IFFT IFFT2D MatrixDeterminant MatrixInverse MatrixSolve"
_SHIFTING: dict[str, dict[int, Callable[[np.ndarray], np.ndarray]]] = {
    **{name: {-1: _after_rows} for name in _AXIS_LAST.split()},
    **{name: {} for name in _LAST_AXES.split()},
    **{name: {1: np.asarray} for name in ("IRFFT", "RFFT", "TopKV2")},
    **{name: {1: _before(0)} for name in ("MirrorPad", "MirrorPadGrad", "Pad")},
    "MatrixBandPart": dict.fromkeys((1, 2), np.asarray),
    "MatrixDiagPartV3": dict.fromkeys((1, 2), np.asarray),
    "MatrixDiagV3": dict.fromkeys((1, 2, 3, 4), np.asarray),
    "OneHot": dict.fromkeys((1, 2, 3), np.asarray),
    "Pack": {},
    "PadV2": {1: _before(0), 2: np.asarray},
    "Roll": {1: np.asarray, 2: _after_rows},
    "Slice": {1: _before(0), 2: _before(-1)},
    "Split": {0: _after_rows},
    "SplitV": {1: np.asarray, 2: _after_rows},
    "Tile": {1: _before(1)},
    "Unpack": {},
}

RULES: dict[str, Callable[..., Result]] = {
    **dict.fromkeys(graphs.RESHAPING_OPS - {"Identity"}, _reshape),
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_SAME_SHAPES.split(), _same_shapes),
    **{name: partial(_folding, at) for at, names in _FOLDING.items() for name in names.split()},
    **{name: partial(_shifting, changes) for name, changes in _SHIFTING.items()},
    **dict.fromkeys(["All", "Any", "Max", "Mean", "Min", "Prod", "Sum"], _reduce),
    **dict.fromkeys(["BatchMatMulV2", "BatchMatMulV3", "MatMul"], _matmul),
    **dict.fromkeys(FILTER_GRADIENTS, _filter_gradient),
    **dict.fromkeys(["GatherV2", "ResourceGather"], _gather),
    **dict.fromkeys(["StridedSlice", "StridedSliceGrad"], _strided),
    **dict.fromkeys(["BatchToSpaceND", "SpaceToBatchND"], _blocks),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    "BiasAdd": _bias,
    "BiasAddGrad": _bias_gradient,
    "BroadcastTo": _broadcast,
    "Conv2D": _convolve,
    "Einsum": _einsum,
    "GatherNd": _gather_nd,
    "LookupTableFindV2": _lookup,
    "ScatterNd": _scatter_nd,
    "Transpose": _transpose,
    "UnsortedSegmentSum": _segment_sum,
}
