"""What is usual for the loss, and what is a spike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_STEPS = 2048
_LAG, _FEW = 8, 8  # steps
_OVER_TOP, _OVER_MEDIAN = 2, 5
# Times the highest loss so far, once that rests on so many steps.
_EXTREME = {_FEW: 20, 3: 1e3, 0: 1e5}
_LASTING = 8


@dataclass(frozen=True)
class Levels:
    """Heights are counted from `zero`, which is below 0 for a loss that can be negative."""

    zero: float = 0
    median: float = np.inf
    top: float = np.inf
    floor: float = 0  # a height that one ordinary mistake can reach, however well the model fits
    steps: int = 0

    @classmethod
    def of(cls, losses: Sequence[float], floor: float) -> "Levels":
        """From the later half of the run, but for its last steps, where a rise may begin."""
        recent = np.array(losses[len(losses) // 2 : -_LAG] if len(losses) > 4 * _LAG else losses)
        if not recent.size:
            return cls()
        zero = min(0.0, 2 * recent.min() - 1) if recent.min() < 0 else 0.0
        return cls(zero, np.median(recent) - zero, recent.max() - zero, floor, len(recent))

    @property
    def bar(self) -> float:
        """Above it, a step is worth a look."""
        return self.zero + max(_OVER_TOP * self.top, _OVER_MEDIAN * self.median, self.floor)

    def is_spike(self, losses: Sequence[float]) -> bool:
        """Given the losses from one above the bar on: whether it was extreme, or lasted."""
        heights = np.array(losses) - self.zero
        factor = next(times for steps, times in _EXTREME.items() if self.steps >= steps)
        if heights.max() > factor * max(self.top, self.floor) > 0:
            return True
        after = heights[heights.argmax() + 1 :][:_LASTING]
        has_lasted = len(after) >= _LASTING // 2 and np.median(after) + self.zero > self.bar
        return self.steps >= _FEW and bool(has_lasted)


def has_risen(before: Sequence[float], now: Sequence[float]) -> bool:
    """By more than the batches' noise explains."""
    if min(len(before), len(now)) < _FEW // 2:
        return False
    noise = np.sqrt(np.var(before) / len(before) + np.var(now) / len(now))
    return bool(np.mean(now) - np.mean(before) > max(4 * noise, 0.1 * abs(np.mean(before))))
