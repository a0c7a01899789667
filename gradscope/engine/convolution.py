"""A convolution's kernel gradient for each row: a product of windows of the input with g."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from gradscope.engine.graphs import Shape, remake
from gradscope.engine.products import products

_DEPTHWISE = "DepthwiseConv2dNativeBackpropFilter"
FILTER_GRADIENTS = ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", _DEPTHWISE)
_FEW_CHANNELS = 16


class Convolution:
    """Made from TensorFlow's own operation for the gradient, in the graph of one row.

    The methods take that operation's input x and gradient g with the row as one more axis. A row
    may be several images, as under TimeDistributed or with a dilation.
    """

    def __init__(self, op: tf.Operation) -> None:
        self._op, self.shape = op, tuple(op.outputs[0].shape)
        self._kernel = self.shape[:-2]
        self._channels_first = op.get_attr("data_format").startswith(b"NC")
        space = slice(2, None) if self._channels_first else slice(1, -1)
        self._strides = tuple(op.get_attr("strides")[space])
        self._dilations = tuple(op.get_attr("dilations")[space])
        self._images, self._positions = op.inputs[2].shape[0], tuple(op.inputs[2].shape[space])
        channels = op.inputs[0].shape[1 if self._channels_first else -1]
        self._groups = channels if op.type == _DEPTHWISE else channels // self.shape[-2]
        self.is_plain = self._groups == 1
        self.positions = self._images * math.prod(self._positions)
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
        if self._op.type == _DEPTHWISE:
            g = tf.reshape(self._images_of(g), (-1, self.positions, *self.shape[-2:]))
            parts = (self._by_position(part)[..., None] for part in self._shifted(self._padded(x)))
            return tf.stack([tf.reduce_sum(part * g, axis=1) for part in parts], axis=1)
        left, right = self.factors(x, g)
        if self.is_plain:
            return products(left, right)
        grouped = (-1, self.positions, math.prod(self._kernel), self._groups, self.shape[-2])
        right = tf.reshape(
            right, (-1, self.positions, self._groups, self.shape[-1] // self._groups)
        )
        return tf.einsum("ntkgi,ntgo->nkigo", tf.reshape(left, grouped), right)

    def total(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        """The sum over rows, by TensorFlow's own kernel."""
        x, g = (tf.reshape(t, (-1, *t.shape[2:])) for t in (x, g))
        return remake(self._op, [x, self.shape, g])[0]

    def _images_of(self, rows: tf.Tensor) -> tf.Tensor:
        images = tf.reshape(rows, (-1, *rows.shape[2:]))
        order = [0, *range(2, images.shape.rank), 1]
        return tf.transpose(images, order) if self._channels_first else images

    def _padded(self, x: tf.Tensor) -> tf.Tensor:
        x = self._images_of(x)
        return tf.pad(x, [(0, 0), *self._padding.tolist(), (0, 0)]) if self._padding.any() else x

    def _by_position(self, images: tf.Tensor) -> tf.Tensor:
        return tf.reshape(images, (-1, self.positions, images.shape[-1]))

    def _shifted(self, x: tf.Tensor) -> Iterator[tf.Tensor]:
        """For each entry of the kernel in order, the input under it."""
        for entry in itertools.product(*map(range, self._kernel)):
            axes = zip(entry, self._dilations, self._positions, self._strides, strict=True)
            slices = [slice(e * d, e * d + (count - 1) * s + 1, s) for e, d, count, s in axes]
            yield x[(slice(None), *slices)]

    def _windows(self, x: tf.Tensor) -> tf.Tensor:
        axes = [self._positions, self._strides, self._kernel, self._dilations]
        if x.shape[-1] < _FEW_CHANNELS and min(self._kernel) > 1:
            # A gather's cost is in the number of copies, so join each window's rows first.
            ones, rest = (1,) * (len(self._kernel) - 1), tuple(x.shape[1:-2])
            x = _unfolded(x, (*rest, self._positions[-1]), *((*ones, a[-1]) for a in axes[1:]))
            axes[1:] = [(*a[:-1], 1) for a in axes[1:]]
        return _unfolded(x, *axes)


def _unfolded(
    x: tf.Tensor, positions: Shape, strides: Shape, kernel: Shape, dilations: Shape
) -> tf.Tensor:
    """(images, *positions, K × C). A gather is several times faster than extract_patches."""
    *space, channels = x.shape[1:]

    def offsets(counts: Shape, steps: Shape) -> np.ndarray:
        grid = np.indices(counts).reshape(len(counts), -1) * np.array(steps)[:, None]
        return np.ravel_multi_index(tuple(grid), space).astype(np.int32)

    places = (offsets(positions, strides)[:, None] + offsets(kernel, dilations)).ravel()
    if not np.array_equal(places, np.arange(math.prod(space))):
        x = tf.gather(tf.reshape(x, (-1, math.prod(space), channels)), places, axis=1)
    return tf.reshape(x, (-1, *positions, math.prod(kernel) * channels))
