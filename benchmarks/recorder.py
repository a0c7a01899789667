"""What FlightRecorder adds to an epoch: python benchmarks/recorder.py

Each figure is the median over pairs of whole `fit` calls, with and without a new recorder, taken in
turns. The labels are random, so the loss stays flat and noisy.
"""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import gradscope

ROWS, PAIRS = 5000, 15
RANDOM = np.random.default_rng(0)


def lenet():
    model = keras.saving.load_model(Path(__file__).parents[1] / "sample_models/lenet5/model.keras")
    return keras.models.clone_model(model), RANDOM.random((ROWS, 28, 28, 1), "float32")


def transformer():
    ids = keras.Input((32,), dtype="int32")
    x = layers.Embedding(2000, 32)(ids)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "gelu")(x)))
    out = layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x))
    return keras.Model(ids, out), RANDOM.integers(0, 2000, (ROWS, 32))


def seconds(model, x, y, callbacks):
    start = time.perf_counter()
    model.fit(x, y, verbose=0, callbacks=callbacks)
    return time.perf_counter() - start


def main():
    print("| model | an epoch | added | quartiles |\n|---|---|---|---|")
    for name, build in {"LeNet-5": lenet, "transformer": transformer}.items():
        (model, x), y = build(), RANDOM.integers(0, 10, ROWS)
        model.compile("adam", "sparse_categorical_crossentropy")
        seconds(model, x, y, [])
        pairs = []
        with tempfile.TemporaryDirectory() as folder:
            for turn in range(PAIRS):
                recorder = gradscope.FlightRecorder(Path(folder, "failure.h5"))
                order = slice(None, None, 1 if turn % 2 else -1)
                pairs.append([seconds(model, x, y, c) for c in [[], [recorder]][order]][order])
                assert recorder.result is None
        plain, recorded = np.transpose(pairs)
        low, middle, high = np.quantile(recorded / plain - 1, [0.25, 0.5, 0.75])
        print(f"| {name} | {np.median(plain):.2f} s | {middle:.1%} | {low:.1%} to {high:.1%} |")


if __name__ == "__main__":
    main()
