"""Recurrent layers with dropout on, against Keras's own loop given the same masks."""

import keras
import numpy as np
import pytest
import tf_keras
from keras import layers

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats

X, Y = floats(4, 5), classes()
BOTH = {"dropout": 0.4, "recurrent_dropout": 0.4}
LAYERS = {
    "lstm": lambda L: L.LSTM(4, dropout=0.4),
    "lstm, recurrent": lambda L: L.LSTM(4, return_sequences=True, **BOTH),
    "gru": lambda L: L.GRU(4, **BOTH),
    "gru, reset before": lambda L: L.GRU(4, reset_after=False, go_backwards=True, **BOTH),
    "simple rnn": lambda L: L.SimpleRNN(4, **BOTH),
    "lstm cell": lambda L: L.RNN(L.LSTMCell(4, **BOTH)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_dropout_takes_the_rule(name):
    """A batch of one under reduction="batch" is a plain tape, with that row's seeds."""
    model = classifier(X, lambda L, x: LAYERS[name](L)(x))
    scope = gradscope.Scope(model, training=True)
    got = scope.per_example(X, Y)
    assert not scope.slow
    alone = gradscope.Scope(model, training=True)
    rows = [alone.aggregate(X[n : n + 1], Y[n : n + 1], reduction="batch") for n in range(len(X))]
    oracle.assert_all_close(got, [np.stack([row[weight] for row in rows]) for weight in got])
    plain = oracle.per_example(model, X, Y)[0]
    assert not np.allclose(next(iter(got.values())), plain, atol=1e-3)


def test_dropout_in_keras_2_is_that_of_its_own_loop():
    model = classifier(X, lambda L, x: L.LSTM(4, dropout=0.5, name="rnn")(x), tf_keras)
    scope = gradscope.Scope(model, training=True)
    got = scope.per_example(X, Y)
    [at_input] = gradscope.Scope(model, training=True).input_gradients(X, Y).values()
    kept = at_input.numpy() != 0
    assert 0 < kept.mean() < 1 and not scope.slow
    oracle.assert_all_close(got, oracle.per_example(model, X * kept * 2, Y))


def test_draws_differ_from_step_to_step_inside_a_loop():
    class Cell(layers.Layer):
        state_size = 30

        def __init__(self):
            super().__init__()
            self.drop = layers.Dropout(0.5)

        def call(self, x, states, training=False):
            h = 1 + keras.ops.sum(x**2) + states[0]
            return self.drop(h, training=training), [h]

    model = classifier(X, lambda L, x: L.RNN(Cell(), return_sequences=True, name="rnn")(x))
    result = gradscope.intermediate(model, (X, Y), layer="rnn", activations=True, training=True)
    masks = np.reshape(result["activation/rnn"], (-1, 30)) != 0
    assert len(np.unique(masks, axis=0)) == 20


@pytest.mark.parametrize(
    ("library", "make"),
    [
        (keras, lambda L: L.RNN(L.GRUCell(3), unroll=True)),
        (tf_keras, lambda L: L.SimpleRNN(3, unroll=True)),
        (tf_keras, lambda L: L.LSTM(3)),  # whose kernel never calls the cell
    ],
)
def test_a_cells_activity_counts_as_in_keras(library, make):
    layer = make(library.layers)
    layer.cell.activity_regularizer = library.regularizers.L2(0.5)
    model = classifier(X, lambda L, x: layer(x), library)
    oracle.assert_all_close(gradscope.per_example(model, (X, Y)), oracle.per_example(model, X, Y))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_term_that_cannot_leave_its_loop_is_refused(library):
    layer = library.layers.RNN(library.layers.LSTMCell(3))
    model = classifier(X, lambda L, x: layer(x), library)
    layer.cell.activity_regularizer = library.regularizers.L2(0.5)
    with pytest.raises(gradscope.GradscopeError, match="unroll=True"):
        gradscope.per_example(model, (X, Y))


def test_a_loss_that_a_cell_adds_reaches_its_states():
    class Cell(layers.Layer):
        state_size = 5

        def call(self, x, states):
            h = x + 0 * states[0]
            self.add_loss(keras.ops.sum(h**2))
            return h, [h]

    model = classifier(X, lambda L, x: L.RNN(Cell(), unroll=True, name="rnn")(x))
    result = gradscope.intermediate(model, (X, Y), layer="rnn.cell")
    oracle.assert_close(result["rnn.cell"][:, :-1], 2 * X[:, :-1])
