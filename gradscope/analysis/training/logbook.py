"""Where the callback's records go: the history file, TensorBoard and Python's warnings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradscope.analysis.training.events import Events
from gradscope.analysis.training.growing import GrowingFile
from gradscope.analysis.training.history import History, Row
from gradscope.analysis.training.probe import Probe
from gradscope.errors import GradscopeError
from gradscope.public import as_keywords


class Logbook:
    """One model's records, over any number of calls to `fit`."""

    def __init__(self, history: History, log_dir: str | None, arguments: dict[str, Any]) -> None:
        self._history, self._log_dir, self._arguments = history, log_dir, arguments
        self.last_step: int | None = None
        self._rows: list[Row] = []
        self._blanks: Row = {}  # NaN, for weights that are frozen during some of the records
        self._events: Events | None = None
        self._file: GrowingFile | None = None
        self._described: tuple[Probe, int] | None = None  # and the number of warnings
        self._said: set[str] = set()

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
            self._rows = rows if probe.setup.options["output"] else []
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

    def _write_whole(self, probe: Probe, rows: list[Row]) -> None:
        """Write the file with its names and remarks. Without an output, only tell the remarks."""
        weights = probe.engine.names.weights
        latest = {key: values for row in rows for key, values in row.items()}
        self._blanks = {k: np.full_like(v, np.nan) for k, v in latest.items() if len(k) == 3}
        keys = sorted(latest, key=lambda key: weights[key[2]].index if len(key) == 3 else -1)
        with probe.setup.writer("history", self._arguments, rows=len(rows)) as writer:
            filled = [self._blanks | row for row in rows]
            writer.write_rows(0, {key: np.stack([row[key] for row in filled]) for key in keys})
            self._history.describe(writer, probe, keys)
            with writer.commit() as result:
                self._say(result.warnings)
        self._file = GrowingFile(result.path, keys) if result.path else None

    def _say(self, texts: list[str]) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                warnings.warn(f"GradientLogger: {as_keywords(text)}", RuntimeWarning, stacklevel=2)

    @contextmanager
    def _tolerating(self, faults: bool) -> Iterator[None]:
        try:
            yield
        except GradscopeError as error:
            if not faults:
                raise
            self._say([f"{error}\nTraining goes on."])
