"""Putting a batch's results together in main memory.

On a CPU, a large gradient costs more to allocate than to compute: TensorFlow gets fresh memory
4 kB at a time, where NumPy asks for huge pages. So the graph stops at such a gradient's factors,
and they are expanded here, straight into the result, in memory that an earlier result has left.
"""

import math
import weakref
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.base import device
from gradscope.base.factors import outer_rows
from gradscope.engine.factors.terms import Gradient, Outer, Scattered
from gradscope.engine.graphs import Shape, map_tensors, tensors_in
from gradscope.engine.request import Results

_ALIGNMENT = 64  # TensorFlow's, for memory that it shares


class Buffers:
    """Memory for a program's results, which is lent again once nothing refers to it."""

    def __init__(self) -> None:
        self._rows, self._free = 0, dict[int, list[np.ndarray]]()

    def empty(self, shape: Shape, dtype: tf.DType) -> np.ndarray:
        if shape[0] != self._rows:  # so that batches of many sizes do not pile up
            self._rows, self._free = shape[0], {}
        size = math.prod(shape) * dtype.size
        free = self._free.setdefault(size, [])
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, so that this array and not `memory` is the base of every view.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, free.append, memory).atexit = False
        start = -lent.ctypes.data % _ALIGNMENT
        return lent[start : start + size].view(dtype.as_numpy_dtype).reshape(shape)


class Assembly:
    """The results of `rows` rows, filled from any thread. `like` shows their shapes."""

    def __init__(self, rows: int, like: Results, buffers: Buffers) -> None:
        self._given = map_tensors(
            lambda t: buffers.empty((rows, *t.shape[1:]), t.dtype), replace(like, gradients={})
        )
        self._dense = {
            name: buffers.empty((rows, *gradient.shape), tensors_in(gradient)[-1].dtype)
            for name, gradient in like.gradients.items()
        }

    def fill(self, start: int, part: Results) -> None:
        """`part` holds arrays."""
        given = tensors_in(replace(part, gradients={}))
        for whole, values in zip(tensors_in(self._given), given, strict=True):
            whole[start : start + len(values)] = values
        for name, gradient in part.gradients.items():
            _expand(gradient, self._dense[name][start : start + len(tensors_in(gradient)[0])])

    def results(self) -> Results:
        joined = replace(self._given, per_example=self._given.per_example | self._dense)
        return map_tensors(lambda a: tf.experimental.dlpack.from_dlpack(a.__dlpack__()), joined)


def expanded(results: Results, buffers: Buffers) -> Results:
    """The results of one call, with what is left in `gradients` expanded."""
    if not results.gradients:
        return results
    rows, deferred = len(results.loss), Results(None, results.gradients)
    assembly, size = Assembly(rows, deferred, buffers), -(-rows // device.cores())
    arrays = map_tensors(np.asarray, deferred)

    def fill(start: int) -> None:
        assembly.fill(start, map_tensors(lambda array: array[start : start + size], arrays))

    list(device.pool().map(fill, range(0, rows, size)))
    dense = results.per_example | assembly.results().per_example
    return replace(results, gradients={}, per_example=dense)


def _expand(gradient: Gradient, out: np.ndarray) -> None:
    match gradient.terms:
        case (Outer(left, right),):
            outer_rows(left, right, out.reshape(len(out), left.shape[2], -1))
        case (Scattered(ids, values, size),):  # the ids are distinct, and assigning is faster
            out.fill(0)
            rows, places = np.nonzero(ids >= 0)
            out.reshape(len(out), size, -1)[rows, ids[rows, places]] = values[rows, places]
