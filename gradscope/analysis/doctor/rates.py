"""`learning-rate`: too high or too low, as shown by trying it and others."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gradscope.analysis.chance import LEARNT
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.trials import SHORT, Trial, Trials, Values
from gradscope.base.errors import GradscopeError
from gradscope.models.optimizers import sgd_limit, why_unbound

TINY_UPDATE, MOST_STEPS = 1e-5, 5000  # the steps that a tenth of the chance loss would take
LARGE_UPDATE, _DECADES = 0.1, 8


def judge(
    trials: Trials, loss: float, chance: float | None, fresh: Values | None
) -> Finding | None:
    """`fresh` weights are tried too, where training may have wrecked the model's own."""
    own = trials.run(SHORT)
    if finding := _too_high(trials, own, chance, None) or _too_low(trials, own, loss, chance):
        return finding
    return _too_high(trials, trials.run(SHORT, 1, fresh, True), chance, fresh) if fresh else None


def _too_high(
    trials: Trials, first: Trial, chance: float | None, fresh: Values | None
) -> Finding | None:
    # Where chance is unknown, the loss may be a converged one, which any step raises manyfold.
    scale = max(chance, first.start) if chance else 100 * abs(first.start)
    thrashes = (
        first.update > LARGE_UPDATE and first.gain < scale / 10 and first.start > LEARNT * scale
    )
    if not (first.start + scale < first.peak or first.gain < -scale / 4 or thrashes):
        return None

    def run(factor: float) -> Trial:
        return trials.run(trials.long, factor, fresh, bool(fresh))

    own = run(1)
    others = _sweep(run, 0.1, own)
    best = max(trial.gain for trial in others)
    fails = own.gain < best / 2 if best > scale / 10 else own.gain < -scale / 4 < -scale / 20 < best
    if not fails:
        return None
    peak = f" to {own.peak:.3g} and then" if 1.5 * own.end < own.peak < math.inf else ""
    end = f"{own.end:.3g}" if own.end < math.inf else "NaN or infinity"
    message = (
        f"{_rate(trials, own)} is too high: in {own.steps} trial steps"
        f"{' from newly initialised weights' if fresh else ''}, the loss goes from "
        f"{own.start:.3g}{peak} to {end}."
    )
    trials.begin(fresh)
    advice = _advice(others, scale) + (" Start again from new weights." if fresh else "")
    return Finding("learning-rate", "warning", ["the optimiser"], message + _limit(trials), advice)


def _too_low(trials: Trials, own: Trial, loss: float, chance: float | None) -> Finding | None:
    # A schedule may be warming up or spent, and a model that has learnt may be fine-tuned.
    if trials.scheduled or not chance or not LEARNT * chance < loss or own.start == math.inf:
        return None
    learns = abs(own.gain) / own.steps * MOST_STEPS > chance / 10
    if own.update >= TINY_UPDATE or learns or not own.rate:
        return None
    own = trials.run(trials.long)
    others = _sweep(lambda factor: trials.run(trials.long, factor), 10, own)
    if max(trial.gain for trial in others) < chance / 20:
        return None
    message = (
        f"{_rate(trials, own)} is too low: a step changes no weight by more than {own.update:.0e} "
        f"of its size, and {own.steps} trial steps lower the loss of {own.start:.3g} by "
        f"{max(own.gain, 0):.1g}."
    )
    return Finding("learning-rate", "warning", ["the optimiser"], message, _advice(others, chance))


def _sweep(run: Callable[[float], Trial], ratio: float, own: Trial) -> list[Trial]:
    """A decade at a time, until the best rate has been passed."""
    found: list[Trial] = []
    for power in range(1, _DECADES + 1):
        found.append(run(ratio**power))
        best = max(trial.gain for trial in found)
        if found[-1].gain < best / 2 and best > abs(own.start) / 100:
            break
    return found


def _advice(trials: list[Trial], scale: float) -> str:
    best = max(trials, key=lambda trial: trial.gain)
    least = 0.7 * best.gain if best.gain > scale / 10 else best.gain - scale / 20
    good = sorted(
        (t for t in trials if t.gain >= least and t.peak < t.start + scale), key=lambda t: t.rate
    )
    good = good[-2:] or [best]
    rates = " to ".join(f"{trial.rate:.2g}" for trial in good)
    return (
        f"A rate of {rates}. The same steps then end at "
        f"{' and '.join(f'{t.end:.3g}' for t in good)}."
    )


def _rate(trials: Trials, own: Trial) -> str:
    return (
        f"{type(trials.optimizer).__name__}'s learning rate of "
        f"{'up to ' if trials.scheduled else ''}{own.rate:.3g}"
    )


def _limit(trials: Trials) -> str:
    """What the curvature allows, for the one optimiser that it bounds so simply."""
    from gradscope.analysis.curvature import sharpness  # SciPy is slow to import

    if not why_unbound(trials.optimizer) and trials.long > SHORT:
        with suppress(GradscopeError), np.errstate(all="ignore"):
            if (largest := sharpness(trials.engine, trials.feeds[0])) > 0:
                limit = sgd_limit(trials.optimizer, largest)
                return f" By the curvature, steps are unstable above {limit:.2g}."
    return ""
