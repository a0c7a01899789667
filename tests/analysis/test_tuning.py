"""Clipping, the noise scale, percentiles and `compare`, against batches of one."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import gradscope
from gradscope import GradscopeError
from tests import oracle
from tests.analysis.test_curvature import MODELS, ROWS, X, Y, joined
from tests.building import classifier, floats, shaken

WIDE = {"wide": (floats(2, 12, rows=ROWS), lambda L, x: L.Dense(12, "tanh")(x))}


def clipped_sum(gradients, clip):
    scale = np.minimum(1, clip / oracle.norms(joined(gradients)))
    return [np.tensordot(scale, gradient, 1) for gradient in gradients]


def cosines(means):
    units = np.array(means) / np.linalg.norm(means, axis=1, keepdims=True)
    return units @ units.T


@pytest.mark.parametrize("name", MODELS | WIDE)
def test_clipping(name):
    x, body = (MODELS | WIDE)[name]
    model = classifier(x, body)
    gradients = oracle.per_example(model, x, Y)
    clip = np.sort(oracle.norms(joined(gradients)))[3:5].mean()
    want = clipped_sum(gradients, clip)
    want[0] += 0.02 * model.weights[0].numpy() * (name == "dense")  # the penalty is not clipped
    result = gradscope.aggregate(model, (x, Y), clip=clip, reduction="sum", batch_size=3)
    oracle.assert_all_close(result, want)
    assert result.records["clipped"]["share"] == 3 / 7 and "42.9%" in repr(result)


def test_clipping_inside_a_training_step_with_dropout():
    model = classifier(X, lambda L, x: L.Dropout(0.5)(L.Dense(9)(x)))
    scope, twin = (gradscope.Scope(model, training=True) for _ in range(2))

    @tf.function
    def step(x, y, clip):
        return scope.aggregate(x, y, reduction="sum", clip=clip), scope.clipped

    for clip in (0.1, 1e3):  # each call draws new masks, as the twin's does
        found, share = step(X, Y, tf.constant(clip))
        gradients = [g.numpy() for g in twin.per_example(X, Y).values()]
        oracle.assert_all_close(found, clipped_sum(gradients, clip))
        assert float(share) == pytest.approx(np.mean(oracle.norms(joined(gradients)) > clip))
    for wrong, message in [({"clip": 0}, "above 0"), ({"clip": 1, "reduction": "batch"}, "own")]:
        with pytest.raises(GradscopeError, match=message):
            scope.aggregate(X, Y, **wrong)


@pytest.mark.long
def test_the_noise_scale_and_the_percentiles(tmp_path):
    x, body = MODELS["recurrent"]
    model, y = classifier(x, body), np.zeros(ROWS, int)
    gradients = joined(oracle.per_example(model, x, y))
    trace = gradients.var(axis=0, ddof=1).sum()
    want = trace / ((gradients.mean(0) ** 2).sum() - trace / ROWS)
    with gradscope.aggregate(
        model, (x, y), stats=True, batch_size=3, output=tmp_path / "r"
    ) as found:
        assert found.attrs["noise_scale"] == pytest.approx(want, 1e-3)
        assert "batch size of about 1:" in " ".join(repr(found).split())
    cancelling = gradscope.aggregate(
        model, (x[[0, 0, 0]], Y[:3]), stats=True, output=tmp_path / "r"
    )
    assert cancelling.attrs["noise_scale"] == np.inf and "too large" in repr(cancelling)
    found = gradscope.per_example(model, (x, y), store="norms", batch_size=3).records
    percents = list(map(int, found["norm_percentiles"]))
    want = np.percentile(oracle.norms(gradients), percents)
    oracle.assert_close(list(found["norm_percentiles"].values()), want)


def test_compare_by_class_and_by_a_column(tmp_path):
    model, names = classifier(X, MODELS["dense"][1]), np.array(["oak", "ash", "elm"])
    gradients = oracle.per_example(model, X, Y)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(label=names[Y])
    result = gradscope.compare(model, frame, classes=list(names), batch_size=4)
    assert list(result["groups/name"]) == list(names) and list(result["groups/count"]) == [3, 2, 2]
    for name, parts in {"groups/cosine": gradients, "cosine/head.bias": gradients[-1:]}.items():
        means = [joined(parts)[group == Y].mean(0) for group in range(3)]
        oracle.assert_close(result[name], cosines(means))
    table = result.to_pandas()
    assert table["cosine"][0] == result["groups/cosine"].min()
    assert f"{table['first'][0]} and {table['second'][0]} pull" in " ".join(repr(result).split())
    assert result.plot().axes[0].images[0].get_array().shape == (3, 3)
    assert "Cosines" in gradscope.report(result, tmp_path / "r.html").read_text("utf-8")

    site = np.array([10, 9, 10, 9, 9, 10, 10])
    frame.assign(site=site).to_csv(tmp_path / "d.csv", index=False)
    means = [joined(gradients)[site == group].mean(0) for group in (9, 10)]
    for data in (tmp_path / "d.csv", {"x": X, "y": Y, "site": site}):
        result = gradscope.compare(model, data, by="site", classes=list(names))
        assert list(result["groups/name"]) == ["9", "10"]
        oracle.assert_close(result["groups/norm"], oracle.norms(means))
    assert len(gradscope.compare(model, frame, by="a")["groups/name"]) == ROWS  # still a feature
    for by, message in [("output", "several outputs"), ("absent", "absent")]:
        with pytest.raises(GradscopeError, match=message):
            gradscope.compare(model, frame, by=by)


def test_compare_by_output():
    start = keras.Input((4,))
    shared = layers.Dense(3, "tanh", activity_regularizer="l2", name="shared")(start)
    model = shaken(keras.Model(start, [layers.Dense(1, name=n)(shared) for n in ("b", "a")]))
    model.compile(loss=["mse", "mae"], loss_weights=[1, 0.2])
    y = [floats(1, rows=ROWS, seed=seed) for seed in (1, 2)]
    with tf.GradientTape(persistent=True) as tape:
        b, a = model(X)
        losses = tf.reduce_mean((b - y[0]) ** 2), 0.2 * tf.reduce_mean(tf.abs(a - y[1]))
    weights = [weight.value for weight in model.weights]
    found = [tape.gradient(loss, weights, unconnected_gradients="zero") for loss in losses]
    means = [np.concatenate([np.ravel(g) for g in parts]) for parts in found]
    result = gradscope.compare(model, (X, y), by="output")
    assert list(result["groups/name"]) == ["b", "a"]
    oracle.assert_close(result["groups/cosine"], cosines(means))
    oracle.assert_close(result["groups/norm"], oracle.norms(means))
    assert np.isnan(result["a.kernel"][0, 1])
