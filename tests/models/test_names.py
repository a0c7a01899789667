"""Names, and the patterns that choose them."""

import keras
import pytest
from keras import layers

import gradscope
from gradscope.models.naming import Names
from gradscope.models.patterns import choose_layers, choose_weights
from tests import oracle
from tests.building import chain, classes, classifier, floats


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(3), keras.Sequential([layers.Dense(3), layers.Dense(3)])]
        self.heads = {"left": layers.LSTM(2)}
        self.shift = self.add_weight(shape=(2,))
        self.out = layers.Dense(1, name="ignored")

    def call(self, x):
        return self.out(self.heads["left"](chain(*self.blocks)(x)) + self.shift)


def names():
    model = Model()
    model(floats(4, 3))
    return Names(model)


def test_attribute_names_do_not_drift():
    first, second = names(), names()
    assert list(first.weights) == list(second.weights)
    assert list(first.layers) == [
        *("blocks.0", "blocks.1", "blocks.1.dense", "blocks.1.dense_1", "heads.left", "out")
    ]
    assert {"shift", "heads.left.recurrent_kernel", "out.bias"} <= set(first.weights)


@pytest.mark.parametrize(
    ("pattern", "want"),
    [
        ("last", ["out.kernel", "out.bias"]),
        ("blocks/0", ["blocks.0.kernel", "blocks.0.bias"]),
        ("blocks.1*kernel", ["blocks.1.dense.kernel", "blocks.1.dense_1.kernel"]),
        (["out.bias", "shift"], ["shift", "out.bias"]),
    ],
)
def test_patterns(pattern, want):
    assert list(choose_weights(names(), pattern, False)[0]) == want


def test_a_pattern_that_matches_nothing_lists_the_nearest():
    with pytest.raises(gradscope.GradscopeError, match=r"Nearest names: blocks\.1\.dense_1"):
        choose_layers(names(), "dense_1")


def test_awkward_names_stay_text(tmp_path):
    x, y, awkward = floats(6), classes(), ["[bold]a b", "слой\x1b[31m", "1:*"]
    model = classifier(x, lambda L, x: chain(*(L.Dense(4, name=name) for name in awkward))(x))
    gradscope.per_example(model, (x, y), weights=awkward, output=tmp_path / "out.h5").close()
    with gradscope.open(tmp_path / "out.h5") as result:
        assert list(result) == [f"{name}.{w}" for name in awkward for w in ("kernel", "bias")]
        oracle.assert_all_close(result, oracle.per_example(model, x, y)[:6])


def test_last_is_the_last_to_run():
    class HeadFirst(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.body = layers.Dense(3), layers.Dense(4)

        def call(self, x):
            return self.head(self.body(x))

    got = gradscope.Scope(HeadFirst(), "mse", "last").per_example(floats(6), floats(3))
    assert list(got) == ["head.kernel", "head.bias"]
