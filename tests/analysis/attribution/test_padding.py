"""Padding gets no attribution and changes none, whoever makes the mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

import gradscope
from tests import oracle
from tests.building import chain, floats, shaken

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

STEPS = floats(3, 2, rows=2)
WORDS = np.array([[3, 5, 2], [7, 1, 4]], "int32")
ONES = np.ones((2, 3), "float32")


def padded(x, value=0, before=0, after=2):
    return np.pad(x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)], constant_values=value)


def stack(library, *parts, shape=(None, 2), dtype="float32"):
    library.utils.set_random_seed(0)
    return shaken(library.Sequential([library.Input(shape, dtype=dtype), *parts]))


def pooled(library, *first, **options):
    L = library.layers
    top = L.Dense(3, "tanh"), L.GlobalAveragePooling1D(), L.Dense(1, "tanh")
    return stack(library, *first, *top, **options)


class Own(keras.Model):
    """`pool(inputs, model)` gives one vector a row."""

    def __init__(self, pool):
        super().__init__()
        self.pool, self.table = pool, layers.Embedding(9, 2)
        self.step, self.head = layers.Dense(3, "tanh"), layers.Dense(1, "tanh")
        self.table.build(), self.step.build((None, 2)), self.head.build((None, 3))

    def call(self, inputs):
        return self.head(self.pool(inputs, self))


def mean_where(h, real):
    real = tf.cast(real, h.dtype)[..., None]
    return tf.reduce_sum(h * real, 1) / tf.reduce_sum(real, 1)


def two_inputs():
    ids, extra = keras.Input((None,), dtype="int32", name="a"), keras.Input((None, 2), name="b")
    joined = ops.concatenate([layers.Embedding(9, 2)(ids), extra], -1)
    mean = layers.GlobalAveragePooling1D()(layers.Dense(3, "tanh")(joined), mask=ids != 0)
    return shaken(keras.Model([ids, extra], layers.Dense(1)(mean)))


# A model, its rows without padding, and the same rows with it.
CASES = {
    "recurrent": lambda: (
        stack(keras, layers.Masking(-9.0), layers.GRU(3), layers.Dense(1)),
        [STEPS],
        [padded(STEPS, -9)],
    ),
    "keras 2": lambda: (
        pooled(tf_keras, tf_keras.layers.Masking(-1.0)),
        [STEPS],
        [padded(STEPS, -1)],
    ),
    "deeper and nested": lambda: (
        pooled(keras, layers.Rescaling(2.0, 4.0), stack(keras, layers.Masking())),
        [STEPS],
        [padded(STEPS, -2)],
    ),
    "by hand": lambda: (
        Own(lambda x, m: mean_where(m.step(x), tf.reduce_any(x != 5, -1))),
        [STEPS],
        [padded(STEPS, 5)],
    ),
    "mask_zero": lambda: (
        pooled(keras, layers.Embedding(9, 2, mask_zero=True), shape=(None,), dtype="int32"),
        [WORDS],
        [padded(WORDS)],
    ),
    "a mask input": lambda: (
        Own(lambda x, m: mean_where(m.step(m.table(x[0])), x[1])),
        [WORDS, ONES],
        [padded(WORDS, 8), padded(ONES)],
    ),
    "lengths": lambda: (
        Own(lambda x, m: mean_where(m.step(x[0]), tf.sequence_mask(x[1], x[0].shape[1]))),
        [STEPS, np.int32([3, 3])],
        [padded(STEPS, 50), np.int32([3, 3])],
    ),
    "another input's mask": lambda: (
        two_inputs(),
        [WORDS, STEPS],
        [padded(WORDS), padded(STEPS, 50)],
    ),
}


SMOOTHGRAD = {"of": "output", "method": "smoothgrad", "steps": 1, "noise": 0.2, "seed": 0}


def noisy_gradients(model, inputs, row):
    """By a tape, for one row without padding. Its distinct ids are moved in the table."""
    random, x, moved = np.random.default_rng([0, row]), [], []
    table = next((w for w in model.weights if "embeddings" in w.name), None)

    def noisy(values):
        return np.float32(values + 0.2 * np.ptp(values) * random.standard_normal(values.shape))

    for given in inputs:
        x.append(tf.constant(noisy(given[[row]]) if given.ndim == 3 else given[[row]]))
        if given is WORDS:
            vectors = table.numpy()
            vectors[WORDS[row]] = noisy(vectors[WORDS[row]])
            table.assign(vectors)
        if given is WORDS or given.ndim == 3:
            moved.append(table.value if given is WORDS else x[-1])
    with tf.GradientTape() as tape:
        tape.watch(moved)
        value = model(x if x[1:] else x[0])
    found = tape.gradient(value, moved)
    return [g.values if isinstance(g, tf.IndexedSlices) else g[0] for g in found]


@pytest.mark.parametrize("case", CASES)
def test_padding_changes_nothing(case):
    model, bare, long = CASES[case]()
    result = gradscope.input_gradients(model, (long if long[1:] else long[0],), **SMOOTHGRAD)
    scored = [values for values in result.values() if values.any()]
    for row in range(2):
        for got, want in zip(scored, noisy_gradients(model, bare, row), strict=True):
            oracle.assert_close(got[[row]], padded(want[None]))
    assert not result.warnings


def test_the_mean_is_of_real_steps():
    model, x = pooled(keras, layers.Masking(-9.0)), padded(STEPS, -9)
    x[1, 2] = -9
    mean = np.concatenate([STEPS[:, :2].mean(0), STEPS[0, 2:]])[None]
    result = gradscope.input_gradients(model, x, of="output", method="integrated", baseline="mean")
    oracle.assert_close(
        result["examples/baseline_loss"], np.ravel([model(mean), model(mean[:, :2])])
    )


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_a_real_step_stays_real_on_the_mask_value(library):
    """Every step is zeros at the baseline, and the second row's first step is again halfway."""
    model = pooled(library, library.layers.Masking())
    unmasked = chain(*model.layers[1:])
    baseline = np.zeros((5, 2), "float32")
    baseline[0] = -STEPS[1, 0]
    x = padded(STEPS)
    result = gradscope.input_gradients(
        model, x, of="output", method="integrated", baseline=baseline
    )
    start = baseline[None, :3]
    points = [start + (k + 0.5) / 50 * (STEPS - start) for k in range(50)]
    points = tf.constant(np.concatenate(points))
    with tf.GradientTape() as tape:
        tape.watch(points)
        values = unmasked(points)
    slopes = tape.gradient(values, points).numpy().reshape(50, *STEPS.shape).mean(0)
    oracle.assert_close(result["input"], padded(slopes * (STEPS - start)), 5e-3)
    oracle.assert_close(result["examples/baseline_loss"], np.ravel(unmasked(start))[[0, 0]])


