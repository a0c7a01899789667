"""Functions of one row, for test_vectorize.py. Each table is traced as one graph, on its rows."""

from functools import partial

import numpy as np
import tensorflow as tf
from keras import layers as L
from keras import losses, ops

from tests.building import chain, floats

X = floats(4, 6, 2, rows=3)
MATRIX, KERNEL = tf.constant(floats(2, rows=2)), tf.constant(floats(2, 2, 4, rows=3))
TABLE = tf.Variable(floats(2))


def order(x):
    return tf.argsort(x[0, :, 0, 0])


def twice(x):
    """A row that is two images."""
    return tf.concat([x, x**2], 0)


@tf.function(input_signature=[tf.TensorSpec((None, None, 6, 2))])
def flattened(x):
    return tf.reshape(tf.nn.conv2d(x, KERNEL, 1, "SAME"), (tf.shape(x)[0], -1))


def seed(x):
    return tf.cast(100 * x[0, 0, 0], tf.int32)


RAW = {
    "broadcasting": lambda x: x[0, :, :1] * x[0, 0] + tf.ones((3, 1, 1, 1)) * tf.reduce_sum(x),
    "where": lambda x: tf.where(x[..., :1] > 0, x, MATRIX[0]) + tf.clip_by_value(x, -0.5, 0.5),
    "old where": lambda x: tf.compat.v1.where(x[0, :, 0, 0] > 0, x[0], 2 * x[0]),
    "sum with a constant": lambda x: tf.add_n([x, tf.ones_like(x), x**2]),
    "reductions": lambda x: tf.reduce_max(x, (0, -1), True) * tf.reduce_prod(twice(x), 0),
    "mean of all": lambda x: (
        tf.reduce_mean(x) * tf.reduce_min(x[0], 1) + tf.reduce_sum(x, [])[0, :, 0]
    ),
    "transposes": lambda x: (
        tf.transpose(x, (2, 0, 3, 1))[:, 0] + tf.transpose(x, (1, 0, 2, 3))[0, 0, :, :, None]
    ),
    "slices": lambda x: x[..., None, ::-1][0, 1:, -2] * tf.slice(x, (0, 1, 0, 0), (1, -1, 1, 2))[0],
    "slice by the data": lambda x: x[0, order(x)[0]],
    "stack and split": lambda x: (
        tf.stack(tf.unstack(x, axis=2)[::3], -1) * tf.split(x, [1, -1], 2)[0]
    ),
    "pads": lambda x: tf.pad(tf.pad(x[0], [(1, 0), (0, 2), (0, 0)]), [(1, 1)] * 3, "REFLECT"),
    "tile": lambda x: tf.tile(x, (2, 1, 2, 1)) * tf.broadcast_to(x[0, 0, :1], (2, 4, 12, 2)),
    "scans": lambda x: tf.cumsum(tf.reverse(twice(x), [0, -1]), 0) + tf.math.cumprod(x, -2),
    "gathers": lambda x: tf.gather(x, order(x), axis=1) + tf.gather(x, [1, 0], axis=-1),
    "gather along": lambda x: (
        tf.gather(x, tf.argmax(x, -1), batch_dims=3) + tf.math.top_k(x)[0][..., 0]
    ),
    "gather from a constant": lambda x: tf.gather(floats(2), order(x)) * x[0, :, 0],
    "one-hot": lambda x: tf.one_hot(tf.argmin(x, 1), 4, axis=1) * x,
    "products": lambda x: MATRIX @ tf.matmul(x, x @ MATRIX, transpose_a=True) @ x[0, 0, :2],
    "einsums": lambda x: (
        tf.einsum("...i,...j->...ij", x, x[0, :1]) + tf.einsum("abcd,abce->de", x, x)
    ),
    "softmax": lambda x: tf.nn.softmax(x, 1) + tf.nn.log_softmax(x[0, 0, 0]),
    "bias": lambda x: tf.nn.bias_add(twice(x), MATRIX[0]) * tf.nn.bias_add(x, x[0, 0, 0]),
    "convolution": lambda x: tf.nn.conv2d(
        twice(x), KERNEL, (1, 2), [(0, 0), (2, 0), (1, 1), (0, 0)]
    ),
    "kernel from the data": lambda x: tf.nn.conv2d(x, tf.reshape(x, (2, 3, 2, 4)), 2, "SAME"),
    "depthwise from the data": lambda x: tf.nn.depthwise_conv2d(
        twice(x), x[0, :2, :2, :, None], [1] * 4, "SAME"
    ),
    "pools": lambda x: tf.nn.max_pool2d(twice(x), 2, 2, "SAME") * tf.nn.avg_pool2d(x, 3, 2, "SAME"),
    "resizing": lambda x: tf.image.resize(twice(x), (5, 7)) + tf.image.resize(x, (5, 7), "nearest"),
    "seeded draws": lambda x: (
        x
        * tf.random.stateless_normal(x.shape, seed(x))
        * tf.random.stateless_uniform((), seed(x) + 1)
    ),
    "no rule": lambda x: tf.nn.l2_loss(x) * tf.math.bessel_i0e(x),
    "no rule, twice": lambda x: tf.math.igamma(1.0, x**2) * tf.math.igamma(2.0, x**2),
    "gathers by place": lambda x: tf.gather_nd(x, [[0, 1]]) * tf.gather_nd(X[0], order(x)[:, None]),
    "no rule, nested": tf.function(lambda x: tf.roll(x, order(x)[0], -1)),
    "any size, nested": lambda x: flattened(x) * flattened(twice(x)[:, :2])[:1, :1],
    "rolls": lambda x: tf.roll(twice(x), (1, 2, 1), (-4, -2, 1)) + tf.signal.fftshift(x, -1),
    "segments": lambda x: tf.math.unsorted_segment_sum(x[0], order(x) - 1, 3),
    "pad with a value": lambda x: tf.pad(x, [(1, 0)] * 4, constant_values=2),
    "blocks": lambda x: tf.nn.depth_to_space(tf.nn.space_to_depth(twice(x), 2) ** 2, 2),
    "dilation": lambda x: tf.nn.atrous_conv2d(twice(x), KERNEL, 2, "SAME"),
    "local response": lambda x: tf.nn.local_response_normalization(twice(x), 1),
    "pool's gradient": lambda x: tf.gradients(tf.nn.max_pool2d(x, 2, 2, "SAME") ** 3, x)[0],
    "bias, channels first": lambda x: tf.nn.bias_add(x, x[0, :, 0, 0], "NCHW") ** 2,
    "cross-entropy": lambda x: tf.raw_ops.SoftmaxCrossEntropyWithLogits(
        features=x[0, 0], labels=tf.nn.softmax(x[0, 1])
    )[0],
    "activations": lambda x: tf.nn.elu(x) * tf.nn.selu(x) * tf.nn.softsign(x) * tf.nn.leaky_relu(x),
    "gradients of older versions": lambda x: (
        tf.raw_ops.EluGrad(gradients=x, outputs=-x) * tf.raw_ops.SeluGrad(gradients=x, outputs=x)
    ),
    "of newer versions": lambda x: tf.raw_ops.SoftplusGrad(gradients=x, features=-x),
    "remainder": lambda x: tf.truncatemod(order(x), 3),
    "variable": lambda x: tf.math.squared_difference(tf.gather(TABLE, order(x)), x[0, :, 0]),
    "patches": lambda x: tf.image.extract_patches(x, (1, 2, 2, 1), [1] * 4, [1] * 4, "SAME"),
    "whole numbers": lambda x: tf.bitwise.bitwise_xor(order(x) & 1, order(x) | 2),
    "fused arithmetic": lambda x: (
        tf.raw_ops.Div(x=tf.math.xlog1py(x, x**2), y=tf.math.rint(x**2 + 1))
        + tf.math.multiply_no_nan(x, tf.math.xlogy(x, x**2))
        + tf.debugging.check_numerics(tf.math.lgamma(2 + x**2), "")
        + tf.math.erfc(tf.ensure_shape(x, X[:1].shape))
        + tf.math.reciprocal(tf.raw_ops.Add(x=2.0, y=x**2))
    ),
    "complex numbers": lambda x: tf.abs(
        tf.signal.fft2d(tf.math.conj(tf.signal.fft(tf.complex(x, x**2))))
    ),
    "widening product": lambda x: tf.raw_ops.BatchMatMulV3(x=x, y=x, Tout=x.dtype, adj_y=True),
    "nested function": tf.function(lambda x: tf.sin(x) @ MATRIX),
}


