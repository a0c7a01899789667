"""Whether classes or columns fit a model in another order than the one that was guessed.

An order is an array: item i belongs at the model's position order[i].
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

_BY_CHANCE = 0.005  # how often evidence of this strength may arise in a sound file
# In standard deviations. Four fifths of any fair sample lie within 2.3 of its mean, and half of a
# sample hardly lies beyond 6, even if it is all of one class.
_NEAR, _FAR = 3, 6


class ClassEvidence:
    """What a model predicts for some labelled rows. `shares` are the classes' in all the data."""

    def __init__(self, labels: np.ndarray, chances: np.ndarray, shares: np.ndarray) -> None:
        self.labels, self.chances, self.predicted = labels, chances, chances.argmax(1)
        self._shares, count = shares, len(shares)
        weights = shares[labels] / np.bincount(labels)[labels]
        self._mean = partial(np.average, axis=0, weights=weights)
        self._hits, paid = np.zeros((2, count, count))
        np.add.at(self._hits, (labels, self.predicted), 1)
        np.add.at(paid, labels, -np.log(np.maximum(chances, 1e-7)) * weights[:, None])
        self.best: np.ndarray = np.arange(count)  # the order with the lowest loss
        if not self.all_right():
            self.best = _assignment(paid - 1e-9 * np.eye(count))

    def right(self, order: np.ndarray | None = None) -> np.ndarray:
        """Which rows are predicted rightly, in this order or as they are."""
        return np.asarray(self.predicted == (self.labels if order is None else order[self.labels]))

    def all_right(self) -> bool:
        """Whether every class is mostly predicted as itself."""
        return bool((self._hits.diagonal() >= 0.6 * self._hits.sum(1)).all())

    def is_clear(self) -> bool:
        """Whether `best` leaves no doubt about any class's place."""
        own = self._hits[np.arange(len(self.best)), self.best]
        rival = np.where(np.eye(len(own), dtype=bool)[self.best], 0, self._hits).max(1)
        return bool((own - rival < 1.5 * np.sqrt(own + rival + 1)).sum() <= 1)

    def shows_other_order(self, untrained: bool) -> bool:
        """Random weights often tell classes apart, so the model must also look fitted to them."""
        cycles = [cycle for cycle in _cycles(self.best) if self._gains(cycle)]
        if not cycles:
            return False
        shares, guess = self._shares, self._mean(self.chances)
        chance, as_is, there = (_loss(shares, p) for p in (shares, guess, guess[self.best]))
        own = self.chances[np.arange(len(self.labels)), self.best[self.labels]]
        loss, right = self._mean(-np.log(np.maximum(own, 1e-7))), self._mean(self.right(self.best))
        has_shares = there < chance + 0.01 + len(shares) / len(self.labels)
        reversed_shares = there < chance + 0.03 and as_is > there + 0.4 and len(self.labels) > 32
        if reversed_shares and loss < 1.3 * chance + 0.05 and not untrained:
            return True  # it has learnt which classes are rare
        is_calibrated = has_shares and self._mean(self.chances.max(1)) > right - 0.08
        fitted = loss < 0.3 * chance or (not untrained and (is_calibrated or right > 0.9))
        return bool(fitted) and any(map(self._tells_apart, cycles))

    def _gains(self, cycle: list[int]) -> bool:
        from scipy import stats

        gained, lost = self._hits[cycle, self.best[cycle]].sum(), self._hits[cycle, cycle].sum()
        return bool(stats.binom.sf(gained - 1, gained + lost, 0.5) < 2 * _BY_CHANCE)

    def _tells_apart(self, cycle: list[int]) -> bool:
        """By more than the best of all such cycles would on shuffled labels."""
        from scipy import stats

        rows, count = np.isin(self.labels, cycle), len(self.best)
        ranks = stats.rankdata(self.chances[np.ix_(rows, np.sort(cycle))], axis=0)
        columns = np.searchsorted(sorted(cycle), self.best[self.labels[rows]])
        tried = math.lgamma(count + 1) - math.lgamma(count - len(cycle) + 1) - math.log(len(cycle))
        return bool(stats.norm.logsf(_association(ranks, columns)) + tried < math.log(_BY_CHANCE))


def _loss(shares: np.ndarray, chances: np.ndarray) -> float:
    return float(-shares @ np.log(np.maximum(chances, 1e-7)))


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
    """An order in which columns fit these statistics, if they do not as they stand.

    A position whose statistics are NaN takes any column.
    """
    values = values[np.isfinite(values).all(1)]
    if not len(values):
        return None
    deviation = np.maximum(deviation, 1e-6 * np.abs(mean) + 1e-12)
    # The share of a flag may well differ from that in training.
    flags = np.isin(values, (0, 1)).all(0) & (mean >= 0) & (mean <= 1)
    for judge in (_by_distance, _by_moments):
        misplaced, misfits = judge(values, mean, deviation)
        if not (misplaced := misplaced & ~flags).any():
            continue
        misfit, found = np.nan_to_num(misfits()), np.arange(len(mean))
        best = _assignment(np.minimum(misfit, 2) ** 2 - np.eye(len(mean)) / 2)
        for cycle in _cycles(best):
            if misplaced[cycle].any() and (misfit[cycle, best[cycle]] < 1).all():
                found[cycle] = best[cycle]
        # Among many columns that do not fit, some would fit each other's places by chance.
        unfit = (misfit[np.arange(len(mean)), found] >= 1).sum()
        if list(_cycles(found)) and unfit <= min(len(mean) / 2, 3 + len(mean) / 20):
            return found
    return None


# The columns that do not fit as they stand, and how each fits each position: below 1 is well.
_Judgement = tuple[np.ndarray, Callable[[], np.ndarray]]


def _by_distance(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> _Judgement:
    """For a gross misfit, which shows in a few rows and in an unusual sample too."""
    (rows, count), half = values.shape, math.ceil(len(values) / 2)
    # Chebyshev's bound on the chance that half of the rows lie so far out.
    ways = math.lgamma(rows + 1) - math.lgamma(half + 1) - math.lgamma(rows - half + 1)
    bound = math.exp((ways + math.log(count / _BY_CHANCE)) / (2 * half))

    def misfits() -> np.ndarray:
        some, spread = values[:: math.ceil(rows / 64)], values.std(0)[:, None]
        distance = np.array([np.quantile(abs(c[:, None] - mean), 0.8, 0) for c in some.T])
        # A narrow column lies close to any wide statistics, so the spread counts too.
        narrowness = deviation / np.where((spread > 0) & (rows > 3), spread, np.inf)
        return np.asarray(np.maximum(distance / deviation / _NEAR, narrowness / 10))

    return np.median(np.abs(values - mean), axis=0) / deviation > max(_FAR, bound), misfits


def _by_moments(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> _Judgement:
    """For a finer misfit: elsewhere, the column would be a fair sample of the training data."""
    error, own_mean = 3 / math.sqrt(len(values)) + 0.05, values.mean(0)
    own_deviation = np.maximum(values.std(0), 1e-6 * np.abs(own_mean) + 1e-12)

    def gap(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        shift, ratio = np.abs(means - mean) / deviation, deviations / deviation
        return np.asarray(np.maximum(shift, np.abs(np.log(ratio))) / error)

    # The moments of a column with a long tail hang on a few rows.
    steady = (((values - own_mean) / own_deviation) ** 4).mean(0) < 8
    misplaced = (gap(own_mean, own_deviation) > 2.5) & steady & (len(values) >= 16)
    return misplaced, partial(gap, own_mean[:, None], own_deviation[:, None])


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
