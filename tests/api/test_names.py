"""Rows, classes, features and words by the user's own names."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from click.testing import CliRunner
from keras import layers
from PIL import Image

import gradscope
from gradscope import GradscopeError
from gradscope.cli import main
from tests import oracle
from tests.building import classes, classifier, floats, shaken
from tests.models.helpers import SAMPLES

PENGUINS = SAMPLES / "penguins" / "model.keras", SAMPLES / "penguins" / "data.csv"
REVIEWS = SAMPLES / "reviews" / "model.keras", SAMPLES / "reviews" / "data.csv"
DIGITS, IMAGES = SAMPLES / "digits" / "model.keras", SAMPLES / "digits" / "images"
X, Y = floats(4, rows=12), classes(rows=12)


def run(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)))
    assert done.exit_code == 0, done.stderr
    return done.stdout


def test_suspect_labels_are_listed_by_id(tmp_path):
    table = pd.read_csv(PENGUINS[1])
    table.loc[[7, 200], ["bird", "species"]] = [["007", "Gentoo"], ["=[b]é", "Adelie"]]
    table.to_csv(data := tmp_path / "d.csv", index=False)
    output = tmp_path / "r.h5"
    shown = run("rank", PENGUINS[0], data, "--id", "bird", "--by", "loss", "-o", output, "--json")
    top = json.loads(shown)["top"][:2]
    assert {(r["row"], r["name"], r["label"], r["prediction"]) for r in top} == {
        (7, "007", "Gentoo", "Adelie"),
        (200, "=[b]é", "Adelie", "Gentoo"),
    }
    assert "=[b]é" in run("show", output) and "200,'=[b]é," in run("show", output, "--csv")
    with gradscope.open(output) as result:
        assert list(result["examples/name"][:]) == list(table["bird"])
        assert result.attrs["classes"] == ["Adelie", "Chinstrap", "Gentoo"]


def test_features_and_categories_from_the_mean_of_all_rows():
    table, model = pd.read_csv(PENGUINS[1]), keras.saving.load_model(PENGUINS[0])
    sizes = table.iloc[:, 3:7]
    parts = [model.get_layer("scaled")(sizes.to_numpy("float32"))]
    parts += [model.get_layer(f"{n}_code")(table[[n]].to_numpy(str)) for n in ("island", "sex")]
    encoded = np.concatenate(parts, 1).astype("float32")
    away, head = encoded[59] - encoded.mean(0), model.get_layer("species")
    path = tf.constant(encoded.mean(0) + np.linspace(0, 1, 200, dtype="f")[1::2, None] * away)
    with tf.GradientTape() as tape:
        tape.watch(path)
        logit = (model.get_layer("hidden")(path) @ head.kernel)[:, 2]
    scores = np.add.reduceat(away * np.mean(tape.gradient(logit, path), 0), [0, 1, 2, 3, 4, 8])

    options = {"id": "bird", "method": "integrated", "of": "class:Gentoo"}
    result = gradscope.input_gradients(*PENGUINS, rows="PAL0809-N29A2", baseline="mean", **options)
    oracle.assert_close(result.to_pandas().loc[0, [*sizes, "island", "sex"]], scores, 2e-2)
    assert not result.warnings
    lines = [line.split() for line in repr(result).splitlines()]
    assert ["island", "Biscoe"] in [line[:2] for line in lines]
    strongest = lines[lines.index(["feature", "value", "score"]) + 2][0]
    assert strongest == [*sizes, "island", "sex"][np.abs(scores).argmax()]
    assert "--baseline mean" in gradscope.input_gradients(*PENGUINS, rows=59, **options).warnings[0]


@pytest.mark.long
def test_the_mistakes_in_an_image_folder_and_one_image():
    paths = sorted((IMAGES / "test").glob("*/*.png"))
    x = np.float32([np.asarray(Image.open(path)) for path in paths])[..., None]
    names = np.array(["four", "nine", "seven"])
    predicted = names[np.argmax(keras.saving.load_model(DIGITS)(x), 1)]
    rows = [row for row, path in enumerate(paths) if path.parent.name != predicted[row]]
    wrong = [f"{paths[row].parent.name}/{paths[row].name}" for row in rows]

    maps = gradscope.intermediate(DIGITS, IMAGES / "test", rows="wrong", gradcam=True)
    assert list(maps["examples/name"]) == wrong and list(maps["examples/index"]) == rows
    assert f"prediction {predicted[rows[0]]}" in repr(maps)
    alone = gradscope.intermediate(DIGITS, paths[rows[0]], gradcam=True)
    oracle.assert_close(alone["gradcam/base.conv2"], maps["gradcam/base.conv2"][:1])
    behind = gradscope.influence(
        DIGITS, IMAGES / "train", query=IMAGES / "test", query_rows="wrong"
    )
    assert [query["name"] for query in behind.records["queries"]] == wrong
    for query in behind.records["queries"]:
        assert (IMAGES / "train" / query["helps"][0]["name"]).exists()


def test_words_come_from_the_models_tokeniser_without_padding():
    result = gradscope.input_gradients(*REVIEWS, rows=[0], method="integrated", of="class:positive")
    table = result.to_pandas()
    assert " ".join(table["word"]) == "the script was superb and the acting was lovely"
    assert set(table.nlargest(2, "score")["word"]) == {"superb", "lovely"}
    assert list(result["words/text"][0, 9:]) == [""] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_file(tmp_path, encoding):
    (tmp_path / "v.txt").write_text("[PAD]\r\nça\r\n<b>\r\n", encoding, newline="")
    stack = [layers.Embedding(4, 2), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32", name="ids"), *stack])
    ids = np.array([[2, 1, 3, 0]])
    result = gradscope.input_gradients(model, ids, of="output", vocabulary=tmp_path / "v.txt")
    assert list(result["words/ids"][0]) == ["<b>", "ça", "#3", ""]
    assert "&lt;b&gt;" in result._repr_html_()


def test_a_frames_index_names_rows_and_classes_give_the_models_order():
    model, order = classifier(X, lambda L, x: x), np.array(["oak", "ash", "elm"])
    frame = pd.DataFrame(X, [f"tree {n}" for n in range(12)], list("abcd")).assign(label=order[Y])
    result = gradscope.per_example(model, frame, classes=list(order), rows=["tree 9", "tree 2"])
    oracle.assert_all_close(result, oracle.per_example(model, X[[2, 9]], Y[[2, 9]]))
    assert list(result.to_pandas()["name"]) == ["tree 2", "tree 9"]
    for options, message in [
        ({"rows": "12"}, "0 to 11"),
        ({"rows": "tree 99"}, "tree 99"),
        ({"classes": "oak,ash,fir"}, "'elm'"),
        ({"classes": "oak,ash,elm,fir"}, "4 classes"),
        ({"id": "absent"}, "absent"),
        ({"of": "class:fir"}, "no class 'fir'"),
    ]:
        with pytest.raises(GradscopeError, match=message):
            gradscope.per_example(model, frame, **options)
    with pytest.raises(GradscopeError, match="is unknown"):
        gradscope.per_example(model, frame[frame["label"] != "ash"], of="class:oak")


def test_a_category_that_decides_the_output_is_not_called_unused():
    start = keras.Input((1,), dtype="string", name="colour")
    code = layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")(start)
    model = shaken(keras.Model(start, layers.Dense(1)(code)))
    x = np.array([["blue"], ["red"]])
    result = gradscope.input_gradients(model, x, of="output", method="times-input")
    oracle.assert_close(result.to_pandas()["colour"], model.weights[0].numpy()[[2, 1], 0])
