"""A model's JSON beside its weights, and an .h5 file's own functions."""

from pathlib import Path

import keras
import pytest
import tf_keras

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.cli.discover import discover
from gradscope.models.loading.user_code import Code
from tests.models.helpers import assert_same, opened, save, small


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(model, architecture, weights):
    Path(architecture).write_text(model.to_json())
    model.save_weights(weights)
    return model


@pytest.mark.parametrize(
    ("lib", "architecture", "weights"),
    [
        (keras, "net.json", "net.weights.h5"),
        (keras, "model.json", "best.weights.h5"),
        (tf_keras, "net_architecture.json", "net_weights.h5"),
        (tf_keras, "net.json", "net.weights.h5"),
        (tf_keras, "net.json", "ckpt"),
    ],
)
def test_either_file_names_the_model(lib, architecture, weights):
    model = write(small(lib), architecture, weights)
    for name in (architecture, weights):
        result = opened(name)
        assert_same(result.model, model)
        assert isinstance(result.model, lib.Model) and Path(architecture) in result.files
    found = discover(None, None, code=None, needs_data=False, taken=(), query=None, note=print)
    assert found == (Path(architecture), None)


def test_files_are_paired_by_name_and_never_by_chance():
    first = write(small(keras), "a.json", "a.weights.h5")
    second = write(small(keras, keras.layers.ReLU()), "b.json", "b.weights.h5")
    second.save_weights("later.weights.h5")
    assert_same(opened("a.json").model, first)
    assert_same(opened("b.weights.h5").model, second)
    with pytest.raises(Doubt, match=r"a.json, b.json.\n.*--code FILE.json"):
        opened("later.weights.h5")
    assert_same(opened("later.weights.h5", code="b.json").model, second)
    Path("a.weights.h5").rename("early.weights.h5")
    with pytest.raises(Doubt, match=r"early.weights.h5, later.weights.h5"):
        opened("a.json")


def test_a_vocabulary_that_neither_file_holds_is_missed():
    lookup = keras.layers.IntegerLookup()
    lookup.adapt([4, 7])
    layers = [keras.Input((2,), dtype="int64"), lookup, keras.layers.Embedding(3, 2)]
    write(keras.Sequential(layers), "net.json", "net.weights.h5")
    with pytest.raises(GradscopeError, match="holds the vocabulary"):
        opened("net.json")


@pytest.mark.parametrize("lib", [keras, tf_keras])
def test_an_h5_file_takes_its_functions_from_the_code(lib):
    source = "import tensorflow as tf\ndef cube(x): return x ** 3\n"
    Path("own.py").write_text(source + "def ones(shape, dtype=None): return tf.ones(shape)")
    own, layers = Code(Path("own.py"), lib).namespace, lib.layers
    middle = [
        layers.Dense(3, own["cube"], bias_initializer=own["ones"]),
        layers.Activation(own["cube"]),
        layers.Lambda(own["cube"], name="cube"),
        layers.Reshape((3, 1)),
        layers.TimeDistributed(layers.Dense(1, own["cube"])),
        layers.Flatten(),
    ]
    model = small(lib, *middle)
    assert_same(opened(save(model, "m.h5"), code="own.py", trust=lib is tf_keras).model, model)
    with pytest.raises(GradscopeError, match=r"--code|--trust"):
        opened("m.h5")
