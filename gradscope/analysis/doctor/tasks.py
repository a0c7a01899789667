"""What an output's labels ask of it, and how well it does that, whatever the loss."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from gradscope.data import Output
from gradscope.data.labels import ROUNDING
from gradscope.models.losses import OutputLoss

DISTANCES = ("huber", "huber_loss", "log_cosh", "mean_absolute_error", "mean_squared_error")
HINGES = ("hinge", "squared_hinge", "categorical_hinge")
POSITIVE = ("mean_squared_logarithmic_error", "poisson")
_FEW_VALUES = 20  # more than this, under a loss that is not for class numbers, are amounts
_LEAST_SPREAD = 0.05
_LOPSIDED = 0.85  # a commonest class that leaves accuracy too little to show


class Score(NamedTuple):
    measure: str
    value: float
    skill: float  # the share of the way from a constant guess to perfection, from 0 to 1
    error: float  # a smooth counterpart, 1 for that guess, which shows slow progress too


@dataclass(frozen=True)
class Task:
    # classes: one of several. bits: 0 or 1 for each unit. signs: -1 or 1. numbers: amounts.
    kind: Literal["classes", "bits", "signs", "numbers"]
    units: int
    sparse: bool = False  # classes come as numbers
    renumber: tuple[float, ...] = ()  # the labels' values in order, where they are no such numbers
    ignored: int | None = None
    measured: bool = True  # or the loss may aim at something else, and is the only measure

    def numbered(self, y: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.renumber, y).astype(np.int32) if self.renumber else y

    def score(
        self, y: np.ndarray, out: np.ndarray, weights: np.ndarray, logits: bool, renumbered: bool
    ) -> Score:
        """`weights` has one for each of the output's positions."""
        out, weights = out.reshape(*weights.shape, -1), weights.reshape(len(y), -1, 1)
        out = out.reshape(*weights.shape[:2], -1).astype(float)
        y = self.numbered(y).reshape(*weights.shape[:2], -1).astype(float)
        weights = weights * (np.isfinite(y) & (y != self.ignored)).all(-1, keepdims=True)
        y, sound = np.where(weights != 0, y, 0), np.isfinite(out).all()
        if logits:
            out = softmax(out, -1) if self.kind == "classes" else expit(out)
        if self.kind == "classes":
            right, commonest, error = self._classes(y, self._by_class(out, renumbered), weights)
        else:
            right, commonest, error = self._units(y, out, weights)
        error = error if sound else np.inf
        if commonest < _LOPSIDED:
            right *= sound
            skill = max(0, (right - commonest) / (1 - commonest))
            # Outputs that hardly differ from row to row can be on the right side by a hair.
            spread = np.nan_to_num(out.std(axis=0).max() / _LEAST_SPREAD)
            return Score("accuracy", right, skill * min(1.0, float(spread)), error)
        explained = max(0.0, 1 - error)
        return Score("R²", explained, explained, error)

    def _by_class(self, out: np.ndarray, renumbered: bool) -> np.ndarray:
        """A model that was not given the new numbers goes by the old ones, if those are whole."""
        out = np.concatenate([1 - out, out], -1) if out.shape[-1] == 1 else out
        if renumbered or not self.renumber or any(value % 1 for value in self.renumber):
            return out
        return out @ (np.arange(out.shape[-1])[:, None] == self.renumber)

    def _classes(self, y: np.ndarray, out: np.ndarray, w: np.ndarray) -> tuple[float, float, float]:
        w = w[..., 0] * (self.sparse or y.any(-1))  # a step of zeros is padding
        truth = y[..., 0].astype(int) if self.sparse else y.argmax(-1)
        shares = np.bincount(truth.ravel(), w.ravel()) / w.sum()
        at_truth = np.take_along_axis(out, truth.clip(0, out.shape[-1] - 1)[..., None], -1)[..., 0]
        squares = (out**2).sum(-1) - 2 * at_truth * (truth < out.shape[-1]) + 1
        error = _mean(squares, w) / (1 - (shares**2).sum())
        return _mean(out.argmax(-1) == truth, w), float(shares.max()), float(error)

    def _units(self, y: np.ndarray, out: np.ndarray, w: np.ndarray) -> tuple[float, float, float]:
        """The guess is each unit's own mean."""
        if out.shape[-1] != y.shape[-1]:
            out = out.mean(-1, keepdims=True)
        guess = (y * w).sum(0) / np.maximum(w.sum(0), 1e-30)
        error = float(np.divide(_mean((out - y) ** 2, w), _mean((guess - y) ** 2, w)))
        if self.kind == "numbers":
            return 0, 1, error
        middle = 0.5 if self.kind == "bits" or out.min() >= 0 else 0
        right, guessed = (
            _mean(said == (y > 0), w) for said in (out > middle, guess > y.min() / 2 + 0.5)
        )
        return right, guessed, error


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    weights = np.broadcast_to(weights, values.shape)
    return float(np.where(weights != 0, values * weights, 0).sum() / weights.sum())


def task_of(y: np.ndarray | None, spec: Output, loss: OutputLoss | None) -> Task | None:
    """None where the labels have no known meaning, or are all alike."""
    if y is None or loss is None or y.dtype.kind not in "biuf" or not spec.shape:
        return None
    task = _by_labels(y, spec, loss)
    if loss.kind == "other" or (loss.kind == "elementwise" and loss.name not in DISTANCES + HINGES):
        fits = task and task.units == spec.shape[-1] and not task.sparse
        return replace(task, measured=False) if task and fits else None
    return task


def _by_labels(y: np.ndarray, spec: Output, loss: OutputLoss) -> Task | None:
    width, ignored = spec.shape[-1] or 0, spec.ignore_class
    values = np.unique(y[np.isfinite(y) & (y != ignored)]).astype(float)
    single = y.ndim == len(spec.shape) or y.shape[-1] == 1
    positions = y.shape[1:] if y.ndim == len(spec.shape) else y.shape[1:-1]
    pairs = zip(positions, spec.shape, strict=False)
    if len(positions) != len(spec.shape) - 1 or any(b not in (None, a) for a, b in pairs):
        return None
    if len(values) < 2 or not width:
        return None
    binary, within = set(values) == {0, 1}, values[0] >= 0 and values[-1] <= 1
    if set(values) == {-1, 1} and (width == 1 or not single):
        return Task("signs", 1 if single else y.shape[-1])
    if not single:
        sums = y.sum(-1)
        one_each = (np.abs(sums - 1) < ROUNDING) | ((sums == 0) & (y.ndim > 2))
        if within and one_each.mean() > 0.95 and (binary or loss.kind == "categorical"):
            return Task("classes", y.shape[-1])
        return Task("bits" if binary else "numbers", y.shape[-1])
    if binary and width == 1:
        return Task("bits", 1)
    whole, few = (values == values.round()).all(), len(values) <= max(width, _FEW_VALUES)
    is_amount = width == 1 and (
        loss.kind in ("elementwise", "other") or (loss.kind == "binary" and within)
    )
    if is_amount or not (few or (whole and loss.kind == "sparse")):
        return Task("numbers", 1)
    if whole and values[0] >= 0 and values[-1] < max(width, 2 * len(values)):
        return Task("classes", max(width, int(values[-1]) + 1), True, ignored=ignored)
    return Task("classes", max(len(values), 2), True, tuple(values.tolist()))
