"""Changes to the optimiser: its learning rate, or Adam in its place."""

import math
from collections.abc import Iterator

import keras

from gradscope.analysis.doctor.experiments.draft import Change, Draft, Ground
from gradscope.models.optimizers import is_scheduled, parts_of, schedule_of

# The rates that are tried, likeliest first.
_LADDERS = {
    "SGD": (1e-2, 1e-1, 1e-3, 1e-4),
    "Adadelta": (1.0, 1e-1),
    "Adagrad": (1e-2, 1e-1),
    "Ftrl": (1e-1, 1e-2),
}
_ADAPTIVE = (1e-3, 1e-2, 1e-4)
_ANOTHER, _ODD = 2.5, 10  # times another rate


def peak_rate(optimizer: keras.Optimizer, steps: int) -> float:
    return max(map(schedule_of(optimizer), range(0, steps + 1, max(1, steps // 8))))


def is_warming_up(optimizer: keras.Optimizer, steps: int) -> bool:
    later = max(schedule_of(optimizer)(steps * 2**power) for power in range(1, 13))
    return later > _ANOTHER * peak_rate(optimizer, steps)


def rate_changes(optimizer: keras.Optimizer, steps: int) -> Iterator[list[Change]]:
    """The rates to choose among: for each part of a MultiOptimizer, and then for all at once."""
    parts = dict(enumerate(parts_of(optimizer)))
    if len(parts) > 1:
        parts = {n: part for n, part in parts.items() if not is_scheduled(part)}
    for chosen in [*({n: part} for n, part in parts.items()), *([parts] if len(parts) > 1 else [])]:
        rungs = range(min(len(_ladder(part)) for part in chosen.values()))
        whole = len(parts_of(optimizer)) == 1
        if found := list(filter(None, (_change(chosen, rung, steps, whole) for rung in rungs))):
            yield found


def _ladder(optimizer: keras.Optimizer) -> tuple[float, ...]:
    return _LADDERS.get(type(optimizer).__name__, _ADAPTIVE)


def _change(parts: dict[int, keras.Optimizer], rung: int, steps: int, whole: bool) -> Change | None:
    rates, code, seen, lines, grounds = {}, "optimizer", [], [], []
    for number, part in parts.items():
        own, ladder, kind = peak_rate(part, steps), _ladder(part), type(part).__name__
        rates[number] = rate = ladder[rung]
        if rate / _ANOTHER < own < rate * _ANOTHER:
            return None
        usual = min(ladder) / _ODD / 1.1 < own < max(ladder) * _ODD / 1.1
        grounds.append(Ground.ODD if not usual else Ground.PLAIN if own > rate else Ground.MILD)
        whose = f"{kind}'s" if whole else f"In part {number + 1} of the MultiOptimizer, {kind}'s"
        shown = f"{'up to ' if is_scheduled(part) else ''}{own:.3g}"
        verdict = f"of {shown} is too {'high' if own > rate else 'low'}"
        seen.append(f"{whose} learning rate {f'is {shown}' if usual and own < rate else verdict}.")
        if whole:
            code = f"keras.optimizers.{kind}(learning_rate={rate:g}{_kept(part)})"
        else:
            lines.append(f"model.optimizer.optimizers[{number}].learning_rate = {rate:g}")

    def edit(draft: Draft) -> None:
        draft.optimizer_code = code
        if whole:
            config = draft.optimizer.get_config() | {"learning_rate": rates[0]}
            draft.optimizer = type(draft.optimizer).from_config(config)
        for number, rate in () if whole else rates.items():
            parts_of(draft.optimizer)[number].learning_rate = rate

    words = f"use a rate of {' and '.join(f'{rate:g}' for rate in sorted(set(rates.values())))}"
    names, calms = ["the optimiser"], all(peak_rate(parts[n], steps) > rates[n] for n in parts)
    return Change(
        "learning-rate",
        names,
        " ".join(seen),
        words,
        "\n".join(lines),
        edit,
        max(grounds),
        calms,
    )


def _kept(optimizer: keras.Optimizer) -> str:
    """Its other settings, where they are not the default."""
    if not type(optimizer).__module__.startswith(("keras.", "tf_keras.")):
        return ""
    usual, own = type(optimizer)().get_config(), optimizer.get_config()
    return "".join(
        f", {key}={value:.6g}" if isinstance(value, float) else f", {key}={value!r}"
        for key, value in own.items()
        if key not in ("name", "learning_rate") and not _same(value, usual.get(key))
    )


def _same(a: object, b: object) -> bool:
    return (
        math.isclose(a, b, rel_tol=1e-6)
        if isinstance(a, float) and isinstance(b, float)
        else a == b
    )


def adam_changes(optimizer: keras.Optimizer) -> list[Change]:
    kind = type(optimizer).__name__
    settings = _kept(optimizer).removeprefix(", ")

    def change(rate: float) -> Change:
        def edit(draft: Draft) -> None:
            draft.optimizer = draft.library.optimizers.Adam(rate)
            draft.optimizer_code = f"keras.optimizers.Adam(learning_rate={rate:g})"

        return Change(
            "optimizer",
            ["the optimiser"],
            f"The optimiser is {kind}{f', with {settings}' if settings else ''}.",
            f"use a plain Adam at a rate of {rate:g}",
            "",
            edit,
            Ground.MILD,
        )

    return [] if kind == "Adam" and not settings else [change(rate) for rate in _ADAPTIVE[:2]]
