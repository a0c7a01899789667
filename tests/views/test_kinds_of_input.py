"""Series, texts, masks, regions and splits, in the terminal and on a page."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def page(tmp_path, *results):
    text = gradscope.report(results, output=tmp_path / "page.html").read_text()
    return re.sub(r"(?s)<style>.*?</style>|<details>.*?</details>", "", text)


def test_a_series_is_drawn_as_named_lines_without_its_padding(tmp_path):
    x = floats(20, 2, rows=2)
    x[0, 15:] = 0
    np.savez(data := tmp_path / "data.npz", x_test=x, feature_names=["heat", "wind"])
    model = classifier(x, lambda L, x: L.GRU(3)(L.Masking()(x)))
    result = gradscope.input_gradients(model, data, of="class:1", method="times-input")
    oracle.assert_close(result.to_pandas()["wind[7]"], result["input"][:, 7, 1])
    assert result["real/input"].sum(axis=1).tolist() == [15, 20]
    step = np.abs(result["input"][0, :, 0]).argmax()
    assert re.search(rf"heat .* at step {step} ", repr(result)) and "norm" not in repr(result)
    html = page(tmp_path, result)
    assert "<img" not in html and html.count(">wind</text>") == 2
    assert "In row 0 (test), predicted as" in html and html.count(">test split<") == 2


def test_a_mask_is_no_feature_and_text_is_text(tmp_path):
    keras.utils.set_random_seed(0)
    tokens, mask = (
        keras.Input((5,), dtype=t, name=n) for n, t in (("ids", "int32"), ("seen", "bool"))
    )
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(5, 3)(tokens), mask=mask)
    model = keras.Model({"ids": tokens, "seen": mask}, layers.Dense(3, "softmax")(pooled))
    model.compile(loss="sparse_categorical_crossentropy")
    ids = np.array([[1, 2, 3, 0, 0], [4, 1, 0, 0, 0], [4, 2, 3, 1, 1]])
    data, words = ({"ids": ids, "seen": ids > 0}, classes(rows=3)), ["nil", "a", "re", "##do", "go"]
    result = gradscope.input_gradients(model, data, of="class:1", vocabulary=words)
    assert result.to_pandas()["word"][:5].tolist() == ["a", "re", "##do", "go", "a"]
    behind = gradscope.influence(model, data, query=data, query_slice=":1", vocabulary=words)
    assert "go redo a a" in repr(behind)
    shown = repr(result) + page(tmp_path, result, behind)
    assert "seen[" not in shown and "nil" not in shown


def test_a_region_is_outlined_and_a_headline_has_an_answer(tmp_path):
    model = keras.Sequential(
        [keras.Input((9, 9, 1)), layers.Conv2D(1, 1, kernel_initializer="ones")]
    )
    result = gradscope.input_gradients(model, floats(9, 9, 1), of="output", at="6:,:3")
    html = page(tmp_path, result)
    assert "at the bottom left of the picture" in html and "green line" in html
    colours = result.plot().axes[0].images[0].get_array()
    rows, columns = np.nonzero((colours == (0, 0.75, 0.25)).all(axis=-1))
    assert (rows.min(), columns.max() + 1) == (len(colours) * 2 // 3, len(colours) // 3)


def test_no_chart_is_drawn_twice(tmp_path):
    data = floats(4, rows=40), classes(rows=40)
    model = classifier(data[0], lambda L, x: x)
    norms = gradscope.per_example(model, data, store="norms")
    alone = page(tmp_path, norms).count("<svg")
    assert page(tmp_path, norms, gradscope.rank(model, data), norms).count("<svg") == alone > 2


def test_a_feature_is_no_mask_for_its_name():
    inputs = [keras.Input((2,), name=name) for name in ("age", "mask_type")]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    result = gradscope.input_gradients(model, ([floats(2, rows=2), np.eye(2)],), of="output")
    assert "mask_type[1]" in result.to_pandas()


def test_a_map_over_a_text_shows_its_words():
    split = layers.TextVectorization(output_sequence_length=5, vocabulary=["so", "good"])
    body = [split, layers.Embedding(4, 3, mask_zero=True), layers.Conv1D(3, 3, padding="same")]
    model = keras.Sequential(
        [keras.Input((), dtype="string"), *body, layers.Flatten(), layers.Dense(2)]
    )
    shown = repr(gradscope.intermediate(model, np.array(["so good"], object), gradcam=True))
    assert "so good" in shown and "#" not in shown
