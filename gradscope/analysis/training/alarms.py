"""What is worth a warning in a history. Each says what was seen, once."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gradscope.analysis.chance import LEARNT
from gradscope.base.errors import listing

SPIKE, EXPLOSION, DEATH = 3, 100, 1e-8
STALL, STALL_STEPS = 1e-5, 3  # the loss's relative change in a step, and for how many
_DOCTOR = "`gradscope doctor` looks for the cause."


class Alarms:
    def __init__(self) -> None:
        self.losses: list[float] = []
        self._largest: dict[str, float] = {}  # each weight's gradient norm, so far
        self._reported: set[tuple[str, str]] = set()

    def after(
        self, loss: float, norms: Mapping[str, float], chance: float | None, where: str
    ) -> Iterator[str]:
        largest = self._largest
        peak = math.hypot(*largest.values())

        def newly(kind: str, holds: Callable[[str, float], bool]) -> str:
            names = [
                n for n, norm in norms.items() if holds(n, norm) and (kind, n) not in self._reported
            ]
            self._reported.update((kind, name) for name in names)
            return listing(names)

        if names := newly("bad", lambda _, norm: not math.isfinite(norm)):
            yield (
                f"The gradient of {names} is NaN or infinite at {where}, for the first time. "
                "`gradscope doctor` finds the rows and where it starts."
            )
        # A fitted model's gradients are tiny, and may come and go by large factors.
        if self.losses and loss > (chance or self.losses[0]) / 10:
            rising = loss > max(self.losses[0], chance or 0)
            if rising and (
                names := newly("up", lambda _, norm: 0 < EXPLOSION * peak < norm < math.inf)
            ):
                yield (
                    f"The gradient of {names} explodes at {where}, to over {EXPLOSION} times any "
                    f"earlier one. {_DOCTOR}"
                )
            if names := newly(
                "down",
                lambda name, norm: (
                    largest.get(name, 0) > peak / 1e4 and norm < DEATH * largest[name]
                ),
            ):
                yield (
                    f"The gradient of {names} dies at {where}, with a loss of {loss:.3g}. {_DOCTOR}"
                )
        if self.losses and ("spike", "") not in self._reported:
            usual = chance / 2 if chance else 3 * abs(self.losses[0])
            if SPIKE * max(self.losses[-1], usual) < loss < math.inf:
                self._reported.add(("spike", ""))
                yield (
                    f"The loss spikes at {where}, from {self.losses[-1]:.3g} to {loss:.3g}. "
                    f"{_DOCTOR}"
                )
        self.losses.append(loss)
        largest |= {n: max(v, largest.get(n, 0)) for n, v in norms.items() if math.isfinite(v)}

    def spoilt(self, weights: Mapping[str, np.ndarray], where: str) -> str | None:
        """A ReLU can turn NaN into 0, and so keep the loss and the gradient finite."""
        bad = [name for name, values in weights.items() if not np.isfinite(values).all()]
        if not bad or ("spoilt", "") in self._reported:
            return None
        self._reported.add(("spoilt", ""))
        return f"NaN or infinity has entered the weights by {where}: {listing(bad)}."

    def stall(self, chance: float | None) -> str | None:
        """Where the records are single steps."""
        late = self.losses[-max(STALL_STEPS, len(self.losses) // 2) - 1 :]
        if len(late) <= STALL_STEPS or not all(
            LEARNT * (chance or 0) < loss < math.inf for loss in late
        ):
            return None
        if (change := (max(late) - min(late)) / max(late)) >= STALL * (len(late) - 1):
            return None
        return (
            f"The loss stalls at {late[-1]:.3g}: the last {len(late) - 1} steps change it by "
            f"{100 * change:.1g}%. {_DOCTOR}"
        )
