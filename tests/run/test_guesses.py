"""A guess that decides a number is checked against the model, or is not made."""

import json
import shlex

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
from tests.building import floats
from tests.data.support import X, Y, signature, whole
from tests.models.helpers import SAMPLES

PENGUINS = SAMPLES / "penguins" / "model.keras", SAMPLES / "penguins" / "data.csv"
SIZES = ["small", "medium", "large"]


@pytest.fixture(scope="module")
def sizes():
    """A model that knows SIZES in that order, a table, and the table's true losses."""
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    model.set_weights([2 * np.eye(3), np.arange(3) / 10])
    model.compile("sgd", "sparse_categorical_crossentropy")
    y = np.arange(60) // 20
    x = np.eye(3, dtype="float32")[y] + 0.3 * floats(3, rows=60)
    table = pd.DataFrame(x, columns=list("abc")).assign(label=np.array(SIZES)[y])
    return model, table, np.asarray(keras.losses.sparse_categorical_crossentropy(y, model(x)))


@pytest.mark.parametrize(
    "options", [{}, {"rows": [4]}, {"of": "class:small"}, {"of": "output", "rows": "wrong"}]
)
def test_classes_in_another_order_are_refused(sizes, options):
    with pytest.raises(GradscopeError, match="classes='small,medium,large'"):
        gradscope.input_gradients(*sizes[:2], **options)


def test_a_stated_order_is_never_questioned(sizes):
    model, table, losses = sizes
    found = gradscope.rank(model, table, by="loss", classes=SIZES)["examples/loss"]
    np.testing.assert_allclose(found, losses, rtol=1e-5)
    other = gradscope.rank(model, table, by="loss", classes=sorted(SIZES))["examples/loss"]
    assert other.mean() > 2 * losses.mean()


def test_names_in_doubt_are_not_shown_where_no_number_needs_them(sizes):
    result = gradscope.input_gradients(*sizes[:2], of="class:predicted", rows=[0])
    assert "classes" not in result.attrs and result.records["explained"][0]["prediction"] == 0


def test_an_absent_class_is_refused_but_a_query_may_lack_one(sizes):
    model, table, losses = sizes
    table = table.assign(label=table["label"].map(dict(zip(SIZES, "xyz", strict=True))))
    with pytest.raises(GradscopeError, match="2 of the model's 3 classes"):
        gradscope.aggregate(model, table[20:])
    [query] = gradscope.influence(model, table, query=table[59:]).records["queries"]
    assert query["loss"] == pytest.approx(losses[59], rel=1e-5)


