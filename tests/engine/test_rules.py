"""Each rule against batches of one. A new layer costs one row."""

import keras
import pytest
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

import gradscope
from gradscope.base import device
from gradscope.engine.factors import convolution
from tests import oracle
from tests.building import chain, classes, classifier, floats, ids

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

VECTOR, SEQUENCE, IMAGE, VOLUME = floats(6), floats(7, 4), floats(7, 6, 4), floats(4, 5, 4, 2)
IDS = ids(6)


def embedded(L, x):
    return L.Embedding(12, 4, mask_zero=True)(x)


def twice(layer):
    return chain(layer, layer)


def with_state(L, x):
    _, *state = L.LSTM(3, return_state=True)(embedded(L, x))
    return L.LSTM(3, return_sequences=True)(embedded(L, x), initial_state=state)


CASES = {
    "dense": (VECTOR, lambda L, x: L.Dense(5, "relu")(x)),
    "dense, no bias, over positions": (IMAGE, lambda L, x: L.Dense(3, use_bias=False)(x)),
    "dense, wide, over positions": (floats(2, 12), lambda L, x: L.Dense(12, "tanh")(x)),
    "dense, shared": (VECTOR, lambda L, x: twice(L.Dense(6, "tanh"))(x)),
    "dense, time distributed": (SEQUENCE, lambda L, x: L.TimeDistributed(L.Dense(3))(x)),
    "einsum": (SEQUENCE, lambda L, x: L.EinsumDense("abc,cde->abde", (7, 2, 3), "tanh", "de")(x)),
    "einsum, ellipsis": (IMAGE, lambda L, x: L.EinsumDense("...c,cd->...d", 3, bias_axes="d")(x)),
    "einsum, transposed": (
        SEQUENCE,
        lambda L, x: L.EinsumDense("abc,dc->abd", (7, 3), None, "b")(x),
    ),
    "einsum, by position": (SEQUENCE, lambda L, x: L.EinsumDense("abc,bcd->abd", (7, 3))(x)),
    "attention": (SEQUENCE, lambda L, x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)),
    "attention, masked": (IDS, lambda L, x: L.MultiHeadAttention(2, 3)(*[embedded(L, x)] * 2)),
    "conv1d, causal": (SEQUENCE, lambda L, x: L.Conv1D(3, 3, padding="causal", dilation_rate=2)(x)),
    "conv1d, strided": (SEQUENCE, lambda L, x: L.Conv1D(3, 2, 3, "same", activation="relu")(x)),
    "conv2d": (IMAGE, lambda L, x: L.Conv2D(3, (3, 2), activation="relu")(x)),
    "conv2d, one channel": (floats(9, 8, 1), lambda L, x: L.Conv2D(3, (3, 2), padding="same")(x)),
    "conv2d, one channel, over time": (
        floats(2, 7, 6, 1),
        lambda L, x: L.TimeDistributed(L.Conv2D(3, (2, 3), (2, 1), "same"))(x),
    ),
    "conv2d, thin, dilated": (
        floats(9, 8, 1),
        lambda L, x: L.Conv2D(2, 2, dilation_rate=2)(x),
    ),
    "conv1d, one channel": (floats(9, 1), lambda L, x: L.Conv1D(3, 3, 2)(x)),
    "conv2d, pointwise": (IMAGE, lambda L, x: L.Conv2D(3, 1, use_bias=False)(x)),
    "conv2d, strided": (IMAGE, lambda L, x: L.Conv2D(3, (2, 3), (2, 2), "same")(x)),
    "conv2d, strided and valid": (IMAGE, lambda L, x: L.Conv2D(3, 2, 3)(x)),
    "conv2d, dilated": (
        IMAGE,
        lambda L, x: L.Conv2D(3, 2, padding="same", dilation_rate=(2, 3))(x),
    ),
    "conv2d, groups": (IMAGE, lambda L, x: L.Conv2D(6, 3, groups=2)(x)),
    "conv2d, few positions": (floats(4, 4, 8), lambda L, x: L.Conv2D(16, 3)(x)),
    "conv3d": (VOLUME, lambda L, x: L.Conv3D(3, 2, (1, 2, 1), "same")(x)),
    "depthwise1d": (SEQUENCE, lambda L, x: L.DepthwiseConv1D(3, 2, "same", depth_multiplier=2)(x)),
    "depthwise2d": (IMAGE, lambda L, x: L.DepthwiseConv2D(3, 2, "same", activation="tanh")(x)),
    "depthwise2d, dilated": (IMAGE, lambda L, x: L.DepthwiseConv2D(2, dilation_rate=2)(x)),
    "separable1d": (SEQUENCE, lambda L, x: L.SeparableConv1D(3, 3, padding="same")(x)),
    "separable2d": (IMAGE, lambda L, x: L.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2)(x)),
    "embedding": (IDS, lambda L, x: L.Embedding(12, 4)(x)),
    "embedding, float ids": (IDS.astype("float32"), lambda L, x: L.Embedding(12, 4)(x)),
    "embedding, shared": (IDS, lambda L, x: (e := L.Embedding(40, 4))(x) * e(x[:, ::-1])),
    "batch norm": (IMAGE, lambda L, x: L.BatchNormalization()(x)),
    "batch norm, axis 1": (SEQUENCE, lambda L, x: L.BatchNormalization(1, center=False)(x)),
    "batch norm, vector": (VECTOR, lambda L, x: L.BatchNormalization(scale=False)(x)),
    "layer norm": (SEQUENCE, lambda L, x: L.LayerNormalization()(x)),
    "layer norm, two axes": (IMAGE, lambda L, x: L.LayerNormalization([1, 3])(x)),
    "group norm": (IMAGE, lambda L, x: L.GroupNormalization(2)(x)),
    "simple rnn": (IDS, lambda L, x: L.SimpleRNN(3, return_sequences=True)(embedded(L, x))),
    "lstm": (SEQUENCE, lambda L, x: L.LSTM(3)(x)),
    "lstm, masked": (IDS, lambda L, x: L.LSTM(3, go_backwards=True)(embedded(L, x))),
    "lstm, unusual": (SEQUENCE, lambda L, x: L.LSTM(3, "relu", use_bias=False, unroll=True)(x)),
    "lstm, idle dropout": (SEQUENCE, lambda L, x: L.LSTM(3, dropout=0.5, recurrent_dropout=0.5)(x)),
    "lstm, given a state": (IDS, with_state),
    "lstm, shared": (SEQUENCE, lambda L, x: twice(L.LSTM(4, return_sequences=True))(x)),
    "gru": (IDS, lambda L, x: L.GRU(3, return_sequences=True)(embedded(L, x))),
    "gru, reset before": (IDS, lambda L, x: L.GRU(3, reset_after=False)(embedded(L, x))),
    "bidirectional stack": (
        IDS,
        lambda L, x: chain(
            L.Bidirectional(L.LSTM(3, return_sequences=True)), L.Bidirectional(L.GRU(2), "sum")
        )(embedded(L, x)),
    ),
}
KERAS3_ONLY = {
    "rms norm": (SEQUENCE, lambda L, x: L.RMSNormalization()(x)),
    "conv2d, channels first": (IMAGE, lambda L, x: L.Conv2D(3, 2, data_format="channels_first")(x)),
    "grouped-query attention": (SEQUENCE, lambda L, x: L.GroupQueryAttention(2, 4, 2)(x, x)),
}
ALSO_IN_KERAS2 = [
    "dense, time distributed",
    "attention",
    "conv1d, causal",
    "depthwise2d",
    "separable1d",
    "batch norm",
    "layer norm",
    "lstm, given a state",
    "bidirectional stack",
]


