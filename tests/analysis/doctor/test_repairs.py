"""Each repair is judged by training the file that `fix` wrote, with plain Keras."""

import ast
import random

import keras
import numpy as np
import pytest
import tf_keras
from click.testing import CliRunner
from keras import initializers, layers, optimizers

import gradscope
from gradscope.cli import main
from tests.analysis.doctor.support import DIGITS, SPARSE, alarms, constant, findings, mlp, only

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4)).astype("float32")
CLASS, YES, BITS = X[:, :3].argmax(1), (X[:, :1] > 0).astype("float32"), (X[:, :3] > 0) * 1.0
AMOUNT = 2 * X[:, :1] - X[:, 1:2]
BCE, CCE = "binary_crossentropy", "categorical_crossentropy"
slow = pytest.mark.slow


def net(units, ending, loss, optimizer=None, lib=keras, hidden="tanh", top=(), **settings):
    lib.utils.set_random_seed(0)
    body = [lib.layers.Dense(16, hidden, name="a", **settings), lib.layers.Dense(units, ending)]
    model = lib.Sequential([lib.Input((4,)), *body, *top])
    model.compile(optimizer or lib.optimizers.Adam(0.01), loss)
    return model


def skill(model, x, y):
    """After 600 steps: accuracy, or R² for amounts."""
    model.steps_per_execution = 200
    model.fit(np.tile(x, (32, 1)), np.tile(y.T, 32).T, epochs=3, verbose=0)
    out = np.asarray(model(x))
    if y.dtype.kind == "i":
        return np.mean(out.argmax(1) == y)
    if set(np.unique(y)) == {0, 1}:
        return np.mean((out > 0.5) == y)
    return 1 - np.mean((out - y) ** 2) / y.var()


@keras.saving.register_keras_serializable()
def root_error(y, out):
    return keras.ops.sqrt(keras.ops.mean((y - out) ** 2, -1) + 1e-6)


def case(name, code, build, x, y, *marks):
    return pytest.param(code, build, x, y, id=name, marks=marks)


PENALTY = {"kernel_regularizer": keras.regularizers.L1(1.0)}
FAULTS = [
    case("sigmoid for amounts", "loss-mismatch", lambda: net(1, "sigmoid", "mse"), X, AMOUNT),
    case("one unit, three classes", "loss-mismatch", lambda: net(1, "sigmoid", BCE), X, CLASS),
    case("softmax for bits", "loss-mismatch", lambda: net(3, "softmax", CCE), X, BITS, slow),
    case("numbers for one-hot", "loss-mismatch", lambda: net(3, "softmax", CCE), X, CLASS),
    case("own loss", "loss-mismatch", lambda: net(1, "softmax", root_error), X, AMOUNT, slow),
    case("classes from 1", "loss-mismatch", lambda: net(3, "softmax", SPARSE), X, CLASS + 1, slow),
    case(
        "a Softmax layer on one unit",
        "loss-mismatch",
        lambda: net(1, None, BCE, top=[layers.Softmax()]),
        X,
        YES,
        slow,
    ),
    case("labels", "unscaled-labels", lambda: net(1, None, "mse", "sgd"), X, 1e5 * (AMOUNT + 9)),
    case("inputs", "unscaled-input", lambda: net(1, "sigmoid", BCE), X + 5e4, YES),
    case("penalty", "regularization", lambda: net(1, "sigmoid", BCE, "sgd", **PENALTY), X, YES),
    case("linear", "activation", lambda: net(1, None, "mse", hidden=None), X, X[:, :1] ** 2),
    case(
        "dead",
        "initialization",
        lambda: net(1, "sigmoid", BCE, hidden="relu", bias_initializer=constant(-20)),
        X,
        YES,
        slow,
    ),
    case("low", "learning-rate", lambda: net(1, None, "mse", optimizers.SGD(1e-8)), X, AMOUNT),
    case(
        "high", "learning-rate", lambda: net(1, None, "mse", optimizers.SGD(9.0)), X, AMOUNT, slow
    ),
]


@pytest.mark.parametrize(("code", "build", "x", "y"), FAULTS)
def test_the_cause_comes_first_and_the_fixed_model_learns(code, build, x, y, tmp_path):
    first = findings(build(), (x, y), budget=0.4, fix=tmp_path / "fixed.keras")[0]
    repair = first["repair"]
    assert (first["code"], first["cause"]) == (code, None) and first["severity"] != "note"
    before, after = repair["before"], repair["after"]
    assert after < before / 5 if repair["measure"] == "loss" else after > max(0.85, before)
    assert ast.parse(repair["code"]).body
    assert skill(keras.saving.load_model(tmp_path / "fixed.keras"), x, y) > 0.85


