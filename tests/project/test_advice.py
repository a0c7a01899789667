"""A cause is named only where it is established, and advice that is followed gives the number."""

import keras
import pytest
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import chain, classes, classifier, floats, shaken
from tests.models.helpers import write_code

X, Y = floats(4), classes()
LOSS = "sparse_categorical_crossentropy"


def test_from_logits_is_advised_for_logits_alone():
    start = keras.Input((4,))
    logits, heads = layers.Dense(3)(start), [layers.Dense(3, "softmax")(start) for _ in range(2)]
    assert not gradscope.shapes(
        keras.Model(start, layers.Average()(heads)), (X, Y), loss=LOSS
    ).warnings
    model = keras.Model(start, logits)
    assert "--from-logits" in gradscope.shapes(model, (X, Y), loss=LOSS).warnings[0]
    followed = gradscope.per_example(model, (X, Y), loss=LOSS, from_logits=True)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    oracle.assert_all_close(followed, oracle.per_example(model, X, Y))


def test_a_ctc_label_with_no_alignment_is_named():
    model = keras.Sequential([keras.Input((4, 2)), layers.Dense(4)])
    model.compile(loss=keras.losses.CTC())
    result = gradscope.doctor(
        model, (floats(4, 2, rows=3), [[1, 2, 3], [2, 2, 2], [1, 1, 0]]), budget=0
    )
    [finding] = result.records["findings"]
    assert finding["examples"] == [1] and "CTC cannot align" in finding["message"]
    assert result["examples/loss"][1] > 20 * result["examples/loss"][[0, 2]].max()


def test_the_data_is_blamed_only_for_a_mismatch():
    cropping = keras.Sequential([keras.Input((None, 4)), layers.Dense(2), layers.Cropping1D(50)])
    with pytest.raises(GradscopeError, match="rows were made up") as error:
        gradscope.shapes(cropping)
    assert "trained on" not in str(error.value)
    assert gradscope.shapes(cropping, floats(101, 4)).records["shapes"][0]["shape"] == [4, 2]

    class Own(keras.Model):
        def call(self, x):
            return self.dense(x) * self.factor

    model = Own()
    model.dense, model.factor = layers.Dense(1), 1
    model(X)
    with pytest.raises(GradscopeError, match="the data the model was trained on"):
        gradscope.input_gradients(model, floats(5), of="output")
    del model.factor
    with pytest.raises(GradscopeError, match=r"(?s)factor.*under .*test_advice\.py, line \d+"):
        gradscope.input_gradients(model, X, of="output")


def test_chaos_is_not_called_mixing():
    x, start = floats(300, 3), keras.initializers.Orthogonal(4.0)
    model = classifier(x, lambda L, x: L.SimpleRNN(64, recurrent_initializer=start)(x))
    assert not any("mix" in text for text in gradscope.aggregate(model, (x, Y)).warnings)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_layer_that_takes_no_keywords_loads_with_code(tmp_path, library):
    source = f"""
        import {library} as keras

        class Block(keras.layers.Layer):
            def __init__(self, units):
                super().__init__()
                self.units, self.inner = units, keras.layers.Dense(units, "tanh")

            def call(self, x):
                return self.inner(x)

            def get_config(self):
                return super().get_config() | {{"units": self.units}}
    """
    made = write_code(tmp_path / "blocks.py", source)
    blocks = made["Block"](3), made["Block"](2)
    blocks[0].trainable = False
    model = shaken(classifier(X, lambda L, x: chain(*blocks)(x), made["keras"]))
    model.save(str(tmp_path / "m.keras"))
    result = gradscope.per_example(tmp_path / "m.keras", (X, Y), code=str(tmp_path / "blocks.py"))
    oracle.assert_all_close(result, oracle.per_example(model, X, Y))
    assert next(iter(result)) == f"{blocks[1].name}.inner.kernel"
