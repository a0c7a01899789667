"""A convolution's kernel gradient for each row: a product of windows of the input with g."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from gradscope.base import device
from gradscope.engine.graphs import remake

_DEPTHWISE = "DepthwiseConv2dNativeBackpropFilter"
FILTER_GRADIENTS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", _DEPTHWISE)
_FEW_CHANNELS = 16
_WORTH_COMPILING = 2**15  # multiplications a row
_compiled_matmul = tf.function(tf.matmul, jit_compile=True, autograph=False)


class Convolution:
    """Made from TensorFlow's own operation for the gradient, or a Conv2D, in the graph of one row.

    The methods take that operation's input x and gradient g with the row as one more axis. A row
    may be several images, as under TimeDistributed or with a dilation.
    """

    def __init__(self, op: tf.Operation) -> None:
        forward = op.type == "Conv2D"
        kernel, g = (op.inputs[1], op.outputs[0]) if forward else (op.outputs[0], op.inputs[2])
        self._op, self.shape = op, tuple(kernel.shape)
        self._kernel = self.shape[:-2]
        self._channels_first = op.get_attr("data_format").startswith(b"NC")
        space = slice(2, None) if self._channels_first else slice(1, -1)
        self._strides = tuple(op.get_attr("strides")[space])
        self._dilations = tuple(op.get_attr("dilations")[space])
        self._images, self._positions = g.shape[0], tuple(g.shape[space])
        channels = op.inputs[0].shape[1 if self._channels_first else -1]
        self._groups = channels if op.type == _DEPTHWISE else channels // self.shape[-2]
        self.is_plain = self._groups == 1
        self.positions = self._images * math.prod(self._positions)
        work = self.positions * math.prod(self.shape)
        self._compiles = self.is_plain and device.on_cpu() and work >= _WORTH_COMPILING
        reach = (np.array(self._kernel) - 1) * self._dilations
        needed = (np.array(self._positions) - 1) * self._strides + reach + 1
        lacking = np.maximum(needed - op.inputs[0].shape[space].as_list(), 0)
        self._padding = np.stack([lacking // 2, lacking - lacking // 2], axis=1)
        if op.get_attr("padding") == b"EXPLICIT":
            self._padding = np.reshape(op.get_attr("explicit_paddings"), (-1, 2))[space]

    @classmethod
    def of(cls, op: tf.Operation) -> "Convolution | None":
        known = all(t.shape.is_fully_defined() for t in (*op.inputs, *op.outputs))
        return cls(op) if known else None

    def factors(self, x: tf.Tensor, g: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """(N, T, K × C) and (N, T, O), where T counts the windows."""
        # Windows are several times the input's size, so they wait until they can be used.
        with tf.control_dependencies([g]):
            x = tf.identity(x)
        left, right = self._windows(self._padded(x)), self._images_of(g)
        return self._by_position(left), self._by_position(right)

    def dense(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        at_once = tf.executing_eagerly()  # a few rows, for which nothing is worth compiling
        if at_once and not self.is_plain:
            return tf.stack([self.total(x[n : n + 1], g[n : n + 1]) for n in range(len(x))])
        if self._op.type == _DEPTHWISE:
            g = tf.reshape(self._images_of(g), (-1, self.positions, *self.shape[-2:]))
            x = self._padded(x)
            parts = (self._by_position(x[:, *part])[..., None] for part in self._entries())
            return tf.stack([tf.reduce_sum(part * g, axis=1) for part in parts], axis=1)
        compiles = self._compiles and not at_once
        if compiles and self.shape[-2] < _FEW_CHANNELS:
            return tf.function(self._thin, jit_compile=True, autograph=False)(x, g)
        left, right = self.factors(x, g)
        if self.is_plain:
            # Without oneDNN, XLA multiplies small matrices 2 to 3 times faster.
            product = _compiled_matmul if compiles and not device.has_onednn() else tf.matmul
            return product(left, right, transpose_a=True)
        grouped = (-1, self.positions, math.prod(self._kernel), self._groups, self.shape[-2])
        right = tf.reshape(right, (*grouped[:2], self._groups, self.shape[-1] // self._groups))
        return tf.einsum("ntkgi,ntgo->nkigo", tf.reshape(left, grouped), right)

    def total(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        """The sum over rows, by TensorFlow's own kernel."""
        x, g = (tf.reshape(t, (-1, *t.shape[2:])) for t in (x, g))
        return remake(self._op, [x, self.shape, g])[0]

    def one_channel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
        """The convolution itself, where XLA's is 2 to 4 times faster than TensorFlow's."""

        def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
            x = self._padded(x)[..., 0]
            weights = tf.unstack(tf.reshape(kernel, (-1, self.shape[-1], 1, 1, 1)))
            terms = [x[:, *part] * w for part, w in zip(self._entries(), weights, strict=True)]
            return tf.transpose(tf.add_n(terms), (1, 2, 3, 0))

        small = self.shape[-2] == 1 and math.prod(self._kernel) <= 25 and x.dtype == tf.float32
        if small and self._compiles and not (self._channels_first or device.has_onednn()):
            return tf.function(convolve, jit_compile=True, autograph=False)(x, kernel)
        return None

    def _images_of(self, rows: tf.Tensor) -> tf.Tensor:
        images = tf.reshape(rows, (-1, *rows.shape[2:]))
        order = [0, *range(2, images.shape.rank), 1]
        return tf.transpose(images, order) if self._channels_first else images

    def _padded(self, x: tf.Tensor) -> tf.Tensor:
        x = self._images_of(x)
        return tf.pad(x, [(0, 0), *self._padding.tolist(), (0, 0)]) if self._padding.any() else x

    def _by_position(self, images: tf.Tensor) -> tf.Tensor:
        return tf.reshape(images, (-1, self.positions, images.shape[-1]))

    def _thin(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        """With few channels, windows are quick to copy only if the positions come last."""
        x = self._padded(x)
        x = tf.transpose(x, [0, x.shape.rank - 1, *range(1, x.shape.rank - 1)])
        for axis in reversed(range(len(self._kernel))):
            before = (slice(None),) * (axis + 2)
            x = tf.concat([x[(*before, part)] for part in self._slices(axis)], axis=1)
        g = tf.reshape(self._images_of(g), (-1, math.prod(self._positions), self.shape[-1]))
        products = tf.reshape(x, (-1, x.shape[1], g.shape[1])) @ g
        return tf.reduce_sum(tf.reshape(products, (-1, self._images, *self.shape)), axis=1)

    def _slices(self, axis: int) -> list[slice]:
        """For each entry of the kernel along an axis, the input under it."""
        stride, starts = self._strides[axis], np.arange(self._kernel[axis]) * self._dilations[axis]
        reach = (self._positions[axis] - 1) * stride + 1
        return [slice(start, start + reach, stride) for start in starts.tolist()]

    def _windows(self, x: tf.Tensor) -> tf.Tensor:
        """(images, *positions, K × C). A gather is several times faster than extract_patches."""
        *space, channels = x.shape[1:]
        grid = np.arange(math.prod(space), dtype=np.int32).reshape(space)
        places = np.stack([grid[part] for part in self._entries()], axis=-1).ravel()
        if not np.array_equal(places, grid.ravel()):
            x = tf.gather(tf.reshape(x, (-1, grid.size, channels)), places, axis=1)
        return tf.reshape(x, (-1, *self._positions, math.prod(self._kernel) * channels))

    def _entries(self) -> Iterator[tuple[slice, ...]]:
        return itertools.product(*map(self._slices, range(len(self._kernel))))
