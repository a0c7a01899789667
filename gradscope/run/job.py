"""What a command gives the loop: a step for each batch, and a finish."""

import math
import sys
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gradscope.base.messages import Message
from gradscope.base.options import Model, Options
from gradscope.data import Batch
from gradscope.engine.graphs import map_tensors
from gradscope.engine.program import Program
from gradscope.engine.request import Results
from gradscope.models.failures import OutOfMemory
from gradscope.models.forward import Feed
from gradscope.run.reducers import Totals, merged
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer

if TYPE_CHECKING:
    from gradscope.run.passes import Passes


@dataclass
class Step:
    rows: dict[Key, np.ndarray] = field(default_factory=dict)  # one row an example
    totals: Totals = field(default_factory=dict)


# The position of a step's first row, that after its last, and the step; in row order.
Steps = Generator[tuple[int, int, Step], None, None]


class Job:
    """Made from a Setup and the command's own arguments, and nothing else.

    A step depends only on its batch, so steps may run in any order or process.
    """

    command: ClassVar[str]
    cheaper: ClassVar[str] = Message("Choose fewer rows with {--slice=} or {--sample=}.")
    about_training: ClassVar[bool] = False  # so DATA's training split is meant
    program: Program  # the main one, which sets the batch size

    def __init__(self, setup: Setup) -> None:
        self.setup, self.engine = setup, setup.engine
        self.dtype = np.dtype(self.engine.network.dtype.name)
        self.most_rows = sys.maxsize  # that have been found to fit in memory
        self.fingerprints: dict[str, str] = {}  # of what else a resumed run must find unchanged

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        """Files that the arguments name, which the result must not overwrite."""
        return []

    @classmethod
    def set_up(
        cls, model: Model, data: object, options: Options, arguments: Mapping[str, object]
    ) -> Setup:
        return Setup(model, data, options, about_training=cls.about_training)

    def prepare(self, passes: "Passes") -> object:
        """Take any earlier passes. Workers' jobs get what this returns as `prepared`."""
        return None

    def step(self, batch: Batch) -> Step:
        raise NotImplementedError

    def finish(self, writer: Writer, totals: Totals) -> None:
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        return self.setup.options["batch_size"] or self.program.batch_size

    @cached_property
    def first_step(self) -> Step:
        return self.step(self.setup.first())

    def nbytes(self) -> int:
        """The size of the result, from the rows that a step gives."""
        return len(self.setup.data) * sum(array.nbytes for array in self.first_step.rows.values())

    def feed(self, batch: Batch) -> Feed:
        return self.engine.feed(batch)

    def run(self, batch: Batch) -> tuple[Step, Results]:
        """A step with the rows that every result has, and the main program's results as arrays."""
        results = as_arrays(self.program(self.feed(batch)))
        return Step(
            {("examples", "index"): batch.index, ("examples", "loss"): results.loss}
        ), results

    def step_within_memory(self, batch: Batch) -> Step:
        """Where memory runs out, this batch and later ones are computed in halves."""
        if len(batch) <= self.most_rows:
            try:
                return self.step(batch)
            except (OutOfMemory, MemoryError) as error:
                if len(batch) == 1:
                    raise OutOfMemory() from error
                self.most_rows = (len(batch) + 1) // 2
        half = (len(batch) + 1) // 2
        first, second = (self.step_within_memory(batch.take(s)) for s in np.s_[:half, half:])
        rows = {key: np.concatenate([part, second.rows[key]]) for key, part in first.rows.items()}
        return Step(rows, merged(first.totals, second.totals))

    def weight_bytes(self) -> int:
        weights = self.engine.names.weights
        count = sum(math.prod(weights[name].shape) for name in self.program.request.weights)
        return count * self.dtype.itemsize


def as_arrays(results: Results) -> Results:
    return map_tensors(np.asarray, results)  # .numpy() would copy
