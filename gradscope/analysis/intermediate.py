"""`intermediate`: each row's gradient at the output of a layer."""

from typing import Any

from gradscope.analysis import describe
from gradscope.data import Batch
from gradscope.engine.request import Request
from gradscope.models.patterns import Patterns, choose_layers
from gradscope.run.job import Job, Step
from gradscope.run.loop import run
from gradscope.run.reducers import Size, Totals
from gradscope.run.setup import Setup
from gradscope.store import Result, Writer


def intermediate(
    model: Any,
    data: Any,
    *,
    layer: Patterns = None,
    pre_activation: bool = False,
    activations: bool = False,
    gradcam: bool = False,
    **options: Any,
) -> Result:
    """Row i is the gradient of example i's loss at the layer's output for that example."""
    arguments = {"layer": layer, "pre_activation": pre_activation, "activations": activations}
    return run(Intermediate, model, data, arguments, options)


class Intermediate(Job):
    command = "intermediate"
    cheaper = "Choose fewer layers with --layer, or fewer rows with --slice or --sample."

    def __init__(
        self, setup: Setup, layer: Patterns, pre_activation: bool, activations: bool
    ) -> None:
        super().__init__(setup)
        layers = tuple(choose_layers(self.engine.names, layer))
        request = Request(layers=layers, pre_activation=pre_activation, activations=activations)
        self.program = setup.program(request)

    def step(self, batch: Batch) -> Step:
        step, results = self.run(batch)
        step.rows |= results
        for key, values in results.items():
            step.totals[key] = Size.of(describe.row_squares(values), batch.index)
        return step

    def finish(self, writer: Writer, totals: Totals) -> None:
        describe.describe_rows(writer, self.program, totals)
