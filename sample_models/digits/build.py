"""Write folders of fours, sevens and nines, and a head trained for them on a frozen base."""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image

HERE = Path(__file__).parent
CLASSES = {"four": 4, "nine": 9, "seven": 7}

data = np.load(HERE.parent / "lenet5" / "data.npz")
for name, digit in CLASSES.items():
    for count, row in enumerate(np.flatnonzero(data["y"] == digit)[:20]):
        folder = HERE / "images" / ("train" if count < 10 else "test") / name
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (255 * data["x"][row, ..., 0]).round().astype("uint8")
        Image.fromarray(pixels).save(folder / f"{row}.png")

keras.utils.set_random_seed(0)
lenet = keras.saving.load_model(HERE.parent / "lenet5" / "model.keras")
base = keras.Model(lenet.inputs[0], lenet.get_layer("conv2").output, name="base")
base.trainable = False
image = keras.Input((28, 28, 1), name="image")
found = base(layers.Rescaling(1 / 255, name="rescale")(image))
found = layers.Flatten(name="flat")(layers.MaxPooling2D(name="pool")(found))
model = keras.Model(image, layers.Dense(3, "softmax", name="head")(found), name="digits")
model.compile("adam", "sparse_categorical_crossentropy")
rows = keras.utils.image_dataset_from_directory(
    HERE / "images" / "train", color_mode="grayscale", image_size=(28, 28), batch_size=10
)
model.fit(rows, epochs=20, verbose=2)
model.save(HERE / "model.keras")