def test_an_untrained_model_says_nothing_about_the_order(sizes):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    model.set_weights([np.eye(3) + 0.1 * floats(3, rows=3), np.zeros(3)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert gradscope.rank(model, sizes[1], by="loss").attrs["classes"] == sorted(SIZES)


def test_doctor_reports_a_doubt(sizes, tmp_path):
    result = gradscope.doctor(*sizes[:2], output=tmp_path / "d.h5")
    [finding] = result.records["findings"]
    assert (finding["code"], finding["severity"]) == ("guess", "error")
    assert "--classes 'small,medium,large'" in finding["advice"] and "guess" in repr(result)
    assert "small,medium" in gradscope.report(result, tmp_path / "r.html").read_text()


def test_swapped_columns_are_refused_with_flags_that_work(tmp_path):
    table = pd.read_csv(PENGUINS[1])
    table.iloc[:, [0, 1, 2, 4, 3, 5, 6, 7]].to_csv(data := tmp_path / "d.csv", index=False)
    with pytest.raises(GradscopeError, match="another order"):
        gradscope.aggregate(PENGUINS[0], data, slice="0:1", of="output")
    command = ["rank", str(PENGUINS[0]), str(data), "--by", "loss", "-o", str(tmp_path / "r.h5")]
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 2 and "'bill_" in refused.stderr
    flags = shlex.split(refused.stderr.partition("fits the layer: ")[2])
    assert CliRunner().invoke(main, command + flags).exit_code == 0
    with gradscope.open(tmp_path / "r.h5") as result:
        assert result["examples/loss"][:].mean() == pytest.approx(0.053, abs=0.001)


def test_columns_are_checked_behind_a_slice_and_in_a_frame_beside_labels():
    start, scaled = keras.Input((3,)), layers.Normalization(mean=[5, 900], variance=[1, 400])
    joined = layers.Concatenate()([start[:, :1], scaled(start[:, 1:])])
    model = keras.Model(start, layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    frame = pd.DataFrame(floats(3, rows=9) * [1, 1, 20] + [0, 5, 900], columns=list("abc"))
    assert len(gradscope.rank(model, (frame, floats(1, rows=9)))["examples/loss"]) == 9
    with pytest.raises(GradscopeError, match=r"'b' in place of 'c'.*Reorder the frame"):
        gradscope.rank(model, (frame[list("acb")], floats(1, rows=9)))


def test_the_order_is_checked_at_the_last_checkpoint(sizes, tmp_path):
    sizes[0].save_weights(path := tmp_path / "last.weights.h5")
    fresh = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    fresh.compile("sgd", "sparse_categorical_crossentropy")
    for command in (gradscope.track, gradscope.rank):
        with pytest.raises(GradscopeError, match="another order"):
            command(fresh, sizes[1], checkpoints=[path])


IDS = np.array(["007", "5001", "1", "3", "a,b", "wrong", *"ghijkl"])


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ("007", [0]),
        ("7", [7]),
        ("5001,g", [1, 6]),
        ("3", [3]),
        ("name:1", [2]),
        ("row:1,name:wrong", [1, 5]),
        ([1, "a,b"], [1, 4]),
        (np.array([1]), [1]),
        ("1", "name:1 .*row:1"),
        ("008", "none has that name"),
        ("name:7", "none has that name"),
    ],
)
def test_a_name_wins_over_a_number(rows, wanted):
    data = {"x": X, "y": Y, "who": IDS}
    if isinstance(wanted, str):
        with pytest.raises(GradscopeError, match=wanted):
            whole(data, id="who", rows=rows)
    else:
        assert whole(data, id="who", rows=rows)[0].index.tolist() == wanted


def test_row_numbers_need_a_dataset_that_keeps_its_order():
    rows = tf.data.Dataset.from_tensor_slices({"x": X, "y": Y, "who": IDS})
    noisy = rows.map(lambda row: row | {"x": row["x"] + tf.random.normal((4,))})
    for steady in (rows, noisy, rows.shuffle(12, 0, reshuffle_each_iteration=False)):
        assert whole(steady.batch(4), rows=[5])[0].index.tolist() == [5]
    shuffled = rows.shuffle(12, seed=0).batch(4)
    for choice in ({"rows": [5]}, {"slice": "5:6"}):
        with pytest.raises(GradscopeError, match="other rows on each pass"):
            whole(shuffled, **choice)
    assert whole(noisy.batch(2), slice="1:2")[0].index.tolist() == [1]

    class Batches(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, number):
            return X, Y

        def on_epoch_end(self):
            raise AssertionError("only fit may shuffle it")

    with pytest.raises(GradscopeError, match="other rows on each pass"):
        whole(Batches(), rows=[5])
    batch, data = whole(shuffled, id="who", rows="g")
    assert (batch.x[0] == X[6]).all() and "that pass only" in " ".join(data.notes)


def test_questions_about_training_take_the_training_split(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    sizes = {"train": 7, "val": 5, "test": 3}
    data = {
        f"{k}_{s}": floats(w, rows=n) for s, n in sizes.items() for k, w in (("x", 2), ("y", 1))
    }
    for result in (
        gradscope.rank(model, data),
        gradscope.doctor(model, data, budget=0),
        gradscope.curvature(model, data),
        gradscope.track(model, data, steps=0),
    ):
        assert len(result["examples/index"]) == 7
    assert gradscope.influence(model, data, query=data)["scores"].shape == (3, 7)
    assert len(gradscope.aggregate(model, data)["examples/index"]) == 3
    assert len(gradscope.rank(model, data, split="val")["examples/index"]) == 5


def test_a_folder_of_images_has_splits_too(tmp_path):
    for split, count in (("train", 3), ("test", 1)):
        (tmp_path / split / "a").mkdir(parents=True)
        for number in range(count):
            Image.new("L", (2, 2)).save(tmp_path / split / "a" / f"{number}.png")
    found = [
        whole(tmp_path, signature((2, 2, 1), labels="unused"), about_training=flag)[0]
        for flag in (False, True)
    ]
    assert list(map(len, found)) == [1, 3]


def test_finding_data_passes_over_exports_and_takes_a_lone_query(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax", name="head")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save("m.keras")
    np.savez("d.npz", x_train=X, y_train=Y, x_test=X[:2], y_test=Y[:2])

    def run(*words):
        done = CliRunner().invoke(main, words)
        assert done.exit_code == 0, done.stderr
        return done.stdout

    run("influence", "--query", "d.npz")
    run("aggregate")
    run("track", "--steps", "1")
    exports = [[f"m.{command}.h5"] for command in ("influence", "aggregate", "track")]
    exports += [["m.aggregate.h5", "head.kernel"], ["m.influence.h5", "scores"]]
    for number, shown in enumerate(exports):
        (tmp_path / f"{number}.csv").write_text(run("show", *shown, "--csv"))
        (tmp_path / f"{number}.json").write_text(run("show", *shown, "--json"))
    with gradscope.open("m.influence.h5") as result:
        result.to_pandas().to_csv("saved.csv", sep=";")
    assert json.loads(run("shapes", "--json"))["sizes"]["rows"] == 2