def check(model, x, stores):
    y = classes(rows=len(x))
    want = oracle.per_example(model, x, y)
    for store in stores:
        result = gradscope.per_example(model, (x, y), store=store)
        if store != "norms":
            oracle.assert_all_close(result, want)
        norms = {name: result[f"norms/{name}"] for name in result}
        oracle.assert_all_close(norms, [oracle.norms(gradient) for gradient in want])
        methods = {t["name"]: t["method"] for t in result.tensors if t["group"] == "norms"}
        assert all(method.startswith("rule: ") for method in methods.values()), methods


@pytest.mark.parametrize("case", [*CASES, *KERAS3_ONLY])
def test_the_rule_runs_and_matches_batches_of_one(case):
    x, body = (CASES | KERAS3_ONLY)[case]
    check(classifier(x, body), x, ["compact"])


@pytest.mark.parametrize("case", [name for name in CASES | KERAS3_ONLY if name.startswith("conv")])
@pytest.mark.slow
def test_compiled_convolutions_match_batches_of_one(case, monkeypatch):
    monkeypatch.setattr(convolution, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(convolution, "_FEW_CHANNELS", 8)
    monkeypatch.setattr(device, "has_onednn", lambda: False)
    x, body = (CASES | KERAS3_ONLY)[case]
    check(classifier(x, body), x, ["full"])


@pytest.mark.parametrize("case", ALSO_IN_KERAS2)
def test_rules_serve_keras_2(case):
    x, body = CASES[case]
    check(classifier(x, body, tf_keras), x, ["full"])


L = keras.layers
SEQUENCE_LAYERS = st.sampled_from(
    [
        lambda n: L.Dense(2 * n, "tanh"),
        lambda n: L.EinsumDense("...c,cd->...d", 2 * n, bias_axes="d"),
        lambda n: L.Conv1D(2 * n, n, n, "same"),
        lambda n: L.Conv1D(4, n, padding="causal", dilation_rate=2),
        lambda n: L.DepthwiseConv1D(n, padding="same", depth_multiplier=n),
        lambda n: L.SeparableConv1D(2 * n, 2, padding="same"),
        lambda n: L.BatchNormalization(),
        lambda n: L.LayerNormalization(epsilon=0.1),
        lambda n: L.GroupNormalization(2, epsilon=0.1),
        lambda n: L.RMSNormalization(epsilon=0.1),
        lambda n: L.SimpleRNN(2 * n, return_sequences=True),
        lambda n: L.GRU(2 * n, return_sequences=True, reset_after=n > 1),
        lambda n: L.Bidirectional(L.LSTM(n, return_sequences=True)),
        lambda n: lambda x: L.MultiHeadAttention(n, 2)(x, x),
    ]
)


@settings(max_examples=4)
@given(st.lists(st.tuples(SEQUENCE_LAYERS, st.integers(1, 3)), min_size=2, max_size=4))
@pytest.mark.slow
def test_random_models_match_in_every_store(recipe):
    def body(_, x):
        return chain(L.Embedding(12, 4), *(make(size) for make, size in recipe))(x)

    check(classifier(IDS, body), IDS, ["full", "compact", "norms"])