def test_steps_that_change_places_before_their_mask():
    model = pooled(keras, layers.Permute((2, 1)), layers.Masking(-9.0), shape=(2, None))
    x = [rows.transpose(0, 2, 1) for rows in (STEPS, padded(STEPS, -9))]
    result = gradscope.input_gradients(model, x[1], **SMOOTHGRAD)
    (want,) = noisy_gradients(model, x[:1], 0)
    oracle.assert_close(result["input"][0], np.pad(want, [(0, 0), (0, 2)]))


def tagger(library, *middle, classes=3):
    L = library.layers
    parts = L.Embedding(9, 3, mask_zero=True), *middle, L.Dense(classes, "softmax", name="tags")
    return stack(library, *parts, shape=(None,), dtype="int32")


def through(parts, x):
    for layer in parts:
        x = layer(x)
    return x


def logits(model, hidden):
    return tf.matmul(hidden, model.layers[-1].kernel) + model.layers[-1].bias


TAGGERS = {
    "recurrent": lambda: tagger(keras, layers.GRU(3, return_sequences=True, name="middle")),
    "convolution": lambda: tagger(keras, layers.Conv1D(3, 2, padding="causal", name="middle")),
    "keras 2": lambda: tagger(tf_keras, tf_keras.layers.Lambda(tf.sin, name="middle")),
}


@pytest.mark.parametrize(
    ("case", "of"),
    [
        ("recurrent", "class:predicted"),
        ("convolution", "layer:middle"),
        ("convolution", "class:1"),
        ("keras 2", "class:true"),
    ],
)
def test_masked_positions_never_count(case, of):
    model, labels = TAGGERS[case](), WORDS % 3
    found = gradscope.Scope(model, of=of).per_example(padded(WORDS), padded(labels))
    with tf.GradientTape() as tape:
        hidden = through(model.layers[:-1], WORDS[:1])
        scores = logits(model, hidden)
        classes = {"class:predicted": np.argmax(scores, -1), "class:1": [[1] * 3]}.get(
            of, labels[:1]
        )
        value = hidden if of == "layer:middle" else tf.gather(scores, classes, batch_dims=2)
    wanted = tape.gradient(value, model.trainable_weights)
    for got, want in zip(found.values(), [g for g in wanted if g is not None], strict=True):
        oracle.assert_close(got[0], oracle.dense(want))


def test_a_length_that_equals_the_number_of_classes_masks_no_class():
    model = tagger(keras, layers.GlobalMaxPooling1D(), classes=5)
    x = padded(WORDS)
    model.get_layer("tags").bias.assign([0, 0, 0, 0, 9])
    result = gradscope.input_gradients(model, x, of="class:predicted")
    assert result["examples/class"].tolist() == [4, 4]


