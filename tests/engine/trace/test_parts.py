"""One part of the output: a head, some positions, a word, a contrast, a function."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import floats, shaken

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

X = floats(6, 4)
WEIGHTS = np.arange(6.0) - 2
WORDS = ["<pad>", "Paris", "ĠParis", "Ġthe", "ĠRome", "ĠcafÃ©", "Ċ", "s"]
IDS = np.array([[3, 2, 7, 0, 0], [3, 4, 7, 6, 2], [0, 0, 5, 7, 0]], "int32")


@pytest.fixture(scope="module")
def models():
    """A model with three outputs, and its twin that stops at their logits."""
    keras.utils.set_random_seed(0)
    start = keras.Input((6, 4))
    h = layers.Conv1D(5, 3, padding="same", activation="tanh", name="hidden")(start)
    kinds, tags = layers.Dense(3)(layers.Flatten()(h)), layers.Dense(3)(h)
    forecast = layers.Dense(2, name="forecast")(h)
    ends = [forecast, layers.Softmax(name="kind")(kinds), layers.Softmax(name="tags")(tags)]
    return shaken(keras.Model(start, ends)), keras.Model(start, [forecast, kinds, tags, h])


def of_forecast(at):
    return {"of": "output", "head": "forecast", "at": at}


CASES = [
    (of_forecast("3,1"), lambda f, k, t, h: f[:, 3, 1]),
    (of_forecast("[1,-1], ..."), lambda f, k, t, h: f[:, 1] + f[:, 5]),
    (of_forecast(np.s_[1:5:2, 0]), lambda f, k, t, h: f[:, 1:5:2, 0]),
    (of_forecast(WEIGHTS), lambda f, k, t, h: f * WEIGHTS[:, None].astype("f4")),
    ({"of": "output", "head": "kind", "at": 2}, lambda f, k, t, h: tf.nn.softmax(k)[:, 2]),
    ({"of": "class:2", "head": "kind", "against": 0}, lambda f, k, t, h: k[:, 2] - k[:, 0]),
    (
        {"of": "class:c", "head": "tags", "at": "last", "against": "a", "classes": "a,b,c"},
        lambda f, k, t, h: t[:, -1, 2] - t[:, -1, 0],
    ),
    (
        {"of": "class:predicted", "head": "tags", "at": WEIGHTS > 0},
        lambda f, k, t, h: tf.reduce_max(t[:, 3:], -1),
    ),
    ({"of": "layer:hidden", "at": ":,4"}, lambda f, k, t, h: h[..., 4]),
    (
        {"of": lambda out: out[0][:, 2, 0] * out[1][:, 1]},
        lambda f, k, t, h: f[:, 2, 0] * tf.nn.softmax(k)[:, 1],
    ),
]


@pytest.mark.parametrize(("options", "part"), CASES)
def test_a_part_matches_a_plain_tape(models, options, part):
    model, twin = models
    want = oracle.input_gradients(lambda x, _: tf.reduce_sum(part(*twin(x))), X)
    result = gradscope.input_gradients(model, X, **options)
    oracle.assert_close(result["input"], want)
    assert not result.warnings
    oracle.assert_close(gradscope.Scope(model, **options).input_gradients(X)["input"], want)


def test_weights_take_a_part_too_and_a_file_is_a_mask(models, tmp_path):
    model, twin = models
    np.save(path := tmp_path / "mask.npy", WEIGHTS > 0)
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(twin(X)[2][:, 3:, 1]) / len(X)
    options = {"of": "class:1", "head": "tags", "at": path, "weights": "hidden.kernel"}
    result = gradscope.aggregate(model, X, **options)
    want = tape.gradient(value, model.get_layer("hidden").kernel)
    oracle.assert_close(result["hidden.kernel"], want)
    assert "class:1 of tags at mask.npy, summed over 3 positions" in repr(result)
    with pytest.raises(GradscopeError, match=r"mask\.npy"):
        gradscope.aggregate(model, X, output=path, force=True, **options)


def test_a_head_keeps_its_own_labels_and_holds_both_classes(models):
    model, twin = models
    y = [floats(6, 2), np.array([2, 0, 1, 1, 0]), np.zeros((5, 6), int)]
    options = {"head": "kind", "classes": "a,b,c"}
    shown = gradscope.input_gradients(model, (X, y), of="class:1", **options).records["explained"]
    logits = twin(X)[1].numpy()
    assert [record["label"] for record in shown] == list("cabba")
    assert [record["prediction"] for record in shown] == ["abc"[n] for n in logits.argmax(1)]
    options |= {"of": "class:predicted", "against": "true", "method": "integrated"}
    result = gradscope.input_gradients(model, (X, y), **options)
    margins = logits - twin(0 * X)[1].numpy()
    want = margins[range(5), logits.argmax(1)] - margins[range(5), y[1]]
    oracle.assert_close(result["input"].sum((1, 2)), want, 1e-2)
    assert bool(result.warnings) == (logits.argmax(1) == y[1]).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (of_forecast("6"), r"out of range.*\(6, 2\)"),
        (of_forecast("7:9"), "chooses nothing"),
        (of_forecast("1,1,1"), "too many axes"),
        (of_forecast("first"), "cannot be 'first'"),
        (of_forecast(np.ones(5)), r"shape \(5,\).*\(6, 2\)"),
        (of_forecast([1, 2]), "index or weights"),
        (of_forecast("absent.npy"), "cannot read"),
        ({"of": "output", "at": 1}, "forecast, kind, tags with head="),
        ({"of": "output", "head": "knd"}, "Nearest names: kind"),
        ({"of": "class:2"}, r"(?s)\(6, 2\).*For kind, tags, add head="),
        ({"of": "class:1", "head": "kind", "at": 0}, "no positions"),
        ({"of": "class:1", "head": "kind", "against": 1}, "the class itself"),
        ({"of": lambda out: out[1]}, r"a float for each row.*\(1, 3\)"),
    ],
)
def test_a_mistake_is_named(models, options, words):
    with pytest.raises(GradscopeError, match=words):
        gradscope.input_gradients(models[0], X, **options)


def test_a_class_is_found_however_its_accent_is_encoded(models):
    options = {"of": "class:cafe\u0301", "head": "kind", "classes": "a,caf\u00e9,c"}
    assert set(gradscope.input_gradients(models[0], X, **options)["examples/class"]) == {1}


def test_an_option_with_no_use_is_named(models):
    options = {"of": "layer:hidden", "head": "kind", "against": 1}
    named = [text.split()[0] for text in gradscope.aggregate(models[0], X, **options).warnings]
    assert named == ["--head", "--against"]
    with pytest.warns(UserWarning, match="head= has no effect"):
        gradscope.Scope(models[0], of="layer:hidden", head="kind").input_gradients(X)


def language_model(mixing):
    keras.utils.set_random_seed(0)
    table = layers.Embedding(len(WORDS), 6, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), table, mixing, layers.Dense(8)])
    return shaken(model, IDS)


def at_last(model, rows, score):
    """The gradient at the embedding's output, of the score at the last real position."""
    found = []
    for ids in rows:
        with tf.GradientTape() as tape:
            tape.watch(embedded := model.layers[0](ids[None]))
            value = score(model.layers[2](model.layers[1](embedded))[0, np.flatnonzero(ids)[-1]])
        found.append(tape.gradient(value, embedded)[0].numpy())
    return found


