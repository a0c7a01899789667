"""Ordinary data is adapted, and data that Keras would get wrong is refused by row."""

import numpy as np
import pytest

from gradscope.base.errors import GradscopeError
from gradscope.data import (
    Input,
    Output,
    Signature,
    check_batch,
    logits_warning,
    pixel_warning,
    synthetic,
)
from tests.data.support import X, Y, bound, same, signature, whole

HOT = np.eye(3)[Y]
IDS = np.ones((12, 4), int)
TOKENS = signature(dtype="int32", vocabulary=10)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 9, 9), dtype=np.uint8)


def spoilt(array, value):
    array = array.astype(np.result_type(array, value))
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("data", "sig", "message"),
    [
        ((X, spoilt(Y, 1.5)), signature(), "row 7 of y holds 1.5"),
        ((X, spoilt(Y, -1)), signature(), "row 7 of y holds -1"),
        ((X, spoilt(Y, 3)), signature(), "row 7 of y holds 3.*0 to 2"),
        ((X, spoilt(Y, 2**32)), signature(), "row 7 of y holds 4294967296"),
        ((X, spoilt(Y, np.nan)), signature(), "row 7 of y holds nan"),
        ((X, HOT), signature(), "--loss categorical_crossentropy"),
        ((X, Y), signature(loss="categorical"), "--loss sparse_categorical_crossentropy"),
        ((X, spoilt(HOT, 0)), signature(loss="categorical"), "row 7 .* no label"),
        ((X, spoilt(Y % 2, 2)), signature(out=(1,), loss="binary"), "row 7 .* between 0 and 1"),
        ((X, Y[:, None]), signature(loss="elementwise"), "broadcast"),
        ((X, Y[:, None]), signature((None,), out=(None, 1), loss="elementwise"), "broadcast"),
        ((spoilt(IDS, -1), Y), TOKENS, "row 7 of x holds -1"),
        ((spoilt(IDS, 10), Y), TOKENS, "row 7 of x holds 10"),
        ((spoilt(IDS, 0.5), Y), signature(vocabulary=10), "row 7 of x holds 0.5"),
        ((spoilt(IDS, 256), Y), signature(dtype="uint8"), "row 7 of x holds 256"),
        ((X, Y[:11]), signature(), "12 rows, but y has 11"),
        ((X[:, :3], Y), signature(), r"shape \(4,\), but x has \(3,\)"),
        ((np.where(X > 1, X, None), Y), signature(), "Python objects"),
        (([[1, 2], [3]], [0, 1]), signature(), "Pad them as in training"),
        ((X.astype(complex), Y), signature(), "complex128"),
        ((X.astype(str), Y), signature(), "holds text"),
        ((X, Y), signature(dtype="string"), "takes text"),
        ((X, Y, HOT), signature(), "one number a row"),
        ((X[:0], Y[:0]), signature(), "empty"),
        ((X,), signature(), "--of class:predicted"),
        (([X, X], Y), signature(), "1 input"),
        ((iter(X), Y), signature(), "not an array"),
    ],
)
def test_refused_before_the_run_and_in_a_loop(data, sig, message):
    with pytest.raises(GradscopeError, match=message):
        bound(data, sig)
    with pytest.raises(GradscopeError, match=message):
        check_batch(sig, *data)


def test_bad_rows_are_named_by_their_number_in_the_data():
    with pytest.raises(GradscopeError, match="row 7 "):
        bound((X, spoilt(Y, 9)), slice="5::2")
    assert len(bound((X, spoilt(Y, 9)), slice="0::2")) == 6


def test_adaptations_give_the_clean_result_and_are_noted_once():
    sig = signature((9, 9, 1))
    data = bound((PIXELS.astype(">f8"), Y[:, None] * 1.0, np.ones((12, 1))), sig, scale="1/255")
    batch, notes = data.read(0, 12), list(data.notes)
    same(batch.x[0], (PIXELS[..., None] / 255).astype(np.float32))
    same(batch.y[0], Y)
    same(batch.sample_weight[0], np.ones(12))
    assert [a[0].dtype.name for a in (batch.x, batch.y)] == ["float32", "int32"]
    for word in ("(9, 9, 1)", "--scale", "y: float64", "y: rows of shape (1,)"):
        assert sum(word in note for note in notes) == 1
    data.read(3, 5)
    assert data.notes == notes and not data.warnings


