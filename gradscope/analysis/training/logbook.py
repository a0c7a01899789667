"""Where the callback's records go: the history file, TensorBoard and Python's warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gradscope.analysis.training.earlier import Earlier, read_earlier
from gradscope.analysis.training.events import Events
from gradscope.analysis.training.growing import GrowingFile
from gradscope.analysis.training.history import History, Row
from gradscope.analysis.training.place import Destination
from gradscope.analysis.training.probe import Probe
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import with_keywords
from gradscope.run.options import as_json, meaning
from gradscope.run.result_file import writer_for
from gradscope.store.layout import plain
from gradscope.store.reader import command_of


@dataclass(frozen=True)
class Start:
    """Where a call to `fit` begins."""

    step: int  # as far as the optimiser knows
    epoch: int
    resumed: bool
    restored: bool  # by BackupAndRestore, so the earlier run was interrupted
    every: int | None  # the steps between records, or None for an epoch
    steps_per_epoch: int | None


class Logbook:
    """One model's records, over any number of calls to `fit`."""

    def __init__(
        self,
        history: History,
        log_dir: str | None,
        place: Destination | None,
        arguments: dict[str, object],
    ) -> None:
        self._history, self._log_dir, self._arguments = history, log_dir, arguments
        self._place = place
        self.last_step: int | None = None
        self._rows: list[Row] = []
        self._blanks: Row = {}  # NaN, for weights that are frozen during some of the records
        self._events: Events | None = None
        self._file: GrowingFile | None = None
        self._described: tuple[Probe, int] | None = None  # and the number of warnings
        self._said: set[str] = set()

    def begin(self, probe: Probe, start: Start) -> int:
        """Make the first record, or take up an earlier run's history. Returns the current step."""
        place, step = self._place, None
        if place and command_of(place.path) == "history":
            options = plain(as_json({**self._arguments, **meaning(probe.setup.options)}))
            if start.resumed and (earlier := read_earlier(place.path, probe, options)):
                step = self._resume(probe, start, earlier)
            if step is None:
                self._set_aside("This run does not continue it")
        if step is None:
            # After a new optimiser, the count is no place in the earlier curves.
            counted = start.step >= max(1, start.epoch * (start.steps_per_epoch or 0))
            if start.resumed and counted and not place:
                self._restart_events(start.step)
            self.record(probe, step := start.step, start.epoch)
        return step

    def _resume(self, probe: Probe, start: Start, earlier: Earlier) -> int | None:
        """None if the earlier history is of another run."""
        epochs = {int(row["history", "step"]): int(row["history", "epoch"]) for row in earlier.rows}
        # A new optimiser counts from 0, so the records say how far the finished epochs went.
        step = max([start.step, *(s for s, epoch in epochs.items() if epoch <= start.epoch)])
        if start.every and not start.step:
            step = max(step, start.epoch * (start.steps_per_epoch or 0))
        reading, options = probe.read(), probe.setup.options
        noisy = options["training"] or options["of"] == "step"
        if step < min(epochs) or (step in epochs and not earlier.passes_through(reading, noisy)):
            return None
        # An interrupted epoch is trained again. Any other later records are of another branch.
        interrupted = start.restored and max(epochs.values()) <= start.epoch + 1
        if max(epochs) > step and not interrupted:
            self._set_aside(f"This run goes back to step {step}, and continues from there")
        self._rows = [row for row in earlier.rows if row["history", "step"] <= step]
        self._history.resume(self._rows, earlier.entries, reading.chance)
        self._said.update(self._history.warnings)
        due = step % start.every == 0 if start.every else start.epoch not in epochs.values()
        if due and step not in epochs:
            self._restart_events(step)
            self.record(probe, step, start.epoch)
        else:
            self._restart_events(step + 1)
            self._save(probe, self._rows)
            self.last_step = step
            if step in epochs:
                self._history.previous = reading.weights
        return step

    def _set_aside(self, why: str) -> None:
        assert self._place
        name, kept = self._place.path.name, self._place.set_aside()
        self._say([f"{name!r} held an earlier history, which is now {kept.name!r}. {why}."])

    def _restart_events(self, step: int) -> None:
        if self._log_dir is not None:
            self._events = Events(self._log_dir, self._history)
            self._events.restart(step)

    def record(self, probe: Probe, step: int, epoch: int) -> None:
        """Only the first record raises: a fault after that must not cost the training run."""
        first = self.last_step is None
        with self._tolerating(not first):
            reading = probe.read()
            row = self._history.row(reading, step, f"step {step}")
            rows = [*self._rows, {**row, ("history", "epoch"): np.asarray(epoch, np.int64)}]
            self._say(self._history.warnings)
            with self._tolerating(not first):
                self._save(probe, rows)
            with self._tolerating(not first):
                if self._log_dir is not None:
                    self._events = self._events or Events(self._log_dir, self._history)
                    self._events.add(row, reading)
            self._rows = rows if self._place else []
        self.last_step = step

    def close_events(self) -> None:
        events, self._events = self._events, None
        if events:
            with self._tolerating(True):
                events.close()

    def _save(self, probe: Probe, rows: list[Row]) -> None:
        # Forgotten until this succeeds, so that the record after a failure writes all anew.
        described, self._described = self._described, None
        now = probe, len(self._history.warnings)
        if described != now:
            self._write_whole(probe, rows)
        elif self._file:
            self._file.save(len(rows) - 1, self._blanks | rows[-1])
        self._described = now
        if (place := self._place) and place.path != place.asked:
            taken, own = place.asked.name, place.path.name
            self._say([f"Another run has written {taken!r}, so this history goes on in {own!r}."])

    def _write_whole(self, probe: Probe, rows: list[Row]) -> None:
        """Write the file with its names and remarks. Without an output, only tell the remarks."""
        weights = probe.engine.names.weights
        latest = {key: values for row in rows for key, values in row.items()}
        self._blanks = {k: np.full_like(v, np.nan) for k, v in latest.items() if len(k) == 3}
        keys = sorted(latest, key=lambda key: weights[key[2]].index if len(key) == 3 else -1)
        if self._place:
            self._place.follow()
            probe.setup.options["output"] = self._place.path
        with writer_for(probe.setup, "history", self._arguments, rows=len(rows)) as writer:
            filled = [self._blanks | row for row in rows]
            writer.write_rows(0, {key: np.stack([row[key] for row in filled]) for key in keys})
            self._history.describe(writer, probe, keys)
            with writer.commit() as result:
                self._say(result.warnings)
        if self._place:
            self._place.written()
            self._file = GrowingFile(self._place, keys)

    def _say(self, texts: list[str]) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                warnings.warn(
                    f"GradientLogger: {with_keywords(text)}", RuntimeWarning, stacklevel=2
                )

    @contextmanager
    def _tolerating(self, faults: bool) -> Iterator[None]:
        try:
            yield
        except GradscopeError as error:
            if not faults:
                raise
            self._say([error.message + "\nTraining goes on."])
