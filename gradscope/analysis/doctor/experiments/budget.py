"""How much the trials may do. Work is counted and never timed, so every machine says the same."""

import math
from dataclasses import dataclass

from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a, is_float

BATCH, LEAST_BATCH = 32, 4
MOST_STEPS, LEAST_STEPS = 10_000, 16
# In units of about a second on two cores. A model too large for USUAL's trials gets LARGE.
EACH, USUAL, LARGE = 2.0, 36.0, 150.0
_PRODUCT, _VALUE, _WEIGHT = 1.5e-10, 2e-8, 6e-9  # for a step, forward and back
_OPERATION, _FUSED, _LOOP_STEP, _TRACING = 8e-6, 5e-7, 2.5e-4, 6e-3
_UNFUSED = (
    "Conv",
    "Pool",
    "Assert",
    "CheckNumerics",
    "Gather",
    "PyFunc",
    "While",
    "String",
    "Lookup",
)
_MOST_FUSED_OPERATIONS = 400


@dataclass
class Budget:
    size: int  # rows in a batch
    steps: int
    xla: bool
    trial: float  # the work of one
    left: float

    def take(self) -> bool:
        """Pay for one trial, if there is enough left."""
        enough = self.left >= self.trial
        self.left -= self.trial if enough else 0
        return enough

    @property
    def trials(self) -> int:
        return int(self.left // self.trial)


def budget_for(engine: Engine, rows: int, size: int | None, factor: float) -> Budget:
    """`size` is the one batch size that the model takes, if there is one."""
    structure = engine.structure
    operations = len(structure.run.graph.get_operations())
    xla = operations <= _MOST_FUSED_OPERATIONS and not (
        any(word in kind for kind in structure.op_types for word in _UNFUSED)
        or structure.run.computes_in_half
        or engine.names.cells
    )
    weights = sum(math.prod(w.shape) for w in engine.names.weights.values() if w.trainable)
    fixed = weights * _WEIGHT + (operations + 20) * (_FUSED if xla else _OPERATION)
    row = 0.0
    for call in (call for calls in structure.run.calls.values() for call in calls):
        layer = call.layer
        values = sum(math.prod(n or 64 for n in t.shape) for t in call.outputs if is_float(t))
        kernel = tuple(getattr(getattr(layer, "kernel", None), "shape", (0, 0)))
        products = values * math.prod(kernel[:-1])
        if is_a(layer, "RNN"):
            shape = [n or 64 for n in call.input.shape]
            products = math.prod(shape[:-1]) * sum(math.prod(w.shape) for w in layer.weights)
            fixed += shape[1] * _LOOP_STEP
        elif is_a(layer, "EinsumDense"):
            products = math.prod(kernel) * math.prod(n or 64 for n in call.input.shape[:2])
        row += products * _PRODUCT + values * _VALUE
    if size is None:
        size = min(BATCH, rows)
        while size > LEAST_BATCH and LEAST_STEPS * size * row > factor * LARGE / 6:
            size //= 2
    step = fixed + size * row
    steps = int(min(MOST_STEPS * max(factor, 1), max(LEAST_STEPS, factor * EACH / step)))
    steps = int(float(f"{steps:.2g}"))
    # Scoring the rows adds about a third.
    trial = 1.3 * steps * step + (operations + 100) * _TRACING
    return Budget(size, steps, xla, trial, factor * min(LARGE, max(USUAL, 8 * trial)))
