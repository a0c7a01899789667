"""The windows of its input that a convolution reads."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.engine.factors import by_position

Axes = tuple[int, ...]

_FEW_CHANNELS = 16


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
        x, axes = self.x, [self.positions, self.strides, self.kernel, self.dilations]
        if x.shape[-1] < _FEW_CHANNELS and min(len(self.kernel), *self.kernel) > 1:
            # A gather's cost is in the number of copies, so join each window's rows first.
            ones, rest = (1,) * (len(self.kernel) - 1), tuple(x.shape[1:-2])
            x = _unfolded(x, (*rest, self.positions[-1]), *((*ones, a[-1]) for a in axes[1:]))
            axes[1:] = [(*a[:-1], 1) for a in axes[1:]]
        return by_position(_unfolded(x, *axes))


def _unfolded(x: Any, positions: Axes, strides: Axes, kernel: Axes, dilations: Axes) -> Any:
    """(N, *positions, K × C)."""
    *space, channels = x.shape[1:]

    def offsets(counts: Axes, steps: Axes) -> np.ndarray:
        grid = np.indices(counts).reshape(len(counts), -1) * np.array(steps)[:, None]
        return np.ravel_multi_index(tuple(grid), space).astype(np.int32)

    places = (offsets(positions, strides)[:, None] + offsets(kernel, dilations)).ravel()
    if not np.array_equal(places, np.arange(math.prod(space))):
        x = tf.gather(by_position(x), places, axis=1)
    return tf.reshape(x, (-1, *positions, math.prod(kernel) * channels))
