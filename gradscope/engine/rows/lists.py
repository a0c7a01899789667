"""TensorFlow's lists, which hold a loop's steps and what it keeps for the way back.

A rebuilt list holds all the rows in each element. A value that is the same at every step, such as
a weight or a shape, is not stored at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.graphs import Shape
from gradscope.engine.rows.batching import Batched, Value, batched

NOTHING = np.zeros(0)  # what a branch leaves in place of a value that another one keeps


@dataclass(frozen=True, eq=False)
class Listed:
    handle: tf.Tensor
    dtype: tf.DType
    size: int | None = None  # of an array, whose elements are set and got
    depth: int = 0  # of a stack, whose elements are pushed and popped
    shape: Shape | None = None  # of one row's element
    has_rows: bool | None = None  # None until it is written to
    always: "Item | None" = None  # every element, in place of those of the handle
    opened: "Callable[[tf.Tensor], Item] | None" = None  # where an element is no plain tensor

    @property
    def is_new_stack(self) -> bool:
        return self.size is None and not self.depth and self.handle.op.type == "EmptyTensorList"


Item: TypeAlias = Value | Listed
Count: TypeAlias = tf.Tensor | None  # of the rows, or None for the graph of one row


def takes(op: tf.Operation) -> bool:
    return any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs))


def converted(op: tf.Operation, inputs: Sequence[Item], count: Count) -> list[Item]:
    """Raises NotImplementedError for a use of lists that has no rule."""
    match op.type, *inputs:
        case ("OptionalFromValue" | "OptionalGetValue", value) if value is not NOTHING:
            return [value]
        case ("OptionalNone",):
            return [NOTHING]
        case ("EmptyTensorList", *_):
            return [empty(op.get_attr("element_dtype"))]
        case "TensorListReserve", shape, np.ndarray() as size:
            return [replace(array(op.get_attr("element_dtype"), size.item()), shape=_shape(shape))]
        case "TensorListFromTensor", Batched() | tf.Tensor() | np.ndarray() as x, _:
            return [_unstacked(x, op.inputs[0].dtype, count)]
        case "TensorListLength", Listed(size=int(size)):
            return [np.array(size, np.int32)]
        case "TensorListElementShape", Listed(shape=shape):
            return [np.array(-1 if shape is None else shape, op.outputs[0].dtype.as_numpy_dtype)]
        case "TensorListPushBack", Listed() as stack, value:
            return [_pushed(stack, value, count)]
        case "TensorListPopBack", Listed() as stack, _:
            return _popped(stack, count)
        case "TensorListSetItem", Listed() as items, tf.Tensor() | np.ndarray() as index, value:
            grows = op.node_def.attr["resize_if_index_out_of_bounds"].b
            return [
                replace(written(items, index, value, count), size=None if grows else items.size)
            ]
        case "TensorListGetItem", Listed() as items, tf.Tensor() | np.ndarray() as index, shape:
            return [_got(_typed(items, shape, count), index, op, count)]
        case "TensorListStack", Listed() as items, shape:
            return [stacked(_typed(items, shape, count), count)]
        case "ZerosLike", value:
            return [_zeros(value)]
        case "AddN", *parts:
            return [_added([part for part in parts if part is not NOTHING], count)]
    raise NotImplementedError


def empty(dtype: tf.DType, most: int = -1) -> Listed:
    make = tf.raw_ops.EmptyTensorList
    return Listed(make(element_shape=-1, max_num_elements=most, element_dtype=dtype), dtype)


def array(dtype: tf.DType, size: int) -> Listed:
    make = tf.raw_ops.TensorListReserve
    return Listed(make(element_shape=-1, num_elements=size, element_dtype=dtype), dtype, size)


def written(items: Listed, index: Value, value: Item, count: Count) -> Listed:
    items, tensor = _admitted(items, value, count)
    handle = tf.raw_ops.TensorListSetItem(input_handle=items.handle, index=index, item=tensor)
    return replace(items, handle=handle)


def stacked(items: Listed, count: Count) -> Value:
    if items.size is None or items.shape is None:
        raise NotImplementedError
    steps = tf.raw_ops.TensorListStack(
        input_handle=items.handle,
        element_shape=_stored_shape(items, count),
        element_dtype=items.dtype,
        num_elements=items.size,
    )
    if not items.has_rows:
        return tf.ensure_shape(steps, (items.size, *items.shape))
    steps.set_shape((items.size, None, *_packed(items.shape)))
    return Batched(_swapped(steps), (items.size, *items.shape), count)


def packed(value: Value, count: Count) -> tf.Tensor:
    """As a loop carries it, and a list holds it: with the rows, if there is a count."""
    if count is None:
        return tf.convert_to_tensor(value)
    return batched(value, count).view(*_packed(tuple(value.shape)))


def unpacked(tensor: tf.Tensor, shape: Shape, count: Count) -> Value:
    tensor.set_shape(shape if count is None else (None, *_packed(shape)))
    return tensor if count is None else Batched(tensor, shape, count)


def tensor_of(value: Item | None) -> tf.Tensor | None:
    """That which ties a value to a graph."""
    if isinstance(value, Listed):
        return value.handle if value.always is None else tensor_of(value.always)
    tensor = value.tensor if isinstance(value, Batched) else value
    return tensor if tf.is_symbolic_tensor(tensor) else None


def has_rows(value: Item | None) -> bool:
    if isinstance(value, Listed):
        return bool(value.has_rows or value.opened) or has_rows(value.always)
    return isinstance(value, Batched)


def _packed(shape: Shape) -> Shape:
    return shape[1:] if shape[:1] == (1,) else shape


def _swapped(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def _shape(given: Item) -> Shape | None:
    is_known = isinstance(given, np.ndarray) and given.ndim == 1 and (given >= 0).all()
    return tuple(np.asarray(given).tolist()) if is_known else None


def _stored_shape(items: Listed, count: Count) -> tf.Tensor:
    assert items.shape is not None
    sizes = [count, *_packed(items.shape)] if items.has_rows else items.shape
    return tf.convert_to_tensor(sizes, tf.int32)


def _unstacked(x: Value, dtype: tf.DType, count: Count) -> Listed:
    size, *shape = x.shape
    rows = count is not None and (isinstance(x, Batched) or dtype.is_floating)
    steps = _swapped(batched(x, count).view(size, *_packed(tuple(shape)))) if rows else x
    handle = tf.raw_ops.TensorListFromTensor(tensor=steps, element_shape=-1)
    return Listed(handle, dtype, size, shape=tuple(shape), has_rows=rows)


def _admitted(items: Listed, value: Item, count: Count) -> tuple[Listed, tf.Tensor]:
    """Floats always get rows, so that a list and its gradient can be read before they are set."""
    if isinstance(value, Listed) or items.always is not None or None in tuple(value.shape):
        raise NotImplementedError
    rows, shape = items.has_rows, tuple(value.shape)
    if rows is None:
        rows = count is not None and (has_rows(value) or tf.as_dtype(value.dtype).is_floating)
    if (has_rows(value) and not rows) or items.shape not in (None, shape):
        raise NotImplementedError
    return replace(items, shape=shape, has_rows=rows), packed(value, count if rows else None)


def _typed(items: Listed, shape: Item, count: Count) -> Listed:
    """For reading, where nothing may have been written yet."""
    own = _shape(shape) if items.shape is None else items.shape
    if own is None or (items.has_rows is None and not items.dtype.is_floating):
        raise NotImplementedError
    rows = count is not None if items.has_rows is None else items.has_rows
    return replace(items, shape=own, has_rows=rows)


def _got(items: Listed, index: Value, op: tf.Operation, count: Count) -> Value:
    assert items.shape is not None
    [tensor] = graphs.remake(op, [items.handle, index, _stored_shape(items, count)])
    return unpacked(tensor, items.shape, count if items.has_rows else None)


def _pushed(stack: Listed, value: Item, count: Count) -> Listed:
    tensor, deeper = tensor_of(value), replace(stack, depth=stack.depth + 1)
    if not stack.depth and (tensor is None or tensor.graph is not graphs.current_graph()):
        return replace(deeper, always=value)
    if stack.dtype != tf.variant:
        deeper, tensor = _admitted(deeper, value, count)
    elif stack.depth:
        raise NotImplementedError
    else:
        tensor, opened = _closed(value, count)
        deeper = replace(deeper, opened=opened)
    handle = tf.raw_ops.TensorListPushBack(input_handle=stack.handle, tensor=tensor)
    return replace(deeper, handle=handle)


def _closed(value: Item, count: Count) -> tuple[tf.Tensor, Callable[[tf.Tensor], Item]]:
    """An inner loop's list, or what a branch keeps, as one element; and how to open that."""
    if isinstance(value, Listed) and value.always is not None:
        tensor, opened = _closed(value.always, count)
        return tensor, lambda element: replace(value, always=opened(element))
    if isinstance(value, Listed):
        return value.handle, lambda element: replace(value, handle=element)
    count = count if has_rows(value) else None
    tensor, shape = packed(value, count), tuple(value.shape)
    get = partial(tf.raw_ops.OptionalGetValue, output_types=[tensor.dtype], output_shapes=[None])
    return (
        tf.raw_ops.OptionalFromValue(components=[tensor]),
        lambda element: unpacked(get(optional=element)[0], shape, count),
    )


