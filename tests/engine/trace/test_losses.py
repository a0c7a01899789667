"""The example loss is Keras's own for a batch of one, whatever the loss is made of."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, losses, ops

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats, ids, shaken

X, Y, IDS = floats(6), classes(), ids(6)
WEIGHTS = np.array([0.5, 2, 0, 1, 3], "float32")
UNIT = np.random.default_rng(0).uniform(size=(5, 3)).astype("float32")
STEPS = IDS % 3


def plain(loss, activation="softmax"):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(3, activation)]
    )
    model.compile(loss=loss)
    return shaken(model)


def tagger(loss, mask=True, library=keras):
    L = library.layers
    body = [L.Embedding(12, 4, mask_zero=mask), L.Dense(3, "softmax")]
    model = library.Sequential([library.Input((6,)), *body])
    model.compile(loss=loss)
    return shaken(model)


class Penalised(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(self.reduce(x**2))
        return x


def around(*middle):
    return classifier(X, lambda L, x: keras.Sequential([L.Dense(4), *middle])(x))


def sparse(**arguments):
    return losses.SparseCategoricalCrossentropy(**arguments)


# name: (model, x, y, sample weight, whether Keras's batch loss differs from the mean)
CASES = {
    "sample weights": lambda: (plain(sparse()), X, Y, WEIGHTS, False),
    "sum": lambda: (plain(sparse(reduction="sum")), X, Y, None, True),
    "no reduction": lambda: (plain(sparse(reduction=None)), X, Y, None, True),
    "weighted mean": lambda: (
        plain(sparse(reduction="mean_with_sample_weight")),
        X,
        Y,
        WEIGHTS,
        True,
    ),
    "logits": lambda: (plain(sparse(from_logits=True), None), X, Y, None, False),
    "binary": lambda: (
        plain(losses.BinaryCrossentropy(label_smoothing=0.1), "sigmoid"),
        X,
        UNIT,
        None,
        False,
    ),
    "dice": lambda: (plain(losses.Dice(), "sigmoid"), X, UNIT, None, True),
    "custom": lambda: (plain(lambda y, p: ops.sqrt(ops.mean((y - p) ** 2))), X, UNIT, None, True),
    "masked": lambda: (tagger(sparse()), IDS, STEPS, None, True),
    "masked, keras 2": lambda: (
        tagger("sparse_categorical_crossentropy", True, tf_keras),
        IDS,
        STEPS,
        None,
        True,
    ),
    "ignored class": lambda: (tagger(sparse(ignore_class=0), False), IDS, STEPS, None, True),
    "step weights": lambda: (tagger(sparse(), False), IDS, STEPS, abs(floats(6)), False),
    "activity": lambda: (around(layers.Dense(4, activity_regularizer="l2")), X, Y, WEIGHTS, None),
    "mean add_loss": lambda: (around(Penalised(ops.mean)), X, Y, None, False),
    "summed add_loss": lambda: (around(Penalised(ops.sum)), X, Y, None, True),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_match_batches_of_one(case):
    model, x, y, weights, differs = CASES[case]()
    want = oracle.per_example(model, x, y, weights)
    result = gradscope.per_example(model, (x, y, weights), batch_size=3)
    oracle.assert_all_close(result, want)
    alone = [oracle.example_loss(model, *oracle.row_of((x, y, weights), n)) for n in range(5)]
    oracle.assert_close(result["examples/loss"], alone)
    methods = {tensor["method"] for tensor in result.tensors if "method" in tensor}
    assert all(method.startswith("rule: ") for method in methods)

    mean = gradscope.aggregate(model, (x, y, weights))
    oracle.assert_all_close(mean, [gradient.mean(0) for gradient in want])
    if differs is None:  # it depends on the version of Keras
        differs = abs(oracle.example_loss(model, x, y, weights) / np.mean(alone) - 1) > 1e-3
    assert any("mean and batch differ" in warning for warning in mean.warnings) == differs


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_the_penalty_is_stored_once(library):
    regularised = {"kernel_regularizer": library.regularizers.L2(0.3), "name": "first"}
    model = classifier(X, lambda L, x: L.Dense(4, **regularised)(x), library)
    rows = oracle.per_example(model, X, Y)
    penalties = [0.6 * model.trainable_weights[0].numpy(), 0, 0, 0]
    result = gradscope.per_example(model, (X, Y))
    oracle.assert_all_close(result, rows)
    oracle.assert_close(result["penalty/first.kernel"], penalties[0])
    for reduction, reduce in {"mean": np.mean, "sum": np.sum, "batch": np.mean}.items():
        want = [reduce(g, axis=0) + penalty for g, penalty in zip(rows, penalties, strict=True)]
        got = gradscope.aggregate(model, (X, Y), reduction=reduction, batch_size=2)
        oracle.assert_all_close(got, want)
        oracle.assert_all_close(gradscope.Scope(model).aggregate(X, Y, reduction=reduction), want)


def test_an_add_loss_term_that_ignores_the_data_is_a_penalty():
    class Decayed(layers.Dense):
        def call(self, x):
            self.add_loss(ops.sum(self.kernel**2))
            return super().call(x)

    model = classifier(X, lambda _, x: Decayed(4, name="first")(x))
    penalty = 2 * model.trainable_weights[0].numpy()
    result = gradscope.per_example(model, (X, Y))
    oracle.assert_close(result["penalty/first.kernel"], penalty)
    oracle.assert_close(result["first.kernel"], oracle.per_example(model, X, Y)[0] - penalty)


def test_reduction_batch_is_a_training_steps_gradient():
    model = tagger(sparse())
    with tf.GradientTape() as tape:
        loss = oracle.example_loss(model, tf.constant(IDS), tf.constant(STEPS))
    want = map(oracle.dense, tape.gradient(loss, model.trainable_weights))
    got = gradscope.aggregate(model, (IDS, STEPS), reduction="batch", batch_size=2)
    oracle.assert_all_close(got, want)


@pytest.mark.parametrize("form", ["list", "dict"])
def test_several_inputs_and_outputs(form):
    inputs = {"z": keras.Input((6,), name="z"), "a": keras.Input((3,), name="a")}
    hidden = layers.Dense(4, "tanh")(layers.Concatenate()(list(inputs.values())))
    outputs = {
        "main": layers.Dense(3, "softmax", name="main")(hidden),
        "aux": layers.Dense(3, name="aux")(hidden),
    }
    x, y = {"z": X, "a": UNIT}, {"main": Y, "aux": UNIT}
    shape = (lambda named: list(named.values())) if form == "list" else dict
    model = shaken(keras.Model(shape(inputs), shape(outputs)))
    model.compile(loss={"aux": "mse", "main": sparse()}, loss_weights={"aux": 0.2, "main": 1.5})
    want = oracle.per_example(model, shape(x), shape(y), WEIGHTS)
    oracle.assert_all_close(gradscope.per_example(model, (x, y, WEIGHTS)), want)
    oracle.assert_all_close(gradscope.Scope(model).per_example(shape(x), shape(y), WEIGHTS), want)
    assert set(gradscope.input_gradients(model, (x, y))) == {"z", "a"}


def test_a_models_own_compute_loss_and_its_share_of_the_penalty():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, kernel_regularizer=keras.regularizers.L2(1))
            self.tracker = keras.metrics.Mean()

        def call(self, x):
            return self.dense(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            loss = ops.mean((y - y_pred) ** 4) + 0.5 * sum(self.losses)
            self.tracker.update_state(loss)
            return loss

    model = shaken(Own(), X)
    result = gradscope.per_example(model, (X, UNIT))
    assert model.tracker.count.numpy() == 0
    kernel = model.dense.kernel.numpy()
    oracle.assert_close(result["penalty/dense.kernel"], kernel)
    oracle.assert_close(result["dense.kernel"], oracle.per_example(model, X, UNIT)[0] + kernel)


@pytest.mark.parametrize("head", ["activation", "tf.nn.softmax", "mixed_float16", "float64"])
def test_a_confident_mistake_keeps_its_gradient(head):
    policy = head if "float" in head else None

    class Model(keras.Model):
        def __init__(self):
            super().__init__(dtype=policy)
            self.dense = layers.Dense(
                2, None if head == "tf.nn.softmax" else "softmax", dtype=policy
            )
            self.after = layers.Dropout(0.5, dtype=policy)

        def call(self, x):
            x = self.dense(x)
            return self.after(tf.nn.softmax(x) if head == "tf.nn.softmax" else x)

    x, y, model = np.array([[1.0], [2.0]]), np.array([1, 1]), Model()
    model(x)
    model.dense.kernel.assign([[30, -30]])
    model.compile(loss="sparse_categorical_crossentropy")
    result = gradscope.per_example(model, (x, y))
    oracle.assert_close(result["dense.bias"], [[1, -1], [1, -1]])
    assert result["dense.bias"].dtype == ("float64" if head == "float64" else "float32")
    at_layers = gradscope.intermediate(model, (x, y))
    oracle.assert_close(at_layers["after"], [[1, -1], [1, -1]])
    assert "logits" in next(t["note"] for t in at_layers.tensors if t["name"] == "after")


def test_float64_is_exact_to_its_own_precision():
    x, y = X.astype("float64"), UNIT.astype("float64") / 3
    model = keras.Sequential([keras.Input((6,), dtype="float64"), layers.Dense(3, dtype="float64")])
    model.compile(loss="mse")
    error = x @ model.weights[0].numpy() - y
    want = [2 / 3 * np.einsum("ni,no->nio", x, error), 2 / 3 * error]
    oracle.assert_all_close(gradscope.per_example(model, (x, y)), want, 1e-12)


@pytest.mark.long
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_takes_the_rules(policy):
    def body(L, x):
        x = L.LayerNormalization(dtype=policy)(L.Embedding(12, 4, dtype=policy)(x))
        return L.Dense(4, "tanh", dtype=policy)(L.GRU(3, dtype=policy)(x))

    model = classifier(IDS, body)
    scope = gradscope.Scope(model)
    oracle.assert_all_close(scope.per_example(IDS, Y), oracle.per_example(model, IDS, Y), 5e-2)
    assert all(method.startswith("rule") for method in scope.methods.values())


def test_the_loss_can_be_overridden():
    model = plain("mse", None)
    got = gradscope.per_example(
        model, (X, Y), loss="sparse_categorical_crossentropy", from_logits=True
    )
    assert model.loss == "mse"
    model.compile(loss=sparse(from_logits=True))
    oracle.assert_all_close(got, oracle.per_example(model, X, Y))


@pytest.mark.parametrize(
    ("activation", "labels", "suggestion"),
    [
        ("softmax", Y, "loss='sparse_categorical_crossentropy'\n"),
        (None, np.eye(3)[Y], "loss='categorical_crossentropy' from_logits=True"),
        ("sigmoid", UNIT.round(), "loss='binary_crossentropy'\n"),
        (None, UNIT, "loss='mean_squared_error'"),
    ],
)
def test_no_loss_gets_a_suggestion_and_no_guess(activation, labels, suggestion):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(3, activation)])
    with pytest.raises(gradscope.GradscopeError, match=suggestion):
        gradscope.aggregate(model, (X, labels))
