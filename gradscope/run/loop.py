"""The loop over batches. Reading, computing and writing each have a thread."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.options import Options
from gradscope.run import cluster
from gradscope.run.job import Job, Step, Steps
from gradscope.run.passes import Passes, steps_of
from gradscope.run.reducers import Totals, from_state, merged, to_state
from gradscope.run.setup import Setup
from gradscope.run.witness import WITNESS, check_witness, witness
from gradscope.store import Key, Stored, Writer

_CHECKPOINT_SECONDS = 1.0
_WARNED = "warned"  # in a checkpoint: the topics of the warnings so far, which are given once


def run(
    kind: type[Job], model: Any, data: object, arguments: dict[str, Any], options: Options
) -> Stored:
    """Carry out a command: `kind(setup, **arguments)` over every batch."""
    if options["resume"] and options["output"] is None:
        raise GradscopeError("resume needs a file to carry on with. Give output= as well.")
    if options["workers"] or options["ray"]:
        cluster.check(model, options)
    with (
        kind.set_up(model, data, options, arguments) as setup,
        setup.writer(
            kind.command, arguments, resumable=True, protect=kind.inputs(arguments)
        ) as writer,
    ):
        job = kind(setup, **arguments)
        seen = witness(job) if options["output"] else {}
        if writer.state:
            check_witness({key: v for key, v in writer.state.items() if key[0] == WITNESS}, seen)
        if prepared := job.prepare(Passes(setup, writer, seen)):
            arguments = arguments | {"prepared": prepared}
        nbytes = job.nbytes()
        writer.check_space(nbytes, job.cheaper)
        recorder = _Recorder(writer, setup, seen)
        if setup.progress:
            setup.progress.start(len(setup.data), nbytes, writer.done)
        totals = recorder.take(steps_of(job, arguments, writer.done))
        setup.add_remarks(writer)
        job.finish(writer, totals)
        return writer.commit()


class _Recorder:
    """Writes each step while the next is computed, and saves checkpoints."""

    def __init__(self, writer: Writer, setup: Setup, seen: dict[Key, np.ndarray]) -> None:
        self._writer, self._setup, self._seen = writer, setup, seen
        self._due = 0.0
        state = {key: value for key, value in writer.state.items() if key[0] != WITNESS}
        for key in [key for key in state if key[0] == _WARNED]:
            setup.data.log.warn(str(state.pop(key)), topic=key[1])
        # One value, so that no interrupt can find the count and the totals out of step.
        self._reached = writer.done, from_state(state)

    def take(self, steps: Steps) -> Totals:
        try:
            with closing(steps), ThreadPoolExecutor(1, "gradscope-write") as pool:
                writing: Future[None] | None = None
                for start, stop, step in steps:
                    if writing:
                        writing.result()
                    writing = pool.submit(self._record, start, stop, step)
                if writing:
                    writing.result()
        except BaseException:
            if self._reached[0]:
                with suppress(GradscopeError):
                    self._checkpoint()
            raise
        return self._reached[1]

    def _record(self, start: int, stop: int, step: Step) -> None:
        names = self._setup.data.names(self._setup.data.index[start:stop])
        named = {} if names is None else {("examples", "name"): names}
        self._writer.write_rows(start, step.rows | named)
        self._reached = stop, merged(self._reached[1], step.totals)
        if self._setup.progress:
            self._setup.progress.advance(stop - start)
        if time.monotonic() >= self._due and stop < len(self._setup.data):
            self._checkpoint()

    def _checkpoint(self) -> None:
        began = time.monotonic()
        self._setup.add_remarks(self._writer)  # a resumed run will not read these rows again
        done, totals = self._reached
        topics = dict(self._setup.data.log.topics)
        state = to_state(totals) | self._seen
        state.update(((_WARNED, topic), np.array(text)) for topic, text in topics.items())
        self._writer.checkpoint(done, state)
        # A large model's state is slow to save: spend at most a twentieth of the time on it.
        self._due = began + max(_CHECKPOINT_SECONDS, 20 * (time.monotonic() - began))
