"""The windows of its input that a convolution reads."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf


class Windows:
    """`x` is (N, *space, C), and `positions` is the output's spatial shape."""

    def __init__(self, layer: Any, x: Any, positions: Any) -> None:
        self.kernel = tuple(layer.kernel_size)
        self.positions = tuple(positions)
        self.strides = tuple(layer.strides)
        self.dilations = tuple(layer.dilation_rate)
        pads = []
        for size, count, width, stride, dilation in zip(
            x.shape[1:-1], self.positions, self.kernel, self.strides, self.dilations, strict=True
        ):
            reach = (width - 1) * dilation
            lacking = max((count - 1) * stride + reach + 1 - size, 0)
            before = {"valid": 0, "same": lacking // 2, "causal": reach}[layer.padding]
            pads.append((before, max(lacking - before, 0)))
        self.x = tf.pad(x, [(0, 0), *pads, (0, 0)]) if np.any(pads) else x

    def shifted(self) -> Iterator[Any]:
        """For each kernel entry in order, the input under it: (N, *positions, C)."""
        for entry in itertools.product(*map(range, self.kernel)):
            slices = [
                slice(offset * dilation, offset * dilation + (count - 1) * stride + 1, stride)
                for offset, dilation, count, stride in zip(
                    entry, self.dilations, self.positions, self.strides, strict=True
                )
            ]
            yield self.x[(slice(None), *slices)]

    def patches(self) -> Any:
        """(N, T, K × C): every window, flattened as the kernel is."""
        *space, channels = self.x.shape[1:]
        flat = tf.reshape(self.x, (-1, math.prod(space), channels))
        places = self._offsets(self.positions, self.strides)[:, None]
        places = places + self._offsets(self.kernel, self.dilations)
        if not np.array_equal(places.ravel(), np.arange(flat.shape[1])):
            flat = tf.gather(flat, places.ravel(), axis=1)
        return tf.reshape(flat, (-1, len(places), places.shape[1] * channels))

    def _offsets(self, counts: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
        """The places in the flattened input of a grid with these steps."""
        grid = np.indices(counts).reshape(len(counts), -1) * np.array(steps)[:, None]
        return np.ravel_multi_index(tuple(grid), tuple(self.x.shape[1:-1])).astype(np.int32)
