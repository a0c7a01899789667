"""Train a model with two inputs and an auxiliary output on synthetic data; keep 64 other rows."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
HELD_OUT = 64

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
rows = 1024 + HELD_OUT
series = rng.normal(size=(rows, 16, 2)).astype("float32")
features = rng.normal(size=(rows, 5)).astype("float32")
level = 4 * series[:, :, :1].mean(axis=1)
x = {"series": series, "features": features}
y = {"main": (level + features[:, :1] > 0).astype("float32"), "aux": level}

inputs = {name: keras.Input(values.shape[1:], name=name) for name, values in x.items()}
summary = layers.Conv1D(8, 3, activation="relu", name="conv")(inputs["series"])
summary = layers.GlobalAveragePooling1D(name="pool")(summary)
joined = layers.Concatenate(name="join")([summary, inputs["features"]])
hidden = layers.Dense(16, activation="relu", name="hidden")(joined)
outputs = {
    "main": layers.Dense(1, activation="sigmoid", name="main")(hidden),
    "aux": layers.Dense(1, name="aux")(summary),
}
model = keras.Model(inputs, outputs, name="two_inputs")
model.compile(
    keras.optimizers.Adam(0.003),
    loss={"main": "binary_crossentropy", "aux": "mean_squared_error"},
    loss_weights={"main": 1.0, "aux": 0.2},
)
model.fit(*keras.tree.map_structure(lambda a: a[HELD_OUT:], (x, y)), epochs=5, verbose=2)
model.save(HERE / "model.keras")
np.savez_compressed(HERE / "data.npz", **{name: a[:HELD_OUT] for name, a in (x | y).items()})
