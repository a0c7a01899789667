"""`--factors`: a file gives the scores that computing again would, or else it is refused."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import gradscope
from gradscope import GradscopeError
from gradscope.base.progress import Reporter
from gradscope.cli import main
from tests import oracle
from tests.building import chain, classes, classifier, floats, shaken
from tests.run.support import Watcher, interrupt

X, Y = floats(4, rows=20), classes(rows=20)
QUERY = floats(4, rows=2, seed=1), np.array([2, 0])


def build(activation="tanh", penalty=None):
    hidden = layers.Dense(2, activation, kernel_regularizer=penalty, name="hidden")
    return classifier(X, lambda L, x: hidden(x))


class Passes(Watcher, Reporter):
    """`actions` count the rows of the main pass."""

    def begin(self, title, rows):
        self.notes.append(title)
        self.done = -rows


def influence(model, data=(X, Y), **options):
    options = {"query": QUERY, "method": "ekfac", "factors": "f"} | options
    return gradscope.influence(model, data, **options)


def last_changed(values, to):
    return np.concatenate([values[:-1], np.full_like(values[:1], to)])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model, the file of its factors, and the result that wrote them."""
    model, path = build(penalty="l2"), tmp_path_factory.mktemp("factors") / "f"
    return model, path, influence(model, factors=path)


@pytest.fixture
def model(first):
    shutil.copy(first[1], "f")
    return first[0]


def test_a_second_query_takes_one_pass_and_gives_the_same_scores(first, model):
    assert f"EK-FAC's factors were written to {first[1]}." in first[2].notes
    model.save("model.keras")
    np.savez("data.npz", x=X, y=Y)
    options = {"query_rows": [1], "top": 1, "batch_size": 7, "output": "out.h5"}
    second = influence("model.keras", "data.npz", progress=(passes := Passes()), **options)
    assert "EK-FAC's factors were read from f." in second.notes
    assert not {"Covariances", "Eigenvalues"} & {*passes.notes}
    oracle.assert_close(second["scores"], first[2]["scores"][1:], 1e-5)
    assert second.records["inverse"] == first[2].records["inverse"]
    assert Path("f").read_bytes() == first[1].read_bytes()


def test_the_damping_and_the_penalty_are_not_in_the_file(model):
    other = build(penalty=keras.regularizers.L2(0.5))
    other.set_weights(model.get_weights())
    scores = [influence(other, damping=0.01, factors=name)["scores"] for name in ("f", None)]
    np.testing.assert_array_equal(*scores)


def test_all_that_differs_is_named_with_the_fix(model):
    data = last_changed(X, 1), last_changed(Y, 0), last_changed(np.ones(20), 2)
    other = build()
    with pytest.raises(GradscopeError) as error:
        influence(shaken(other), data, seed=1, training=True, weights="head")
    assert str(error.value) == (
        "the factors in f were made for another choice of weights= (hidden.kernel, hidden.bias, "
        "head.kernel and 1 more); a model with other values in its weights or vocabularies; "
        "seed=0; a run without "
        "training=True; rows with other inputs; rows with other labels; rows with other sample "
        "weights.\nDelete it to compute them again, or give another name with factors=."
    )


def test_another_model_with_the_same_weights_is_refused(model):
    other = build("sigmoid")
    other.set_weights(model.get_weights())
    with pytest.raises(GradscopeError, match="a model or a loss with other operations"):
        influence(other)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"slice": "1:"}, r"another choice of rows \(20 rows\)"),
        ({"scale": 0.5}, "rows with other inputs"),
        ({"class_weight": {1: 2.0}}, "rows with other sample weights"),
        ({"of": "class:true"}, r"another objective \(sparse_categorical_crossentropy\)"),
        ({"loss": keras.losses.SparseCategoricalCrossentropy(ignore_class=2)}, "(a model or a|an)"),
    ],
)
def test_other_options_are_refused(model, options, named):
    with pytest.raises(GradscopeError, match="were made for " + named):
        influence(model, **options)


