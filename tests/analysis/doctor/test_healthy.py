"""A false alarm is a bug."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from gradscope.models.loading import open_model
from tests.analysis.doctor.support import (
    ROWS,
    alarms,
    constant,
    data,
    dense,
    findings,
    head,
    stack,
    wired,
)
from tests.building import classes, floats, ids

SAMPLES = Path(__file__).parents[3] / "sample_models"


@pytest.mark.parametrize("name", ["lenet5", "mlp", "text_lstm", "two_inputs", "autoencoder"])
def test_samples_trained_and_fresh(name):
    folder = SAMPLES / name
    code = str(folder / "layers.py") if name == "autoencoder" else None
    model = open_model(folder / "model.keras", code=code, trust=False).model
    assert not alarms(findings(model, folder / "data.npz", budget=0.2))
    if name != "text_lstm":  # which is fresh as it is
        keras.utils.set_random_seed(0)
        for layer in model.layers:
            if hasattr(layer, "kernel"):
                layer.kernel.assign(keras.initializers.GlorotUniform()(layer.kernel.shape))
                layer.bias.assign(0 * layer.bias)
        assert not alarms(findings(model, folder / "data.npz", budget=0.2))


def residual(x):
    x = layers.Conv2D(8, 3)(x)
    for gamma in ("ones", "zeros", constant(1e-6)):
        branch = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
        x = x + layers.BatchNormalization(gamma_initializer=gamma)(layers.Conv2D(8, 1)(branch))
    return head()(layers.GlobalAveragePooling2D()(x))


def transformer(x):
    x = layers.Embedding(500, 16, mask_zero=True)(x)  # most of its rows are never touched
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    return head()(layers.GlobalAveragePooling1D()(x))


def layer_scale(x):
    x = dense("stem")(x)
    return head()(x + 1e-6 * dense("branch")(x))


def composite_activations(x):
    large = {"kernel_initializer": keras.initializers.RandomNormal(stddev=20)}
    prelu = layers.PReLU(constant(0.25))(dense("c", None, bias_initializer=constant(-9))(x))
    return head()(layers.LayerNormalization()(dense("a", "swish", **large)(x) + prelu))


def deep():
    return stack(lambda: [*(dense(f"d{n}") for n in range(20)), head()]), data()


def frozen_base():
    base = dense("base", bias_initializer=constant([-50, 0] * 8), trainable=False)
    return stack(lambda: [base, layers.Dropout(0.5), head()]), data()


def confident(loss):
    x, _ = data()
    x[:, 0] = np.sign(x[:, 0])
    out = dense("out", "sigmoid", 1, kernel_initializer=constant([[200]] + [[0]] * 7))
    return stack(lambda: [out], loss), (x, (x[:, 0] > 0).astype("float32"))


def ensemble(x):
    return layers.Average()([dense(name, "softmax", 3)(x) for name in "ab"])


HEALTHY = {
    "deep": deep,
    "residual": lambda: (
        wired(residual, shape=(6, 6, 1)),
        (floats(6, 6, 1, rows=ROWS), classes(rows=ROWS)),
    ),
    "transformer": lambda: (
        wired(transformer, shape=(6,), dtype="int32"),
        (ids(6, 300, ROWS), classes(rows=ROWS)),
    ),
    "layer scale": lambda: (wired(layer_scale), data()),
    "swish and PReLU": lambda: (wired(composite_activations), data()),
    "frozen base": frozen_base,
    "confident": lambda: confident("binary_crossentropy"),
    "confident under mse": lambda: confident("mse"),
    "averaged probabilities": lambda: (wired(ensemble), data()),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_architectures(name):
    assert not alarms(findings(*HEALTHY[name](), budget=1))


@pytest.mark.parametrize(
    "options", [{"training": True}, {"of": "layer:base", "include_frozen": True}]
)
def test_other_objectives(options):
    model = stack(lambda: [dense("base"), layers.Dropout(0.5), head()])
    assert not alarms(findings(model, data(), **options))