def test_the_predicted_position_is_a_real_one():
    table, score = layers.Embedding(9, 1, mask_zero=True), layers.Softmax()
    model = stack(keras, table, layers.Flatten(), score, shape=(5,), dtype="int32")
    table.embeddings.assign(-np.arange(9.0)[:, None])
    result = gradscope.input_gradients(model, padded(WORDS), of="class:predicted")
    assert result["examples/class"].tolist() == [2, 1]


def test_ragged_rows_get_what_they_get_alone():
    model, rows = tagger(keras, layers.Dense(3, "tanh")), [[3, 5], [7, 1, 4], [2]]
    options = {"of": "class:predicted", "method": "integrated", "baseline": 6, "steps": 1}
    result = gradscope.input_gradients(model, (tf.ragged.constant(rows),), **options)
    table = model.layers[0].embeddings.numpy()
    for row, ids in enumerate(rows):
        classes, span = np.argmax(model(np.int32([ids])), -1), table[ids] - table[6]
        middle = tf.constant(table[6] + span[None] / 2)
        with tf.GradientTape() as tape:
            tape.watch(middle)
            value = tf.gather(logits(model, model.layers[1](middle)), classes, batch_dims=2)
        want, rest = tape.gradient(value, middle) * span, 3 - len(ids)
        oracle.assert_close(result["input"][[row]], padded(want, after=rest))
        assert result["examples/class"][row].tolist() == [*classes[0], *[-1] * rest]


def test_gradcam_leaves_the_padding_out():
    convolution = layers.Conv1D(3, 2, padding="causal", activation="sigmoid", name="maps")
    model = tagger(keras, convolution, classes=2)
    convolution.bias.assign([2, 2, 2])
    model.get_layer("tags").kernel.assign(np.abs(model.get_layer("tags").kernel))
    long = gradscope.intermediate(model, padded(WORDS), gradcam=True, layer="*")
    maps, kernel = through(model.layers[:-1], WORDS), model.layers[-1].kernel.numpy()
    heat = np.einsum("ntc,nsc->nt", maps, kernel.T[np.argmax(logits(model, maps), -1)])
    oracle.assert_close(long["gradcam/maps"], padded(heat / heat.max(1, keepdims=True)))
    assert not long["gradcam/tags"][:, 3:].any()


@pytest.mark.long
def test_an_exported_model_keeps_its_mask(tmp_path):
    model = stack(keras, layers.Masking(), layers.SimpleRNN(2), shape=(5, 2))
    model.export(tmp_path / "served", verbose=False)
    (served,) = gradscope.input_gradients(tmp_path / "served", padded(STEPS), **SMOOTHGRAD).values()
    (want,) = noisy_gradients(keras.Sequential(model.layers), [STEPS], 0)
    oracle.assert_close(served[:1], padded(want[None]))


def test_a_mask_inside_an_inner_graph_is_refused():
    inner = tf.function(lambda x: mean_where(x, tf.reduce_any(x != 0, -1)))
    model = stack(keras, layers.Lambda(lambda x: inner(x), output_shape=(2,)))
    with pytest.raises(gradscope.GradscopeError, match="cannot be held fixed"):
        gradscope.input_gradients(model, padded(STEPS), of="output", method="smoothgrad")


def test_the_mask_of_one_sequence_does_not_freeze_another():
    """The maximum of `b` lies, by chance, where `a` is real."""
    a, b = keras.Input((3, 1), name="a"), keras.Input((3, 1), name="b")
    mean = layers.GlobalAveragePooling1D()(layers.Masking()(a))
    model = keras.Model([a, b], mean + layers.GlobalMaxPooling1D()(b))
    x = [np.float32([[[1], [1], [0]]]), np.float32([[[4], [2], [0]]])]
    baseline = {"b": np.float32([[0], [0], [4]])}
    result = gradscope.input_gradients(
        model, (x,), of="output", method="integrated", baseline=baseline, steps=2
    )
    oracle.assert_close(result["input/b"], np.float32([[[2], [0], [-2]]]))


def test_flags_that_silence_the_whole_network_are_no_mask():
    x, flags = keras.Input((2,), name="x"), keras.Input((2,), name="flags")
    model = keras.Model([x, flags], ops.relu(ops.sum(x - 9 * flags, 1, keepdims=True)))
    rows = [np.float32([[1, 2], [3, 4]]), np.float32([[0, 0], [0, 1]])]
    result = gradscope.input_gradients(
        model, (rows,), of="output", method="smoothgrad", noise=0, steps=1
    )
    oracle.assert_close(result["input/flags"], np.float32([[-9, -9], [0, 0]]))


def test_a_missing_value_that_the_model_fills_in_spoils_only_its_row():
    model = stack(keras, layers.Lambda(lambda x: ops.nan_to_num(x) ** 2), shape=(2,))
    x = np.float32([[1, 2], [np.nan, 3]])
    result = gradscope.input_gradients(model, x, of="output", method="integrated")
    oracle.assert_close(result["input"][0], x[0] ** 2)
    assert any("(rows 1)" in warning for warning in result.warnings)