def named(names, call):
    return {name: partial(call, getattr(ops, name)) for name in names.split()}


def along(axes, names, call=lambda f, x, axis: f(x, axis=axis)):
    return {
        f"{name}, axis {axis}": partial(call, getattr(ops, name), axis=axis)
        for name in names.split()
        for axis in axes
    }


def other(x):
    return 1.1 + ops.flip(x, -1)


def square(x):
    """Positive definite matrices."""
    return ops.matmul(ops.swapaxes(x, -1, -2), x) + ops.eye(x.shape[-1])


UNARY = """
    abs arccos arcsin arcsinh arctan arctanh ceil celu cos cosh elu erf erfinv exp expm1 floor gelu
    hard_sigmoid hard_silu hard_tanh isfinite isinf isnan leaky_relu log1p log_sigmoid negative
    relu relu6 round selu sigmoid sign silu sin sinh softplus softsign square tan tanh
"""
BINARY = """
    add arctan2 divide divide_no_nan equal floor_divide greater greater_equal less less_equal
    logaddexp logical_and logical_or logical_xor maximum minimum mod multiply not_equal subtract
"""
ELEMENTWISE = {
    **named(UNARY, lambda f, x: f(x)),
    **named("arccosh log log2 reciprocal rsqrt sqrt", lambda f, x: f(x + 2)),
    **named(BINARY, lambda f, x: f(x, other(x)[:, :1] - 1)),
    "power": lambda x: ops.power(other(x), x),
    "logical_not": lambda x: ops.logical_not(x > 0),
    "digitize": lambda x: ops.digitize(x, [-0.5, 0.0, 0.5]),
}

