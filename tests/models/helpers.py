"""Small models and file surgery for the loading tests."""

import json
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from gradscope.models.loading import open_model

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_models"
KERAS2 = ROOT / "tests" / "fixtures" / "keras2"

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(6, 2)).astype("float32")

# Each format as (library, file name).
FORMATS = [
    ("keras", "m.keras"),
    ("keras", "m.h5"),
    ("tf_keras", "m.keras"),
    ("tf_keras", "m.h5"),
    ("tf_keras", "m"),
]


def small(lib, *middle, width=3):
    layers = [lib.layers.Dense(width, activation="tanh"), *middle, lib.layers.Dense(2)]
    x = inputs = lib.Input((4,))
    for layer in layers:
        x = layer(x)
    return lib.Model(inputs, x)


def save(model, path):
    model.save(str(path))
    return path


def opened(path, example=X, **options):
    result = open_model(path, **options)
    result.finish(example)
    return result


def assert_same(model, other, x=X):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(model(x), other(x), rtol=1e-5, atol=1e-6)


def loss_of(model, x=X, y=Y):
    return float(model.compute_loss(x, tf.nest.map_structure(tf.constant, y), model(x)))


def write_code(path, source):
    """Write a Python file, and return what it defines."""
    path.write_text(textwrap.dedent(source))
    namespace = {"__name__": path.stem}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    return namespace


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def edit_config(path, edit):
    contents = members(path)
    config = json.loads(contents["config.json"])
    edit(config)
    return write_archive(path, contents | {"config.json": json.dumps(config)})
