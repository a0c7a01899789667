"""Carrying out a job: its earlier passes, its main one, and writing what that gives."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.options import Model, Options
from gradscope.run import cluster
from gradscope.run.identity import WITNESS, check_witness, witness
from gradscope.run.job import Arrays, BatchResult, Job, Passes
from gradscope.run.loop import Steps, data_rows
from gradscope.run.reducers import Totals, from_state, merged, to_state
from gradscope.run.result_file import add_remarks, writer_for
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer

_CHECKPOINT_SECONDS = 1.0
_WARNED = "warned"  # in a checkpoint: the topics of the warnings so far, which are given once


def run(
    kind: type[Job], model: Model, data: object, arguments: dict[str, object], options: Options
) -> Stored:
    """Carry out a command: `kind(setup, **arguments)` over every batch."""
    if options["resume"] and options["output"] is None:
        raise GradscopeError("resume needs a file to carry on with. Give output= as well.")
    if _is_spread(options):
        cluster.check(model, options)
    with (
        kind.set_up(model, data, options, arguments) as setup,
        writer_for(setup, kind.command, arguments, kind.ignores) as writer,
    ):
        job = kind(setup, **arguments)
        seen = witness(job) if options["output"] else {}
        if writer.state:
            check_witness({key: v for key, v in writer.state.items() if key[0] == WITNESS}, seen)
        if prepared := job.prepare(Passes(setup, writer, seen, _steps_of)):
            arguments = arguments | {"prepared": prepared}
        nbytes = job.nbytes()
        writer.check_space(nbytes, job.cheaper)
        recorder = _Recorder(writer, setup, seen)
        setup.progress.start(len(setup.data), nbytes, writer.done)
        # Where rows go singly, the first need not go again.
        is_known = not (writer.done or prepared or job.program.is_built or _is_spread(options))
        steps = _after_first(job) if is_known else _steps_of(job, arguments, writer.done)
        totals = recorder.take(steps)
        add_remarks(writer, setup)
        job.finish(writer, totals)
        return writer.commit()


def _steps_of(job: Job, arguments: Mapping[str, object], start: int = 0) -> Steps[BatchResult]:
    if _is_spread(job.setup.options):
        return cluster.cluster_steps(job, arguments, start)
    return job.loop.steps(job.step, data_rows(job.setup.data, start))


def _after_first(job: Job) -> Steps[BatchResult]:
    yield 0, 1, vars(job).pop("first_step", None) or job.step(job.setup.first())
    job.setup.progress.advance(1)
    yield from _steps_of(job, {}, 1)


def _is_spread(options: Options) -> bool:
    return bool(options["workers"] or options["ray"])


class _Recorder:
    """Writes each step while the next is computed, and saves checkpoints."""

    def __init__(self, writer: Writer, setup: Setup, seen: Arrays) -> None:
        self._writer, self._setup, self._seen = writer, setup, seen
        self._due = 0.0
        state = {key: value for key, value in writer.state.items() if key[0] != WITNESS}
        for key in [key for key in state if key[0] == _WARNED]:
            setup.data.log.warn(str(state.pop(key)), topic=key[1])
        # One value, so that no interrupt can find the count and the totals out of step.
        self._reached = writer.done, from_state(state)

    def take(self, steps: Steps[BatchResult]) -> Totals:
        try:
            with closing(steps), ThreadPoolExecutor(1, "gradscope-write") as pool:
                writing: Future[None] | None = None
                for start, stop, out in steps:
                    if writing:
                        writing.result()
                    writing = pool.submit(self._record, start, stop, out)
                if writing:
                    writing.result()
        except BaseException:
            if self._reached[0]:
                with suppress(GradscopeError):
                    self._checkpoint()
            raise
        return self._reached[1]

    def _record(self, start: int, stop: int, out: BatchResult) -> None:
        names = self._setup.data.names(self._setup.data.index[start:stop])
        named = {} if names is None else {("examples", "name"): names}
        self._writer.write_rows(start, out.rows | named)
        self._reached = stop, merged(self._reached[1], out.totals)
        if time.monotonic() >= self._due and stop < len(self._setup.data):
            self._checkpoint()

    def _checkpoint(self) -> None:
        began = time.monotonic()
        add_remarks(self._writer, self._setup)  # a resumed run will not read these rows again
        done, totals = self._reached
        topics = dict(self._setup.data.log.topics)
        state = to_state(totals) | self._seen
        state.update(((_WARNED, topic), np.array(text)) for topic, text in topics.items())
        self._writer.checkpoint(done, state)
        # A large model's state is slow to save: spend at most a twentieth of the time on it.
        self._due = began + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - began))