def test_ignored_class_and_weights_for_each_step():
    out = Output("out", (4, 3), "sparse", ignore_class=-1)
    batch = check_batch(Signature(signature().inputs, (out,)), X, spoilt(IDS, -1), X)
    same(batch.y[0], spoilt(IDS, -1))
    same(batch.sample_weight[0], X)


def test_a_weight_of_none_leaves_that_output_unweighted():
    outputs = (Output("a", (3,), "sparse"), Output("b", (3,), "sparse"))
    batch = check_batch(Signature(signature().inputs, outputs), X, {"b": Y, "a": 2 - Y}, [None, Y])
    same(batch.y, (2 - Y, Y))
    assert batch.sample_weight[0] is None
    same(batch.sample_weight[1], Y)


def test_float64_models_keep_their_precision():
    batch = check_batch(signature(dtype="float64", loss="elementwise"), X, HOT / 3)
    same(batch.y[0], HOT / 3)


def test_check_batch_copies_nothing_that_is_right():
    labels = Y.astype(np.int32)
    batch = check_batch(signature((None,)), X, labels)
    assert np.shares_memory(batch.x[0], X) and np.shares_memory(batch.y[0], labels)


def test_ids_are_never_scaled():
    batch, data = whole((IDS, Y), TOKENS, scale=0.5)
    same(batch.x[0], IDS)
    assert "--scale is not applied" in data.warnings[0]


def test_non_finite_values_warn_once():
    data = bound((spoilt(X, np.inf), Y))
    assert np.isinf(data.read(6, 8).x[0][1]).all()
    (warning,) = data.warnings
    assert "row 7" in warning


def test_pixel_warning():
    assert "--scale 1/255" in bound((PIXELS, Y), signature((9, 9))).warnings[0]
    assert pixel_warning(Input("x", rescales=True), PIXELS) is None
    assert pixel_warning(Input("x", vocabulary=256), PIXELS) is None
    assert pixel_warning(Input("x"), PIXELS / 255) is None
    assert pixel_warning(Input("x"), np.array([[180.0, 75, 40], [250, 90, 61]])) is None


@pytest.mark.parametrize("from_logits", [True, False, None])
@pytest.mark.parametrize("activation", ["softmax", None])
def test_logits_warning(from_logits, activation):
    out = Output(
        "out", (3,), "sparse", from_logits, activation=activation, unbounded=not activation
    )
    wrong = (from_logits, activation) in ((True, "softmax"), (False, None))
    assert bool(logits_warning(out)) == wrong
    assert bool(bound((X, Y), Signature(signature().inputs, (out,))).warnings) == wrong


@pytest.mark.parametrize(
    "options",
    [
        *({"slice": text} for text in ("5", "a:b", "::0", "::-1", "20:30", "1:2:3:4")),
        *({"scale": text} for text in ("1/0", "half", 0, "nan")),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(GradscopeError, match=f"--{next(iter(options))}"):
        bound((X, Y), **options)


def test_sample_is_seeded():
    def rows(seed):
        return bound((X, Y), sample=4, seed=seed).index.tolist()

    assert rows(1) == rows(1) != rows(2)


def test_synthetic_rows_suit_the_model():
    inputs = (Input("ids", (None,), "int32", 5), Input("text", (1,), "string"))
    losses = ("sparse", "categorical", "binary", "elementwise", "other", None)
    sig = Signature(inputs, tuple(Output(str(loss), (None, 3), loss) for loss in losses))
    data = synthetic(sig, 6)
    batch = data.read(0, 6)
    assert [y.shape for y in batch.y[:5]] == [(6, 8), *[(6, 8, 3)] * 4]
    assert set(batch.x[0].flat) == {1, 2, 3, 4}
    same(batch.x[0], synthetic(sig, 6).read(0, 6).x[0])
    assert "taken as 8" in data.notes[1] and not data.warnings
    with pytest.raises(GradscopeError, match="Give DATA"):
        synthetic(signature(None), 2)