AXES = {
    **along([-1, (0, -2)], "logsumexp max mean min prod std sum var"),
    **along([-2], "all any count_nonzero", lambda f, x, axis: f(x > 0, axis=axis)),
    **along([-1, -3], "argmax argmin argsort cumprod cumsum flip log_softmax softmax sort"),
    **along([-2], "diff expand_dims median norm normalize"),
    **along([-1, -2, -3], "repeat roll", lambda f, x, axis: f(x, 2, axis=axis)),
    **along([-1, -3], "concatenate stack", lambda f, x, axis: f([x, x**2], axis=axis)),
    **along([-2], "split", lambda f, x, axis: f(x, x.shape[axis], axis=axis)[-1]),
    **along([-1, -2], "take", lambda f, x, axis: f(x, ops.argmax(x) % 2 - 1, axis=axis)),
    **along([-2], "take_along_axis", lambda f, x, axis: f(x, ops.argsort(x, axis), axis)),
    **along([-1, 1], "one_hot", lambda f, x, axis: f(ops.argmax(x, -1), 3, axis=axis)),
    **named("moveaxis swapaxes", lambda f, x: f(x, -1, -3)),
    **named("diagonal trace", lambda f, x: f(x, axis1=-1, axis2=-2)),
    **named("ravel transpose tril triu", lambda f, x: f(x)),
    "roll, flat": lambda x: ops.roll(x, -1),
    "tensordot": lambda x: ops.tensordot(x, x, [(-1, -2), (-1, -2)]),
    "tile": lambda x: ops.tile(x, (2, 1)),
    "top_k": lambda x: ops.top_k(x, 2)[0],
    "unstack": lambda x: ops.unstack(x, axis=-2)[1],
}

# Rows of 5 axes. With one more, some kernels refuse: test_rows_alone.py has those.
MOVERS = "argmax concatenate cumsum flip moveaxis one_hot roll softmax sort stack sum take"
MANY_AXES = {name: f for name, f in AXES.items() if name.partition(",")[0] in MOVERS.split()}

