import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from click.testing import CliRunner
from keras import layers

import gradscope
from gradscope import GradscopeError
from gradscope.analysis.influence import snapshots
from gradscope.cli import main
from tests import oracle
from tests.building import classes, classifier, floats, shaken

X, Y = floats(4, rows=9), classes(rows=9)
QUERY = floats(4, rows=3, seed=1), np.array([2, 0, 1])


def build():
    return classifier(X, lambda layers, x: layers.Dense(6, "tanh", name="hidden")(x))


@pytest.fixture(scope="module")
def model():
    return build()


def flat(model, x, y, **options):
    parts = oracle.per_example(model, x, y, **options)
    return np.hstack([part.reshape(len(x), -1) for part in parts]).astype(float)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A pattern for two checkpoints, and the data's and the queries' gradients at each."""
    folder, model, gradients = tmp_path_factory.mktemp("run"), build(), []
    for epoch in (1, 2):
        shaken(model).save_weights(folder / f"{epoch}.weights.h5")
        gradients.append((flat(model, X, Y), flat(model, *QUERY)))
    return str(folder / "*.weights.h5"), gradients


class Interrupt:
    """Progress that stops a run after its second batch."""

    batches = 0

    def start(self, *_):
        pass

    def advance(self, rows):
        self.batches += 1
        if self.batches == 2:
            raise KeyboardInterrupt


def test_rank_lists_rows_of_the_data(model):
    result = gradscope.rank(model, (X, Y), top=3, slice="1::2", batch_size=3)
    norms = oracle.norms(flat(model, X, Y))
    oracle.assert_close(result["norm"], norms[1::2])
    oracle.assert_close(result["self_influence"], norms[1::2] ** 2)
    rows = sorted(range(1, 9, 2), key=lambda row: -norms[row])[:3]
    assert result.records["top"] == [
        {
            "row": row,
            "score": pytest.approx(norms[row], rel=1e-4),
            "loss": pytest.approx(float(oracle.example_loss(model, X[[row]], Y[[row]])), rel=1e-4),
            "label": Y[row],
            "prediction": np.argmax(model(X[[row]])),
        }
        for row in rows
    ]
    np.testing.assert_array_equal(result["samples/index"], sorted(rows))


def test_self_influence_sums_over_checkpoints(model, training):
    pattern, gradients = training
    before = model.get_weights()
    result = gradscope.rank(model, (X, Y), checkpoints=pattern, batch_size=4)
    want = sum((data**2).sum(axis=1) for data, _ in gradients)
    oracle.assert_close(result["self_influence"], want)
    oracle.assert_close(result["norm"], oracle.norms(flat(model, X, Y)))
    assert [record["row"] for record in result.records["top"]] == list(np.argsort(-want))
    assert all(map(np.array_equal, before, model.get_weights()))


def test_rows_that_are_not_finite_are_named_and_not_listed(model):
    x = X.copy()
    x[4, 0] = np.nan
    result = gradscope.rank(model, (x, Y))
    assert {record["row"] for record in result.records["top"]} == set(range(9)) - {4}
    assert "NaN or infinite in row 4" in result.warnings[-1]

    result = gradscope.influence(model, (x, Y), query=(x, Y), query_slice="3:5", top=9)
    sound, broken = result.records["queries"]
    assert len(sound["helps"] + sound["hurts"]) == 8
    assert broken["helps"] == broken["hurts"] == []
    assert "NaN or infinite in row 4" in result.warnings[-2]
    assert "for query 4" in result.warnings[-1]


@pytest.mark.parametrize(
    ("loss", "output", "y", "label", "prediction"),
    [
        (keras.losses.BinaryCrossentropy(from_logits=True), [0.2], [0], 0, 1),
        ("binary_crossentropy", [0.2], [1], 1, 0),
        ("binary_crossentropy", [0.9, 0.1, 0.6], [1, 1, 0], [0, 1], [0, 2]),
        ("categorical_crossentropy", [0.7, 0.1, 0.2], [0, 0, 1], 2, 0),
        ("mse", [0.25], [3.5], 3.5, 0.25),
        ("mse", [0.25, 1], [3.5, 2], None, None),
    ],
)
def test_labels_and_predictions(loss, output, y, label, prediction):
    bias = keras.initializers.Constant(output)
    model = keras.Sequential([keras.Input((1,)), layers.Dense(len(y), bias_initializer=bias)])
    model.compile(loss=loss)
    [record] = gradscope.rank(model, (np.zeros((1, 1)), np.array([y], "float32"))).records["top"]
    assert (record["label"], record["prediction"]) == (label, prediction)


def test_influence_is_the_inner_product(model):
    weights = np.linspace(0.5, 2, 9, dtype="float32")
    result = gradscope.influence(model, (X, Y, weights), query=QUERY, top=2, weights="last")
    head = {"weights": model.get_layer("head").weights}
    want = flat(model, *QUERY, **head) @ flat(model, X, Y, **head).T * weights
    oracle.assert_close(result["influence/scores"], want)
    for record, scores in zip(result.records["queries"], want, strict=True):
        for side, sign in (("helps", 1), ("hurts", -1)):
            assert record[side] == [
                {"row": row, "score": pytest.approx(scores[row], rel=1e-3), "label": Y[row]}
                for row in np.argsort(-sign * scores)[:2]
            ]
    np.testing.assert_array_equal(result["query_samples/index"], [0, 1, 2])


def test_training_on_a_helpful_row_lowers_the_loss():
    model = build()
    query = QUERY[0][:1], QUERY[1][:1]
    [record] = gradscope.influence(model, (X, Y), query=query).records["queries"]
    best = record["helps"][0]
    gradients = oracle.per_example(model, X[[best["row"]]], Y[[best["row"]]])
    for weight, gradient in zip(model.weights, gradients, strict=True):
        weight.assign_sub(1e-3 * gradient[0])
    fall = record["loss"] - float(oracle.example_loss(model, *query))
    assert fall == pytest.approx(1e-3 * best["score"], rel=0.02)


def test_tracin_resumes_with_nothing_kept_in_memory(model, training, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "MEMO_BYTES", 0)
    pattern, gradients = training
    options = {"checkpoints": pattern, "batch_size": 2, "output": tmp_path / "result.h5"}
    with pytest.raises(KeyboardInterrupt):
        gradscope.influence(model, (X, Y), query=QUERY, progress=Interrupt(), **options)
    with pytest.raises(GradscopeError, match="query= has changed"):
        gradscope.influence(model, (X, Y), query=(-QUERY[0], QUERY[1]), resume=True, **options)
    want = sum(queries @ data.T for data, queries in gradients)
    with gradscope.influence(model, (X, Y), query=QUERY, resume=True, **options) as result:
        oracle.assert_close(result["scores"][:], want)
        assert [one["helps"][0]["row"] for one in result.records["queries"]] == list(want.argmax(1))
        own = keras.losses.sparse_categorical_crossentropy(Y, model(X))
        oracle.assert_close(result["examples/loss"][:], own)


def test_a_projection_is_near_and_says_so(model):
    result = gradscope.influence(model, (X, Y), query=QUERY, project=64)
    data, queries = flat(model, X, Y), flat(model, *QUERY)
    errors = (result["scores"] - queries @ data.T) / np.outer(*map(oracle.norms, (queries, data)))
    assert 1e-3 < np.sqrt(np.mean(errors**2)) < 2 / 8
    assert "approximate" in result.warnings[0]


def test_queries_that_name_fewer_classes_keep_the_training_numbers(model):
    names = np.array(["ant", "bee", "cow"])
    query = QUERY[0][:1], names[[2]]
    result = gradscope.influence(model, (X, names[Y]), query=query)
    oracle.assert_close(result["scores"], flat(model, *QUERY)[:1] @ flat(model, X, Y).T)
    assert result.records["queries"][0]["label"] == "cow"
    assert not result.warnings
    with pytest.raises(GradscopeError, match="in the query: the class 'elk'"):
        gradscope.influence(model, (X, names[Y]), query=(query[0], np.array(["elk"])))


def test_the_commands(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.keras")
    names = np.array(["[red]ant", "bee\x1b[2J", "cow"])
    arrays = {"x_train": 2 * X, "y_train": names[Y], "x_test": 2 * QUERY[0]}
    np.savez("data.npz", y_test=names[QUERY[1]], **arrays)

    def call(line):
        return CliRunner().invoke(main, line.split(), env={"COLUMNS": "80"})

    shared = "model.keras data.npz --split train --scale 1/2"
    table = call(f"rank {shared}").stdout
    assert "[red]ant" in table
    assert "\x1b" not in table
    first = next(line for line in table.splitlines() if line.split()[:1] == ["1"])
    assert first.split()[1] == str(oracle.norms(flat(model, X, Y)).argmax())

    printed = json.loads(
        call(f"influence {shared} --query data.npz --query-split test --json").stdout
    )
    with gradscope.open(printed["output"]) as result:
        oracle.assert_close(result["scores"][:], flat(model, *QUERY) @ flat(model, X, Y).T)
    assert "Query row 0: label cow" in call("show model.influence.h5").stdout


def test_refusals(model, training, tmp_path):
    path = tmp_path / "query.npz"
    np.savez(path, x=QUERY[0], y=QUERY[1])
    checkpoint = training[0].replace("*", "1")
    for options, message in [
        ({"query": None}, "no query"),
        ({"query_slice": "7:9"}, "in the query: query_slice='7:9' chooses no rows"),
        ({"query": QUERY[0]}, "in the query: labels are needed"),
        ({"output": path, "force": True}, "would overwrite"),
        ({"checkpoints": training[0], "output": checkpoint, "force": True}, "would overwrite"),
        ({"top": 0}, "top= must be"),
    ]:
        with pytest.raises(GradscopeError, match=message):
            gradscope.influence(model, (X, Y), **{"query": path, **options})
    with pytest.raises(GradscopeError, match="Use by='self-influence'"):
        gradscope.rank(model, (X, Y), by="norm", checkpoints=training[0])


def test_the_training_label_file_is_not_used_for_the_query(model, tmp_path):
    for name, array in {"x": X, "y": Y, "other": -X}.items():
        np.save(tmp_path / f"{name}.npy", array)
    options = {"y": tmp_path / "y.npy", "query": tmp_path / "other.npy"}
    with pytest.raises(GradscopeError, match="query_y="):
        gradscope.influence(model, tmp_path / "x.npy", **options)


def test_a_changed_live_dataset_cannot_join_the_earlier_rows(model, tmp_path):
    def call(x, **options):
        query = tf.data.Dataset.from_tensor_slices((x, QUERY[1])).batch(2)
        output = tmp_path / "result.h5"
        return gradscope.influence(model, (X, Y), query, batch_size=3, output=output, **options)

    with pytest.raises(KeyboardInterrupt):
        call(QUERY[0], progress=Interrupt())
    with pytest.raises(GradscopeError, match="query has changed"):
        call(-QUERY[0], resume=True)
    with call(QUERY[0], resume=True) as result:
        oracle.assert_close(result["scores"][:], flat(model, *QUERY) @ flat(model, X, Y).T)


def test_a_checkpoint_with_other_normalisation_is_refused(tmp_path):
    normalisation = layers.Normalization()
    model = classifier(X, lambda layers, x: normalisation(x))
    normalisation.adapt(3 * X)
    model.save_weights(tmp_path / "other.weights.h5")
    normalisation.adapt(X)
    model.save_weights(tmp_path / "same.weights.h5")
    result = gradscope.rank(model, (X, Y), checkpoints=tmp_path / "same.weights.h5")
    oracle.assert_close(result["self_influence"], oracle.norms(flat(model, X, Y)) ** 2)
    with pytest.raises(GradscopeError, match="one training run"):
        gradscope.rank(model, (X, Y), checkpoints=tmp_path / "other.weights.h5")


def test_a_querys_columns_are_matched_by_name(model, tmp_path):
    train = pd.DataFrame(X, columns=list("abcd")).assign(label=Y)
    query = train[["c", "label", "a", "d", "b"]]
    query.rename(columns=str.upper).to_csv(tmp_path / "q.csv", index=False)
    want = flat(model, X, Y) @ flat(model, X, Y).T
    parts = [(frame.drop(columns="label"), Y) for frame in (train, query)]
    for data, given in [(train, query), (train, tmp_path / "q.csv"), parts]:
        oracle.assert_close(gradscope.influence(model, data, given)["scores"], want)
    with pytest.raises(GradscopeError, match="alone has 'a', and the query alone has 'e'"):
        gradscope.influence(model, train, query.rename(columns={"a": "e"}))