def _popped(stack: Listed, count: Count) -> list[Item]:
    rest = replace(stack, depth=stack.depth - 1)
    if stack.always is not None:
        return [rest, stack.always]
    pop = tf.raw_ops.TensorListPopBack
    handle, tensor = pop(input_handle=stack.handle, element_shape=-1, element_dtype=stack.dtype)
    if stack.opened:
        tensor.set_shape(())
        return [replace(rest, handle=handle), stack.opened(tensor)]
    if stack.shape is None:
        raise NotImplementedError
    value = unpacked(tensor, stack.shape, count if stack.has_rows else None)
    return [replace(rest, handle=handle), value]


def _zeros(value: Item) -> Item:
    if not isinstance(value, Listed):
        return value if value is NOTHING else tf.zeros(value.shape, value.dtype)
    if value.size is None and not value.depth:
        return empty(value.dtype)
    if value.always is not None:
        return replace(value, always=_zeros(value.always))
    return replace(value, handle=tf.raw_ops.ZerosLike(x=value.handle))


def _added(parts: list[Item], count: Count) -> Item:
    if not parts:
        return NOTHING
    values = [part for part in parts if not isinstance(part, Listed)]
    if len(values) == len(parts):
        count = count if any(map(has_rows, values)) else None
        total = tf.add_n([packed(value, count) for value in values])
        return unpacked(total, tuple(values[0].shape), count)
    lists = [part for part in parts if isinstance(part, Listed)]
    lists = [one for one in lists if not graphs.is_zero(one.always)] or lists[:1]
    if len(lists) == 1:
        return lists[0]
    typed = [one for one in lists if one.has_rows is not None] or lists
    stored = all(one.always is None and not one.opened for one in lists)
    if not stored or len({one.has_rows for one in typed}) > 1:
        raise NotImplementedError
    return replace(typed[0], handle=tf.raw_ops.AddN(inputs=[one.handle for one in lists]))
