"""A Scope in a training loop: inside graphs, and on a model that changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import gradscope
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids
from tests.engine.test_every_form import Own

X, Y = floats(6), classes()
METHODS = ["aggregate", "per_example", "norms", "intermediate", "input_gradients"]


@pytest.mark.long
@pytest.mark.parametrize("rows", [5, None])
def test_every_method_runs_inside_a_function(rows):
    x, weights = ids(4, 40), np.arange(1.0, 6)
    model = classifier(x, lambda L, x: chain(L.Embedding(40, 4), L.GRU(100), L.Dense(90))(x))
    scope = gradscope.Scope(model)
    specs = [tf.TensorSpec((rows, *a.shape[1:]), a.dtype) for a in (x, Y, weights)]

    @tf.function(input_signature=specs)
    def everything(x, y, weights):
        return [getattr(scope, method)(x, y, weights) for method in METHODS]

    everything(x, Y, weights)
    model.train_on_batch(x, Y)
    inside = everything(x, Y, weights)
    for method, got in zip(METHODS, inside, strict=True):
        want = getattr(gradscope.Scope(model), method)(x, Y, weights)
        oracle.assert_all_close({name: got[name] for name in want}, [*map(np.array, want.values())])
    want = oracle.per_example(model, x, Y, weights)
    oracle.assert_all_close({name: inside[1][name] for name in scope.per_example(x, Y)}, want)


@pytest.mark.filterwarnings("ignore:.*own train_step")
@pytest.mark.parametrize("xla", [False, True])
def test_a_train_step_can_clip_each_example(xla):
    class Clipping(keras.Sequential):
        def train_step(self, data):
            gradients, norms = scope.per_example(*data), scope.norms(*data)
            scale = 1 / tf.maximum(1.0, tf.norm(tf.stack(list(norms.values())), axis=0))
            clipped = [tf.tensordot(scale, g, 1) for g in gradients.values()]
            self.optimizer.apply(clipped, self.trainable_weights)
            return {}

    model = Clipping([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(1.0), "categorical_crossentropy", jit_compile=xla)
    scope, y, before = gradscope.Scope(model), np.eye(3)[Y], model.get_weights()
    rows = oracle.per_example(model, X, y)
    scale = 1 / np.maximum(1, np.sqrt(sum(oracle.norms(g) ** 2 for g in rows)))
    model.fit(X, y, batch_size=5, verbose=0)
    for old, new, gradient in zip(before, model.get_weights(), rows, strict=True):
        oracle.assert_close(old - new, np.tensordot(scale, gradient, 1))


def test_masks_differ_from_call_to_call_inside_a_function():
    model = classifier(X, lambda L, x: L.Dropout(0.5)(L.Dense(64)(x)))
    scope = gradscope.Scope(model, training=True)
    kept = tf.function(lambda x, y: scope.per_example(x, y)["head.kernel"] != 0)
    assert np.any(kept(X, Y) != kept(X, Y))


def test_rows_of_unknown_length_are_refused_inside_a_function():
    scope = gradscope.Scope(classifier(X, lambda _, x: x))
    with pytest.raises(gradscope.GradscopeError, match="Pad the rows"):
        tf.function(scope.norms).get_concrete_function(tf.TensorSpec((5, None)), tf.constant(Y))
    with pytest.raises(gradscope.GradscopeError, match="Pad the rows"):
        tf.function(scope.norms)(tf.RaggedTensor.from_tensor(X, [6, 5, 4, 3, 2]), Y)


def in_function(method, *arrays):
    return tf.function(lambda *given: [*method(*given).values()])(*arrays)


@pytest.mark.parametrize("shape", [(1, 2, 1, 3, 1), (1, 2, 1, 1, 1, 1, 1, 3)])
def test_a_kernels_limit_on_axes_is_met_inside_a_function(shape):
    def padded(x):
        mode = "REFLECT" if len(shape) == 5 else None
        x = tf.reshape(x, (-1, *shape[1:]))
        return tf.pad(x, [(0, n // 2) for n in shape], mode) if mode else x[:, ::-1, ..., ::2]

    model = classifier(X, lambda L, x: Own(padded)(L.Dense(6, "tanh")(x)))
    scope = gradscope.Scope(model)
    got = in_function(scope.per_example, X, Y)
    oracle.assert_all_close(dict(enumerate(got)), oracle.per_example(model, X, Y))
    assert set(scope.methods.values()) == {"loop"}


def test_a_shape_that_the_values_decide_is_refused_inside_a_function():
    x = np.array(["a b", "b a", "c c", "a b c a b", "c"], dtype=object)
    words, pool = layers.TextVectorization(vocabulary=[*"abc"]), layers.GlobalAveragePooling1D()
    scope = gradscope.Scope(classifier(x, lambda L, x: pool(L.Embedding(5, 3)(words(x)))))
    with pytest.raises(gradscope.GradscopeError, match="depends on a row's values"):
        in_function(scope.input_gradients, tf.constant(x), Y)


def test_ids_and_labels_are_checked_inside_a_function():
    x = ids(4).astype("float32")
    scope = gradscope.Scope(classifier(x, lambda L, x: L.Embedding(12, 2)(x)))
    norms = tf.function(scope.norms)
    for wrong in (x - 1, 1.0 * Y), (x + 0.5, 1.0 * Y), (x, Y / 2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="whole numbers from 0 to"):
            norms(*wrong)


def test_rows_in_a_variable_are_read_at_every_call():
    model, x = classifier(X, lambda _, x: x), tf.Variable(X)
    scope = gradscope.Scope(model)
    kernel = tf.function(lambda: scope.per_example(x, Y)["head.kernel"])
    kernel()
    x.assign(2 * X)
    oracle.assert_close(kernel(), oracle.per_example(model, 2 * X, Y)[0])


def load_other_statistics(model, tmp_path):
    statistics = model.get_layer("norm")
    own = statistics.get_weights()
    statistics.set_weights([value + 1 for value in own])
    model.save_weights(str(tmp_path / "other.weights.h5"))
    statistics.set_weights(own)
    model.load_weights(str(tmp_path / "other.weights.h5"))


CHANGES = {
    "load_weights": load_other_statistics,
    "adapt": lambda model, _: model.get_layer("norm").adapt(3 * X + 1),
    "compile": lambda model, _: model.compile(loss="mse"),
    "freeze": lambda model, _: setattr(model.get_layer("inner"), "trainable", False),
    "activation": lambda model, _: setattr(model.get_layer("inner"), "activation", tf.sin),
}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_scope_follows_the_model(change, library, tmp_path):
    norm = library.layers.Normalization(name="norm")
    norm.adapt(X)
    model = classifier(X, lambda L, x: L.Dense(4, "tanh", name="inner")(norm(x)), library)
    model.compile(loss="categorical_crossentropy")
    scope, y = gradscope.Scope(model), np.eye(3, dtype="float32")[Y]
    scope.per_example(X, y)
    CHANGES[change](model, tmp_path)
    oracle.assert_all_close(scope.per_example(X, y), oracle.per_example(model, X, y))


def test_a_scope_follows_a_new_vocabulary_and_lora():
    text = np.array(["a b", "b a", "c c", "a b c a b", "c"], dtype=object)
    words = layers.TextVectorization(max_tokens=5, output_sequence_length=3)
    words.adapt(["a a a b b c"])
    model = classifier(text, lambda L, x: L.Embedding(5, 3)(words(x)))
    scope = gradscope.Scope(model)
    for change in (
        lambda: None,
        lambda: words.adapt(["c c c a a b"]),
        lambda: model.get_layer("head").enable_lora(2),
    ):
        change()
        oracle.assert_all_close(scope.per_example(text, Y), oracle.per_example(model, text, Y))
        assert not scope.slow


def test_no_result_rests_on_the_weights_at_the_first_call():
    def body(L, x):
        sides = L.Dense(8, "tanh")(L.Concatenate(axis=0)([x, 2 * x]))
        return L.Multiply()(keras.ops.split(sides, 2, 0))

    model = classifier(X, body)
    head = model.get_layer("head").kernel
    trained, scope = head.numpy(), gradscope.Scope(model)
    head.assign(0 * trained)
    scope.norms(X, Y)
    head.assign(trained)
    want = oracle.per_example(model, X, Y)
    oracle.assert_all_close(scope.norms(X, Y), list(map(oracle.norms, want)))
