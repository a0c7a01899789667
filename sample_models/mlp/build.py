"""Train a classifier whose last layer is 512 -> 100 on synthetic clusters; keep 128 other rows."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
HELD_OUT = 128

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
centres = rng.normal(size=(100, 32))
y = rng.integers(100, size=2048 + HELD_OUT)
x = (0.7 * (centres[y] + rng.normal(size=(len(y), 32)))).astype("float32")

model = keras.Sequential(
    [
        keras.Input((32,), name="features"),
        layers.Dense(64, activation="relu", name="hidden1"),
        layers.Dense(512, activation="relu", name="hidden2"),
        layers.Dense(100, activation="softmax", name="head"),
    ],
    name="mlp",
)
model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")
model.fit(x[HELD_OUT:], y[HELD_OUT:], epochs=5, verbose=2)
model.save(HERE / "model.keras")
np.savez_compressed(HERE / "data.npz", x=x[:HELD_OUT], y=y[:HELD_OUT])
