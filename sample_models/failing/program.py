"""A model and synthetic data on which `fit` turns NaN: one row has -999 for a missing value."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.lognormal(size=(4000, 3)).astype("float32")
y = np.log(x[:, :1] * x[:, 1:2]) + 0.1 * rng.normal(size=(4000, 1))
x[3217, 2] = -999

model = keras.Sequential(
    [
        keras.Input((3,), name="amounts"),
        layers.Activation(keras.ops.log, name="log"),
        layers.Dense(16, activation="relu", name="hidden"),
        layers.Dense(1, name="head"),
    ]
)
model.compile("adam", "mse")
