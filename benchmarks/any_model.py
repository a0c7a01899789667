"""Times warm Scope.norms against one compiled batch gradient, with loops, branches and the like.

    python benchmarks/any_model.py [NAME...]

The loops are also timed under JAX's jit(vmap(grad)), if JAX is installed. Each model runs in a
process of its own. The calls take turns for three seconds, and each time is a median.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
from keras import layers, ops

SECONDS = 3.0
RANDOM = np.random.default_rng(0)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Gated(layers.Layer):
    state_size = 64

    def build(self, shape):
        self.gate, self.new = (self.add_weight(shape=(shape[-1] + 64, 64)) for _ in range(2))
        self.bias = self.add_weight(shape=(64,), initializer="zeros")

    def call(self, x, states):
        gate = ops.sigmoid(ops.concatenate([x, states[0]], -1) @ self.gate + self.bias)
        new = ops.tanh(ops.concatenate([x, gate * states[0]], -1) @ self.new)
        h = (1 - gate) * states[0] + gate * new
        return h, [h]


class Square(layers.Layer):
    """`function(x, w, v)`, with two square weights."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.w, self.v = (self.add_weight(shape=(shape[-1],) * 2) for _ in range(2))

    def call(self, x):
        return self.function(x, self.w, self.v)

    def compute_output_shape(self, shape):
        return shape


class WeightNorm(layers.Layer):
    def build(self, shape):
        self.v = self.add_weight(shape=(shape[-1], 512))
        self.g = self.add_weight(shape=(512,), initializer="ones")

    def call(self, x):
        return ops.relu(x @ (self.v * (self.g / ops.sqrt(ops.sum(ops.square(self.v), axis=0)))))


def euler(x, w, v):
    def step(n, h):
        return n + 1, h + 0.05 * ops.tanh(h @ w) @ v

    if keras.backend.backend() == "jax":  # which cannot differentiate a while_loop
        return ops.fori_loop(0, 20, lambda n, h: step(n, h)[1], x)
    return ops.while_loop(lambda n, _: n < 20, step, (0, x))[1]


def branch(x, w, v):
    h = ops.relu(x @ w)
    return ops.cond(ops.mean(h) > 0.2, lambda: ops.tanh(h @ v), lambda: 2 * h)


def efficientnet():
    return keras.applications.EfficientNetB0(False, None, input_shape=(160, 160, 3), pooling="avg")


# name: (title, shape of x, maker of the layers before the classifier)
MODELS = {
    "cell": ("a gated cell of one's own, 128 × 100", (128, 100, 32), lambda: [layers.RNN(Gated())]),
    "convlstm": (
        "ConvLSTM2D, 32 × 10 × 16×16×4",
        (32, 10, 16, 16, 4),
        lambda: [layers.ConvLSTM2D(16, 3, padding="same"), layers.GlobalAveragePooling2D()],
    ),
    "euler": ("20 Euler steps in a while_loop, 128 × 128", (128, 128), lambda: [Square(euler)]),
    "cond": (
        "an MLP with an ops.cond, 128 × 256",
        (128, 784),
        lambda: [layers.Dense(256, "relu"), Square(branch)],
    ),
    "weightnorm": (
        "two weight-normalised layers, 128 × 512",
        (128, 512),
        lambda: [WeightNorm(), WeightNorm()],
    ),
    "efficientnet": ("EfficientNetB0, 8 × 160×160", (8, 160, 160, 3), lambda: [efficientnet()]),
}
LOOPS = ("cell", "convlstm", "euler")


def on_tensorflow(model, x, y):
    import tensorflow as tf

    import gradscope

    @tf.function
    def batch(x, y):
        with tf.GradientTape() as tape:
            loss = LOGITS(y, model(x))
        return tape.gradient(loss, model.trainable_variables)

    scope, x, y = gradscope.Scope(model, loss=LOGITS), tf.constant(x), tf.constant(y)
    return {"batch": lambda: batch(x, y), "norms": lambda: scope.norms(x, y)}


def on_jax(model, x, y):
    import jax

    def loss(weights, x, y):
        output, _ = model.stateless_call(weights, model.non_trainable_variables, x[None])
        return LOGITS(y[None], output)

    def norms(weights, x, y):
        return [jax.numpy.linalg.norm(g.ravel()) for g in jax.grad(loss)(weights, x, y)]

    compiled = jax.jit(jax.vmap(norms, (None, 0, 0)))
    given = [w.value for w in model.trainable_variables], *map(jax.numpy.asarray, (x, y))
    return {"jax": lambda: jax.block_until_ready(compiled(*given))}


def measure(name):
    _, shape, body = MODELS[name]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape[1:]), *body(), layers.Dense(10)])
    x, y = RANDOM.random(shape, dtype="float32"), RANDOM.integers(0, 10, shape[0], dtype="int32")
    calls = (on_jax if keras.backend.backend() == "jax" else on_tensorflow)(model, x, y)
    for call in [*calls.values()] * 3:
        call()
    times, end = {key: [] for key in calls}, time.perf_counter() + SECONDS
    while time.perf_counter() < end or min(map(len, times.values())) < 5:
        for key, call in calls.items():
            start = time.perf_counter()
            call()
            times[key].append(time.perf_counter() - start)
    return {key: 1000 * statistics.median(own) for key, own in times.items()}


def in_a_process(name, backend):
    command, environment = [sys.executable, __file__, "--one", name], {"KERAS_BACKEND": backend}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def main(names):
    print("| model | batch gradient | norms | ratio | JAX's vmap(grad) |\n|---|---|---|---|---|")
    ratios = []
    for name in names:
        found, peer = in_a_process(name, "tensorflow"), ""
        if name in LOOPS and importlib.util.find_spec("jax"):
            peer = f"{in_a_process(name, 'jax')['jax']:.1f} ms"
        ratios.append(found["norms"] / found["batch"])
        times = f"{found['batch']:.1f} ms | {found['norms']:.1f} ms"
        print(f"| {MODELS[name][0]} | {times} | {ratios[-1]:.2f} | {peer} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(sys.argv[1:] or MODELS)
