import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

from gradscope.base.text import Terminal
from gradscope.store import lazy
from gradscope.views.reading.statistics import statistics
from gradscope.views.render.terminal import draw
from gradscope.views.sections.tensor import tensor


@pytest.mark.parametrize("scale", [1.0, 1e-200, 1e200])
def test_blocks_give_the_statistics_of_the_whole(monkeypatch, scale):
    monkeypatch.setattr(lazy, "BLOCK_VALUES", 50)
    values = np.random.default_rng(0).normal(1e4, 1, (40, 9))
    values[3, :4] = [np.nan, np.inf, 0, -5]
    finite = values[np.isfinite(values)]
    found = statistics(values * scale)
    assert (found["count"], found["zeros"], found["non_finite"]) == (360, 1, 2)
    expected = {
        "min": -5,
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
        "mean_abs": np.abs(finite).mean(),
        "norm": np.linalg.norm(finite),
    }
    assert {name: found[name] / scale for name in expected} == pytest.approx(expected)
    assert found["histogram"]["counts"] == np.histogram(finite, 15)[0].tolist()


@given(
    hnp.arrays(
        hnp.floating_dtypes(sizes=(32, 64))
        | hnp.integer_dtypes(sizes=(8, 32))
        | hnp.boolean_dtypes(),
        hnp.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_tensor_is_counted_and_printed(values):
    found = statistics(values)
    finite = np.isfinite(values).sum()
    assert sum(found.get("histogram", {}).get("counts", [])) == finite
    assert sum(count for _, count in found.get("decades", [])) == finite - found["zeros"]
    draw(Terminal(), tensor("w", found, 80))
