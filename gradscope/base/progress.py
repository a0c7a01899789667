"""Progress: a bar in a terminal or a notebook, and now and then a line in a log."""

import html
import sys
import time
from typing import Self

from rich import progress as bars

from gradscope.base import options
from gradscope.base.errors import size_text
from gradscope.base.text import Terminal, counted, safe_lines

SECONDS_BETWEEN_LINES = 30.0


class Reporter:
    """What a run tells of its progress. This one shows nothing."""

    def note(self, text: str) -> None: ...

    def stage(self, name: str) -> None:
        """Work that is not counted in rows."""

    def begin(self, title: str, rows: int) -> None:
        """A pass other than the main one."""

    def start(self, rows: int, nbytes: int | None, done: int = 0) -> None:
        """The main pass."""

    def advance(self, rows: int) -> None: ...


SILENT = Reporter()


class Listener(Reporter):
    """A caller's own object, to which every pass is a start."""

    def __init__(self, own: options.Progress) -> None:
        self._own = own

    def note(self, text: str) -> None:
        self._own.note(text)

    def begin(self, title: str, rows: int) -> None:
        self.start(rows, None)

    def start(self, rows: int, nbytes: int | None, done: int = 0) -> None:
        self._own.start(rows, nbytes, done)

    def advance(self, rows: int) -> None:
        self._own.advance(rows)


def reporter(given: options.Progress | bool | None) -> Reporter:
    if given is None or isinstance(given, bool):
        return SILENT
    return given if isinstance(given, Reporter) else Listener(given)


class Progress(Reporter):
    def __init__(self) -> None:
        self.said: set[str] = set()
        self._terminal = Terminal(stderr=True)
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.TaskProgressColumn("{task.completed:,} of {task.total:,}"),
            bars.TimeRemainingColumn(),
            console=self._terminal,
            transient=True,
            refresh_per_second=4,
            disable=not self._terminal.is_interactive,
        )
        self._task = self._bar.add_task("Loading", total=None)
        self._rows = self._done = 0
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.live.stop()

    def note(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self._say(text)

    def stage(self, name: str) -> None:
        if self._done >= self._rows:
            self._bar.update(self._task, description=name, refresh=True)

    def start(self, rows: int, nbytes: int | None, done: int = 0) -> None:
        size = "" if nbytes is None else f"; the result will take about {size_text(nbytes)}"
        resumed = f"; resuming after {done:,}" if done else ""
        self._say(f"Computing {counted(rows, 'example')}{size}{resumed}.")
        self._reset("Computing", rows, done)

    def begin(self, title: str, rows: int) -> None:
        """Where there is no bar, each title is said once."""
        if self._bar.disable:
            self.note(f"{title.partition(',')[0]}.")
        self._reset(title, rows, 0)

    def _reset(self, title: str, rows: int, done: int) -> None:
        self._rows, self._done = rows, done
        self._bar.reset(self._task, total=rows, completed=done, description=title)

    def advance(self, rows: int) -> None:
        self._done += rows
        self._bar.advance(self._task, rows)
        if self._bar.disable and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._say(f"{self._done:,} of {self._rows:,} done.")

    def _say(self, text: str) -> None:
        self._terminal.print(safe_lines(text), style="dim", soft_wrap=True)


class NotebookProgress(Reporter):
    """A browser's own bar. rich's would need ipywidgets."""

    def __init__(self) -> None:
        self._rows = self._done = 0
        self._title, self._shown = "", 0.0
        self._display = sys.modules["IPython.display"].display(
            self._page("Loading"), raw=True, display_id=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._display.update({"text/plain": "", "text/html": ""}, raw=True)

    def note(self, text: str) -> None:
        self._display.update(self._page(text), raw=True)

    def stage(self, name: str) -> None:
        self.note(name)

    def start(self, rows: int, nbytes: int | None, done: int = 0) -> None:
        self.begin("Computing", rows)
        self.advance(done)

    def begin(self, title: str, rows: int) -> None:
        self._title, self._rows, self._done = title, rows, 0

    def advance(self, rows: int) -> None:
        self._done += rows
        if time.monotonic() - self._shown > 0.25:
            self._shown = time.monotonic()
            self.note(f"{self._title}: {self._done:,} of {self._rows:,}")

    def _page(self, text: str) -> dict[str, str]:
        share = f' value="{self._done / self._rows}"' if self._rows else ""
        return {
            "text/plain": text,
            "text/html": f"<progress{share}></progress> {html.escape(text)}",
        }


def progress_bar() -> Progress | NotebookProgress:
    return NotebookProgress() if Terminal().is_jupyter else Progress()
