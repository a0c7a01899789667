"""Conv2D on one or two channels, recast so that a CPU can use its vector registers.

Each run of four pixels along a row becomes one pixel with four times the channels, in the input
and in the output. The kernel becomes a banded matrix. That is more arithmetic in less time.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.engine import cpu
from gradscope.engine.factors import Dense, Outer, by_position
from gradscope.engine.rules.windows import Windows

_RUN = 4


def is_thin(layer: Any) -> bool:
    return (
        cpu.on_cpu()
        and layer.kernel.shape[-2] <= 2
        and layer.kernel_size[1] > 1
        and (layer.groups, *layer.strides, *layer.dilation_rate) == (1,) * 5
        and layer.data_format == "channels_last"
    )


class Tiled:
    def __init__(self, layer: Any, x: Any) -> None:
        self.shape = self.height, self.width, self.channels, self.filters = tuple(
            layer.kernel.shape
        )
        lost = (self.height - 1, self.width - 1) if layer.padding == "valid" else (0, 0)
        self.positions = x.shape[1] - lost[0], x.shape[2] - lost[1]
        self.runs = -(-self.positions[1] // _RUN)
        self.span = -(-(_RUN + self.width - 1) // _RUN)  # the runs that one run of outputs reads
        x = Windows(layer, x, self.positions).x
        x = _widened(x, (self.runs + self.span - 1) * _RUN)
        self.x = tf.reshape(x, (-1, x.shape[1], x.shape[2] // _RUN, _RUN * self.channels))

    def convolve(self, kernel: Any, bias: Any) -> Any:
        """The layer's pre-activation."""
        entries = tf.reshape(tf.cast(kernel, self.x.dtype), [-1])
        places = np.full(
            self.height * self.span * _RUN**2 * self.channels * self.filters, entries.shape[0]
        )
        places[self._band()] = np.arange(entries.shape[0])[:, None]
        banded = tf.gather(tf.pad(entries, [(0, 1)]), places)
        banded = tf.reshape(banded, (self.height, self.span, self.x.shape[3], -1))
        y = tf.nn.conv2d(self.x, banded, 1, "VALID")
        if bias is not None:
            y = tf.nn.bias_add(y, tf.tile(tf.cast(bias, y.dtype), [_RUN]))
        y = tf.reshape(y, (-1, self.positions[0], self.runs * _RUN, self.filters))
        return y if y.shape[2] == self.positions[1] else y[:, :, : self.positions[1]]

    def kernel_gradients(self, g: Any) -> Dense:
        grid = self.positions[0], self.runs
        g = tf.reshape(_widened(g, self.runs * _RUN), (-1, *grid, _RUN * self.filters))
        geometry = SimpleNamespace(
            kernel_size=(self.height, self.span),
            strides=(1, 1),
            dilation_rate=(1, 1),
            padding="valid",
        )
        patches = Windows(geometry, self.x, grid).patches()
        banded = Outer(patches, by_position(g), (patches.shape[2] * g.shape[3],)).dense()
        runs = tf.gather(banded, self._band().T, axis=1)
        return Dense(tf.reshape(tf.reduce_sum(runs, axis=1), (-1, *self.shape)))

    def _band(self) -> np.ndarray:
        """(kernel entries, pixels of a run): where each stands in the flattened banded kernel."""
        row, column, channel, filter_, pixel = np.indices((*self.shape, _RUN))
        sizes = self.height, self.span * _RUN, self.channels, _RUN, self.filters
        places = np.ravel_multi_index((row, column + pixel, channel, pixel, filter_), sizes)
        return places.reshape(-1, _RUN)


def _widened(images: Any, width: int) -> Any:
    lacking = width - images.shape[2]
    return tf.pad(images, [(0, 0), (0, 0), (0, lacking), (0, 0)]) if lacking else images
