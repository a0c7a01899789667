"""--code: custom objects, subclassed models, weights files and checkpoints."""

import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from gradscope.base.errors import GradscopeError
from gradscope.models.loading import is_model, is_weights, load_weights_into, open_model
from gradscope.models.loading.origin import Use, origin_of
from tests.models.helpers import (
    FORMATS,
    SAMPLES,
    X,
    Y,
    assert_same,
    loss_of,
    opened,
    save,
    small,
    write_code,
)

CODE = """
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras.layers import Dense

class Scale(tf.keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=shape[1:], initializer="uniform")

    def call(self, x):
        return x * self.scale

def cubed(y, p):
    return tf.reduce_mean(tf.abs(y - p) ** 3, axis=-1)

class Net(keras.Model):
    def __init__(self, width=3):
        super().__init__()
        self.first = Dense(width, activation="tanh")
        self.scale = Scale()
        self.last = tf.keras.layers.Dense(2)

    def call(self, x):
        return self.last(self.scale(self.first(x * 0.5)))
"""


def code_for(lib, folder, source=CODE):
    """Write the file as users have it; return it, and its contents as `lib` would have run it."""
    (folder / "net.py").write_text(source)
    for spelling in ("from tensorflow import keras", "tensorflow.keras", "tf.keras"):
        source = source.replace(spelling, "pass" if " " in spelling else lib.__name__)
    header = f"import {lib.__name__}\nimport {lib.__name__} as keras\n"
    return str(folder / "net.py"), write_code(folder / "as_saved.py", header + source)


def net(defined, **arguments):
    model = defined["Net"](**arguments)
    model(X)
    return model


@pytest.mark.parametrize(("lib", "name"), FORMATS, indirect=["lib"])
def test_custom_layer_and_loss(lib, name, tmp_path):
    code, defined = code_for(lib, tmp_path)
    model = small(lib, defined["Scale"]())
    model.compile("sgd", defined["cubed"])
    path = save(model, tmp_path / name)
    result = opened(path, code=code)
    assert_same(result.model, model)
    assert loss_of(result.model) == pytest.approx(np.mean(abs(model(X) - Y) ** 3), rel=1e-5)
    if name == "m":  # a SavedModel has the layer's graph, but not the loss's
        result = opened(path)
        assert_same(result.model, model)
        assert "saved graph" in result.notes[0] and "'cubed'" in result.loss_problem
    else:
        with pytest.raises(GradscopeError, match=r"'Scale', which is not part of Keras.\n.*--code"):
            open_model(path)


@pytest.mark.parametrize(("lib", "name"), FORMATS[:4], indirect=["lib"])
def test_a_missing_custom_loss_does_not_block_loading(lib, name, tmp_path):
    model = small(lib)
    model.compile("sgd", code_for(lib, tmp_path)[1]["cubed"])
    result = opened(save(model, tmp_path / name))
    assert "'cubed'" in result.loss_problem
    assert not getattr(result.model, "loss", None)


def test_a_custom_loss_that_shares_a_built_in_name(tmp_path):
    code, defined = code_for(tf_keras, tmp_path, CODE.replace("cubed", "huber"))
    model = small(tf_keras)
    model.compile("sgd", defined["huber"])
    path = save(model, tmp_path / "m.keras")
    assert "only as 'huber'" in origin_of(opened(path).model).doubts[Use.LOSS]
    result = opened(path, code=code)
    assert not origin_of(result.model).doubts
    assert loss_of(result.model) == pytest.approx(loss_of(model))


def weights_file(model, path):
    model.save_weights(str(path))
    return path


def checkpoint(model, path):
    return tf.train.Checkpoint(net=model, step=tf.Variable(3)).save(str(path))


def manager(model, path):
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), str(path), 1).save()
    return path


def shards(model, path):
    model.save_weights(path, max_shard_size=5e-8)
    return path


WAYS = [
    ("keras", "w.weights.h5", weights_file),
    ("keras", "w.weights.json", shards),
    ("keras", "ckpt", checkpoint),
    ("keras", "m.keras", save),
    ("tf_keras", "w.weights.h5", weights_file),
    ("tf_keras", "w.h5", weights_file),
    ("tf_keras", "ckpt", weights_file),
    ("tf_keras", "ckpt", checkpoint),
    ("tf_keras", "run", manager),
    ("tf_keras", "m.keras", save),
    ("tf_keras", "m", save),
]


@pytest.mark.parametrize(("lib", "name", "write"), WAYS, indirect=["lib"])
def test_a_subclassed_model_gets_all_its_weights_or_an_error(lib, name, write, tmp_path):
    code, defined = code_for(lib, tmp_path)
    model = net(defined)
    path = write(model, tmp_path / name)
    assert (is_model(path), is_weights(path)) == (write is save, write is not save)
    loaded = opened(path, np.ones((1, 4), "uint8"), code=f"{code}:Net").model
    assert_same(loaded, model)
    assert isinstance(loaded, lib.Model)
    assert [layer.name for layer in loaded.layers] == ["dense", "scale", "dense_1"]

    other = net(defined)
    load_weights_into(other, path)
    assert_same(other, model)

    more, fewer, wider = defined["Net"](), defined["Net"](), net(defined, width=5)
    more.extra = lib.layers.Dense(1)
    more.extra(X)
    more(X)
    fewer.first = lib.layers.Lambda(lambda x: x[:, :3])
    fewer(X)
    for wrong in (more, fewer, wider):
        before = wrong.get_weights()
        with pytest.raises(GradscopeError, match="do not fit the model"):
            load_weights_into(wrong, path)
        assert all(map(np.array_equal, wrong.get_weights(), before))


