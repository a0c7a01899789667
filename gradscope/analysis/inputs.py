"""`input`: each row's gradient at the model's inputs."""

from typing import Any

from gradscope.analysis import describe
from gradscope.data import Batch
from gradscope.engine.request import Request
from gradscope.run.job import Job, Step
from gradscope.run.loop import run
from gradscope.run.reducers import Size, Totals
from gradscope.run.setup import Setup
from gradscope.store import Result, Writer


def input_gradients(
    model: Any,
    data: Any,
    *,
    method: str = "gradient",
    baseline: Any = None,
    steps: int | None = None,
    noise: float | None = None,
    **options: Any,
) -> Result:
    """Row i is the gradient of example i's loss at its input."""
    return run(Inputs, model, data, {}, options)


class Inputs(Job):
    command = "input"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.program = setup.program(Request(inputs=True))

    def step(self, batch: Batch) -> Step:
        step, results = self.run(batch)
        step.rows |= results
        for key, values in results.items():
            step.totals[key] = Size.of(describe.row_squares(values), batch.index)
        return step

    def finish(self, writer: Writer, totals: Totals) -> None:
        describe.describe_rows(writer, self.program, totals)
