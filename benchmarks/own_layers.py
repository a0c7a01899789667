"""Times Scope.norms against one compiled batch gradient, on models as people write them.

    python benchmarks/own_layers.py [NAME...]

Each model runs in a process of its own. The two warm calls take turns for three seconds, and each
time is a median. A first call includes tracing; both come after a small model has warmed
TensorFlow up.
"""

import json
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import gradscope

SECONDS = 3.0
RANDOM = np.random.default_rng(0)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Linear(layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.units = units

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], self.units))
        self.b = self.add_weight(shape=(self.units,), initializer="zeros")

    def call(self, x):
        return ops.matmul(x, self.w) + self.b


class Block(layers.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = layers.LayerNormalization(), layers.LayerNormalization()
        self.qkv, self.out = Linear(3 * width), Linear(width)
        self.up, self.down = Linear(4 * width), Linear(width)

    def call(self, x):
        _, length, width = x.shape
        q, k, v = (
            ops.transpose(
                ops.reshape(t, (-1, length, self.heads, width // self.heads)), (0, 2, 1, 3)
            )
            for t in ops.split(self.qkv(self.norm1(x)), 3, axis=-1)
        )
        scores = ops.matmul(q, ops.swapaxes(k, 2, 3)) / (width // self.heads) ** 0.5
        scores = ops.where(np.tri(length, dtype=bool), scores, -1e9)
        mixed = ops.transpose(ops.matmul(ops.softmax(scores), v), (0, 2, 1, 3))
        x = x + self.out(ops.reshape(mixed, (-1, length, width)))
        return x + self.down(ops.gelu(self.up(self.norm2(x))))


class GPT(keras.Model):
    def __init__(self, words=8000, width=128, length=64):
        super().__init__()
        self.table = layers.Embedding(words, width)
        self.positions = self.add_weight(shape=(length, width))
        self.blocks = [Block(width, 4) for _ in range(2)]
        self.norm = layers.LayerNormalization()

    def call(self, ids):
        x = self.table(ids) + self.positions
        for block in self.blocks:
            x = block(x)
        return ops.matmul(self.norm(x), ops.transpose(self.table.embeddings))


def gpt():
    ids = RANDOM.integers(0, 8000, (32, 65), dtype="int32")
    return GPT(), LOGITS, ids[:, :-1], ids[:, 1:]


def transformer():
    x = start = keras.Input((32,), dtype="int32")
    x = layers.Embedding(2000, 256)(x)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        wide = layers.Dense(1024, "relu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(256)(wide)))
    model = keras.Model(start, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    return model, LOGITS, RANDOM.integers(0, 2000, (64, 32), dtype="int32"), labels(64, 2)


def lora():
    model, *rest = transformer()
    for layer in model._flatten_layers():
        if isinstance(layer, layers.Dense | layers.EinsumDense):
            layer.enable_lora(4)
            layer.lora_kernel_b.assign(RANDOM.normal(0, 0.02, layer.lora_kernel_b.shape))
    return model, *rest


class Attention(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], shape[-1]))
        self.b = self.add_weight(shape=shape[-1:], initializer="zeros")
        self.u = self.add_weight(shape=(shape[-1], 1))

    def call(self, x):
        scores = ops.matmul(ops.tanh(ops.matmul(x, self.w) + self.b), self.u)
        return ops.sum(x * ops.softmax(scores, axis=1), axis=1)


def bilstm():
    model = keras.Sequential(
        [
            keras.Input((100,), dtype="int32"),
            layers.Embedding(2000, 64),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            Attention(),
            layers.Dense(2),
        ]
    )
    return model, LOGITS, RANDOM.integers(0, 2000, (128, 100), dtype="int32"), labels(128, 2)


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(0)

    def call(self, mean, log_variance):
        self.add_loss(-0.5 * ops.mean(1 + log_variance - mean**2 - ops.exp(log_variance)))
        noise = keras.random.normal(ops.shape(mean), seed=self.seed)
        return mean + ops.exp(0.5 * log_variance) * noise


def vae():
    x = start = keras.Input((28, 28, 1))
    for filters in (32, 64):
        x = layers.Conv2D(filters, 3, 2, "same", activation="relu")(x)
    x = layers.Dense(16, "relu")(layers.Flatten()(x))
    x = Sampling()(layers.Dense(2)(x), layers.Dense(2)(x))
    x = layers.Reshape((7, 7, 64))(layers.Dense(7 * 7 * 64, "relu")(x))
    for filters in (64, 32):
        x = layers.Conv2DTranspose(filters, 3, 2, "same", activation="relu")(x)
    end = layers.Conv2DTranspose(1, 3, padding="same", activation="sigmoid")(x)
    images = RANDOM.random((128, 28, 28, 1), dtype="float32")
    return keras.Model(start, end), keras.losses.BinaryCrossentropy(), images, images


def resnet():
    def normalised(x, filters, strides=1):
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        return layers.GroupNormalization(4)(x)

    start = keras.Input((32, 32, 3))
    x = ops.relu(normalised(start, 16))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        skip = x if strides == 1 else layers.Conv2D(filters, 1, strides)(x)
        x = ops.relu(skip + normalised(ops.relu(normalised(x, filters, strides)), filters))
    model = keras.Model(start, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    return model, LOGITS, RANDOM.random((64, 32, 32, 3), dtype="float32"), labels(64, 10)


def tiny():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    return model, LOGITS, RANDOM.random((4, 3), dtype="float32"), labels(4, 2)


def labels(rows, classes):
    return RANDOM.integers(0, classes, rows, dtype="int32")


# name: (title, maker, whether dropout is on)
MODELS = {
    "gpt": ("GPT with its own layers and a tied table, 32 × 64", gpt, False),
    "dropout": ("transformer with dropout on, 64 × 32", transformer, True),
    "lora": ("the same with LoRA of rank 4", lora, True),
    "bilstm": ("bidirectional LSTM with its own attention, 128 × 100", bilstm, False),
    "vae": ("convolutional VAE, 128 × 28×28×1", vae, False),
    "resnet": ("ResNet with GroupNormalization, 64 × 32×32×3", resnet, False),
}


def contenders(make, training):
    """Two calls without arguments: a batch gradient, and every example's norms."""
    keras.utils.set_random_seed(0)
    model, loss, x, y = make()
    model(x[:1])
    model.compile(loss=loss)

    @tf.function
    def batch_gradient(x, y):
        with tf.GradientTape() as tape:
            value = model.compute_loss(x, y, model(x, training=training))
        return [tf.convert_to_tensor(g) for g in tape.gradient(value, model.trainable_weights)]

    scope = gradscope.Scope(model, training=training)
    return lambda: batch_gradient(x, y), lambda: scope.norms(x, y).values()


def seconds(call):
    began = time.perf_counter()
    for result in call():
        np.asarray(result)
    return time.perf_counter() - began


def measure(name):
    for call in contenders(tiny, False):
        call()
    calls = contenders(*MODELS[name][1:])
    first, second = ([seconds(call) for call in calls] for _ in range(2))
    rounds, end = [], time.perf_counter() + SECONDS
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([seconds(call) for call in calls])
    return [*np.median(rounds, axis=0), *first, second[1]]


def main(names):
    print(
        "| model | batch gradient | norms | ratio | first batch gradient | first norms | ratio "
        "| second norms |\n" + "|---" * 8 + "|"
    )
    warm, cold = [], []
    for name in names:
        command = [sys.executable, __file__, "--one", name]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        batch, norms, first_batch, first, second = json.loads(done.stdout.splitlines()[-1])
        warm.append(norms / batch)
        cold.append(first / first_batch)
        print(
            f"| {MODELS[name][0]} | {1000 * batch:.0f} ms | {1000 * norms:.0f} ms | {warm[-1]:.2f} "
            f"| {first_batch:.2f} s | {first:.2f} s | {cold[-1]:.1f} | {second:.2f} s |",
            flush=True,
        )
    warm, cold = map(statistics.geometric_mean, (warm, cold))
    print(f"| geometric mean | | | {warm:.2f} | | | {cold:.1f} | |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(sys.argv[1:] or MODELS)
