"""The errors of loading name flags on the command line, and keywords in Python."""

import re

import keras
import pytest

import gradscope
from gradscope.base.errors import GradscopeError


class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def cubed(labels, outputs):
    return (labels - outputs) ** 3


@pytest.mark.parametrize(
    ("layer", "loss", "name", "flag", "keyword"),
    [
        (Twice, "mse", "m.keras", "--code FILE.py", "code='FILE.py'"),
        (lambda: keras.layers.Lambda(lambda x: x), "mse", "m.keras", "--trust", "trust=True"),
        (keras.layers.ReLU, "mse", "m.weights.h5", "--code FILE.py:Name", "code='FILE.py:Name'"),
        (keras.layers.ReLU, cubed, "m.keras", "--code FILE.py", "code='FILE.py'"),
        (keras.layers.ReLU, "huber", "m.h5", "--loss 'huber'", "loss='huber'"),
    ],
)
def test_an_error_names_the_callers_own_options(tmp_path, layer, loss, name, flag, keyword):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), layer()])
    model.compile("sgd", loss)
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    with pytest.raises(GradscopeError) as caught:
        gradscope.aggregate(tmp_path / name, ([[1.0]], [[1.0]]))
    assert flag in caught.value.message
    assert keyword in str(caught.value) and not re.search("--[a-z]", str(caught.value))
