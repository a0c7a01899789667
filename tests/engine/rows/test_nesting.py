"""Loops, branches, nested functions and computed weights, against batches of one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import gradscope
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids
from tests.engine.test_every_form import SQUARE, WIDTH, Cell, Own

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

VECTOR, SEQUENCE, Y = floats(WIDTH), floats(4, WIDTH), classes()
VECTOR[:4, :4] = 3 * np.eye(4) - 1  # so that each side of each branch has a row
PADDED = SEQUENCE * (np.arange(4) <= np.arange(5)[:, None] % 4)[..., None].astype("float32")


def steps(count, step, h):
    return tf.while_loop(lambda n, _: n < count, lambda n, h: (n + 1, step(n, h)), (0, h))[1]


def euler(x, w, v):
    step = lambda t, h: (t + 0.25, h + 0.25 * tf.tanh(h @ w + t) @ v)  # noqa: E731
    return tf.while_loop(lambda t, _: t < 0.9, step, (0.0, x))[1]


def with_an_array(x, w, v):
    def step(n, h, array):
        h = tf.tanh(x[:, n] @ w + h @ tf.transpose(v))
        return n - 1, h, array.write(n, h)

    start = (3, x[:, 0], tf.TensorArray(x.dtype, 4))
    return tf.transpose(tf.while_loop(lambda n, *_: n >= 0, step, start)[2].stack(), (1, 0, 2))


def scanned(x, w, v):
    states = tf.scan(lambda h, x: tf.tanh(x @ w + h @ v), tf.transpose(x, (1, 0, 2)))
    return tf.map_fn(lambda h: tf.sin(h @ w), states)[-2]


def switch(x, w, v):
    sides = [lambda: x @ w, lambda: tf.tanh(x @ v) @ w, lambda: 2 * x]
    return tf.switch_case(tf.cast(tf.argmax(x[0, :4]), tf.int32), sides)


def guarded(x, w, v):
    """The side that a row does not take would give it NaN, forwards and backwards."""
    h = x @ w
    return tf.cond(h[0, 0] > 0, lambda: (h * tf.math.log(h[:, :1])) @ v, lambda: h)


def within_range(x, w, v):
    place = tf.cast(x[0, 0] * 100, tf.int32)
    return tf.cond(place >= 0, lambda: x @ w + tf.gather(v, place % WIDTH), lambda: x @ v)


def until_small(x, w, v):
    return (
        tf.while_loop(lambda h: tf.norm(h) > 2, lambda h: [0.3 * tf.tanh(h @ w) + h / 2], [x])[0]
        @ v
    )


def loop_or_not(x, w, v):
    return tf.cond(x[0, 0] > 0, lambda: steps(2, lambda _, h: tf.tanh(h @ w), x), lambda: x @ v)


def sometimes(x, w, v):
    return steps(3, lambda _, h: tf.cond(h[0, 0] > 0, lambda: tf.tanh(h @ w), lambda: h @ v), x)


def on_a_grid(x, w, v):
    """Its test would fail on a step that the loop does not take."""
    t = tf.constant([0, 0.3, 1.2])
    step = lambda n, h: (n + 1, h + (t[n + 1] - t[n]) * tf.tanh(h @ w))  # noqa: E731
    return tf.while_loop(lambda n, _: t[n] < 1, step, (0, x))[1] @ v


def cropped(x, w, v):
    image = tf.reshape((x @ w @ v)[:, :16], (1, 4, 4, 1))
    box = tf.stop_gradient(tf.sqrt(x[:, :1]) * [[0, 0, 0.5, 0.5]])  # NaN for some rows
    crop = lambda: tf.image.crop_and_resize(image, box, [0], (2, 2))  # noqa: E731
    return tf.cond(x[0, 0] > 0, crop, lambda: image[:, :2, :2])


def own(function):
    return lambda: Own(function, SQUARE, SQUARE)


def masked(layer):
    return lambda: chain(layers.Masking(), layer())


FREE = tf.TensorSpec((None, WIDTH))
# name: (x, maker of the layer, and for a slower method its name and a word of its reason)
CASES = {
    "steps in time": (VECTOR, own(euler)),
    "an array, backwards": (SEQUENCE, own(with_an_array)),
    "scan and map": (SEQUENCE, own(scanned)),
    "a loop in a loop": (
        VECTOR,
        own(lambda x, w, v: steps(2, lambda _, h: steps(3, lambda _, h: tf.tanh(h @ w), h) @ v, x)),
    ),
    "no step": (VECTOR, own(lambda x, w, v: steps(0, lambda _, h: h @ w, x) @ w @ v)),
    "a weight computed in a loop": (
        VECTOR,
        own(lambda x, w, v: steps(3, lambda _, h: tf.tanh(h @ (w * v + v[0]) / 2), x)),
    ),
    "a lookup in a loop": (
        VECTOR,
        own(lambda x, w, v: steps(3, lambda _, h: h @ w + tf.gather(v, tf.argmax(h, -1)), x)),
    ),
    "own cell, masked": (PADDED, masked(lambda: layers.RNN(Cell(), return_sequences=True))),
    "convolutional cell": (floats(3, 4, 4, 2), lambda: layers.ConvLSTM2D(2, 3, padding="same")),
    "switch": (VECTOR, own(switch)),
    "a branch against NaN": (VECTOR, own(guarded)),
    "a loop in a branch": (VECTOR, own(loop_or_not)),
    "a function for any batch": (
        VECTOR,
        lambda: Own(tf.function(lambda x, w: tf.tanh(x @ w + w[0]), (FREE, FREE)), SQUARE),
    ),
    "weight norm with a gain": (
        VECTOR,
        lambda: Own(lambda x, v, g: x @ (g * v / tf.norm(v, axis=0)), SQUARE, (WIDTH,)),
    ),
    "lora by a division": (VECTOR, own(lambda x, w, v: x @ (w + v[:, :2] @ v[:2] / 2))),
    "channels first": (floats(2, 5, 5), lambda: layers.Conv2D(3, 3, data_format="channels_first")),
    "a branch in a loop": (VECTOR, own(sometimes), "vectorized", "inside a loop"),
    "a branch against a bad id": (VECTOR, own(within_range), "loop", "odd has a branch around"),
    "a branch against a bad box": (VECTOR, own(cropped), "loop", "odd has a branch around"),
    "steps on a grid": (VECTOR, own(on_a_grid), "loop", "steps depends on values"),
    "steps that differ by row": (VECTOR, own(until_small), "loop", "steps depends on values"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_matches_batches_of_one(case):
    x, make, *slower = CASES[case]
    model = classifier(x, lambda _, x: make()(x))
    want = oracle.per_example(model, x, Y)
    got = gradscope.per_example(model, (x, Y), store="compact")
    oracle.assert_all_close(got, want)
    norms = {name: got[f"norms/{name}"] for name in got}
    oracle.assert_all_close(norms, [oracle.norms(g) for g in want if g is not None])
    reasons = " ".join(got.notes)
    assert all(word in reasons for word in slower) and bool(reasons) == bool(slower), reasons


def test_an_assertion_in_a_loop_holds():
    def step(_, h):
        tf.debugging.assert_less(h, 50.0)
        return 2 * h

    model = classifier(VECTOR, lambda _, x: Own(lambda x, w: steps(3, step, x) @ w, SQUARE)(x))
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(VECTOR, Y), oracle.per_example(model, VECTOR, Y))
    assert not scope.slow
    with pytest.raises(gradscope.GradscopeError, match="assertion"):
        scope.per_example(VECTOR * np.float32([1, 1, 20, 1, 1])[:, None], Y)


def test_a_mask_is_read_at_every_call():
    class Pruned(layers.Dense):
        def call(self, x):
            return x @ (self.kernel * mask) + self.bias

    mask = tf.Variable(np.tri(WIDTH, dtype="float32"), trainable=False)
    model = classifier(VECTOR, lambda _, x: Pruned(WIDTH)(x))
    scope = gradscope.Scope(model)
    for _ in range(2):
        want = oracle.per_example(model, VECTOR, Y)
        oracle.assert_all_close(scope.norms(VECTOR, Y), list(map(oracle.norms, want)))
        mask.assign(1 - mask)


def test_a_mask_that_is_not_taken_may_be_nan():
    def scaled(x, w):
        masked = lambda: x @ (w * (mask / tf.reduce_mean(mask)))  # noqa: E731
        return tf.cond(tf.reduce_sum(mask) > 0, masked, lambda: x @ w)

    mask = tf.Variable(np.tri(WIDTH, dtype="float32"), trainable=False)
    model = classifier(VECTOR, lambda _, x: Own(scaled, SQUARE)(x))
    scope = gradscope.Scope(model)
    scope.norms(VECTOR, Y), mask.assign(0 * mask)
    want = oracle.per_example(model, VECTOR, Y)
    oracle.assert_all_close(scope.norms(VECTOR, Y), list(map(oracle.norms, want)))


def test_print_options_change_nothing():
    def picking(x, w):
        first, second = np.arange(8), np.array([0, 1, 2, 12, 13, 5, 6, 7])
        return tf.gather(x @ w, first, axis=1) * tf.gather(x, second, axis=1)

    model = classifier(VECTOR, lambda _, x: Own(picking, SQUARE)(x))
    with np.printoptions(threshold=5):
        got = gradscope.Scope(model).per_example(VECTOR, Y)
    oracle.assert_all_close(got, oracle.per_example(model, VECTOR, Y))


def test_a_loop_runs_inside_the_users_compiled_function():
    model = classifier(SEQUENCE, lambda L, x: L.GRU(WIDTH)(x))
    got = tf.function(gradscope.Scope(model).norms, jit_compile=True)(SEQUENCE, Y)
    oracle.assert_all_close(got, list(map(oracle.norms, oracle.per_example(model, SEQUENCE, Y))))


def test_a_norm_that_cancels_is_summed_again():
    """A row that lies along the weight has almost no gradient under weight normalisation."""
    layer = Own(lambda x, w: x @ tf.nn.l2_normalize(w, 0), (64, 64))
    along = floats(64, rows=1)
    x = along + 1e-3 * floats(64, seed=1)
    model = classifier(x, lambda _, x: layer(x / 8))
    layer.own[0].assign(np.repeat(along.T, 64, axis=1))
    want = oracle.norms(oracle.per_example(model, x, Y)[0])
    got = next(iter(gradscope.Scope(model).norms(x, Y).values()))
    oracle.assert_close(got, want, 2e-3)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_states_and_a_train_step_take_all_rows_at_once(library):
    class Stepping(library.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0]))
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"loss": loss}

    x = ids(4)
    model = classifier(x, lambda L, x: L.GRU(16, name="rnn")(L.Embedding(12, 16)(x)), library)
    stepping = Stepping(model.inputs[0], model.outputs[0])
    stepping.compile("sgd", "sparse_categorical_crossentropy")
    scope = gradscope.Scope(stepping, of="step")
    oracle.assert_all_close(scope.per_example(x, Y), oracle.per_example(model, x, Y))
    assert not scope.slow
    scope = gradscope.Scope(model)
    got = scope.intermediate(x, Y, layers=["rnn.cell", "rnn"])
    oracle.assert_close(got["rnn.cell"][:, -1], got["rnn"])
    assert not scope.slow
