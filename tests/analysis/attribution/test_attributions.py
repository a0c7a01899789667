from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids, shaken

SAMPLES = Path(__file__).parents[3] / "sample_models"
X, Y = floats(4), classes()


@pytest.fixture(scope="module")
def model():
    return classifier(X, lambda layers, x: layers.Dense(6, "tanh", name="hidden")(x))


def logits(model, x):
    head = model.get_layer("head")
    return model.get_layer("hidden")(x) @ head.kernel + head.bias


def path_integral(objective, start, end, steps=2000):
    """One row's integrated gradients, by brute force."""
    places = ((np.arange(steps) + 0.5) / steps).reshape(-1, *[1] * end.ndim)
    points = tf.constant(start + places * (end - start), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(points)
        values = objective(points)
    return tape.gradient(values, points).numpy().mean(axis=0) * (end - start)


def one_function(function, width=1, dtype="float32"):
    start = keras.Input((width,), name="x", dtype=dtype)
    return keras.Model(start, layers.Lambda(function, output_shape=(1,))(start))


def only(result):
    [name] = result
    return result[name]


def test_times_input(model):
    result = gradscope.input_gradients(model, (X, Y), method="times-input")
    want = oracle.input_gradients(lambda x, row: oracle.example_loss(model, x, Y[[row]]), X)
    oracle.assert_close(only(result), want * X)
    assert result.attrs["options"]["method"] == "times-input"
    np.testing.assert_array_equal(result[f"samples/x/{next(iter(result))}"], X)


def test_times_input_for_several_layers(model):
    result = gradscope.input_gradients(model, X, method="times-input", of="layer:h*")
    want = oracle.input_gradients(lambda x, row: model.get_layer("hidden")(x), X)
    oracle.assert_close(result[next(name for name in result if "@hidden" in name)], want * X)


def test_integrated_holds_the_predicted_class_along_the_path(model, tmp_path):
    baseline = -3 * X[0]
    predicted = np.argmax(model(X), axis=1)
    assert (predicted != np.argmax(model(baseline[None]))).any()
    np.save(tmp_path / "baseline.npy", baseline)
    options = {"method": "integrated", "of": "class:predicted"}
    result = gradscope.input_gradients(model, X, baseline=tmp_path / "baseline.npy", **options)
    want = [
        path_integral(lambda x, k=k: logits(model, x)[:, k], baseline, row)
        for row, k in zip(X, predicted, strict=True)
    ]
    oracle.assert_close(only(result), want, 5e-3)
    np.testing.assert_array_equal(result["examples/class"], predicted)
    at_baseline = np.asarray(logits(model, baseline[None]))[0, predicted]
    oracle.assert_close(result["examples/baseline_loss"], at_baseline)

    with pytest.raises(GradscopeError, match="would overwrite"):
        path = tmp_path / "baseline.npy"
        gradscope.input_gradients(model, X, baseline=path, output=path, force=True, **options)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("sample", ["lenet5", "text_lstm"])
@pytest.mark.slow
def test_integrated_adds_up_on_the_samples(sample):
    model = keras.models.load_model(SAMPLES / sample / "model.keras")
    with np.load(SAMPLES / sample / "data.npz") as data:
        x, y = data["x"][:32], data["y"][:32]
    result = gradscope.input_gradients(model, (x, y), method="integrated")
    if sample == "text_lstm":
        y, start = y[:, None], chain(*model.layers[1:])(tf.zeros((len(x), 150, 50)))
        oracle.assert_close(result["tokens/ids"], result["ids"].sum(axis=-1))
    else:
        start = model(0 * x)
    loss = keras.losses.get(model.loss)
    change = np.asarray(loss(y, model(x)) - loss(y, start))
    errors = abs(only(result).reshape(len(x), -1).sum(axis=1) / change - 1)
    assert errors.max() < 0.01
    np.testing.assert_allclose(result["examples/completeness_error"], errors, atol=2e-3)
    assert not result.warnings


def test_steps_go_where_the_objective_is_steep():
    model = one_function(lambda x: tf.tanh(3000 * x))
    x = np.array([[1.0], [1e-4], [0.0]], "float32")
    options = {"method": "integrated", "of": "output"}
    result = gradscope.input_gradients(model, x, **options)
    np.testing.assert_allclose(result["x"], np.tanh(3000 * x), rtol=0.01)
    assert not result.warnings

    fixed = gradscope.input_gradients(model, x, steps=8, **options)
    np.testing.assert_allclose(fixed["examples/completeness_error"], [1, 0, 0], atol=1e-3)
    assert "for 1 of 3 examples (rows 0). Leave out --steps" in fixed.warnings[0]


def test_a_jump_is_refused_unless_the_steps_are_given():
    model = one_function(lambda x: x + tf.stop_gradient(tf.cast(x > 0.3, "float32")))
    x = np.array([[0.2], [np.nan], [1.0]], "float32")
    options = {"method": "integrated", "of": "output"}
    with pytest.raises(GradscopeError, match=r"row 2 miss its objective's change by 50\.0%"):
        gradscope.input_gradients(model, x, **options)
    result = gradscope.input_gradients(model, x, steps=4, **options)
    np.testing.assert_allclose(result["examples/completeness_error"], [0, np.nan, 0.5], atol=1e-4)
    assert "(rows 1, 2)" in result.warnings[-1]


def test_attributions_that_cancel_are_not_refused():
    model = one_function(lambda x: tf.exp(x[:, :1]) - 1 - (np.e - 1) * x[:, 1:], width=2)
    x = np.ones((1, 2), "float32")
    result = gradscope.input_gradients(model, x, method="integrated", of="output")
    oracle.assert_close(result["x"], [[np.e - 1, 1 - np.e]])


def test_integers_move_as_floats():
    model = one_function(lambda x: tf.cast(x, "float32") ** 3, dtype="uint8")
    x = np.array([[1], [2]], "uint8")
    result = gradscope.input_gradients(model, x, method="integrated", of="output")
    np.testing.assert_allclose(result["x"], x**3, rtol=1e-3)


def test_a_baseline_of_ids_and_one_for_each_input():
    tokens, extra = keras.Input((6,), dtype="int32", name="ids"), keras.Input((2,), name="extra")
    table = layers.Embedding(12, 3, mask_zero=True)
    top = layers.Dense(1, "tanh")
    pooled = layers.GlobalAveragePooling1D()(table(tokens))
    model = shaken(keras.Model([tokens, extra], top(layers.Concatenate()([pooled, extra]))))
    x = [ids(6), floats(2)]
    result = gradscope.input_gradients(
        model, (x,), method="integrated", of="output", baseline={"ids": 7, "extra": [1, -1]}
    )
    start = model([np.full((1, 6), 7), np.array([[1.0, -1.0]])])
    total = result["tokens/ids"].sum(axis=1) + result["extra"].sum(axis=1)
    np.testing.assert_allclose(total, np.ravel(model(x) - start), rtol=0.01)
    assert not result["tokens/ids"][(x[0] == 0) | (x[0] == 7)].any()
    assert "tokens/extra" not in result


def test_smoothgrad_has_the_stated_noise():
    # The gradient of x³/3 is x², whose mean under noise is x² + σ².
    model = one_function(lambda x: tf.reduce_sum(x**3, 1, keepdims=True) / 3, width=400)
    x = np.zeros((2, 400), "float32")
    x[:, 0] = 1, 10
    result = gradscope.input_gradients(model, x, method="smoothgrad", noise=0.5, of="output")
    np.testing.assert_allclose(result["x"][:, 1:].mean(axis=1), [0.25, 25], rtol=0.04)


@pytest.mark.parametrize("units", [[3.0], [1.0, 1000.0]])
def test_smoothgrad_scales_columns_in_their_own_units_by_the_data(units):
    model = one_function(lambda x: tf.reduce_sum(x**3, 1, keepdims=True) / 3, width=len(units))
    x = np.outer(np.linspace(0, 1, 200), units).astype("float32")
    result = gradscope.input_gradients(model, x, method="smoothgrad", noise=1.0, of="output")
    np.testing.assert_allclose((result["x"] - x**2).mean(axis=0), np.square(units), rtol=0.06)


@pytest.mark.parametrize("method", ["smoothgrad", "integrated"])
def test_a_row_does_not_depend_on_its_batch_or_slice(method):
    model = classifier(X, lambda layers, x: layers.Dense(16, "relu", use_bias=False)(4 * x - 1))
    whole = only(gradscope.input_gradients(model, (X, Y), method=method))
    part = only(gradscope.input_gradients(model, (X, Y), method=method, slice="2:", batch_size=2))
    oracle.assert_close(part, whole[2:], 1e-5)


def test_the_seed_changes_the_noise(model):
    results = [
        only(gradscope.input_gradients(model, (X, Y), method="smoothgrad", steps=2, seed=seed))
        for seed in (0, 1)
    ]
    assert not np.allclose(*results, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lime"}, "Use one of"),
        ({"baseline": 0}, "use method='integrated'"),
        ({"method": "integrated", "noise": 0.1}, "use method='smoothgrad'"),
        ({"method": "smoothgrad", "noise": np.nan}, "from 0 up"),
        ({"method": "integrated", "steps": 0}, "from 1 up"),
        ({"method": "integrated", "of": "layer:h*"}, "Name one layer"),
        ({"method": "integrated", "baseline": X}, r"one example has \(4,\)"),
        ({"method": "integrated", "baseline": np.inf}, "finite"),
        ({"method": "integrated", "baseline": {"a": 0, "b": 0}}, "Name each array"),
        ({"method": "integrated", "baseline": __file__}, "not a sound .npy"),
        ({"method": "integrated", "baseline": "absent.npy"}, "cannot read"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(GradscopeError, match=message):
        gradscope.input_gradients(model, (X, Y), **options)
