"""Building a result, a batch of rows at a time."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.store.checkpoint import Checkpoint, check_identity, load
from gradscope.store.layout import (
    FORMAT,
    FORMAT_VERSION,
    HOLDS_SAMPLES,
    SAMPLES,
    About,
    Key,
    plain,
    storable,
)
from gradscope.store.result import Stored
from gradscope.store.sinks import FileSink, MemorySink
from gradscope.store.target import may_pass, writing


class Writer:
    """Collects one run's output. Nothing appears under `path` until `commit`.

    With no path the result stays in memory. Arrays given whole are kept, not copied. `resume` is
    the run's identity, which turns checkpoints on; with `resuming`, `done` and `state` hold the
    last checkpoint of an interrupted run. Without `samples`, rows of the data are dropped.
    The methods may be called from several threads.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        *,
        rows: int,
        attrs: dict[str, Any],
        protect: Iterable[Path] = (),
        force: bool = False,
        resume: dict[str, Any] | None = None,
        resuming: bool = False,
        samples: bool = True,
    ):
        self.done = 0
        self.state: dict[Key, np.ndarray] = {}
        self._rows, self._left_out = int(rows), () if samples else SAMPLES
        self._about = About({"format": FORMAT, "format_version": FORMAT_VERSION, **plain(attrs)})
        self._identity = None if resume is None else plain({**resume, "number of rows": rows})
        self._order: dict[Key, None] = {}
        self._whole: dict[Key, np.ndarray] = {}
        self._types: dict[Key, tuple[tuple[int, ...], str]] = {}
        self._written: dict[Key, list[tuple[int, int]]] = {}
        self._inherited = False  # the checkpoint on disk is still an earlier run's
        self._closed = False
        self._mutex = threading.RLock()
        self._sink: MemorySink | FileSink
        if path is None:
            self._sink = MemorySink(self._rows)
            return
        path = Path(path).expanduser()
        command, resuming = attrs.get("command", ""), bool(resuming and resume)
        self._sink = sink = FileSink(path, self._rows, command, list(protect), force, resuming)
        self._cleanup = weakref.finalize(self, sink.close, True)
        try:
            with writing(path):
                saved = load(sink.partial) if resuming else None
                if saved:
                    self._restore(sink, saved)
                else:
                    sink.partial.clear()
        except BaseException:
            self._cleanup()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # The same call would meet the user's own error again, so that leaves nothing to resume.
        refused = isinstance(error, GradscopeError) and not may_pass(error)
        self._close(keep=error is not None and (self._inherited or not refused))

    def check_space(self, nbytes: int, advice: str) -> None:
        """Refuse a result of this size if it cannot fit."""
        self._sink.check_space(nbytes, advice)

    def write_rows(self, start: int, arrays: Mapping[Key, Any]) -> None:
        """Store rows from `start` on. Each key is a dataset with one row an example."""
        start = int(start)
        with self._mutex:
            self._check_open()
            for key, values in arrays.items():
                if key[0] in self._left_out:
                    continue
                array = storable(values)
                stop = start + len(array)
                if not 0 <= start <= stop <= self._rows:
                    raise ValueError(f"rows {start}:{stop} of {key} are outside 0:{self._rows}")
                shape, dtype = self._types.get(key, (array.shape[1:], array.dtype.name))
                if array.shape[1:] != shape:
                    raise GradscopeError(
                        f"'{key[-1]}' has shape {array.shape[1:]} for row {start}, but {shape} "
                        "for other rows.\nPad the examples to one shape."
                    )
                self._sink.write(key, start, array.astype(dtype, casting="same_kind", copy=False))
                self._types[key] = shape, dtype
                self._order[key] = None
                self._written[key] = _merged([*self._written.get(key, []), (start, stop)])

    def put(self, key: Key, array: Any) -> None:
        """Store a whole dataset. Checkpoints leave it out, so a resumed run puts it again."""
        if key[0] in self._left_out:
            return
        with self._mutex:
            if key in self._types:
                raise ValueError(f"{key} is already written by rows")
            self._whole[key] = storable(array)
            self._order[key] = None

    def describe(self, key: Key, /, **attrs: object) -> None:
        """Set attributes of a dataset or group, before or after it exists. None sets nothing."""
        given = plain({name: value for name, value in attrs.items() if value is not None})
        with self._mutex:
            self._about.described.setdefault(key, {}).update(given)

    def attribute(self, name: str, value: object) -> None:
        """Of the root."""
        self._about.attrs[name] = plain(value)

    def missing(self, key: Key, reason: str, shape: Iterable[int | None] | None = None) -> None:
        """List a tensor that has no gradient."""
        known = {} if shape is None else {"source_shape": plain(list(shape))}
        with self._mutex:
            self._about.missing[key] = {"reason": reason, **known}

    def warn(self, *texts: str) -> None:
        with self._mutex:
            self._about.warnings[:] = dict.fromkeys([*self._about.warnings, *texts])

    def note(self, *texts: str) -> None:
        with self._mutex:
            self._about.notes[:] = dict.fromkeys([*self._about.notes, *texts])

    def record(self, name: str, value: Any) -> None:
        """Store any JSON value, read back as `result.records[name]`."""
        with self._mutex:
            self._about.records[name] = plain(value)

    def checkpoint(self, rows_done: int, state: Mapping[Key, np.ndarray]) -> None:
        """Record that rows [0, rows_done) and the reducers' state are safe."""
        if self._identity is None or not isinstance(self._sink, FileSink):
            return
        with self._mutex:
            self._check_open()
            self._check_written(rows_done)
            about = self._about
            header = {
                "identity": self._identity,
                "done": int(rows_done),
                "order": list(self._order),
                "types": list(self._types.items()),
                "described": list(about.described.items()),
                "missing": list(about.missing.items()),
                "warnings": about.warnings,
                "notes": about.notes,
                "records": about.records,
            }
            self._sink.save(header, dict(state))
            self._inherited = False

    def keep(
        self, number: int, arrays: dict[Key, np.ndarray], state: Mapping[Key, np.ndarray]
    ) -> None:
        """Save what an earlier pass found, for `kept` in a resumed run, and a first checkpoint."""
        if self._identity and isinstance(sink := self._sink, FileSink):
            with writing(sink.partial.final):
                Checkpoint({}, arrays, synced=True).save(sink.partial, number)
            if not self.state:
                self.checkpoint(0, state)

    def kept(self, number: int) -> dict[Key, np.ndarray] | None:
        found = isinstance(self._sink, FileSink) and self.state and load(self._sink.partial, number)
        return found.state if found else None

    def commit(self) -> Stored:
        """Finish the result, and give the file its name in one atomic step."""
        with self._mutex:
            self._check_open()
            self._check_written(self._rows)
            about = self._about
            for key, entry in about.missing.items():
                about.missing[key] = about.described.get(key, {}) | entry
            order = [key for key in self._order if key in self._types or key in self._whole]
            if any(key[0] in SAMPLES for key in order):
                self.note(HOLDS_SAMPLES)
            about.described = {
                k: v for k, v in about.described.items() if k[0] not in self._left_out
            }
            result = self._sink.commit(order, self._whole, about)
            self._close(keep=False)
            return result

    def _restore(self, sink: FileSink, saved: Checkpoint) -> None:
        header, about = saved.header, self._about
        check_identity(header["identity"], self._identity or {})
        self._types = {tuple(key): (tuple(shape), dtype) for key, (shape, dtype) in header["types"]}
        sink.restore(saved, self._types)
        self.done, self.state, self._inherited = header["done"], saved.state, True
        self._order = dict.fromkeys(map(tuple, header["order"]))
        self._written = {key: [(0, self.done)] for key in self._types}
        about.described = {tuple(key): attrs for key, attrs in header["described"]}
        about.missing = {tuple(key): entry for key, entry in header["missing"]}
        about.warnings, about.notes = header["warnings"], header["notes"]
        about.records = header["records"]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the writer is closed")

    def _check_written(self, rows: int) -> None:
        """Rows never written would read as zeros, which look like gradients."""
        for key, spans in self._written.items():
            start, stop = spans[0]
            if rows and (start > 0 or stop < rows):
                raise ValueError(f"row {0 if start else stop} of {key} was never written")

    def _close(self, keep: bool) -> None:
        with self._mutex:
            self._closed = True
            if isinstance(self._sink, FileSink) and self._cleanup.detach():
                self._sink.close(keep)


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged
