"""Awkward models, crossed with every form of result, against batches of one.

A new case costs one row. Widths are large enough for factors to be cheaper than gradients.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import gradscope
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

WIDTH = 24
VECTOR, SEQUENCE, IMAGE = floats(WIDTH), floats(2, WIDTH), floats(3, 3, 8)
VECTOR[::2, 0] = -1  # for a branch
IDS, Y = ids(4, 60), classes()


class Own(layers.Layer):
    """`function(x, *weights)`, with weights of these shapes."""

    def __init__(self, function, *shapes):
        super().__init__(name="odd")
        self.function = function
        self.own = [self.add_weight(shape=shape) for shape in shapes]

    def call(self, x):
        return self.function(x, *map(tf.convert_to_tensor, self.own))

    def compute_output_spec(self, x):
        shape = self.call(tf.ones((1, *x.shape[1:]), x.dtype)).shape
        return keras.KerasTensor((None, *shape[1:]))


class Doubled(layers.Dense):
    def call(self, x):
        return super().call(2 * x)


class Halved(layers.LSTM):
    def call(self, sequences, initial_state=None):
        return super().call(sequences, initial_state) / 2


class Tied(layers.Layer):
    def __init__(self):
        super().__init__(name="odd")
        self.table = layers.Embedding(60, WIDTH, name="seen")

    def call(self, x):
        return ops.matmul(ops.tanh(self.table(x)), ops.transpose(self.table.embeddings))


class Penalised(layers.Dense):
    def call(self, x):
        y = super().call(x)
        self.add_loss(ops.mean(y**2))
        return y


class Cell(layers.Layer):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "tanh")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, states):
        h = self.dense(x) * (1 + states[0])
        return h, [h]


def lora(layer):
    def apply(x):
        layer.build(x.shape)
        layer.enable_lora(2)
        return layer(x)

    return apply


def siamese(x, w):
    """One pass for both sides of a pair, joined on the axis of the rows."""
    a, b = tf.split(tf.tanh(tf.concat([x[:, 0], x[:, 1]], 0) @ w), 2)
    return a * b


def time_major(x, w):
    y = tf.tanh(tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, WIDTH)) @ w)
    return tf.transpose(tf.reshape(y, (2, -1, WIDTH)), (1, 0, 2))


def experts_with_capacity(x, gate, first, second):
    chosen = tf.one_hot(tf.argmax(x @ gate, -1), 2)
    chosen *= tf.cast(tf.cumsum(chosen, 0) <= 1, x.dtype) * tf.nn.softmax(x @ gate)
    return chosen[:, :1] * (x @ first) + chosen[:, 1:] * (x @ second)


def routed(x, w):
    chosen = x[:, 0] > 0
    return tf.tensor_scatter_nd_add(x, tf.where(chosen), tf.boolean_mask(x, chosen) @ w)


def branching(x, w):
    return tf.cond(x[0, 0] > 0, lambda: tf.sqrt(x[:, :1]) * x @ w, lambda: tf.tanh(x @ w) @ w)


@tf.custom_gradient
def mixing_backwards(x):
    return tf.identity(x), lambda g: g * (1 + tf.reduce_max(g))


def class_token(x, token, positions):
    x = tf.concat([tf.tile(token, (tf.shape(x)[0], 1, 1)), x], 1)
    return tf.tanh(x + positions[: x.shape[1]])


SQUARE = (WIDTH, WIDTH)


def own(function, *shapes):
    return lambda: Own(function, *shapes or [SQUARE])


def named(kind, *args, **kwargs):
    return lambda: kind(*args, name="odd", **kwargs)


def adapted(kind, *args):
    return lambda: lora(kind(*args, name="odd"))


# name: (x, maker of the layer, the method of its weights, a word of the reason for a slower one)
CASES = {
    "own dense": (SEQUENCE, own(lambda x, w, b: x @ w + b, SQUARE, (WIDTH,)), "rule"),
    "subclass": (VECTOR, named(Doubled, WIDTH), "rule"),
    "tied table": (IDS, Tied, "rule"),
    "lora": (SEQUENCE, adapted(layers.Dense, WIDTH), "rule"),
    "lora in attention": (
        SEQUENCE,
        adapted(layers.EinsumDense, "abc,cde->abde", (2, 3, 8)),
        "rule",
    ),
    "lora in a table": (IDS, adapted(layers.Embedding, 60, WIDTH), "rule"),
    "class token": (SEQUENCE, own(class_token, (1, 1, WIDTH), (40, WIDTH)), "rule"),
    "transposed convolution": (IMAGE, named(layers.Conv2DTranspose, 4, 3, 2, "same"), "rule"),
    "add_loss": (VECTOR, named(Penalised, WIDTH), "rule"),
    "fused and sliced": (VECTOR, own(lambda x, w: (x @ w[:, :12]) * (x @ w[:, 12:])), "rule"),
    "siamese": (SEQUENCE, own(siamese), "rule"),
    "steps as rows": (SEQUENCE, own(time_major), "rule"),
    "rows mixed": (VECTOR, own(lambda x, w: (x - 0.5 * tf.reduce_mean(x, 0)) @ w), "rule"),
    "rows mixed backwards": (VECTOR, own(lambda x, w: mixing_backwards(x @ w)), "rule"),
    "experts": (VECTOR, own(experts_with_capacity, (WIDTH, 2), SQUARE, SQUARE), "rule"),
    "own layer below an lstm": (
        SEQUENCE,
        lambda: chain(Own(lambda x, w: x @ w, SQUARE), layers.Bidirectional(layers.LSTM(WIDTH))),
        "rule",
    ),
    "subclass of an lstm": (SEQUENCE, named(Halved, 4), "rule"),
    "weight norm": (VECTOR, own(lambda x, w: x @ tf.nn.l2_normalize(w, 0)), "rule"),
    "masked kernel": (SEQUENCE, own(lambda x, w: x @ (w * np.tri(WIDTH, dtype="float32"))), "rule"),
    "squashed kernel": (VECTOR, own(lambda x, w: x @ tf.tanh(w)), "vectorized", "TanhGrad"),
    "nested function": (VECTOR, own(tf.function(tf.matmul)), "rule"),
    "own cell": (SEQUENCE, lambda: layers.RNN(Cell(), name="odd"), "rule"),
    "branch": (VECTOR, own(branching), "rule"),
    "routing": (VECTOR, own(routed), "loop", "odd has a shape that depends"),
}


@pytest.mark.parametrize("case", CASES)
def test_every_form_matches_batches_of_one(case):
    x, make, method, *reason = CASES[case]
    has_ids = x is IDS
    model = classifier(
        x, lambda L, x: make()(x if has_ids else L.Activation("tanh", name="seen")(x))
    )
    data = x, Y

    scope = gradscope.Scope(model)
    full = scope.per_example(*data)
    want = oracle.per_example(model, x, Y)
    oracle.assert_all_close(full, want)
    odd = [name for name in full if name.startswith("odd")]
    assert {scope.methods[name].partition(":")[0] for name in odd} == {method}
    assert all(word in scope.slow[name] for word in reason for name in odd)
    assert reason or scope.slow == {}
    oracle.assert_all_close(scope.aggregate(*data), [g.mean(0) for g in want])

    compact = gradscope.per_example(model, data, store="compact", project=16, batch_size=3)
    oracle.assert_all_close(compact, want)
    oracle.assert_all_close({n: compact[f"norms/{n}"] for n in full}, list(map(oracle.norms, want)))
    oracle.assert_close(compact["projected"], oracle.sketch(dict(zip(full, want, strict=True)), 16))
    assert any(reason[0] in note for note in compact.notes) if reason else not compact.notes
    assert any("mixes rows" in text for text in compact.warnings) == (
        case in ("rows mixed", "experts")
    )

    stats = gradscope.aggregate(model, data, stats=True, batch_size=2)
    oracle.assert_all_close(stats, [g.mean(0) for g in want])
    oracle.assert_all_close({n: stats[f"variance/{n}"] for n in full}, [g.var(0) for g in want])

    flat = np.hstack([g.reshape(len(x), -1) for g in want])
    scores = gradscope.influence(model, data, query=(x[1:3], Y[1:3]))["scores"]
    oracle.assert_close(scores, flat[1:3] @ flat.T)

    at_input = next(iter(scope.input_gradients(*data).values()))
    if has_ids:
        table = next(n for n in model._flatten_layers() if isinstance(n, layers.Embedding))
        oracle.assert_close(at_input, oracle.at_layer(model, table, x, Y))
    else:
        at_layer = oracle.at_layer(model, model.get_layer("seen"), x, Y)
        oracle.assert_close(scope.intermediate(*data, layers="seen")["seen"], at_layer)
        oracle.assert_close(at_input, at_layer * (1 - np.tanh(x) ** 2))


def turned(h, axis):
    return tf.reverse(h, [axis])


# Each takes h (rows, 2, WIDTH) to the same shape. w and v are square, and t is a table of 30 rows.
STEPS = [
    lambda h, w, v, t: h @ w,
    lambda h, w, v, t: tf.matmul(h, v, transpose_b=True),
    lambda h, w, v, t: h @ tf.transpose(w) + h @ (0.5 * v),
    lambda h, w, v, t: h @ (w + v[:, :3] @ t[:3]),
    lambda h, w, v, t: h @ (w * v[0]) - h @ (v * w[:, :1]),
    lambda h, w, v, t: h @ (w @ v) / 2,
    lambda h, w, v, t: h @ w[:, ::-1],
    lambda h, w, v, t: h @ t[3:-3],
    lambda h, w, v, t: h[..., 4:] @ tf.slice(w, (4, 0), (-1, -1)),
    lambda h, w, v, t: tf.concat([h @ part for part in tf.split(v, [4, -1], 1)][::-1], -1),
    lambda h, w, v, t: h @ tf.concat([w[:, :5], v[:, 5:]], 1),
    lambda h, w, v, t: tf.reshape(
        tf.einsum("bti,ihd->bthd", h, tf.reshape(w, (-1, 4, 6))), tf.shape(h)
    ),
    lambda h, w, v, t: tf.einsum("...i,oi->...o", h, v),
    lambda h, w, v, t: tf.einsum("bti,tio->bto", h, tf.stack([w, v])),
    lambda h, w, v, t: tf.transpose(w @ tf.transpose(h, (0, 2, 1)), (0, 2, 1)),
    lambda h, w, v, t: tf.nn.conv1d(h, tf.stack([w, v]), 1, "SAME"),
    lambda h, w, v, t: h + tf.gather(t, tf.argmax(h, -1)),
    lambda h, w, v, t: h * tf.gather(2 * t, tf.argmin(h, -1)) + t[:2],
    lambda h, w, v, t: h + tf.gather(t @ w, tf.argmax(h, -1)),
    lambda h, w, v, t: h + tf.transpose(tf.gather(w, tf.argmax(h, -1), axis=1), (1, 2, 0)),
    lambda h, w, v, t: tf.nn.softmax(tf.matmul(h, t, transpose_b=True)) @ t + h,
    lambda h, w, v, t: tf.nn.softmax(h @ tf.transpose(h @ w, (0, 2, 1))) @ h + v[3],
    lambda h, w, v, t: time_major(h, v),
    lambda h, w, v, t: tf.reshape(tf.sort(tf.reshape(h, (-1, WIDTH)), 0) @ w, tf.shape(h)),
    lambda h, w, v, t: tf.cumsum(turned(h, 0), 0) + tf.roll(h, 1, 0) * tf.reduce_max(h, (0, 1)),
    lambda h, w, v, t: tf.add_n(tf.split(tf.concat([h, turned(h, 1) ** 2], 0) @ v, 2)),
    lambda h, w, v, t: h @ (w - v[:, :3] @ t[:3] / 3) - h @ (-v / (1 + t[0] ** 2)),
    lambda h, w, v, t: h @ (t[0] * w / tf.norm(w, axis=0)),
    lambda h, w, v, t: h @ (v * w) + h @ (v - tf.reduce_mean(v, 1, keepdims=True)),
    lambda h, w, v, t: h @ tf.transpose(w / tf.norm(w)) + h @ (2 * (v * tf.sign(w))),
    lambda h, w, v, t: tf.cond(h[0, 0, 0] > 0, lambda: h @ w, lambda: turned(h, 1) @ w @ w),
    lambda h, w, v, t: tf.foldl(lambda h, row: tf.tanh(h @ v + row), t[:3], h),
    lambda h, w, v, t: h / tf.cast(tf.shape(h)[0], h.dtype) + tf.reduce_sum(w, 0),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_of_raw_operations(seed):
    # Each step comes up at least once, with others drawn at random.
    random = np.random.default_rng(seed)
    recipe = random.permutation([*range(seed, len(STEPS), 12), *random.choice(len(STEPS), 2)])

    def body(h, *weights):
        for step in recipe:
            h = tf.tanh(STEPS[step](h, *weights))
        return h

    model = classifier(SEQUENCE, lambda _, x: Own(body, SQUARE, SQUARE, (30, WIDTH))(x))
    want = [g for g in oracle.per_example(model, SEQUENCE, Y) if g is not None]
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(SEQUENCE, Y), want)
    oracle.assert_all_close(scope.norms(SEQUENCE, Y), list(map(oracle.norms, want)))
    oracle.assert_all_close(scope.aggregate(SEQUENCE, Y), [g.mean(0) for g in want])
    assert "loop" not in scope.methods.values()
