"""--check, against deletions made by hand."""

import keras
import numpy as np
import pytest
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import classifier, floats, ids, shaken

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def linear(shape):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(1)])
    return model, model.layers[-1].kernel.numpy().reshape(shape)


def without(x, scores, count, baseline=0.0):
    x, flat = x.copy(), scores.reshape(len(x), -1)
    for row, places in zip(x, np.argsort(-flat)[:, :count], strict=True):
        row[np.unravel_index(places, scores.shape[1:])] = baseline
    return x


@pytest.mark.parametrize(("shape", "count"), [((6,), 1), ((9, 3), 2), ((5, 7, 3), 3)])
def test_the_highest_tenth_is_replaced_by_the_baseline(shape, count):
    (model, weights), x = linear(shape), floats(*shape, rows=40)
    options = {"of": "output", "method": "times-input", "check": True, "baseline": 0.1}
    result = gradscope.input_gradients(model, x, **options)
    scores = (x * weights).sum(-1) if len(shape) == 3 else x * weights
    want = model(x) - model(without(x, scores, count, 0.1))
    oracle.assert_close(result["examples/deleted_change"], want[:, 0])
    assert "does better than random" in repr(result)
    if count == 1:
        gaps = np.abs((x - 0.1) * weights - result["examples/random_change"][:, None])
        assert gaps.min(axis=1).max() < 1e-5 and len(set(gaps.argmin(axis=1))) > 3
        again = gradscope.input_gradients(model, x, slice="7:", batch_size=4, **options)
        oracle.assert_close(again["examples/random_change"], result["examples/random_change"][7:])


def test_a_useless_attribution_is_called_so():
    # The gradient ignores the inputs' signs, which decide what a deletion does.
    model, weights = linear((30,))
    x = -np.sign(weights) * np.abs(floats(30, rows=20)) * (weights > 0)
    result = gradscope.input_gradients(model, x, of="output", check=True)
    assert "does no better than random" in repr(result)


def test_only_real_tokens_count():
    x = ids(24)
    x[3, 9:] = 0
    table = layers.Embedding(12, 4, mask_zero=True)
    model = classifier(x, lambda L, x: L.GlobalAveragePooling1D()(table(x)))
    result = gradscope.input_gradients(model, x, of="class:1", method="times-input", check=True)
    real = x > 0
    shares = table(x).numpy() @ model.get_layer("head").kernel[:, 1].numpy() / real.sum(1)[:, None]
    want = [
        np.sort(s[r])[::-1][: max(1, r.sum() // 10)].sum()
        for s, r in zip(shares, real, strict=True)
    ]
    oracle.assert_close(result["examples/deleted_change"], want)


def test_a_map_is_checked_on_the_input():
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(4, 3, padding="same", name="maps"), layers.GlobalAveragePooling2D()]
    model = shaken(keras.Sequential([keras.Input((6, 6, 2)), *body, layers.Dense(2)]))
    x = floats(6, 6, 2)
    result = gradscope.intermediate(model, x, gradcam=True, of="class:1", check=True)
    want = model(x) - model(without(x, result["gradcam/maps"], 3))
    oracle.assert_close(result["examples/deleted_change"], want[:, 1])
    for options in ({"check": True}, {"gradcam": True, "baseline": 1.0}):
        with pytest.raises(GradscopeError, match="leave it out"):
            gradscope.intermediate(model, x, **options)


def test_a_series_may_have_its_steps_last():
    first = {"data_format": "channels_first"}
    body = [
        layers.Conv1D(4, 3, padding="same", name="maps", **first),
        layers.GlobalAveragePooling1D(**first),
    ]
    keras.utils.set_random_seed(0)
    model, x = (
        shaken(keras.Sequential([keras.Input((2, 20)), *body, layers.Dense(2)])),
        floats(2, 20),
    )
    result = gradscope.intermediate(model, x, gradcam=True, of="class:1", check=True)
    want = model(x) - model(without(x, np.stack(2 * [result["gradcam/maps"]], 1), 4))
    oracle.assert_close(result["examples/deleted_change"], want[:, 1])
    assert "input[1]" in repr(result) and "input[2]" not in repr(result)


def test_one_row_with_few_features_proves_nothing():
    model, x = linear((4,))[0], floats(4, rows=1)
    result = gradscope.input_gradients(model, x, of="output", method="times-input", check=True)
    assert result.records["check"]["better"] is None and "rule out luck" in repr(result)
