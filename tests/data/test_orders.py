"""The evidence for another order of classes or columns: it is found, and seldom by chance."""

import numpy as np
import pytest
from scipy.special import softmax

from gradscope.data.orders import ClassEvidence, shown_column_order


def shown_class_order(labels, chances, untrained=False):
    shares = np.bincount(labels, minlength=chances.shape[1]) / len(labels)
    evidence = ClassEvidence(labels, chances, shares)
    return evidence.best if evidence.shows_other_order(untrained) else None


def predictions(random, labels, count, skill):
    """Those of a calibrated model."""
    seen = skill * np.eye(count)[labels] + random.normal(size=(len(labels), count))
    return softmax((skill or 1) * seen, 1)


@pytest.mark.parametrize(
    ("order", "rows", "skill"),
    [
        ([1, 0], 24, 5),
        ([1, 0], 600, 0.6),
        ([1, 2, 0], 15, 5),
        ([2, 1, 0], 600, 1),
        ([0, 1, 2, 7, 4, 5, 6, 3, 8, 9], 200, 5),
        (np.roll(np.arange(100), 1), 800, 5),
    ],
)
def test_another_order_of_classes_is_found(order, rows, skill):
    labels, order = np.arange(rows) % len(order), np.array(order)
    chances = predictions(np.random.default_rng(0), order[labels], len(order), skill)
    np.testing.assert_array_equal(shown_class_order(labels, chances), order)


def test_a_rare_class_that_is_never_predicted_still_shows_the_order():
    random, labels = np.random.default_rng(0), (np.arange(100) % 20 == 0).astype(int)
    chances = softmax(np.log(predictions(random, 1 - labels, 2, 0.3)) + np.log([1, 19]), 1)
    assert (chances.argmax(1) == 1).all()
    np.testing.assert_array_equal(shown_class_order(labels, chances), [1, 0])


@pytest.mark.parametrize("count", [2, 3, 10, 100])
def test_no_order_of_classes_is_read_into_noise_or_a_weak_model(count):
    random, alarms = np.random.default_rng(0), 0
    for rows in (6, 30, 300):
        for skill in (0, 0.5, 3):
            for _ in range(8):
                labels = random.choice(count, rows, p=random.dirichlet(np.ones(count)))
                chances = predictions(random, labels, count, skill)
                biased = softmax(np.log(chances) + 3 * random.normal(size=count), 1)
                alarms += sum(shown_class_order(labels, c) is not None for c in (chances, biased))
    assert alarms <= 1


@pytest.mark.parametrize(
    ("mean", "deviation", "order", "rows"),
    [
        ([44, 17, 200, 4200], [5, 2, 14, 800], [3, 1, 2, 0], 1),
        ([44, 17, 200, 4200], [5, 2, 14, 800], [1, 0, 2, 3], 8),
        ([44, 17, 200, 4200], [5, 2, 14, 800], [1, 2, 3, 0], 40),
        ([5.8, 3, 3.8, 1.2], [0.8, 0.4, 1.8, 0.8], [2, 1, 0, 3], 150),
        ([0, 0, 0], [1, 3, 9], [1, 0, 2], 300),
        ([0.1, 0.5, 900], [0.3, 0.5, 90], [2, 1, 0], 30),
    ],
)
def test_another_order_of_columns_is_found(mean, deviation, order, rows):
    mean, deviation = np.array(mean, float), np.array(deviation, float)
    values = np.random.default_rng(0).normal(mean, deviation, (rows, len(mean)))
    assert shown_column_order(values, mean, deviation) is None
    np.testing.assert_array_equal(shown_column_order(values[:, order], mean, deviation), order)


def test_a_swap_shows_beside_columns_that_fit_nowhere():
    random, mean, deviation = np.random.default_rng(0), [40, 26, 2015, np.nan], [12, 5, 3, np.nan]
    values = random.normal([26, 40, 2024, 0], [5, 12, 1, 1], (300, 4))
    found = shown_column_order(values, np.array(mean), np.array(deviation))
    np.testing.assert_array_equal(found, [1, 0, 2, 3])


def test_flags_may_trade_their_shares():
    trained, values = (np.eye(3).repeat(n, 0) for n in ([210, 60, 30], [60, 210, 30]))
    assert shown_column_order(values, trained.mean(0), trained.std(0)) is None


def test_an_order_is_spelled_out_only_where_it_is_the_true_one():
    random, spelled = np.random.default_rng(0), []
    for rows in (80, 200, 2000) * 10:
        labels, order = np.arange(rows) % 10, random.permutation(10)
        found = ClassEvidence(labels, predictions(random, order[labels], 10, 1.7), np.full(10, 0.1))
        spelled += [(found.best == order).all()] * found.is_clear()
    assert len(spelled) >= 10 and all(spelled)


def test_no_order_of_columns_is_read_into_an_unusual_sample():
    random = np.random.default_rng(0)
    kinds = random.integers(0, 10, 3000)
    table = np.hstack(
        [
            np.eye(10)[kinds],
            random.normal(size=(10, 8))[kinds] + 0.3 * random.normal(size=(3000, 8)),
            random.lognormal(0, 2, (3000, 4)),
            255 * (random.random((3000, 40)) < random.random((10, 40))[kinds] ** 6),
            np.ones((3000, 1)),
        ]
    )
    holed, other_unit = table[:200].copy(), table[:200].copy()
    holed[::7, 11], holed[::9, 12], other_unit[:, 13] = np.nan, -999, 1000 * table[:200, 13]
    samples = [table[start : start + n] for n in (1, 3, 20, 500) for start in range(0, 2000, 200)]
    for sample in [*samples, *(table[kinds == k] for k in range(10)), holed, other_unit]:
        assert shown_column_order(sample, table.mean(0), table.std(0)) is None
