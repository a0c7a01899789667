"""From an alarm to the first guilty step. Each cause is shown by a replay without it."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar

import numpy as np

from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.origins import Start
from gradscope.analysis.recorder.replay import Reading, Replay
from gradscope.analysis.recorder.scene import Scene
from gradscope.analysis.recorder.tape import Tape
from gradscope.analysis.recorder.watch import Alarm
from gradscope.base.errors import GradscopeError, listing
from gradscope.models import dialect
from gradscope.models.naming import Names
from gradscope.models.optimizers import batches_an_update, optimizers_of, schedule_of
from gradscope.run.reducers import RowSet

Found = TypeVar("Found")
_SAME, _JUMP, _RAISED, _FAR, _GROWN = 0.02, 1.5, 2, 10, 10
_FEW_WEIGHTS = 3
_BAD_ROWS = "Mend or drop these rows. Look for a wrong unit, or a code such as -999 for 'missing'."
_OTHER_ROWS = "Check these rows, and their labels."
_OTHER_BATCH = "See how this batch differs from those before it. If the data is sorted, shuffle it."
_UNKNOWN = "The cause is not known. `gradscope doctor` can examine the saved model and batch."


@dataclass
class Verdict:
    step: int
    findings: list[Finding]  # whose rows are positions in the batch
    notes: list[str] = field(default_factory=list)


def rates_at(tape: Tape) -> Callable[[int], list[float]]:
    """Each optimiser's rate at a step that was logged."""
    optimizers, logged = optimizers_of(tape.model), list(tape.logged)
    schedules, starts, now = list(map(schedule_of, optimizers)), [x.step for x in logged], tape.step

    @cache
    def rates(step: int) -> list[float]:
        kept = logged[max(0, int(np.searchsorted(starts, step, "right")) - 1)].rates
        return [
            schedule((step - now) // batches_an_update(optimizer)) if rate is None else float(rate)
            for optimizer, schedule, rate in zip(optimizers, schedules, kept, strict=True)
        ]

    return rates


class Inquest(ExitStack):
    def __init__(self, tape: Tape, alarm: Alarm) -> None:
        super().__init__()
        self.tape, self.alarm, self.rates = tape, alarm, rates_at(tape)
        self.replay, self._oldest = self.enter_context(closing(Replay(tape))), min(tape.taken)
        self.scene = cache(lambda step: Scene(self.replay, step))
        self.readings: dict[int, Reading] = {}

    def verdict(self) -> Verdict | None:
        """None where it only `follows` an earlier failure, and has no cause of its own."""
        end, exact = self._replayed(), self._is_exact()
        if end is None or not (exact or self._is_near(end)):
            why, self.readings = self._why_not_found(), {}
            return None if self.alarm.follows else self._unknown(self.alarm.step, why)
        self._end, bar = end, self.alarm.levels.bar
        since = self._end if self.alarm.since is None else self.alarm.since
        losses = {n: r.loss for n, r in self.readings.items() if r.loss is not None and n <= end}
        while losses.get(since - 1, -math.inf) > bar:
            since -= 1
        ill = [n for n, loss in losses.items() if n >= since and bar < loss < math.inf]
        self._first = ill[0] if ill else end
        onset = next((n for n in ill if losses[n] > _FAR * abs(bar)), self._first)
        self._has_grown = self.alarm.follows or self._first < end
        # Only where the loss stays high from there to the end is a short replay proof enough.
        self._unbroken = self.alarm.kind == "spike" or set(range(onset, end)) <= {*ill}
        causes: list[Callable[[], Verdict | None]] = [
            lambda: self._by_rows(onset) if ill or self.alarm.kind == "collapse" else None,
            self._by_nan_rows,
            self._by_raised_rate,
            lambda: self._by_rows(self._first - 1, whole=False),
            self._by_weight,
            lambda: None if ill else self._by_rows(end, whole=False),
            self._by_rate,
            lambda: self._unknown(self._first),
        ]
        causes = [self._by_nan_rows, self._by_weight] if self.alarm.follows else causes
        if not (found := next(filter(None, map(_attempt, causes)), None)):
            return None
        if not exact:
            found.notes.append(
                "The replay's losses differ from the run's, as they do where a random draw cannot "
                "be repeated, or a callback changes the weights. It fails at the same step."
            )
        return found

    def _replayed(self) -> int | None:
        """The step at which the replay fails as the run did."""
        replay, kind = self.replay, self.alarm.kind
        replay.seek(self._oldest)
        if kind == "collapse" and replay.is_constant():
            return None
        for step in self.tape.taken:
            self.readings[step] = reading = replay.take(step)
            if not reading.finite:
                return step if kind == "non-finite" else None
            if kind == "collapse" and replay.is_constant():
                return step
        losses = {n: r.loss or 0 for n, r in self.readings.items() if n >= self.alarm.step}
        peak = max(losses, key=losses.__getitem__)
        return peak if kind == "spike" and losses[peak] > self.alarm.levels.bar else None

    def _is_exact(self) -> bool:
        """Up to the first high loss, after which rounding grows."""
        for call in (x for x in self.tape.logged if x.step in self.readings and x.count == 1):
            replayed = self.readings[call.step].loss
            if call.loss is not None and replayed is not None:
                if not call.loss <= self.alarm.levels.bar:
                    return not replayed <= self.alarm.levels.bar
                if not math.isclose(replayed, call.loss, rel_tol=_SAME, abs_tol=1e-6):
                    return False
        return True

    def _is_near(self, end: int) -> bool:
        """Whether a replay with other draws fails where the run did."""
        if self.alarm.kind == "spike":
            return True
        return end >= (self.alarm.step - 1 if self.alarm.by_loss else self.tape.snapshots[-1].step)

    def _why_not_found(self) -> str:
        if not self.readings:
            return f"It began before step {self._oldest:,}, the oldest that was kept."
        return (
            "A replay of the last steps does not reproduce it, as happens where a random draw "
            "cannot be repeated, or a callback changes the weights."
        )

    # What happened

    def _outcome(self) -> str:
        kind, usual = self.alarm.kind, self.alarm.levels.median + self.alarm.levels.zero
        if kind == "spike":
            peak = (
                self.readings[self._end].loss
                if self.readings
                else max(self.tape.losses(self.alarm.step))
            )
            return f"the loss jumps from about {usual:.3g} to {peak:.3g}"
        when = f"at step {self._end:,}" if self.readings else f"by step {self.alarm.step:,}"
        if kind == "collapse":
            return f"the output becomes the same for every row {when}"
        return f"training turns NaN or infinite {when}"

    def _unknown(self, step: int, why: str = "") -> Verdict:
        seen = self._outcome()
        message = f"{seen[0].upper()}{seen[1:]}. " + (
            why or f"No row of that step, and no lower rate, is shown to decide it.{self._growth()}"
        )
        finding = Finding(self.alarm.kind, "error", ["the model"], message.strip(), _UNKNOWN)
        return self._with_nan(step, finding)

    def _with_nan(self, step: int, finding: Finding) -> Verdict:
        """The cause, and then where the NaN that followed it starts."""
        severity: Severity = "error" if self.alarm.kind != "spike" else "warning"
        findings = [replace(finding, severity=severity)]
        is_traceable = self.readings and self.alarm.kind == "non-finite"
        if is_traceable and (start := _attempt(lambda: self.scene(self._end).start)):
            message = f"The NaN comes at step {self._end:,}. {start.message}{self._drift(start)}"
            findings.append(Finding("non-finite", "error", [start.where], message, start.advice))
        return Verdict(step, findings)

    # The causes

    def _is_sound(self, replay: Replay, steps: range, batch: object = None) -> bool:
        """`batch` stands in for the first. A high loss counts up to where the trouble began."""
        for step in steps:
            reading, batch = replay.take(step, batch), None
            is_high = (reading.loss or -math.inf) > self.alarm.levels.bar
            if not reading.finite or (is_high and (self._unbroken or step <= self._first + 1)):
                return False
        return not (self.alarm.kind == "collapse" and replay.is_constant())

    def _is_sound_with(self, step: int, batch: object, briefly: bool = False) -> bool:
        """`briefly`, since a later batch may hold another such row."""
        self.replay.seek(step)
        last = max(step, self._first) + 1 if briefly and self.alarm.levels.steps else self._end
        return self._is_sound(self.replay, range(step, min(last, self.tape.step - 1) + 1), batch)

    def _is_singular(self) -> bool:
        """Whether the NaN comes of a value that an operation cannot take, and not of growth."""
        if self.alarm.kind != "non-finite":
            return False
        start = _attempt(lambda: self.scene(self._end).start)
        return bool(start and not start.overflow)

    def _by_rows(self, step: int, whole: bool = True) -> Verdict | None:
        """The fewest rows without which the failure stays away."""
        if step < self._oldest:
            return None
        scene = self.scene(step)
        is_one_event = self._unbroken and not self._is_singular()
        trials = [(rows, scene.odd_values(rows), scene.without(rows)) for rows in scene.suspects()]
        if whole and step > self._oldest:
            rows = list(range(scene.rows))
            odd = scene.odd_values(rows, self.scene(step - 1))
            trials += [] if trials and odd else [(rows, odd, self.replay.batch(step - 1))]
        for rows, odd, batch in trials:
            if not self._is_sound_with(step, batch, briefly=bool(odd) and is_one_event):
                continue
            what = f"hold {odd[1]}" if odd else "are what sets it off"
            message = (
                f"These rows {what}. With them, {self._outcome()}. Without them, step {step:,} is "
                "sound."
            )
            advice = _BAD_ROWS if odd else _OTHER_ROWS if len(rows) < scene.rows else _OTHER_BATCH
            names, named = [odd[0] if odd else "the data"], RowSet.of(rows)
            return self._with_nan(
                step, Finding("outlier-examples", "error", names, message, advice, named)
            )
        return None

    def _by_nan_rows(self) -> Verdict | None:
        if self.alarm.kind != "non-finite" or not (start := (scene := self.scene(self._end)).start):
            return None
        if not start.positions or (start.overflow and self._has_grown):
            return None
        are_all = len(start.positions) == scene.rows and self._end > self._oldest
        if are_all and not self._is_sound_with(self._end, self.replay.batch(self._end - 1)):
            return None
        message = start.message
        if odd := scene.odd_values(start.positions):
            message += f" These rows hold {odd[1]}."
        elif _attempt(lambda: scene.is_sound_in_inference(self._end)):
            message += " In inference these rows are sound: it needs dropout or batch statistics."
        elif _attempt(lambda: scene.is_sound_in_inference(self._oldest)):
            message += (
                f" With the weights of step {self._oldest:,}, the same rows are sound: training "
                "has moved that operation's argument."
            )
        advice = f"{_BAD_ROWS} {start.advice}" if odd else start.advice
        rows = RowSet.of(start.positions)
        return Verdict(
            self._end, [Finding("non-finite", "error", [start.where], message, advice, rows)]
        )

    def _is_sound_under(self, caps: list[float]) -> bool:
        def capped(step: int) -> list[float]:
            return list(map(min, self.rates(step), caps))

        with closing(Replay(self.tape, capped)) as replay:
            replay.seek(self._oldest)
            for step in range(self._oldest, self._first):
                replay.take(step)
            return self._is_sound(replay, range(self._first, self._end + 1))

    def _by_raised_rate(self) -> Verdict | None:
        steps = [call.step for call in self.tape.logged if call.step < self._oldest]
        steps = (
            steps[:: len(steps) // 64 + 1] + steps[-1:] + list(range(self._oldest, self._first + 1))
        )
        rates = np.array([self.rates(step) for step in steps])
        if not rates.size:
            return None
        now, lowest = rates[-2:].max(axis=0), rates.min(axis=0)
        if not (now > _RAISED * lowest).any():
            return None
        part = int(np.argmax(now / (lowest + 1e-30)))
        own, caps = rates[:, part], now.copy()
        calm = own[own < now[part] / _RAISED].max()
        for rate in dict.fromkeys([calm, max(calm / _FAR, lowest[part])]):
            caps[part] = rate
            if self._is_sound_under(caps.tolist()):
                break
        else:
            return None
        jumps = [
            n
            for n, a, b in zip(steps[1:], own, own[1:], strict=False)
            if b > _JUMP * a and b > rate
        ]
        is_sudden = bool(jumps) and jumps[-1] >= self._oldest
        if not is_sudden and self._is_singular():  # a lower rate would only put that off
            return None
        step = jumps[-1] if is_sudden else max(self._oldest, self._first - 1)
        message = (
            f"No row is guilty. The learning rate rose from {rate:.3g} to {now[part]:.3g} "
            f"{'at' if is_sudden else 'by'} step {step:,}, and {self._outcome()}. "
            f"At {rate:.3g}, the same steps are sound."
        )
        advice = f"Change the schedule or the callback, so that the rate stays at {rate:.3g} here."
        return self._with_nan(
            step, Finding("learning-rate", "error", ["the optimiser"], message, advice)
        )

    def _by_weight(self) -> Verdict | None:
        """A value that an operation cannot take, whatever the row."""
        start = self.scene(self._end).start if self.alarm.kind == "non-finite" else None
        if not start or (start.overflow and self._has_grown):
            return None
        few = start.weights if len(start.weights) <= _FEW_WEIGHTS else []
        message = f"No row is guilty. {start.message}{self._drift(start) or self._growth()}"
        names = [start.where, *few]
        return Verdict(self._end, [Finding("non-finite", "error", names, message, start.advice)])

    def _by_rate(self) -> Verdict | None:
        rates = self.rates(self._first)
        for factor in (_FAR, _FAR**2) if rates else ():
            if self._is_sound_under(lower := [rate / factor for rate in rates]):
                shown, safe = (listing(f"{rate:.3g}" for rate in x) for x in (rates, lower))
                message = (
                    f"No row is guilty. At a learning rate of {shown}, {self._outcome()}. "
                    f"At {safe}, the last {self._end - self._oldest + 1} steps are sound."
                    f"{self._growth()}"
                )
                advice = f"Try a rate of {safe}, or let `gradscope doctor` look for a deeper cause."
                finding = Finding("learning-rate", "error", ["the optimiser"], message, advice)
                return self._with_nan(max(self._oldest, self._first - 1), finding)
        return None

    def _drift(self, start: Start) -> str:
        is_few = 0 < len(start.weights) <= _FEW_WEIGHTS and not start.overflow
        return self._growth(start.weights) if is_few else ""

    def _growth(self, names: Iterable[str] = ()) -> str:
        """How these weights have moved over the run, or else the one that has grown manyfold."""
        self.replay.seek(step := self._end if names else self._first)
        own, moves = Names(self.replay.model).weights, {}
        for name, weight in Names(self.tape.model).weights.items():
            if first := self.tape.first.get(id(dialect.tf_variable(weight.source))):
                values = np.asarray(own[name].variable, float)
                moves[name] = first[0], first[1:], (values.min(), values.max())

        def growth(name: str) -> float:
            before, after = (np.abs(ends).max() for ends in moves[name][1:])
            return float(after / max(before, 0.1))

        largest = sorted((name for name in moves if growth(name) > _GROWN), key=growth)[-1:]
        return "".join(
            f" The weight {name} went from {_span(moves[name][1])} at step {moves[name][0]:,} to "
            f"{_span(moves[name][2])} at step {step:,}."
            for name in (names or largest)
            if name in moves
        )


def _span(ends: tuple[float, float]) -> str:
    low, high = (f"{end:.3g}" for end in ends)
    return low if low == high else f"[{low}, {high}]"


def _attempt(test: Callable[[], Found]) -> Found | None:
    """A model that the tracer cannot follow still gets the other tests."""
    try:
        return test()
    except GradscopeError:
        return None