def test_keras_2_and_nothing_of_the_users_changes(tmp_path):
    model = net(1, "relu", "mse", lib=tf_keras)
    model.train_on_batch(X, AMOUNT)
    variables = [*model.variables, *model.optimizer.variables]
    before, states = [v.numpy() for v in variables], (random.getstate(), np.random.get_state())
    first = findings(model, (X, AMOUNT), budget=0.3, fix=tmp_path / "fixed.keras")[0]
    np.testing.assert_equal([v.numpy() for v in variables], before)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)
    assert model.layers[-1].activation is tf_keras.activations.relu
    assert first["repair"]["before"] < 0.6 and "cannot reach" in first["message"]
    fixed = tf_keras.models.load_model(tmp_path / "fixed.keras")
    fixed.fit(X, AMOUNT, epochs=30, verbose=0)
    assert fixed.evaluate(X, AMOUNT, verbose=0) < 0.1 * AMOUNT.var()


def test_the_figure_before_is_what_the_users_own_model_reaches():
    repair = findings(net(1, "relu", "mse"), (X[:128], AMOUNT[:128]), budget=0.2)[0]["repair"]
    best = 1 - np.mean(np.minimum(AMOUNT[:128], 0) ** 2) / AMOUNT[:128].var()
    assert (repair["measure"], repair["before"]) == ("R²", pytest.approx(best, abs=0.02))


def test_the_command_folds_symptoms_and_protects_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = net(1, "sigmoid", BCE, hidden="relu", bias_initializer=constant(-20))
    model.compile(optimizers.Adam(0.01), BCE, metrics=["accuracy"])
    model.save("model.keras")
    np.savez("data.npz", x=X, y=YES)

    def doctor(*more):
        return CliRunner().invoke(main, ["doctor", "model.keras", "data.npz", *more])

    shown = doctor("--fix", "fixed.keras", "--budget", "0.3").stdout
    assert "error: initialization in a" in shown and "bias_initializer='zeros'" in shown
    assert "It ends: dead-units in a" in shown and "Found 1 error" in shown
    with gradscope.open("model.doctor.h5") as result:
        assert only(result.records["findings"], "dead-units")["cause"] == "initialization"
    gradscope.report("model.doctor.h5", output="page.html")
    assert "symptoms that the repair ends" in (tmp_path / "page.html").read_text()
    assert "accuracy" in keras.saving.load_model("fixed.keras").evaluate(X, YES, return_dict=True)
    assert "fixed.keras exists" in doctor("--fix", "fixed.keras").stderr
    assert "never overwritten" in doctor("--fix", "model.keras", "--force").stderr
    assert "another ending" in doctor("--fix", "fixed.h5").stderr


def test_labels_that_need_new_numbers_give_a_repair_and_no_file(tmp_path):
    path = tmp_path / "fixed.keras"
    result = gradscope.doctor(net(3, "softmax", SPARSE), (X, CLASS / 255), fix=path, budget=0.2)
    repair = result.records["findings"][0]["repair"]
    assert "np.unique" in repair["code"] and repair["after"] > 0.9 and not path.exists()
    assert any("changes y" in note for note in result.notes)


def test_a_code_for_a_missing_label_is_no_class():
    y = np.where(np.arange(200)[:, None] % 10 == 0, -1, YES)
    (finding,) = findings(net(1, "sigmoid", BCE), (X, y), budget=1)
    assert finding["examples"] == list(range(0, 200, 10)) and "missing" in finding["advice"]


def test_two_outputs_get_one_compile_line_and_keep_their_names(tmp_path):
    keras.utils.set_random_seed(0)
    start = keras.Input((4,))
    hidden = layers.Dense(16, "tanh")(start)
    ends = [layers.Dense(3, "softmax", name=name)(hidden) for name in "pq"]
    model, y = keras.Model(start, ends), {"p": BITS, "q": 1 - BITS}
    model.compile(optimizers.Adam(0.01), [CCE, CCE], loss_weights=[1, 0.5])
    code = findings(model, (X, y), budget=0.2, fix=tmp_path / "f.keras")[0]["repair"]["code"]
    assert code.endswith(f"loss={[BCE, BCE]}, loss_weights=[1, 0.5])")
    assert keras.saving.load_model(tmp_path / "f.keras").evaluate(X, y, verbose=0)[0] < 2


def test_a_time_distributed_head_is_repaired_and_its_old_metrics_go(tmp_path):
    x = X.reshape(50, 4, 4)
    model = keras.Sequential([keras.Input((4, 4)), layers.TimeDistributed(layers.Dense(1, "tanh"))])
    model.compile(optimizers.Adam(0.03), "mse", metrics=["accuracy"])
    first = findings(model, (x, 5 * x[..., :1]), budget=0.2, fix=tmp_path / "f.keras")[0]
    assert "a tanh gives -1 to 1" in first["message"] and first["repair"]["after"] > 0.95
    fixed = keras.saving.load_model(tmp_path / "f.keras")
    assert list(fixed.evaluate(x, x[..., :1], verbose=0, return_dict=True)) == ["loss"]


def test_noise_is_off_where_a_normalised_model_is_scored():
    stack = [layers.GaussianNoise(1.0), layers.Dense(8), layers.BatchNormalization(momentum=0.8)]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1, "sigmoid")])
    model.compile(optimizers.Adam(0.02), BCE)
    model.fit(X[:128], YES[:128], epochs=15, verbose=0)
    right = np.mean((model(X[:128]) > 0.5) == YES[:128])
    note = gradscope.doctor(model, (X[:128], YES[:128])).notes[-1]
    assert note.startswith("A copy learns") and f"an accuracy of {right:.0%}" in note


