"""What a command gives the loop: a step for each batch, and a finish."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np

from gradscope.base.messages import Message
from gradscope.base.options import Model, Options, Patterns
from gradscope.data import Batch
from gradscope.engine.program import Program
from gradscope.engine.request import Results
from gradscope.models.forward import Feed
from gradscope.models.patterns import choose_weights
from gradscope.run.loop import Loop, Steps
from gradscope.run.programs import as_arrays, no_gradient
from gradscope.run.reducers import Totals, merged
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer

Arrays = dict[Key, np.ndarray]


@dataclass
class BatchResult:
    rows: Arrays = field(default_factory=dict)  # one row an example
    totals: Totals = field(default_factory=dict)


class Job:
    """Made from a Setup and the command's own arguments, and nothing else.

    A step depends only on its batch, so steps may run in any order or process.
    """

    command: ClassVar[str]
    cheaper: ClassVar[str] = Message("Choose fewer rows with {--slice=} or {--sample=}.")
    about_training: ClassVar[bool] = False  # so DATA's training split is meant
    needs_optimizer: ClassVar[bool] = False
    ignores: ClassVar[tuple[str, ...]] = ("vocabulary",)  # shared options that it has no use for
    program: Program  # the main one, which sets the batch size

    def __init__(self, setup: Setup) -> None:
        self.setup, self.engine = setup, setup.engine
        self.dtype = np.dtype(self.engine.network.dtype.name)
        self._left_out: dict[str, str] = {}
        self.fingerprints: dict[str, str] = {}  # of what else a resumed run must find unchanged

    @classmethod
    def set_up(
        cls, model: Model, data: object, options: Options, arguments: Mapping[str, object]
    ) -> Setup:
        return Setup(
            model, data, options, optimizer=cls.needs_optimizer, about_training=cls.about_training
        )

    def prepare(self, passes: "Passes") -> object:
        """Take any earlier passes. Workers' jobs get what this returns as `prepared`."""
        return None

    def step(self, batch: Batch) -> BatchResult:
        raise NotImplementedError

    def finish(self, writer: Writer, totals: Totals) -> None:
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        return self.setup.options["batch_size"] or self.program.batch_size

    @cached_property
    def first_step(self) -> BatchResult:
        return self.step(self.setup.first())

    def nbytes(self) -> int:
        """The size of the result, from the rows that a step gives."""
        return len(self.setup.data) * sum(array.nbytes for array in self.first_step.rows.values())

    def feed(self, batch: Batch) -> Feed:
        return self.engine.feed(batch)

    def run(self, batch: Batch) -> tuple[BatchResult, Results]:
        """A step with the rows that every result has, and the main program's results as arrays."""
        results = as_arrays(self.program(self.feed(batch)))
        return BatchResult(
            {("examples", "index"): batch.index, ("examples", "loss"): results.loss}
        ), results

    @cached_property
    def loop(self) -> Loop:
        return Loop(self.batch_size, self.setup.progress)

    def chosen_weights(self, patterns: Patterns) -> tuple[str, ...]:
        frozen = self.setup.options["include_frozen"]
        chosen, self._left_out = choose_weights(self.engine.names, patterns, frozen)
        return chosen

    @property
    def missing_weights(self) -> dict[str, str]:
        """Those that are frozen or have no gradient, each with its reason."""
        return self._left_out | no_gradient(self.program)

    def weight_bytes(self) -> int:
        weights = self.engine.names.weights
        count = sum(math.prod(weights[name].shape) for name in self.program.request.weights)
        return count * self.dtype.itemsize


@dataclass
class Passes:
    """What a job must know of all the rows before it can take the first."""

    setup: Setup
    writer: Writer
    witness: Arrays
    steps_of: Callable[[Job, Mapping[str, object]], Steps[BatchResult]]  # here, or on workers
    _count: int = 0

    def kept(self, compute: Callable[[], Arrays]) -> Arrays:
        """Computed once, however often the run is resumed."""
        self._count += 1
        if (found := self.writer.kept(self._count)) is None:
            found = compute()
            self.writer.keep(self._count, found, self.witness)
        return found

    def totals(self, title: str, kind: type[Job], **arguments: object) -> Totals:
        job = kind(self.setup, **arguments)
        self.setup.progress.begin(title, len(self.setup.data))
        with closing(self.steps_of(job, arguments)) as steps:
            return reduce(merged, (out.totals for _, _, out in steps))
