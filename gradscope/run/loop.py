"""The one loop over rows. It cuts batches, reads ahead, shows progress and keeps within memory."""

import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Generic, TypeVar

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.progress import SILENT, Reporter
from gradscope.data import Batch, Data
from gradscope.engine.graphs import rows_of
from gradscope.models.failures import OutOfMemory
from gradscope.models.forward import Feed

In = TypeVar("In")
Out = TypeVar("Out")
# The position of a batch's first row, that after its last, and what its step gave; in row order.
Steps = Generator[tuple[int, int, Out], None, None]


@dataclass(frozen=True)
class Rows(Generic[In]):
    """The positions from `start` to `stop`, and how to get a batch of them."""

    stop: int
    read: Callable[[int, int], In]
    start: int = 0
    ahead: bool = False  # whether reading takes long enough to repay a thread


def data_rows(data: Data, start: int = 0, stop: int = sys.maxsize) -> Rows[Batch]:
    return Rows(min(stop, len(data)), data.read, start, ahead=True)


def feed_rows(feed: Feed) -> Rows[Feed]:
    count = len(feed)
    return Rows(count, lambda a, b: feed if b - a == count else rows_of(feed, a, b))


class Loop:
    """Where memory runs out, `size` is halved for good and the step is taken again.

    So a step must return what it finds, and change nothing.
    """

    def __init__(self, size: int = sys.maxsize, progress: Reporter = SILENT) -> None:
        self.size, self._progress = size, progress

    def steps(self, step: Callable[[In], Out], rows: Rows[In], title: str = "") -> Steps[Out]:
        """With a title, this is shown as a pass of its own."""
        start, size = rows.start, self.size
        coming: Future[In] | None = None
        if title:
            self._progress.begin(title, rows.stop - start)
        with ThreadPoolExecutor(1, "gradscope-read") as reader:
            while start < rows.stop:
                stop = min(start + size, rows.stop)
                batch, coming = coming.result() if coming else rows.read(start, stop), None
                if rows.ahead and stop < rows.stop:
                    coming = reader.submit(rows.read, stop, min(stop + size, rows.stop))
                try:
                    found = step(batch)
                except (OutOfMemory, MemoryError) as error:
                    if stop - start == 1:
                        raise OutOfMemory() from error
                    size = self.size = (stop - start + 1) // 2
                    if coming:  # it is too large now, but two reads must not overlap
                        coming.exception()
                    coming = None
                    continue
                yield start, stop, found
                self._progress.advance(stop - start)
                start = stop

    def fold(
        self,
        step: Callable[[In], Out],
        rows: Rows[In],
        merge: Callable[[Out, Out], Out],
        title: str = "",
    ) -> Out:
        with closing(self.steps(step, rows, title)) as steps:
            return reduce(merge, (found for _, _, found in steps))

    def each(self, step: Callable[[In], Out], rows: Rows[In], title: str = "") -> list[Out]:
        return [found for _, _, found in self.steps(step, rows, title)]

    def first(self, step: Callable[[In], Out], rows: Rows[In]) -> Out:
        """For a trial, which makes do with as many of the rows as fit."""
        with closing(self.steps(step, rows)) as steps:
            return next(steps)[2]


@contextmanager
def one_batch(what: str, rows: int, by_choice: bool = True) -> Iterator[None]:
    """Around what cannot be halved. `by_choice`: the batch is all the rows that the user chose."""
    try:
        yield
    except OutOfMemory as error:
        seen = Message("out of memory: {} takes {:,} rows as one batch.", what, rows)
        advice = Message("\nChoose fewer with {--slice=} or {--sample=}.") if by_choice else ""
        raise GradscopeError(seen + advice) from error
