"""Write an untrained text classifier and 8 synthetic sequences of 150 token ids."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
frequency = 1 / np.arange(1, 2001)  # as in real text, a few ids repeat often
x = rng.choice(2000, size=(8, 150), p=frequency / frequency.sum()).astype("int32")
y = rng.permutation(8) % 2

model = keras.Sequential(
    [
        keras.Input((150,), dtype="int32", name="ids"),
        layers.Embedding(2000, 50, name="embedding"),
        layers.LSTM(64, name="lstm"),
        layers.Dense(256, activation="relu", name="dense"),
        layers.Dropout(0.5, name="dropout"),
        layers.Dense(1, name="logit"),
        layers.Activation("sigmoid", name="sigmoid"),
    ],
    name="text_lstm",
)
model.compile("rmsprop", "binary_crossentropy")
model.save(HERE / "model.keras")
np.savez_compressed(HERE / "data.npz", x=x, y=y)
