"""From values to places along an axis, with round ticks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_TICKS = 6
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Scale:
    """On a log scale `low` and `high` are exponents."""

    label: str
    low: float
    high: float
    log: bool = False
    whole: bool = False  # whether only whole numbers are marked

    @classmethod
    def linear(cls, label: str, values: Any, whole: bool = False) -> "Scale":
        low, high = _range(np.clip(values, -1e300, 1e300)[np.isfinite(values)])
        if high - low <= max(1e-6 * abs(high), 1e-300):
            margin = 1 if whole else max(abs(high) / 10, 1e-300) if high else 1
            low, high = low - margin, high + margin
        return cls(label, low, high, whole=whole)

    @classmethod
    def logarithmic(cls, label: str, values: Any) -> "Scale":
        low, high = _range(np.log10(values))
        low = math.floor(low)
        return cls(f"{label} (log scale)", low, max(math.ceil(high), low + 1), log=True)

    @classmethod
    def fitting(cls, label: str, values: Any) -> "Scale":
        """Logarithmic for sizes that span more than a decade."""
        finite = np.asarray(values)[np.isfinite(values)]
        low, high = _range(finite[finite > 0])
        wide = high > 20 * low > 0 and not (finite < 0).any()
        if wide:
            return cls.logarithmic(label, finite)
        scale = cls.linear(label, finite)
        margin = (scale.high - scale.low) / 25
        return cls(label, scale.low - margin, scale.high + margin)

    def at(self, values: Any) -> Any:
        """From 0 to 1, or NaN. On a log scale, zero lies at 0."""
        values = np.where(np.isfinite(values), values, np.nan)
        places = np.log10(values) if self.log else values
        return np.clip((places - self.low) / (self.high - self.low), 0, 1)

    def ticks(self) -> list[tuple[float, str]]:
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
        step = next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= _MOST_TICKS)
        step = max(step, 1) if self.log or self.whole else step
        marks = range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)
        return [((n * step - self.low) / span, self._text(n * step)) for n in marks]

    def _text(self, value: float) -> str:
        if not self.log:
            return f"{value:,.0f}" if self.whole else f"{value:.8g}"
        plain = self.low >= -3 and self.high <= 4
        return f"{10.0**value:g}" if plain else "10" + f"{value:.0f}".translate(_RAISED)


def _range(values: Any) -> tuple[float, float]:
    finite = np.asarray(values)[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