MATRICES = {
    **named("cholesky det inv", lambda f, x: f(square(x))),
    "eigh": lambda x: ops.eigh(square(x))[0],
    "solve": lambda x: ops.solve(square(x), x[..., :2, :]),
    "solve_triangular": lambda x: ops.solve_triangular(square(x), x[..., :2, :]),
    "diag": lambda x: tf.linalg.diag(x),
    "outer": lambda x: ops.outer(x[0, 0], x[0, 1]),
    "fft": lambda x: ops.fft((x, x**2))[1],
    "rfft": lambda x: ops.irfft(tuple(part**2 for part in ops.rfft(ops.swapaxes(x, -1, -2)))),
    "scatter": lambda x: ops.scatter(order(x)[:, None] // 2, x[0, :, 0, 0], (3,)),
    "scatter_update": lambda x: ops.scatter_update(x[0], order(x)[:1, None], x[0, :1] ** 2),
    "searchsorted": lambda x: tf.searchsorted(ops.sort(x), x**2),
    "extract_patches": lambda x: ops.image.extract_patches(x, 2),
    "bicubic": lambda x: ops.image.resize(x, (5, 3), "bicubic"),
}


def loss(kind, labels, **options):
    return lambda x: kind(**options)(labels(ops.stop_gradient(other(x))), 0.5 + x / 3)


BY_VALUE = """
    BinaryCrossentropy BinaryFocalCrossentropy CategoricalFocalCrossentropy CategoricalHinge Dice
    Huber KLDivergence LogCosh MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError
    MeanSquaredLogarithmicError Poisson Tversky
"""
LOSSES = {
    **{name: loss(getattr(losses, name), ops.softmax) for name in BY_VALUE.split()},
    "cosine": loss(losses.CosineSimilarity, ops.tanh, axis=-2),
    "logits": loss(losses.CategoricalCrossentropy, ops.softmax, from_logits=True),
    "classes first": loss(losses.CategoricalCrossentropy, partial(ops.softmax, axis=-2), axis=-2),
    "sparse": loss(
        losses.SparseCategoricalCrossentropy, partial(ops.argmax, axis=-1), ignore_class=0
    ),
}


def pair(layer):
    return lambda x: layer([x, other(x)])


def attending(layer):
    return lambda x: layer(x, other(x), use_causal_mask=True)


def tokens(x):
    return ops.argmax(x, -1)


def sequence_layers():
    normalise = L.Normalization(mean=1, variance=2)
    normalise.build((1, 4, 3))  # its constants must be made outside the graph
    merges = L.Add, L.Average, L.Maximum, L.Multiply, L.Subtract, L.Attention, L.AdditiveAttention
    return {
        **{kind.__name__: pair(kind()) for kind in merges},
        "concatenate": pair(L.Concatenate(-2)),
        "dot": pair(L.Dot(-1, normalize=True)),
        "dense": chain(L.Dense(3), L.PReLU(), L.EinsumDense("abc,cde->abde", (4, 2, 2), None, "e")),
        "attention": attending(L.MultiHeadAttention(2, 2)),
        "grouped attention": attending(L.GroupQueryAttention(2, 4, 2)),
        "embedding": chain(tokens, L.Embedding(3, 2, mask_zero=True), L.GlobalAveragePooling1D()),
        "convolution": chain(L.Conv1D(2, 2, padding="causal", dilation_rate=2), L.MaxPooling1D()),
        "transposed": chain(L.Conv1DTranspose(2, 2, 2), L.AveragePooling1D(2), L.UpSampling1D()),
        "separable": chain(L.SeparableConv1D(2, 2), L.ZeroPadding1D(), L.Cropping1D((1, 0))),
        "shapes": chain(L.Permute((2, 1)), L.Flatten(), L.RepeatVector(2), L.Reshape((-1, 2))),
        "time distributed": L.TimeDistributed(L.Dense(2)),
        "softmax": chain(L.Softmax(-2), L.Masking(), L.GlobalAveragePooling1D()),
        "batch normalisation": L.BatchNormalization(-2),
        "layer normalisation": L.LayerNormalization((-2, -1)),
        "group normalisation": L.GroupNormalization(2, -2),
        "other normalisations": chain(L.RMSNormalization(), L.UnitNormalization(-2)),
        "scaling": chain(L.Rescaling(2, 1), normalise),
        "words": chain(tokens, tf.as_string, L.StringLookup(vocabulary=["1", "2"])),
        "hashing": chain(tokens, L.Hashing(5)),
        "buckets": L.Discretization([0.0, 0.5]),
    }


def image_layers():
    volume = partial(ops.expand_dims, axis=-1)
    return {
        "convolution": chain(L.Conv2D(2, 2, 2, "same"), L.MaxPooling2D(), L.Conv2DTranspose(2, 2)),
        "dilated": chain(L.DepthwiseConv2D(2, dilation_rate=2), L.AveragePooling2D(2)),
        "separable": chain(L.SeparableConv2D(2, 2), L.GlobalMaxPooling2D()),
        "sizes": chain(L.UpSampling2D(), L.Cropping2D(1), L.ZeroPadding2D(), L.CenterCrop(3, 3)),
        "resizing": chain(L.Resizing(3, 5), L.UpSampling2D(interpolation="bilinear")),
        "volume": chain(volume, L.Conv3D(2, 2, padding="same"), L.MaxPooling3D()),
        "transposed volume": chain(volume, L.Conv3DTranspose(2, 2), L.AveragePooling3D(2)),
    }


def small(*shape):
    return np.tanh(floats(*shape, rows=3))


# name: (rows, functions, whether ordinary models need each operation to have a rule)
TABLES = {
    "raw": (X, lambda: RAW, False),
    "elementwise": (small(2, 3), lambda: ELEMENTWISE, True),
    "axes": (small(4, 3, 2), lambda: AXES, False),
    "many axes": (small(2, 3, 2, 3), lambda: MANY_AXES, False),
    "matrices": (X, lambda: MATRICES, False),
    "losses": (small(4, 3), lambda: LOSSES, True),
    "sequence layers": (small(4, 3), sequence_layers, True),
    "image layers": (X, image_layers, True),
}
