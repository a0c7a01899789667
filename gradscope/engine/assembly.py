"""Putting a batch's results together in main memory.

On a CPU, a large gradient costs more to allocate than to compute: TensorFlow gets fresh memory
4 kB at a time, where NumPy asks for huge pages. So the graph stops at a gradient's small factors,
under ("deferred", weight, part), and they are expanded here, straight into the result.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.engine import cpu
from gradscope.engine.graphs import Tensors
from gradscope.store import Key

_ALIGNMENT = 64  # TensorFlow's, for memory that it shares


class Assembly:
    """The results of `rows` rows, filled from any thread. `shapes` are the weights'."""

    def __init__(self, rows: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._rows, self._shapes = rows, shapes
        self._arrays: dict[Key, np.ndarray] = {}
        self._mutex = threading.Lock()

    def fill(self, start: int, results: Mapping[Key, np.ndarray]) -> None:
        for key, values in results.items():
            if key[0] != "deferred":
                self._rows_of(key, start, values, values.shape[1:])[...] = values
            elif key[2] in ("right", "values"):
                name = key[1]
                out = self._rows_of(("per_example", name), start, values, self._shapes[name])
                if key[2] == "right":
                    _outer(out, results["deferred", name, "left"], values)
                else:
                    _scatter(out, results["deferred", name, "ids"], values)

    def tensors(self) -> Tensors:
        return {
            k: tf.experimental.dlpack.from_dlpack(a.__dlpack__()) for k, a in self._arrays.items()
        }

    def _rows_of(
        self, key: Key, start: int, like: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        with self._mutex:
            if key not in self._arrays:
                self._arrays[key] = _aligned((self._rows, *shape), like.dtype)
        return self._arrays[key][start : start + len(like)]


def expanded(results: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """The results of one call, with the deferred ones expanded in their places."""
    deferred = {key: np.asarray(value) for key, value in results.items() if key[0] == "deferred"}
    if not deferred:
        return results
    rows = len(next(iter(deferred.values())))
    assembly, size = Assembly(rows, shapes), -(-rows // cpu.cores())

    def fill(start: int) -> None:
        assembly.fill(start, {key: part[start : start + size] for key, part in deferred.items()})

    list(cpu.pool().map(fill, range(0, rows, size)))
    results = {("per_example", k[1]) if k in deferred else k: value for k, value in results.items()}
    return results | assembly.tensors()


def _outer(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # non-finite gradients are reported elsewhere
        shape = len(out), left.shape[1], right.shape[1]
        np.multiply(left[:, :, None], right[:, None, :], out=out.reshape(shape))


def _scatter(out: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
    rows, places = np.nonzero(ids >= 0)
    out[rows, ids[rows, places]] = values[rows, places]


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)  # free for large arrays, and _scatter needs it
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
