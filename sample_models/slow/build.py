"""Writes model.keras and data.npz into the current folder: a model whose rate is far too low."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(400, 3))
np.savez("data.npz", x=x, y=x @ [[1.0], [-0.5], [0.2]])

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(1e-8), "mse")
model.save("model.keras")
