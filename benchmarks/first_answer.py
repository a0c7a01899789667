"""Times the first answer: norms of 8 rows, against a plain eager loop with a tape.

    python benchmarks/first_answer.py [NAME...]

Each time is from a fresh process, without imports and without building the model, and is the
better of two. The weights are random, which costs the same.
"""

import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import gradscope
import gradscope.analysis.per_example
import gradscope.run.driver

ROWS = 8
RANDOM = np.random.default_rng(0)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
IMAGES, CLASSES = RANDOM.random((ROWS, 224, 224, 3), "float32"), np.arange(ROWS)


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:])

    def call(self, x):
        return x + self.table


class Tied(layers.Layer):
    def __init__(self, words, width):
        super().__init__()
        self.table = layers.Embedding(words, width)
        self.table.build()

    def call(self, x, reverse=False):
        return ops.matmul(x, ops.transpose(self.table.embeddings)) if reverse else self.table(x)


def blocks(x, causal):
    x, width = Positions()(x), x.shape[-1]
    for _ in range(12):
        h = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(width // 64, 64)(h, h, use_causal_mask=causal)
        x += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return layers.LayerNormalization()(x)


def vision():
    start = keras.Input(IMAGES.shape[1:])
    x = blocks(layers.Reshape((196, 192))(layers.Conv2D(192, 16, 16)(start)), causal=False)
    return keras.Model(start, layers.Dense(1000)(ops.mean(x, 1))), IMAGES, CLASSES


def language():
    start, tied = keras.Input((64,), dtype="int32"), Tied(16000, 256)
    ids = RANDOM.integers(0, 16000, (ROWS, 65), dtype="int32")
    model = keras.Model(start, tied(blocks(tied(start), causal=True), reverse=True))
    return model, ids[:, :-1], ids[:, 1:]


def application(name):
    make = getattr(keras.applications, name)
    return lambda: (make(weights=None, classifier_activation=None), IMAGES, CLASSES)


MODELS = {
    "resnet": ("ResNet-50", application("ResNet50")),
    "efficientnet": ("EfficientNetB0", application("EfficientNetB0")),
    "vision": ("vision transformer, 12 blocks of width 192", vision),
    "language": ("language model, 12 blocks of width 256, tied table", language),
}


def plain(model, x, y):
    found = []
    for row in range(ROWS):
        with tf.GradientTape() as tape:
            loss = LOGITS(y[row : row + 1], model(x[row : row + 1]))
        gradients = tape.gradient(loss, model.trainable_variables)
        found.append([tf.norm(tf.convert_to_tensor(g)).numpy() for g in gradients])
    return found


def ours(model, x, y):
    return gradscope.per_example(model, (x, y), loss=LOGITS, store="norms")


def measure(name, way):
    keras.utils.set_random_seed(0)
    given = MODELS[name][1]()
    start, used = time.perf_counter(), time.process_time()
    globals()[way](*given)
    print(time.perf_counter() - start, time.process_time() - used)


def timed(name, way):
    command = [sys.executable, __file__, "--one", name, way]
    done = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    return min(tuple(map(float, one.stdout.split())) for one in done)


def main(names):
    print("| model | plain loop | gradscope | ratio | ratio of CPU time |\n|---|---|---|---|---|")
    ratios = []
    for name in names:
        base, own = timed(name, "plain"), timed(name, "ours")
        ratios.append(np.divide(own, base))
        cells = f"{base[0]:.1f} s | {own[0]:.1f} s | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f}"
        print(f"| {MODELS[name][0]} | {cells} |", flush=True)
    wall, used = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print(f"| geometric mean | | | {wall:.2f} | {used:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:] or MODELS)
