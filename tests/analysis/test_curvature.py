"""Products, eigenvalues and influence scores against explicit matrices."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids, shaken

ROWS = 7
X, Y = floats(4, rows=ROWS), classes(rows=ROWS)
MODELS = {
    "dense": (X, lambda L, x: L.Dense(5, "tanh", kernel_regularizer="l2")(x)),
    "convolution": (
        floats(5, 5, 2, rows=ROWS),
        lambda L, x: chain(L.Conv2D(3, 2, activation="gelu"), L.MaxPooling2D())(x),
    ),
    "recurrent": (ids(4, 6, ROWS), lambda L, x: L.LSTM(2)(L.Embedding(6, 2, mask_zero=True)(x))),
    "attention": (
        floats(3, 4, rows=ROWS),
        lambda L, x: L.LayerNormalization()(L.MultiHeadAttention(2, 2)(x, x)),
    ),
}


def joined(arrays):
    return np.hstack([np.reshape(array, (len(array), -1)) for array in arrays]).astype(float)


def jacobians(model, x):
    """Of the head's logits: (N, 3, *each weight's shape), and the Hessians of the loss in them."""
    head, columns = model.get_layer("head"), []
    below = keras.Model(model.input, head.input)
    with tf.GradientTape(persistent=True) as tape:
        logits = below(x) @ head.kernel + head.bias
        each = [logit for row in tf.unstack(logits) for logit in tf.unstack(row)]
    for logit in each:
        found = tape.gradient(logit, model.trainable_weights, unconnected_gradients="zero")
        columns.append(list(map(oracle.dense, found)))
    p = tf.nn.softmax(logits).numpy().astype(float)
    stacked = [np.reshape(c, (len(x), 3, *c[0].shape)) for c in zip(*columns, strict=True)]
    return stacked, p[:, :, None] * (np.eye(3) - p[:, None])


def gauss_newton(model, x, weights=1.0):
    parts, curved = jacobians(model, x)
    whole = np.concatenate([part.reshape(len(x), 3, -1) for part in parts], 2)
    return np.einsum("n,nip,nij,njq->pq", weights * np.ones(len(x)), whole, curved, whole) / len(x)


def hessian_times(model, x, y, vector):
    weights = model.trainable_weights
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = model.compute_loss(x, y, model(x))
        slopes = map(tf.convert_to_tensor, inner.gradient(loss, weights))
        along = tf.reduce_sum(tf.concat([tf.reshape(g, [-1]) for g in slopes], 0) * vector)
    return np.concatenate([oracle.dense(g).ravel() for g in outer.gradient(along, weights)])


@pytest.mark.parametrize("name", MODELS)
def test_products(name):
    x, body = MODELS[name]
    scope = gradscope.Scope(model := classifier(x, body))
    vector = floats(rows=model.count_params())
    oracle.assert_close(scope.operator(x, Y) @ vector, hessian_times(model, x, Y, vector))
    weights = np.linspace(0, 2, ROWS)
    found = scope.operator(x, Y, weights, matrix="ggn") @ vector
    oracle.assert_close(found, gauss_newton(model, x, weights) @ vector)


@pytest.mark.parametrize(("units", "matrix"), [(3, "hessian"), (20, "ggn")])
def test_eigenvalues_and_traces(units, matrix, tmp_path):
    model = classifier(X, lambda L, x: L.Dense(units, "tanh", kernel_regularizer="l2")(x))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "sparse_categorical_crossentropy")
    basis = np.eye(model.count_params(), dtype="float32")
    explicit = np.array(
        gauss_newton(model, X)
        if matrix == "ggn"
        else [hessian_times(model, X, Y, v) for v in basis]
    )
    result = gradscope.curvature(model, (X, Y), matrix=matrix, top=3, batch_size=3)
    want = np.linalg.eigvalsh(explicit)[::-1]
    oracle.assert_close(result["curvature/eigenvalues"], want[:3], 1e-3)
    table = result.to_pandas()
    starts = np.cumsum([0] + [np.prod(weight.shape) for weight in model.weights[:-1]])
    miss = np.abs(table["trace"] - np.add.reduceat(explicit.diagonal(), starts))
    assert (miss <= 4 * table["standard_error"] + 1e-5).all()
    if matrix == "hessian":
        assert f"2/λ = {2 / want[0]:.3g}" in " ".join(repr(result).split())
        assert result.records["rate_limit"] == pytest.approx(3 / want[0], 1e-3)
    assert "2/λ" in gradscope.report(result, tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize(("loss", "bend"), [("mse", 1.0), ("binary_crossentropy", None)])
def test_the_gauss_newton_matrix_of_a_linear_model_is_its_hessian(loss, bend):
    stack = [keras.Input((4,)), layers.Dense(2, None if bend else "sigmoid")]
    model, y = shaken(keras.Sequential(stack)), np.eye(2, dtype="float32")[Y % 2]
    model.compile(loss=loss)
    explicit = np.array([hessian_times(model, X, y, v) for v in np.eye(10, dtype="float32")])
    oracle.assert_close(gradscope.Scope(model).operator(X, y, matrix="ggn") @ np.eye(10), explicit)
    found = gradscope.influence(model, (X, y), query=(X[:1], y[:1]), method="ekfac")
    assert found.records["inverse"]["damping"] == [pytest.approx(2 * np.trace(explicit) / 10, 1e-4)]


@tf.function
def own_crossentropy(y, p):
    return -tf.reduce_sum(y * tf.math.log(p), 1)


@pytest.mark.parametrize(
    ("loss", "activation", "units"),
    [
        (lambda y, z: tf.reduce_sum(tf.cumsum(y - z, 1) ** 4, 1), None, 3),
        (own_crossentropy, "softmax", 2),
        ("squared_hinge", None, 2),
    ],
)
def test_any_loss_that_curves_has_its_own_matrix(loss, activation, units):
    """The outputs are the biases here, so G is the Hessian, and EK-FAC takes its diagonal."""
    x, y = np.zeros((ROWS, 1), "float32"), np.eye(units, dtype="float32")[Y % units]
    model = shaken(keras.Sequential([keras.Input((1,)), layers.Dense(units, activation)]))
    model.compile(loss=loss)
    basis = np.eye(2 * units, dtype="float32")
    want = np.array([hessian_times(model, x, y, v) for v in basis])
    oracle.assert_close(gradscope.Scope(model).operator(x, y, matrix="ggn") @ basis, want)
    ranked = gradscope.rank(model, (x, y), method="ekfac", damping=0.01)
    slopes = joined(oracle.per_example(model, x, y))
    oracle.assert_close(ranked["self_influence"], slopes**2 @ (1 / (want.diagonal() + 0.01)) / ROWS)
    assert not any("Fisher" in text for text in ranked.warnings)


def test_a_loss_whose_gradient_belongs_to_no_function_is_refused():
    model = classifier(X, lambda L, x: x)
    model.compile(
        loss=lambda y, p: tf.reduce_sum(tf.stop_gradient(9 * p[:, :1]) * p[:, 1:] ** 2, 1)
    )
    with pytest.raises(GradscopeError, match="loss has stop_gradient"):
        gradscope.Scope(model).operator(X, Y, matrix="ggn")


def test_a_loss_that_is_straight_in_pieces_says_what_stands_in():
    model = classifier(X, lambda L, x: x)
    model.compile(loss=lambda y, p: tf.abs(p[:, 0] - 0.2) + tf.nn.relu(p[:, 1] - 0.3))
    with pytest.warns(UserWarning, match="empirical Fisher"):
        gradscope.Scope(model).operator(X, Y, matrix="ggn")
    gradients = joined(oracle.per_example(model, X, Y))
    result = gradscope.curvature(model, (X, Y), matrix="ggn", top=1)
    oracle.assert_close(result["eigenvalues"], np.linalg.eigvalsh(gradients @ gradients.T)[-1:] / 7)
    assert any("empirical Fisher" in text for text in result.warnings)


def test_an_operation_with_no_second_derivative_is_named():
    def pooled(L, x):
        pool = L.Lambda(
            lambda x: tf.nn.dilation2d(x, tf.zeros((2, 2, 2)), [1] * 4, "VALID", "NHWC", [1] * 4)
        )
        return pool(L.Conv2D(2, 1)(x))

    x = floats(3, 3, 2, rows=ROWS)
    model = classifier(x, pooled)
    with pytest.raises(GradscopeError, match="Dilation2DBackprop"):
        gradscope.curvature(model, (x, Y))
    found = gradscope.curvature(model, (x, Y), weights="head", top=1)["eigenvalues"]
    oracle.assert_close(found, np.linalg.eigvalsh(gauss_newton(model, x)[6:, 6:])[-1:])


@pytest.mark.parametrize("units", [2, 9], ids=["factorised", "iterated"])
def test_cg_solves_the_damped_matrix(units):
    model = classifier(X, lambda L, x: L.Dense(units, "tanh")(x))
    gradients, matrix = joined(oracle.per_example(model, X, Y)), gauss_newton(model, X)
    want = gradients @ np.linalg.solve(matrix + 0.05 * np.eye(len(matrix)), gradients.T) / ROWS
    options = {"method": "cg", "damping": 0.05, "batch_size": 3}
    found = gradscope.influence(model, (X, Y), query=(X[:1], Y[:1]), **options)
    oracle.assert_close(found["scores"], want[:1], 1e-3)
    oracle.assert_close(gradscope.rank(model, (X, Y), **options)["self_influence"], want.diagonal())


@pytest.mark.parametrize(
    ("method", "width", "sums"), [("cg", 3, True), ("cg", 60, False), ("ekfac", 3, False)]
)
def test_influence_in_ridge_regression_is_what_refitting_gives(method, width, sums):
    x, y = floats(width, rows=401).astype(float), floats(1, rows=401, seed=1)
    (query, x), (wanted, y) = np.split(x, [1]), np.split(y, [1])

    def fitted(rows):
        return np.linalg.solve(x[rows].T @ x[rows] + 800 * np.eye(width), x[rows].T @ y[rows])

    best, others = fitted(slice(None)), [fitted(np.arange(400) != row) for row in range(400)]
    dense = layers.Dense(
        1, use_bias=False, kernel_regularizer=keras.regularizers.L2(800.0 if sums else 2.0)
    )
    model = keras.Sequential([keras.Input((width,)), dense])
    model.compile(loss=keras.losses.MeanSquaredError("sum") if sums else "mse")
    model.set_weights([best])
    options = {"method": method, "damping": 1e-6}
    result = gradscope.influence(model, (x, y), query=(query, wanted), **options)
    rises = (query @ np.hstack(others) - wanted) ** 2 - (query @ best - wanted) ** 2
    oracle.assert_close(result["scores"], rises, 0.08)
    assert "predicted" not in repr(result)
    if width == 3:
        rises = (np.sum(x * np.hstack(others).T, 1, keepdims=True) - y) ** 2 - (x @ best - y) ** 2
        ranked = gradscope.rank(model, (x, y), **options)
        oracle.assert_close(ranked["self_influence"], rises[:, 0], 0.02)


def explicit_ekfac(model, x, damping):
    """For layers of one position, whose inputs a and logit Jacobians give the two covariances."""
    (parts, curved), gradients = jacobians(model, x), oracle.per_example(model, x, Y)
    scores, matrix = 0, gauss_newton(model, x)
    starts = np.cumsum([0] + [np.prod(weight.shape) for weight in model.weights])
    for number, layer in enumerate(layer for layer in model.layers if layer.weights):
        a, g = np.asarray(keras.Model(model.input, layer.input)(x), float), parts[2 * number + 1]
        covariances = a.T @ a, np.einsum("nip,nij,njq->pq", g, curved, g)
        kronecker = np.kron(*(np.linalg.eigh(covariance)[1] for covariance in covariances))
        for at, basis in enumerate([kronecker, np.eye(g.shape[2])], 2 * number):
            block = slice(starts[at], starts[at + 1])
            diagonal = (basis.T @ matrix[block, block] @ basis).diagonal()
            turned = joined([gradients[at]]) @ basis
            scores = scores + turned / (diagonal + damping) @ turned.T / len(x)
    return scores


def test_ekfac_is_its_explicit_construction_summed_over_checkpoints(tmp_path):
    model = classifier(X, lambda L, x: L.Dense(3, "tanh", name="dense")(L.Activation("linear")(x)))
    wants = []
    for number in range(2):
        shaken(model).save_weights(tmp_path / f"{number}.weights.h5")
        wants.append(explicit_ekfac(model, X, 0.02))
    options = {"method": "ekfac", "damping": 0.02}
    found = gradscope.influence(model, (X, Y), query=(X[:2], Y[:2]), batch_size=3, **options)
    oracle.assert_close(found["scores"], wants[1][:2], 1e-3)
    assert found.records["inverse"]["diagonal"] == ["dense.bias", "head.bias"]
    ranked = gradscope.rank(model, (X, Y), checkpoints=f"{tmp_path}/*.h5", **options)
    oracle.assert_close(ranked["self_influence"], sum(wants).diagonal(), 1e-3)


@pytest.mark.parametrize("name", ["convolution", "recurrent", "attention"])
@pytest.mark.slow
def test_ekfac_of_shared_weights_keeps_the_trace_and_tends_to_the_dot_product(name):
    x, body = MODELS[name]
    model = classifier(x, body)
    matrix, gradients = gauss_newton(model, x), joined(oracle.per_example(model, x, Y))
    found = gradscope.influence(model, (x, Y), query=(x, Y), method="ekfac")
    record = found.records["inverse"]
    assert record["damping"] == [pytest.approx(2 * np.trace(matrix) / len(matrix), 1e-3)]
    assert not [weight for weight in record["diagonal"] if weight.endswith(("kernel", "ings"))]
    ranked = gradscope.rank(model, (x, Y), method="ekfac")["self_influence"]
    oracle.assert_close(ranked, found["scores"].diagonal(), 1e-3)
    heavy = gradscope.influence(model, (x, Y), query=(x, Y), method="ekfac", damping=1e6)["scores"]
    oracle.assert_close(1e6 * ROWS * heavy, gradients @ gradients.T, 1e-3)


def test_a_confident_query_keeps_its_direction():
    model = classifier(X, lambda L, x: x)
    model.get_layer("head").bias.assign([19.0, 0, 1])
    logits = X.astype(float) @ model.weights[0].numpy() + model.weights[1].numpy()
    errors = tf.nn.softmax(logits).numpy() - np.eye(3)[Y]
    options = {"method": "ekfac", "damping": 1.0, "weights": "head.bias"}
    found = gradscope.influence(model, (X, Y), query=(X[:1], Y[:1]), **options)
    oracle.assert_close(ROWS * found["scores"], errors[:1] @ errors.T, 1e-3)
