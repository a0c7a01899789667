"""Watching a run for a NaN, a spike or a collapse, at little cost to each step."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from gradscope.analysis.recorder.intake import Logs
from gradscope.analysis.recorder.levels import Levels, has_risen
from gradscope.analysis.recorder.readings import LossReader
from gradscope.analysis.recorder.replay import Replay
from gradscope.analysis.recorder.tape import Logged, Snapshot, Tape, is_finite, is_scaled_away
from gradscope.analysis.training.stepping import own_random_state
from gradscope.models import dialect, losses

Kind = Literal["non-finite", "spike", "collapse"]
_EVERY = 16  # calls from one reckoning of the levels to the next
_STILL = 0.1  # of its movement in the window before: a weight that gets no more gradient
_ONE_MISTAKE, _MOST_WEIGHT = 1.0, 1000  # of a cross-entropy, and of a class


@dataclass(frozen=True)
class Alarm:
    kind: Kind
    step: int  # at which it was seen
    levels: Levels
    since: int | None = None  # the step at which the loss passed the bar
    by_loss: bool = True  # or else a snapshot showed it, some steps later
    follows: bool = False  # the loss has not come down since an earlier alarm


class Watch:
    def __init__(self, model: keras.Model, step: int) -> None:
        self.tape, self.reader, self._levels = Tape(model, step), LossReader(model), Levels()
        self._since: int | None = None  # while it is set, the snapshots stay
        self._told: set[Kind] = set()
        self._high: float | None = None  # the bar of an alarm, until the loss is under it again
        self._moved, self._calls = 0.0, 0
        compiled = str(tf.nest.flatten(losses.saved_loss(model))).lower()
        self._floor = _ONE_MISTAKE if "crossentropy" in compiled else 0.0

    def after(self, call: Logged, logs: Logs) -> Alarm | None:
        tape, loss = self.tape, self.reader(logs)
        call.loss, self._calls = loss, self._calls + 1
        if loss is not None and not math.isfinite(loss):
            return self._alarm("non-finite", call.step)
        if self._since is None and loss is not None and loss > self._levels.bar and not self._high:
            self._since = call.step
        if self._since is None and (self._calls <= _EVERY or not self._calls % _EVERY):
            self._levels = Levels.of(tape.losses(), self._floor)
        begun = tape.snapshots[-1].step if self._since is None else self._since
        return self.check() if tape.step - begun >= tape.window else None

    def check(self) -> Alarm | None:
        """At the end of a window, and of the run. Unless it alarms, it takes a snapshot."""
        tape, since = self.tape, self._since
        if not tape.taken or tape.snapshots[-1].step == tape.step:
            return None
        now = tape.now()
        # A ReLU can turn NaN into 0, so the loss may not show it.
        if not all(map(is_finite, now.values.values())) or is_scaled_away(tape.model):
            return self._alarm("non-finite", tape.step - 1, by_loss=False)
        recent = tape.losses(tape.snapshots[-1].step)
        if self._high and recent and np.median(recent) < self._high:
            self._high = None
        if "collapse" not in self._told and self._has_collapsed(now):
            return self._alarm("collapse", tape.step - 1, by_loss=False)
        is_new = "spike" not in self._told
        if since is not None and is_new and self._weighted(since).is_spike(tape.losses(since)):
            return self._alarm("spike", since)
        self.go_on(now)
        return None

    def go_on(self, now: Snapshot) -> None:
        self.tape.keep(now)
        self._since = None

    def _alarm(self, kind: Kind, step: int, by_loss: bool = True) -> Alarm:
        alarm = Alarm(kind, step, self._levels, self._since, by_loss, bool(self._high))
        self._told |= {kind, "spike"}  # after any failure, a high loss is no news
        last = self.tape.losses(self.tape.step - _EVERY // 2)
        if not last or np.median(last) > self._levels.bar:
            self._high = self._levels.bar
        return alarm

    def _weighted(self, since: int) -> Levels:
        """One mistake on a row of a rare class counts for as much more as that row does."""
        batches = (taken.batch for step, taken in self.tape.taken.items() if step >= since)
        weights = [b[2] for b in batches if isinstance(b, tuple) and b[2:]]
        most = max(
            (np.max(w) for w in tf.nest.flatten(weights) if isinstance(w, tf.Tensor)), default=1
        )
        return replace(self._levels, floor=self._floor * float(np.clip(most, 1, _MOST_WEIGHT)))

    def _has_collapsed(self, now: Snapshot) -> bool:
        """The model is run only after the loss has risen, or once its first layer stops."""
        tape, last = self.tape, self.tape.snapshots[-1]
        first = [id(dialect.tf_variable(weight)) for weight in tape.model.trainable_weights[:1]]
        changes = (np.subtract(now.values[n], last.values[n]) for n in first if n in last.values)
        before, steps = self._moved, now.step - last.step
        self._moved = max((float(np.abs(change).max()) / steps for change in changes), default=0)
        has_stopped = self._moved < _STILL * before
        middle, start = tape.step - tape.window // 3, tape.snapshots[0].step
        earlier = tape.losses(start, max(last.step, (start + middle) / 2))
        if not (has_stopped or self._since is not None or has_risen(earlier, tape.losses(middle))):
            return False
        with own_random_state(0):
            replay = Replay(tape)
            if not replay.is_constant():
                return False
            replay.seek(start)
            return has_stopped or not replay.is_constant()