def test_a_causal_model_explains_its_next_token_by_word():
    model = language_model(layers.GRU(6, return_sequences=True))
    options = {"of": "class: Paris", "against": "café", "vocabulary": WORDS}
    result = gradscope.input_gradients(model, IDS, **options)
    oracle.assert_close(result["input"], at_last(model, IDS, lambda z: z[2] - z[5]))
    assert result["examples/class"].argmax(1).tolist() == [2, 4, 3]
    assert result["words/input"][2].tolist() == ["", "", "café", "s", ""]
    assert "explaining ' Paris', at position 2" in repr(result) and "summed" not in repr(result)

    assert (
        "' Paris'" in gradscope.aggregate(model, IDS, **options | {"of": "class:Paris"}).warnings[0]
    )
    assert "summed over its positions" in repr(gradscope.aggregate(model, IDS, at=":", **options))
    assert "2 rows (0, 2)" in gradscope.input_gradients(model, IDS, at=-1, **options).warnings[0]
    with pytest.raises(GradscopeError, match="Nearest tokens: ' Rome'"):
        gradscope.input_gradients(model, IDS, of="class: Roma", vocabulary=WORDS)


def test_ragged_rows_end_where_they_end():
    model = language_model(layers.GRU(6, return_sequences=True))
    rows = [np.array(ids, "int32") for ids in ([3, 2], [3, 4, 7, 6])]
    want = at_last(model, rows, lambda z: z[4])
    for at in (None, -1):
        got = gradscope.input_gradients(model, tf.ragged.constant(rows), of="class:4", at=at)
        oracle.assert_close(got["input"], [np.pad(want[0], [(0, 2), (0, 0)]), want[1]])
    with pytest.raises(GradscopeError, match="no place 3"):
        gradscope.input_gradients(model, tf.ragged.constant(rows), of="class:4", at=3)


