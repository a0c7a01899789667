"""What a command gives the loop: a step for each batch, and a finish."""

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gradscope.data import Batch
from gradscope.engine.graphs import Tensors
from gradscope.engine.program import Program
from gradscope.run.reducers import Totals
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer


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
    cheaper: ClassVar[str] = "Choose fewer rows with --slice or --sample."
    program: Program  # the main one, which sets the batch size

    def __init__(self, setup: Setup) -> None:
        self.setup, self.engine = setup, setup.engine
        self.dtype = np.dtype(self.engine.subject.dtype.name)

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        """Files that the arguments name, which the result must not overwrite."""
        return []

    def step(self, batch: Batch) -> Step:
        raise NotImplementedError

    def finish(self, writer: Writer, totals: Totals) -> None:
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        return self.setup.options.batch_size or self.program.batch_size

    def nbytes(self) -> int:
        """The size of the result, from the rows that a step gives."""
        rows = self.step(self.setup.first()).rows.values()
        return len(self.setup.data) * sum(array.nbytes for array in rows)

    def run(self, batch: Batch) -> tuple[Step, dict[Key, np.ndarray]]:
        """A step with the rows that every result has, and the main program's other results."""
        results = as_arrays(self.program(self.engine.feed(batch)))
        loss = results.pop(("examples", "loss"))
        return Step({("examples", "index"): batch.index, ("examples", "loss"): loss}), results

    def weight_bytes(self) -> int:
        weights = self.engine.names.weights
        count = sum(math.prod(weights[name].shape) for name in self.program.request.weights)
        return count * self.dtype.itemsize


def as_arrays(results: Tensors) -> dict[Key, np.ndarray]:
    return {key: np.asarray(value) for key, value in results.items()}  # .numpy() would copy
