"""`per-example`: each row's gradient for each weight."""

from typing import Any

import numpy as np

from gradscope.analysis import describe
from gradscope.data import Batch
from gradscope.engine.request import Request
from gradscope.errors import check_choice, check_count
from gradscope.models.patterns import Patterns
from gradscope.run.job import Job, Step
from gradscope.run.loop import run
from gradscope.run.reducers import Size, Totals
from gradscope.run.setup import Setup
from gradscope.store import Key, Result, Writer


def per_example(
    model: Any,
    data: Any,
    *,
    weights: Patterns = None,
    store: str | None = None,
    project: int | None = None,
    **options: Any,
) -> Result:
    """Row i is the gradient of example i's loss. `store` is "full", or "norms" with `project`."""
    check_count("project", project)
    store = store or ("norms" if project else "full")
    check_choice("store", store, ("full", "compact", "norms"))
    arguments = {"weights": weights, "store": store, "project": project}
    return run(PerExample, model, data, arguments, options)


class PerExample(Job):
    command = "per-example"
    cheaper = (
        "Smaller: --store compact (lossless), --store norms, --project 1024, --weights last, "
        "or fewer rows with --slice or --sample."
    )

    def __init__(self, setup: Setup, weights: Patterns, store: Any, project: int | None) -> None:
        super().__init__(setup)
        self.weights, self.left_out = self.engine.weights(weights, setup.options.include_frozen)
        self.group = "norms" if store == "norms" else "per_example"
        self.program = setup.program(Request(self.weights, frozenset([store, "norms"]), project))
        self._stored: list[Key] = list(self.run(setup.first())[1])

    def step(self, batch: Batch) -> Step:
        step, results = self.run(batch)
        total = np.zeros(len(batch))
        for key, norms in results.items():
            if key[0] == "norms":
                squares = np.square(norms, dtype=np.float64)
                step.totals[key[1:]] = Size.of(squares, batch.index)
                total += squares
        step.rows["examples", "grad_norm"] = np.sqrt(total).astype(self.dtype)
        step.rows |= results
        return step

    def finish(self, writer: Writer, totals: Totals) -> None:
        engine = self.engine
        for key in self._stored:
            if key != ("projected",):
                name = key[1]
                writer.describe(
                    key[:2],
                    method=self.program.methods["weight", name],
                    **describe.weight_attributes(engine, name),
                    **describe.size_attributes(totals[name,]),
                )
        for name, gradient in engine.penalty(self.weights, engine.feed(self.setup.first())).items():
            describe.put_weight(writer, engine, ("penalty", name), gradient, note=None)
            writer.note("The weight penalty belongs to no example: its gradient is under penalty/.")
        reasons = self.left_out | describe.weight_reasons(self.program)
        describe.list_missing_weights(writer, engine, self.group, reasons)
        describe.note_slow_path(writer, self.program)
