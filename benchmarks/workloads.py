"""The benchmarks' models in Keras, on any backend, and their data. Every model gives logits."""

import numpy as np

VOCABULARY = 2000

# name: (title, shape of x, number of classes)
WORKLOADS = {
    "lenet": ("LeNet-5, 256 rows", (256, 28, 28, 1), 10),
    "mlp": ("MLP 784-512-512-100, 128 rows", (128, 784), 100),
    "lstm": ("Embedding(2000, 50), LSTM(64), 128 × 150", (128, 150), 2),
    "transformer": ("2 transformer blocks, 128 × 64", (128, 64), 2),
    "convnet": ("6 convolutions with depthwise and group norm, 64 × 32×32×3", (64, 32, 32, 3), 10),
}


def data(name, rows=None):
    _, shape, classes = WORKLOADS[name]
    shape = (rows or shape[0], *shape[1:])
    random = np.random.default_rng(0)
    if name in ("lstm", "transformer"):
        x = random.integers(0, VOCABULARY, shape, dtype="int32")
    else:
        x = random.random(shape, dtype="float32")
    return x, random.integers(0, classes, len(x), dtype="int32")


def keras_model(name):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    sample, _ = data(name, 1)
    x = start = keras.Input(sample.shape[1:], dtype=sample.dtype.name)
    if name == "lenet":
        for filters in (6, 16):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 5, activation="relu")(x))
        x = layers.Dense(84, "relu")(layers.Dense(120, "relu")(layers.Flatten()(x)))
    elif name == "mlp":
        x = layers.Dense(512, "relu")(layers.Dense(512, "relu")(x))
    elif name == "lstm":
        x = layers.LSTM(64)(layers.Embedding(VOCABULARY, 50)(x))
    elif name == "transformer":
        x = layers.Embedding(VOCABULARY, 64)(x)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    else:
        for filters in (32, 64):
            x = layers.Conv2D(filters, 3, 2, "same")(x)
            x = layers.ReLU()(layers.GroupNormalization(4)(x))
            x = layers.DepthwiseConv2D(3, padding="same", activation="relu")(x)
            x = layers.Conv2D(filters, 1, activation="relu")(x)
        x = layers.GlobalAveragePooling2D()(x)
    model = keras.Model(start, layers.Dense(WORKLOADS[name][2])(x))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
