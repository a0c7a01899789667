"""`--layer rnn.cell`: the gradient at a recurrent layer's states, step by step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats

X, Y = floats(6, 4), classes()


class Leaky(keras.layers.Layer):
    state_size, output_size = 3, 3

    def build(self, shape):
        self.mix = self.add_weight(shape=(shape[-1] + 3, 3))

    def call(self, x, states):
        state = (states[0] + tf.tanh(tf.concat([x, states[0]], 1) @ self.mix)) / 2
        return 2 * state, [state]


def by_hand(model, rnn):
    """The states after each step and their gradients: (2, states, N, T, units)."""
    order = list(range(X.shape[1]))[:: -1 if rnn.go_backwards else 1]
    states = [tf.zeros((len(X), 3))] * len(tf.nest.flatten(rnn.cell.state_size))
    outputs, kept = [], {}
    with tf.GradientTape() as tape:
        for t in order:
            output, states = rnn.cell(tf.constant(X[:, t]), states)
            outputs, kept[t] = [*outputs, output], tf.nest.flatten(states)
        seen = tf.concat(outputs, 1) if rnn.return_sequences else output
        losses = keras.losses.sparse_categorical_crossentropy(Y, model.get_layer("head")(seen))
    steps = [kept[t] for t in sorted(kept)]
    gradients = tape.gradient(losses, steps, unconnected_gradients="zero")
    return np.transpose([steps, gradients], (0, 2, 3, 1, 4))


@pytest.mark.parametrize(
    ("lib", "make"),
    [
        (keras, lambda L: L.LSTM(3, return_sequences=True, name="rnn")),
        (keras, lambda L: L.GRU(3, go_backwards=True, name="rnn")),
        (keras, lambda L: L.SimpleRNN(3, unroll=True, name="rnn")),
        (keras, lambda L: L.RNN(Leaky(), return_sequences=True, name="rnn")),
        (tf_keras, lambda L: L.LSTM(3, name="rnn")),
    ],
)
def test_states_match_a_loop_by_hand(lib, make):
    model = classifier(X, lambda L, x: make(L)(x), lib)
    states, gradients = by_hand(model, model.get_layer("rnn"))
    result = gradscope.intermediate(model, (X, Y), layer="rnn.cell", activations=True)
    assert list(result) == (["rnn.cell:0", "rnn.cell:1"] if len(states) > 1 else ["rnn.cell"])
    oracle.assert_all_close(result, gradients)
    oracle.assert_all_close({name: result[f"activation/{name}"] for name in result}, states)


@pytest.mark.parametrize(
    ("gain", "found"), [(0.3, {"vanishing"}), (1.0, set()), (1.5, {"exploding"})]
)
def test_doctor_sees_the_gradient_through_time(gain, found):
    x, start = floats(40, 2) * 1.5**-40, keras.initializers.Orthogonal(gain)
    rnn = keras.layers.SimpleRNN(4, None, recurrent_initializer=start, name="rnn")
    model = keras.Sequential([keras.Input((40, 2)), rnn, keras.layers.Dense(3, "softmax")])
    result = gradscope.doctor(model, (x, Y), loss="sparse_categorical_crossentropy", budget=0)
    timely = [f for f in result.records["findings"] if "rnn.cell" in f["advice"]]
    assert {f["code"] for f in timely} == found and all(f["severity"] == "warning" for f in timely)