def test_a_whole_subclassed_model_needs_neither_its_name_nor_data(tmp_path):
    code, defined = code_for(keras, tmp_path)
    model = net(defined)
    model.compile("sgd", "mae")
    result = opened(save(model, tmp_path / "m.keras"), None, code=code)
    assert_same(result.model, model)
    assert loss_of(result.model) == pytest.approx(loss_of(model))
    assert not origin_of(result.model).doubts


def test_a_helper_does_not_replace_a_built_in_activation(tmp_path):
    (tmp_path / "net.py").write_text("def tanh(x): return x")
    model = small(keras)
    result = opened(save(model, tmp_path / "m.keras"), code=str(tmp_path / "net.py"))
    assert_same(result.model, model)


def test_keras3_code_with_weights_from_keras2(tmp_path):
    model = small(tf_keras)
    source = """
        import keras
        def make():
            x = keras.Input((4,))
            hidden = keras.ops.tanh(keras.layers.Dense(3)(x))
            model = keras.Model(x, keras.layers.Dense(2)(hidden))
            model.compile("sgd", "mae")
            return model
    """
    write_code(tmp_path / "net.py", source)
    result = opened(weights_file(model, tmp_path / "w.h5"), None, code=f"{tmp_path}/net.py:make")
    assert_same(result.model, model)
    assert result.model.loss == "mae"


def test_code_imports_its_neighbours_in_the_same_keras(tmp_path, capsys):
    _, defined = code_for(tf_keras, tmp_path)
    model = net(defined)
    (tmp_path / "main.py").write_text("from net import Net\nprint('hello')")
    result = opened(weights_file(model, tmp_path / "w.h5"), code=f"{tmp_path}/main.py:Net")
    assert isinstance(result.model, tf_keras.Model)
    assert [file.name for file in result.files] == ["w.h5", "main.py", "net.py"]
    assert capsys.readouterr().out == ""
    assert tf.keras.Model is keras.Model


def test_two_models_in_a_checkpoint_are_not_guessed_between(tmp_path):
    _, defined = code_for(keras, tmp_path)
    path = tf.train.Checkpoint(online=net(defined), target=net(defined)).write(str(tmp_path / "c"))
    with pytest.raises(GradscopeError, match="several models that fit: online, target"):
        load_weights_into(net(defined), path)


def test_a_checkpoint_that_silently_left_out_a_list_of_layers(tmp_path):
    source = CODE.replace("self.scale = Scale()", "self.more = [Scale()]")
    code, defined = code_for(keras, tmp_path, source.replace("self.scale(", "self.more[0]("))
    path = tf.train.Checkpoint(model=net(defined)).write(str(tmp_path / "c"))
    with pytest.raises(GradscopeError, match="no value for net/scale/scale"):
        opened(path, code=f"{code}:Net")


def test_non_finite_weights_load(tmp_path):
    model, other = small(keras), small(keras)
    model.set_weights([np.full_like(w, np.nan) for w in model.get_weights()])
    load_weights_into(other, weights_file(model, tmp_path / "w.weights.h5"))
    assert all(np.isnan(w).all() for w in other.get_weights())


LENET = SAMPLES / "lenet5_subclassed"
BROKEN_CALL = """
    import keras
    class Net(keras.Model):
        def call(self, x):
            return x + missing
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef (", r"net.py, line 2: SyntaxError"),
        ("\nimport no_such_module", r"net.py, line 2: ModuleNotFoundError"),
        ("import sys\nsys.exit(3)", r"net.py, line 2: SystemExit"),
        ("def Net():\n    return 1 / 0", r"Net\(\) failed: .*net.py, line 2: ZeroDivisionError"),
        ("def Net(width): ...", r"missing 1 required.*\n.*name a function"),
        ("def Net(): ...", "gives a NoneType, not a Keras model"),
        ("class Nett: ...", "does not define 'Net'.\nNearest names: Nett"),
        (BROKEN_CALL, r"net.py, line 5: NameError: name 'missing' is not defined"),
    ],
)
def test_faults_in_code_name_the_line(source, message, tmp_path):
    (tmp_path / "net.py").write_text(textwrap.dedent(source))
    with pytest.raises(GradscopeError, match=message) as caught:
        opened(LENET / "lenet.weights.h5", code=f"{tmp_path}/net.py:Net")
    assert str(caught.value).count("\n") == 1


def test_the_subclassed_sample_is_the_trained_lenet():
    x = np.load(SAMPLES / "lenet5" / "data.npz")["x"][:8]
    weights, code = LENET / "lenet.weights.h5", f"{LENET}/lenet.py:LeNet5"
    whole = opened(SAMPLES / "lenet5" / "model.keras").model
    assert_same(opened(weights, x.astype("float64"), code=code).model, whole, x)
    with pytest.raises(GradscopeError, match="needs data"):
        opened(weights, None, code=code)
    with pytest.raises(GradscopeError, match=r"--code FILE\.py:Name"):
        open_model(weights)
    with pytest.raises(GradscopeError, match=r"code file nowhere\.py does not exist"):
        open_model(weights, code="nowhere.py:Net")
