"""Train an autoencoder with no labels on synthetic data of 4 factors; keep 64 other rows."""

from pathlib import Path

import keras
import numpy as np
from layers import ReconstructionLoss

HERE = Path(__file__).parent
HELD_OUT = 64

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
factors = rng.normal(size=(1024 + HELD_OUT, 4))
x = np.tanh(factors @ rng.normal(scale=0.5, size=(4, 20))).astype("float32")

features = keras.Input((20,), name="features")
hidden = keras.layers.Dense(16, activation="relu", name="encoder")(features)
hidden = keras.layers.Dense(4, name="code")(hidden)
hidden = keras.layers.Dense(16, activation="relu", name="decoder")(hidden)
rebuilt = keras.layers.Dense(20, name="reconstruction")(hidden)
output = ReconstructionLoss(name="error")(features, rebuilt)
model = keras.Model(features, output, name="autoencoder")
model.compile(keras.optimizers.Adam(0.003))
model.fit(x[HELD_OUT:], epochs=8, verbose=2)
model.save(HERE / "model.keras")
np.savez_compressed(HERE / "data.npz", x=x[:HELD_OUT])