def test_a_stray_label_is_a_fault_of_its_row():
    y = CLASS.copy()
    y[[7, 90]] = 3, -1
    (finding,) = findings(net(3, "softmax", SPARSE), (X, y), budget=1)
    assert (finding["examples"], finding["repair"]) == ([7, 90], None)


def test_a_subclassed_model_is_changed_only_from_outside(tmp_path):
    class Own(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.a, self.b = layers.Dense(16, "tanh"), layers.Dense(1, "sigmoid")

        def call(self, x):
            return self.b(self.a(x))

    keras.utils.set_random_seed(0)
    model = Own()
    model(X)
    model.compile(optimizers.Adam(0.01), "mse")
    first = findings(model, (X, AMOUNT), budget=0.2, fix=tmp_path / "fixed.keras")[0]
    assert "Rescaling" in first["repair"]["code"]
    fixed = keras.saving.load_model(tmp_path / "fixed.keras", custom_objects={"Own": Own})
    assert skill(fixed, X, AMOUNT) > 0.85


@slow
def test_the_part_of_a_multi_optimizer_that_is_at_fault_is_named():
    parts = optimizers.OptimizerMap(optimizers.Adam(0.01), {".*/a/.*|^a/.*": optimizers.Adam(90.0)})
    model = net(1, None, "mse", optimizers.MultiOptimizer(parts))
    finding = only(alarms(findings(model, (X, X[:, :1] ** 2), budget=0.5)), "learning-rate")
    assert "part 1 of" in finding["message"] and "part 2" not in finding["message"]


@slow
def test_a_model_wrecked_by_its_rate(tmp_path):
    model = mlp(optimizers.SGD(50.0))
    model.fit(*DIGITS, epochs=2, verbose=0)
    model.weights[0].assign(model.weights[0] * np.nan)
    model.save(tmp_path / "m.keras")
    finding = only(alarms(findings(tmp_path / "m.keras", DIGITS, budget=0.5)), "learning-rate")
    assert "50 is too high" in finding["message"]
    assert "newly initialised" in finding["repair"]["change"]


@slow
@pytest.mark.parametrize(
    ("start", "verdict"),
    [
        (lambda: initializers.RandomNormal(stddev=1), "too large"),
        (lambda: initializers.RandomNormal(stddev=0.001), "too small"),
        (lambda: initializers.Constant(0.01), "symmetric"),
    ],
)
def test_bad_initial_weights(start, verdict):
    found = findings(mlp(optimizers.SGD(0.05), start), DIGITS, budget=0.5)
    assert verdict in only(alarms(found), "initialization")["message"]
    assert "learning-rate" not in [finding["code"] for finding in alarms(found)]


def converged():
    model = mlp(optimizers.Adam(3e-3))
    model.fit(*DIGITS, epochs=30, verbose=0)
    model.compile(optimizers.Adam(), SPARSE)  # whose first steps raise a tiny loss manyfold
    return model, DIGITS


def normalised():
    start = initializers.RandomNormal(stddev=2.0)
    top = [layers.BatchNormalization(), layers.Dense(3, "softmax")]
    return net(8, None, SPARSE, hidden=None, top=top, kernel_initializer=start), (X, CLASS)


WARM_UP = optimizers.schedules.CosineDecay(0.0, 9, 0, "s", 0.1, 1e9)
HEALTHY = {
    "accumulating": lambda: (
        net(3, "softmax", SPARSE, optimizers.Adam(0.01, gradient_accumulation_steps=16)),
        (X, CLASS),
    ),
    "slow": lambda: (net(3, "softmax", SPARSE, optimizers.Adam(2e-5)), (X, CLASS)),
    "normalised": normalised,
    "warm-up": lambda: (net(3, "softmax", SPARSE, optimizers.SGD(WARM_UP)), (X, CLASS)),
    "noise": lambda: (net(3, "softmax", SPARSE, "sgd"), (X, RANDOM.permutation(CLASS))),
    "converged": converged,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    model, data = HEALTHY[name]()
    result = gradscope.doctor(model, data, budget=0.3)
    assert not alarms(result.records["findings"])
    assert not [note for note in result.notes if "No copy" in note]
    assert name != "noise" or not any(f["repair"] for f in result.records["findings"])


def test_it_says_what_it_did_not_do(tmp_path):
    model = net(3, "softmax", SPARSE)
    model.optimizer = None
    notes = gradscope.doctor(model, (X, CLASS), fix=tmp_path / "f.keras").notes
    assert any("not judged: the model has no optimiser" in note for note in notes)
    assert "f.keras was not written" in notes[-1] and not list(tmp_path.iterdir())
    stuck = net(1, None, "mse", optimizers.SGD(1e-9))
    assert (
        "untried: optimizer, learning-rate"
        in gradscope.doctor(stuck, (X, AMOUNT), budget=0.02).notes[-1]
    )
