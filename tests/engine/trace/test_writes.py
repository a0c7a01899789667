"""A model that assigns: each row sees its own writes, and the user's variables see none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradscope
from tests import oracle
from tests.building import classes, classifier, floats

X, Y = floats(3), classes()


def add(v, x):
    v.assign_add(x[0])
    return 0


def in_a_loop(v, x):
    tf.while_loop(lambda n: n < 2, lambda n: [n + 1 + add(v, x)], [0])


# How a variable of three numbers is written, given the layer's input.
WRITES = {
    "assign": add,
    "scatter": lambda v, x: v.scatter_add(tf.IndexedSlices(x[0, :2], [2, 0])),
    "scatter_nd": lambda v, x: v.scatter_nd_update([[1]], x[0, :1]),
    "slice": lambda v, x: v[1:].assign(v[:2] + x[0, 1:]),
    "optimiser's kernel": lambda v, x: tf.raw_ops.ResourceApplyGradientDescent(
        var=v.handle, alpha=0.5, delta=x[0]
    ),
    "branch": lambda v, x: tf.cond(x[0, 0] > 0, lambda: add(v, x), lambda: 0),
    "loop": in_a_loop,
    "function": tf.function(add),
}
HOLDERS = {
    "keras": (keras, lambda layer: layer.add_weight((3,), "ones", trainable=False)),
    "value": (keras, lambda layer: layer.add_weight((3,), "ones").value),
    "bare": (keras, lambda layer: tf.Variable(tf.ones(3), trainable=False)),
    "keras 2": (tf_keras, lambda layer: layer.add_weight("v", (3,), initializer="ones")),
}
PAIRS = [
    *(("keras", write) for write in ("branch", "loop")),
    *(("value", write) for write in ("scatter_nd", "slice", "function")),
    *(("bare", write) for write in ("optimiser's kernel",)),
    ("keras 2", "scatter"),
]


def writing(holder, write):
    library, make = HOLDERS[holder]

    class Writing(library.layers.Layer):
        def build(self, shape):
            self.v = make(self)

        def call(self, x):
            write(self.v, x)
            return x * self.v

        def compute_output_shape(self, shape):
            return shape

    layer = Writing()
    return classifier(X, lambda L, x: layer(L.Dense(3, "tanh")(x)), library), layer.v


def each_from_the_start(model, variable):
    start, rows = variable.numpy(), []
    for n in range(len(X)):
        rows.append(oracle.per_example(model, X[n : n + 1], Y[n : n + 1]))
        variable.assign(start)
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(("holder", "write"), PAIRS)
def test_a_row_sees_its_own_write_and_no_other(holder, write):
    model, variable = writing(holder, WRITES[write])
    start, want = variable.numpy(), each_from_the_start(model, variable)
    result = gradscope.per_example(model, (X, Y))
    np.testing.assert_array_equal(variable.numpy(), start)
    oracle.assert_all_close(result, want)


@pytest.mark.long
def test_no_command_writes_for_the_loss():
    centres = tf.Variable(tf.zeros((3, 3)), trainable=False)

    def loss(y, z):
        y = tf.cast(tf.reshape(y, [-1]), "int32")
        centres.scatter_add(tf.IndexedSlices(0.5 * z, y))
        return tf.reduce_sum((z - tf.gather(centres, y)) ** 2, 1)

    model = classifier(X, lambda L, x: x)
    model.compile("sgd", loss)
    want = each_from_the_start(model, centres)
    oracle.assert_all_close(tf.function(gradscope.Scope(model).per_example)(X, Y), want)
    gradscope.aggregate(model, (X, Y), reduction="batch")
    gradscope.doctor(model, (X, Y), budget=0.05)
    gradscope.track(model, (X, Y), steps=1)
    assert not centres.numpy().any()


def test_a_write_that_nothing_reads_costs_no_speed():
    tracker = keras.metrics.Mean()

    def loss(y, z):
        tracker.update_state(z)
        return keras.losses.sparse_categorical_crossentropy(y, z)

    model = classifier(X, lambda L, x: x)
    model.compile(loss=loss)
    scope = gradscope.Scope(model)
    got = scope.per_example(X, Y)
    assert not scope.slow and tracker.count.numpy() == 0
    oracle.assert_all_close(got, oracle.per_example(model, X, Y))


def test_writes_that_cannot_be_kept_apart_are_refused():
    def in_python(v, x):
        tf.py_function(lambda x: add(v, x), [tf.stop_gradient(x)], tf.int32)

    def remembering(v, x):
        table.insert(tf.constant([1], tf.int64), x[0, :1])

    model, variable = writing("keras", in_python)
    start = variable.numpy()
    with pytest.raises(gradscope.GradscopeError, match="py_function"):
        gradscope.aggregate(model, (X, Y), reduction="batch")
    np.testing.assert_array_equal(variable.numpy(), start)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    with pytest.raises(gradscope.GradscopeError, match="lookup table"):
        gradscope.per_example(writing("bare", remembering)[0], (X, Y))
    assert table.size() == 0


class Stepping(keras.Model):
    def __init__(self, loss_of):
        super().__init__()
        self.net = classifier(X, lambda L, x: x)
        self.slow = keras.models.clone_model(self.net)
        self.loss_of = loss_of

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.loss_of(y, self.net(x))
        self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
        for slow, fast in zip(self.slow.weights, self.net.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * fast)
        return {}


@pytest.mark.parametrize("where", ["keras 2", "step"])
def test_a_metric_for_a_loss_has_no_gradient_as_in_fit(where):
    library = tf_keras if where == "keras 2" else keras
    metric = library.metrics.SparseCategoricalCrossentropy()
    model = Stepping(metric) if where == "step" else classifier(X, lambda L, x: x, library)
    model.compile(loss=None if where == "step" else lambda y, z: metric(y, z))
    worst = gradscope.doctor(model, (X, Y)).records["findings"][0]
    assert (worst["severity"], worst["code"]) == ("error", "no-gradient")
    assert "assignment" in worst["message"] and "keras.losses" in worst["advice"]
    assert metric.count.numpy() == 0


def test_a_moving_average_of_the_weights_is_no_fault():
    model = Stepping(keras.losses.SparseCategoricalCrossentropy())
    model.compile()
    start = model.get_weights()
    findings = gradscope.doctor(model, (X, Y)).records["findings"]
    assert [f["severity"] for f in findings if "slow" in f["where"]] == ["note"]
    assert all(map(np.array_equal, model.get_weights(), start))
