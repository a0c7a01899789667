"""Passes over the data: where their steps are computed, and those that come before the main one."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np

from gradscope.data import Batch
from gradscope.run import cluster
from gradscope.run.job import Job, Steps
from gradscope.run.reducers import Totals, merged
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer

Arrays = dict[Key, np.ndarray]


def steps_of(job: Job, arguments: Mapping[str, object], start: int) -> Steps:
    if job.setup.options["workers"] or job.setup.options["ray"]:
        return cluster.cluster_steps(job, dict(arguments), start)
    return local_steps(job, start, len(job.setup.data))


def local_steps(job: Job, start: int, stop: int) -> Steps:
    """Compute positions start to stop in this process, reading one batch ahead."""
    size, data = job.batch_size, job.setup.data
    with ThreadPoolExecutor(1, "gradscope-read") as reader:

        def read(position: int) -> Future[Batch] | None:
            end = min(position + size, stop)
            return reader.submit(data.read, position, end) if position < stop else None

        coming = read(start)
        for position in range(start, stop, size):
            assert coming
            batch, coming = coming.result(), read(position + size)
            yield position, position + len(batch), job.step_within_memory(batch)


class Passes:
    """What a job must know of all the rows before it can take the first."""

    def __init__(self, setup: Setup, writer: Writer, witness: Arrays) -> None:
        self._setup, self._writer, self._witness, self._count = setup, writer, witness, 0

    def kept(self, compute: Callable[[], Arrays]) -> Arrays:
        """Computed once, however often the run is resumed."""
        self._count += 1
        if (found := self._writer.kept(self._count)) is None:
            found = compute()
            self._writer.keep(self._count, found, self._witness)
        return found

    def totals(self, title: str, kind: type[Job], **arguments: object) -> Totals:
        setup, totals = self._setup, Totals()
        job = kind(setup, **arguments)
        setup.begin_pass(title, len(setup.data))
        with closing(steps_of(job, arguments, 0)) as steps:
            for start, stop, step in steps:
                totals = merged(totals, step.totals)
                if setup.progress:
                    setup.progress.advance(stop - start)
        return totals
