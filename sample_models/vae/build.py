"""Train the VAE on the digits of ../lenet5, and save it."""

from pathlib import Path

import keras
import numpy as np
from vae import VAE

HERE = Path(__file__).parent

keras.utils.set_random_seed(0)
model = VAE()
model.compile(keras.optimizers.Adam(0.01))
model.fit(np.load(HERE.parent / "lenet5" / "data.npz")["x"], epochs=20, verbose=2)
model.built = True  # Keras sets this in `call`, and there is none
model.save(HERE / "model.keras")
