"""Whether classes or columns fit a model in another order than the one that was guessed.

An order is an array: item i belongs at the model's position order[i].
"""

import math
from collections.abc import Iterator

import numpy as np

_BY_CHANCE = 0.005  # how often evidence of this strength may arise in a sound file
# In standard deviations. Four fifths of any fair sample lie within 2.3 of its mean, and half of a
# sample hardly lies beyond 6, even if it is all of one class.
_NEAR, _FAR = 3, 6


def best_class_order(labels: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The numbering of the labels under which most predictions are right."""
    count = chances.shape[1]
    hits = np.zeros((count, count))
    np.add.at(hits, (labels, chances.argmax(1)), 1)
    if (hits.diagonal() == hits.max(1)).all():
        return np.arange(count)
    return _assignment(-hits - np.eye(count) / (count + 1))  # a tie moves nothing


def shown_class_order(labels: np.ndarray, chances: np.ndarray) -> np.ndarray | None:
    """The best numbering, as far as chance cannot account for its lead."""
    best, predicted = best_class_order(labels, chances), chances.argmax(1)
    found = np.arange(len(best))
    for cycle in _cycles(best):
        from scipy import stats

        rows = np.isin(labels, cycle)
        own, there = labels[rows], best[labels[rows]]
        gained, lost = (predicted[rows] == there).sum(), (predicted[rows] == own).sum()
        is_better = stats.binom.sf(gained - 1, gained + lost, 0.5) < 2 * _BY_CHANCE
        # That much a model can do by always naming one class. It must also tell the rows apart,
        # by more than the best of all such cycles would on shuffled labels.
        ranks = stats.rankdata(chances[np.ix_(rows, cycle)], axis=0)
        place = np.argsort(cycle)[np.searchsorted(np.sort(cycle), there)]
        tried = math.lgamma(len(best) + 1) - math.lgamma(len(best) - len(cycle) + 1)
        surprise = stats.norm.logsf(_association(ranks, place)) + tried - math.log(len(cycle))
        if is_better and surprise < math.log(_BY_CHANCE):
            found[cycle] = best[cycle]
    return found if list(_cycles(found)) else None


def _association(ranks: np.ndarray, columns: np.ndarray) -> float:
    """How high each row ranks in its own column, in standard deviations of a shuffle's sum."""
    shares = np.bincount(columns, minlength=ranks.shape[1]) / len(columns)
    ranks = ranks - ranks.mean(0)
    spread = (np.square(ranks - (ranks @ shares)[:, None]) @ shares).sum()
    total = ranks[np.arange(len(columns)), columns].sum()
    return float(total * math.sqrt((len(columns) - 1) / (len(columns) * spread))) if spread else 0.0


def shown_column_order(
    values: np.ndarray, mean: np.ndarray, deviation: np.ndarray
) -> np.ndarray | None:
    """An order in which columns fit these statistics, if they do not as they stand."""
    values = values[np.isfinite(values).all(1)]
    if not len(values):
        return None
    deviation = np.maximum(deviation, 1e-6 * np.abs(mean) + 1e-12)
    order = _by_distance(values, mean, deviation)
    return _by_moments(values, mean, deviation) if order is None else order


def _by_distance(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray | None:
    """For a gross misfit, which shows in a few rows and in an unusual sample too."""
    (rows, count), half = values.shape, math.ceil(len(values) / 2)
    own = np.median(np.abs(values - mean) / deviation, axis=0)
    # Chebyshev's bound on the chance that half of the rows lie so far out.
    ways = math.lgamma(rows + 1) - math.lgamma(half + 1) - math.lgamma(rows - half + 1)
    bound = math.exp((ways + math.log(count / _BY_CHANCE)) / (2 * half))
    # A flag that is rare in training may well be set in every row here.
    far = (own > max(_FAR, bound)) & ~(np.isin(values, (0, 1)).all(0) & (mean >= 0) & (mean <= 1))
    if not far.any():
        return None
    some = values[:: math.ceil(rows / 64)]
    distance = np.array([np.quantile(abs(c[:, None] - mean), 0.8, 0) for c in some.T]) / deviation
    # A narrow column lies close to any wide statistics, so the spread counts too.
    spread = values.std(0)[:, None]
    ratio = np.where((spread > 0) & (rows > 3), spread / deviation, 1)
    fits = (distance < _NEAR) & (ratio > 0.1)
    best = _assignment(np.log1p(distance**2) + np.abs(np.log(ratio)) - np.eye(count) / 2)
    found = np.arange(count)
    for cycle in _cycles(best):
        if far[cycle].any() and fits[cycle, best[cycle]].all():
            found[cycle] = best[cycle]
    return found if list(_cycles(found)) else None


def _by_moments(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray | None:
    """For a finer misfit: in another order, every column is a fair sample of the training data."""
    error = 3 / math.sqrt(len(values)) + 0.05
    own_mean = values.mean(0)
    own_deviation = np.maximum(values.std(0), 1e-6 * np.abs(own_mean) + 1e-12)

    def gap(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        ratio = deviations / deviation
        return np.asarray(np.maximum(np.abs(means - mean) / deviation, np.abs(np.log(ratio))))

    if len(values) < 16 or gap(own_mean, own_deviation).max() < 2.5 * error:
        return None
    gaps = gap(own_mean[:, None], own_deviation[:, None])
    best = _assignment(gaps**2)
    return best if gaps[np.arange(len(best)), best].max() < error else None


def _assignment(cost: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    return np.asarray(linear_sum_assignment(cost)[1])


def _cycles(order: np.ndarray) -> Iterator[list[int]]:
    """The groups of items that change places among themselves."""
    left = set(np.flatnonzero(order != np.arange(len(order))).tolist())
    while left:
        cycle = [min(left)]
        while (following := int(order[cycle[-1]])) != cycle[0]:
            cycle.append(following)
        left -= set(cycle)
        yield cycle