def test_what_no_weight_or_operation_shows_is_refused():
    def reader(words, dilation):
        lookup = layers.TextVectorization(vocabulary=words, output_sequence_length=4)
        mixing = layers.AveragePooling1D(dilation, 1, "same")
        return lambda L, x: chain(lookup, L.Embedding(5, 2, name="table"), mixing)(x)

    x = np.array([["a b a"]] * 39, object)
    x[7] = "a c"  # in none of the rows that are tried
    data, options = (x, classes(rows=39)), {"query": (x[:1], Y[:1])}
    influence(model := classifier(x, reader([*"abc"], 2)), data, **options)
    for body, named in (reader([*"abd"], 2), "vocabular"), (reader([*"abc"], 3), "or settings"):
        (other := classifier(x, body)).set_weights(model.get_weights())
        with pytest.raises(GradscopeError, match=named):
            influence(other, data, **options)


def test_each_checkpoint_has_its_factors():
    model, names = build(), ["1.weights.h5", "2.weights.h5"]
    for name in names:
        shaken(model).save_weights(name)
    written = influence(model, checkpoints=names)
    read = influence(shaken(model), checkpoints="*.h5")  # MODEL's own weights decide nothing
    assert "EK-FAC's factors were read from f." in read.notes
    np.testing.assert_array_equal(read["scores"], written["scores"])
    oracle.assert_close(read["scores"], influence(model, checkpoints=names, factors=None)["scores"])
    for other in (names[::-1], names[:1], None):
        with pytest.raises(GradscopeError, match=r"made for other checkpoints= \(2 files\)"):
            influence(model, checkpoints=other)


def test_a_resumed_run_reads_what_it_wrote(first):
    options = {"output": "out.h5", "batch_size": 5}
    with pytest.raises(KeyboardInterrupt):
        influence(first[0], progress=Passes({10: interrupt}), **options)
    result = influence(first[0], progress=(passes := Passes()), resume=True, **options)
    assert passes.resumed == 10 and "EK-FAC's factors were read from f." in result.notes
    oracle.assert_close(result["scores"], first[2]["scores"], 1e-4)


def test_a_file_that_appears_meanwhile_stays(first):
    class Intruding(Reporter):
        def begin(self, title, rows):
            if title == "Eigenvalues":
                Path("f").write_text("mine")

    result = influence(first[0], progress=Intruding())
    assert "EK-FAC's factors were not written, as f appeared during the run." in result.warnings
    assert Path("f").read_text() == "mine" and os.listdir() == ["f"]
    np.testing.assert_array_equal(result["scores"], first[2]["scores"])


def test_a_damaged_file_is_refused_and_kept(model):
    whole = Path("f").read_bytes()
    at = whole.rindex(b"\x93NUMPY", 0, whole.rindex(b"\x93NUMPY")) + 130  # in the last diagonal
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content in (whole[:30], whole[:-1], flipped):
        Path("f").write_bytes(content)
        with pytest.raises(GradscopeError, match="the factors in f are cut short or damaged"):
            influence(model)
        assert Path("f").read_bytes() == content


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"factors": "data.npz", "force": True}, "data.npz exists and is not a file of EK-FAC's"),
        ({"factors": "."}, "exists and is not a file of EK-FAC's"),
        ({"factors": "./link", "output": "out.h5"}, "factors= and output= both name link"),
        ({"factors": "none/f"}, "none does not exist.\nCreate it, .* with factors="),
        ({"factors": "f" * 300}, "File name too long.\nChoose another place with factors="),
        ({"factors": True}, "factors= takes the name of a file"),
        ({"method": "dot"}, "factors= needs method='ekfac'"),
        ({"method": "cg"}, "factors= needs method='ekfac'"),
    ],
)
def test_a_bad_place_is_refused_before_the_model_is_opened(options, text):
    np.savez("data.npz", x=X, y=Y)
    before = Path("data.npz").read_bytes()
    os.symlink("out.h5", "link")
    with pytest.raises(GradscopeError, match=text):
        influence("absent.keras", "data.npz", **options)
    assert Path("data.npz").read_bytes() == before and len(os.listdir()) == 2


def test_the_command_says_so_and_never_takes_the_file_for_data(model):
    model.save("model.keras")
    np.savez("data.npz", x=X, y=Y)
    os.rename("f", "factors.npz")
    command = "influence --query data.npz --query-slice 0:1 --method ekfac --factors factors.npz"
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 0, result.output
    assert "factors were read from factors.npz." in result.output