def test_a_model_that_looks_ahead_sums_its_positions():
    model = language_model(layers.Conv1D(6, 3, padding="same"))
    result = gradscope.input_gradients(model, IDS, of="class:4")
    np.testing.assert_array_equal(result["examples/class"] >= 0, IDS > 0)


def test_a_word_comes_from_the_models_own_vocabulary():
    split = layers.TextVectorization(output_sequence_length=4, vocabulary=["to", "paris", "rome"])
    body = [split, layers.Embedding(5, 4, mask_zero=True), layers.Conv1D(5, 2, padding="causal")]
    model = shaken(keras.Sequential([keras.Input((), dtype="string"), *body]))
    result = gradscope.input_gradients(model, np.array(["paris to"], object), of="class:rome")
    assert result["examples/class"].tolist() == [[-1, 4, -1, -1]]
    oracle.assert_close(result["examples/loss"], model(tf.constant(["paris to"]))[:, 1, 4])


def test_a_padding_id_does_not_make_a_model_look_causal():
    start = keras.Input((5,), dtype="int32")
    both_ways = layers.Bidirectional(layers.GRU(3, return_sequences=True))
    h = both_ways(layers.Embedding(8, 4)(start), mask=keras.ops.not_equal(start, 7))
    result = gradscope.aggregate(shaken(keras.Model(start, layers.Dense(8)(h))), IDS, of="class:4")
    assert result.attrs["objective"] == "class:4"


def test_one_label_serves_the_next_token_and_a_digit_is_an_id():
    model, y = language_model(layers.GRU(6, return_sequences=True)), np.array([5, 5, 5])
    result = gradscope.input_gradients(model, (IDS, y), of="class:true")
    oracle.assert_close(result["input"], at_last(model, IDS, lambda z: z[5]))
    with pytest.raises(GradscopeError, match="a label for each"):
        gradscope.input_gradients(model, (IDS, y), of="class:true", at=":")
    result = gradscope.input_gradients(model, IDS, of="class:2", vocabulary=list("abcdefg2"))
    assert "id is 7" in result.warnings[0]


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_classes_may_come_first(activation):
    convolution = layers.Conv2D(3, 1, data_format="channels_first")
    body = [keras.Input((2, 4, 4)), convolution, layers.Activation(activation)]
    x = floats(2, 4, 4)
    result = gradscope.input_gradients(keras.Sequential(body), x, of="class:1", at="2,3")
    oracle.assert_close(result["examples/loss"], convolution(x)[:, 1, 2, 3])
