"""What the pass over the data leaves for the checks to judge."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gradscope.analysis.doctor.activations import Activations
from gradscope.analysis.doctor.finding import Severity
from gradscope.analysis.doctor.operations import Case, OperationTrace
from gradscope.analysis.doctor.sample import Sample
from gradscope.base.text import counted
from gradscope.data import Batch, Input, Output, Signature
from gradscope.engine.program import Program
from gradscope.engine.trace.objectives import Loss
from gradscope.models.dialect import is_a
from gradscope.run.programs import measured_weights
from gradscope.run.reducers import RowSet, Totals
from gradscope.run.setup import Setup

TRACED_ROWS = 32
_Cause = TypeVar("_Cause", bound=Hashable)


class Evidence:
    def __init__(
        self, setup: Setup, program: Program, activations: Activations, totals: Totals
    ) -> None:
        self.setup, self.program = setup, program
        self.activations, self.totals = activations, totals
        self.engine, self.rows = setup.engine, len(setup.data)
        self.of_loss = isinstance(self.engine.objective, Loss)
        self.weights = measured_weights(program)
        self.zero = [name for name in self.weights if totals["weight", name].zero_rows == self.rows]
        self.batch_norms = [
            layer
            for layer in self.engine.names.layers.values()
            if is_a(layer, "BatchNormalization") and layer.trainable and layer.built
        ]

    def read(self, row: int) -> Batch:
        position = self.setup.data.position(row)
        return self.setup.data.read(position, position + 1)

    def case(self, row: int) -> Case:
        return self._operations(self.engine.feed(self.read(row)))

    def by_cause(
        self, rows: RowSet, cause: Callable[[Case], _Cause]
    ) -> list[tuple[_Cause, RowSet, str]]:
        """Trace the first rows and group them. Each group has a remark on those not traced."""
        groups = defaultdict(list)
        for row in rows.rows[:TRACED_ROWS]:
            groups[cause(self.case(row))].append(row)
        if len(rows) <= TRACED_ROWS:
            return [(found, RowSet.of(members), "") for found, members in groups.items()]
        if len(groups) == 1:
            return [(found, rows, f" The first {TRACED_ROWS} were traced.") for found in groups]
        more = counted(len(rows) - TRACED_ROWS, "more row")
        remark = f" Not traced: {more} with this symptom."
        return [(found, RowSet.of(members), remark) for found, members in groups.items()]

    def layers(self, weights: Iterable[str]) -> list[str]:
        """These weights, under their layer's name where they are all of its trained ones."""
        known, weights = self.engine.names.weights, list(weights)
        partial = {known[name].layer for name in {*self.program.request.weights} - {*weights}}
        names = (n if known[n].layer in partial else known[n].layer or n for n in weights)
        return list(dict.fromkeys(names))

    def if_calibrated(self, severity: Severity) -> tuple[Severity, str]:
        """Activations say little about training until the moving statistics have been learnt."""
        if any(not np.any(layer.moving_mean.numpy()) for layer in self.batch_norms):
            return "note", " BatchNormalization has no statistics yet, so training will differ."
        return severity, ""

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.setup)

    @cached_property
    def _operations(self) -> OperationTrace:
        return OperationTrace(
            self.engine.objective, self.program.request.weights, self.setup.like()
        )


def float_arrays(signature: Signature, batch: Batch) -> dict[tuple[str, str], np.ndarray]:
    """The batch's floating-point arrays as (rows, values), by role and by input or output."""
    roles: list[tuple[str, tuple[Input | Output, ...], tuple[Any, ...]]] = [
        ("input", signature.inputs, batch.x),
        ("labels", signature.outputs, batch.y),
        ("sample weights", signature.outputs, batch.sample_weight),
    ]
    return {
        (role, port.name): values.reshape(len(batch), -1)
        for role, ports, arrays in roles
        for port, values in zip(ports, arrays, strict=True)
        if values is not None and values.dtype.kind == "f"
    }


def row_sizes(values: np.ndarray) -> np.ndarray:
    """Each row's largest magnitude, which is not finite if any value is not."""
    return np.abs(values).max(axis=1, initial=0)
