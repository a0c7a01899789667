"""Write lenet.weights.h5: the trained weights of ../lenet5, saved from the subclassed model."""

from pathlib import Path

import keras
import numpy as np
from lenet import LeNet5

HERE = Path(__file__).parent

model = LeNet5()
model(np.zeros((1, 28, 28, 1), "float32"))
model.set_weights(keras.saving.load_model(HERE.parent / "lenet5" / "model.keras").get_weights())
model.save_weights(HERE / "lenet.weights.h5")
