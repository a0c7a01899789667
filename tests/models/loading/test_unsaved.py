"""What a file did not save stops the runs that depend on it, and no others."""

import keras
import numpy as np
import pytest
import tf_keras

import gradscope
from gradscope.base.errors import Doubt, GradscopeError
from gradscope.models.loading.origin import Use, origin_of
from gradscope.models.loading.user_code import Code
from gradscope.models.named_loss import named_loss
from tests import oracle
from tests.models.helpers import FORMATS, X, Y, edit_config, opened, save, small

CODE = """
import keras
import tensorflow as tf

class Sized(keras.Model):
    def __init__(self, widths=(3, 2), bias=True, **kwargs):
        super().__init__(**kwargs)
        self.first = keras.layers.Dense(widths[0], use_bias=bias)
        self.last = keras.layers.Dense(widths[1])

    def call(self, x):
        return self.last(self.first(x))

class Cooled(Sized):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.temperature = temperature

    def call(self, x):
        return super().call(x) / self.temperature

class Kept(Cooled):
    def get_config(self):
        return {"t": self.temperature}

    @classmethod
    def from_config(cls, config):
        return cls(config["t"])

class Popped(Cooled):
    def __init__(self, **kwargs):
        kwargs.pop("unused", None)
        self.width = kwargs.pop("input_dim", None)
        super().__init__(temperature=kwargs.pop("heat", 1.0))

class Held(Cooled):
    def __init__(self, heat=1.0, grid={"size": (1, 2)}):
        super().__init__(tf.Variable(heat, trainable=False))

class Noisy(Sized):
    def __init__(self, rate=0.0, decay=0.01, **kwargs):
        super().__init__(widths=(3, 2), bias=True, **kwargs)
        self.drop = keras.layers.Dropout(rate)
        self.decay = decay

    def call(self, x, training=False):
        hidden = self.first(x)
        self.add_loss(self.decay * tf.reduce_sum(hidden))
        return self.last(self.drop(hidden, training=training))

class Wired(keras.Model):
    def __init__(self, scale=1.0, **kwargs):
        x = keras.Input((4,))
        super().__init__(x, keras.layers.Rescaling(scale)(keras.layers.Dense(2)(x)), **kwargs)

def wired():
    return Wired(5.0)

class Scale(keras.layers.Layer):
    def __init__(self, factor=2.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

class Forgetful(Scale):
    def get_config(self):
        return {"name": self.name}

class Pull(keras.regularizers.Regularizer):
    def __init__(self, strength=0.1):
        self.strength = strength

    def __call__(self, weight):
        return self.strength * tf.reduce_sum(weight)

    def get_config(self):
        return {}

class Power(keras.losses.Loss):
    def __init__(self, power=2.0, **kwargs):
        super().__init__(**kwargs)
        self.power = power

    def call(self, y, p):
        return tf.reduce_mean(tf.abs(y - p) ** self.power, -1)

def power(y, p, exponent=2):
    return Power(exponent).call(y, p)

def power_of(exponent):
    return Power(exponent).call

def cooled():
    return Cooled(5.0)
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "mine.py"
    path.write_text(CODE)
    return path


def saved(lib, code, make, path):
    model = make(lib, Code(code, lib).namespace)
    model(X)
    return model, save(model, path)


def pulled(lib, own):
    return small(lib, lib.layers.Dense(3, kernel_regularizer=own["Pull"](0.5)))


def powered(lib, own):
    model = small(lib)
    model.compile("sgd", own["Power"](3.0))
    return model


@pytest.mark.parametrize(
    ("lib", "name", "make", "uses"),
    [
        (keras, "m.keras", lambda _, own: own["Sized"](), set()),
        (keras, "m.keras", lambda _, own: own["Cooled"](5.0), {Use.CALL, Use.TRAINING_MODE}),
        (keras, "m.keras", lambda _, own: own["Kept"](5.0), set()),
        (keras, "m.keras", lambda _, own: own["Noisy"](0.5), {Use.TRAINING_MODE, Use.PENALTY}),
        (tf_keras, "m.keras", lambda _, own: own["Cooled"](5.0), set()),
        (tf_keras, "m.keras", lambda _, own: own["Cooled"](), set()),
        *[
            (lib, name, make, uses)
            for lib, name in [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.h5")]
            for make, uses in [
                (lambda lib, own: small(lib, own["Scale"](), own["Scale"](3.0)), set()),
                (lambda lib, own: small(lib, own["Forgetful"](3.0)), {Use.CALL, Use.TRAINING_MODE}),
                (pulled, {Use.PENALTY}),
                (powered, {Use.LOSS}),
            ]
        ],
    ],
)
def test_an_unsaved_argument_is_doubted_where_it_acts(lib, name, make, uses, code, tmp_path):
    model, path = saved(lib, code, make, tmp_path / name)
    loaded = opened(path, code=code).model
    assert set(origin_of(loaded).doubts) == uses
    if Use.CALL not in uses:
        oracle.assert_close(loaded(X), model(X))


def test_naming_the_model_settles_its_arguments(code, tmp_path):
    model, path = saved(keras, code, lambda _, own: own["cooled"](), tmp_path / "m.keras")
    with pytest.raises(Doubt, match=r"Cooled's temperature.*\n.*code='FILE.py:Name'"):
        gradscope.input_gradients(path, X, of="output", code=code)
    result = gradscope.per_example(path, (X, Y), loss="mse", code=f"{code}:cooled")
    oracle.assert_close(result["examples/loss"], np.mean((model(X) - Y) ** 2, 1))


@pytest.mark.parametrize("kind", ["Popped", "Held"])
def test_an_argument_is_seen_in_kwargs_and_in_a_variable(kind, code, tmp_path):
    _, path = saved(keras, code, lambda _, own: own[kind](heat=5.0), tmp_path / "m.keras")
    doubt = origin_of(opened(path, code=code).model).doubts[Use.CALL]
    assert f"{kind}'s heat" in doubt and "unused" not in doubt and "input_dim" not in doubt


def test_a_default_that_was_edited_beats_the_recorded_one(code, tmp_path):
    model, path = saved(keras, code, lambda _, own: own["cooled"](), tmp_path / "m.keras")
    (edited := tmp_path / "edited.py").write_text(CODE.replace("ture=1.0", "ture=5.0"))
    assert Use.CALL in origin_of(opened(path, code=edited).model).doubts
    oracle.assert_close(opened(path, code=f"{edited}:Cooled").model(X), model(X))


def test_sizes_that_were_not_the_defaults_are_named(code, tmp_path):
    _, path = saved(keras, code, lambda _, own: own["Sized"]((5, 2)), tmp_path / "m.keras")
    with pytest.raises(Doubt, match=r"do not fit.*\n.*Sized's widths"):
        opened(path, code=code)


def test_a_run_is_refused_only_for_what_it_uses(code, tmp_path):
    _, path = saved(keras, code, lambda _, own: own["Noisy"](0.5), tmp_path / "m.keras")
    result = opened(path, code=code, optimizer=True)
    assert "Noisy's rate" in result.optimizer_problem
    origin = origin_of(result.model)
    origin.check_run("output", training=False, own_loss=True)
    for of, training, name in [("output", True, "rate"), ("loss", False, "decay")]:
        with pytest.raises(Doubt, match=f"hold Noisy's {name},"):
            origin.check_run(of, training, own_loss=True)


def without(path, argument):
    """As a Keras that does not save it would have written the file."""
    return edit_config(path, lambda c: c["compile_config"]["loss"]["config"].pop(argument, None))


def test_a_lost_delta_stops_only_the_saved_loss(tmp_path):
    model, loss = small(keras), keras.losses.Huber(0.05)
    model.compile("sgd", loss)
    path = without(save(model, tmp_path / "m.keras"), "delta")
    with pytest.raises(Doubt, match=r"delta of its loss Huber.\n.*loss='Huber\(delta=1.0\)'"):
        gradscope.aggregate(path, (X, Y))
    result = gradscope.aggregate(path, X, of="output")
    oracle.assert_close(result["examples/loss"], np.sum(model(X), 1))
    result = gradscope.aggregate(path, (X, Y), loss="Huber(delta=0.05)")
    oracle.assert_close(result["examples/loss"], loss.call(Y, model(X)))


@pytest.mark.parametrize(
    ("kind", "shape", "activation", "refused"),
    [
        ("CosineSimilarity", (4,), None, False),
        ("CosineSimilarity", (2, 3), None, True),
        ("SparseCategoricalCrossentropy", (2, 3), None, False),
        ("SparseCategoricalCrossentropy", (3, 3), "softmax", False),
        ("SparseCategoricalCrossentropy", (3, 3), None, True),
    ],
)
def test_a_lost_axis_matters_where_there_is_a_choice(kind, shape, activation, refused, tmp_path):
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(shape[-1], activation)])
    sparse = kind.startswith("Sparse")
    model.compile(
        "sgd", getattr(keras.losses, kind)(**{"from_logits": not activation} if sparse else {})
    )
    path, x = without(save(model, tmp_path / "m.keras"), "axis"), np.ones((2, *shape), "float32")
    y = np.zeros(x.shape[:-1], int) if sparse else x
    if refused:
        with pytest.raises(Doubt, match=rf"{kind}\({'from_logits=True, ' * sparse}axis=-1\)"):
            gradscope.aggregate(path, (x, y))
    else:
        losses = gradscope.aggregate(path, (x, y))["examples/loss"]
        oracle.assert_close(losses.mean(), model.loss(y, model(x)))


@pytest.mark.parametrize(("lib", "name"), FORMATS[:4], indirect=["lib"])
@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_a_string_is_doubted_only_where_a_function_looks_the_same(lib, name, loss, code, tmp_path):
    model = small(lib)
    model.compile("sgd", loss)
    doubts = origin_of(opened(save(model, tmp_path / name), code=code).model).doubts
    assert bool(doubts) == (loss == "huber" and name == "m.h5")


@pytest.mark.parametrize("lib", [keras, tf_keras])
@pytest.mark.parametrize(
    ("text", "exponent"),
    [
        ("mse", 2),
        ("keras.losses.MeanAbsoluteError()", 1),
        ("Power", 2),
        ("Power(3)", 3),
        ("power(exponent=3)", 3),
        ("power_of(exponent=4)", 4),
        ("power_of(4)", 4),
    ],
)
def test_a_loss_is_named_with_its_arguments(lib, text, exponent, code):
    loss = named_loss(text, lib, Code(code, lib))
    oracle.assert_close(np.mean(loss(Y, X[:, :2])), np.mean(abs(Y - X[:, :2]) ** exponent))


@pytest.mark.parametrize("lib", [keras, tf_keras])
def test_a_function_keeps_its_from_logits(lib):
    model, y = small(lib), (Y > 0).astype("float32")
    result = gradscope.aggregate(model, (X, y), loss="binary_crossentropy(from_logits=True)")
    oracle.assert_close(result["examples/loss"], lib.losses.binary_crossentropy(y, model(X), True))
    assert not result.warnings


def test_each_output_is_given_its_loss(tmp_path):
    x = keras.Input((4,))
    model = keras.Model(x, [keras.layers.Dense(2)(x), keras.layers.Dense(2)(x)])
    result = gradscope.aggregate(model, (X, [Y, Y]), loss="[huber(delta=0.1), mse]")
    first, second = model(X)
    want = keras.losses.huber(Y, first, 0.1) + np.mean((second - Y) ** 2, 1)
    oracle.assert_close(result["examples/loss"], want)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Huber(delta=1/2)", "plain values"),
        ("Huber(delta=open('made', 'w'))", "plain values"),
        ("Huber(delta=", "plain values"),
        ("Huber(**{})", "no loss is called"),
        ("open('made', 'w')", "no loss is called 'open'"),
        ("Huber(detla=1)", r"detla.*\n.*Huber\(delta=1.0"),
        ("huber(0.5)", "each by name"),
        ("mean squared", "Nearest names: mean_squared"),
    ],
)
def test_the_text_of_a_loss_is_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GradscopeError, match=message):
        named_loss(text, keras, None)
    assert not list(tmp_path.iterdir())


def test_a_saved_model_never_keeps_the_weights_that_its_class_drew(code, tmp_path):
    model, path = saved(tf_keras, code, lambda _, own: own["wired"](), tmp_path / "wired")
    with pytest.raises(Doubt, match="layers of Wired"):
        opened(path, code=code)
    for stated in (None, f"{code}:wired"):
        oracle.assert_close(opened(path, code=stated).model(X), model(X))
