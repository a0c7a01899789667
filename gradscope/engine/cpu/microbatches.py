"""A program compiled by XLA for a fixed, small number of rows, and run on each core at once.

Per-example work is made of small tensors. TensorFlow spreads each over all cores, which then wait
for each other and for memory. XLA fuses them, and a micro-batch stays in one core's cache.
Compiling takes a second or more, so it waits until a program is known to run many times.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from gradscope.base import device
from gradscope.engine import budget, graphs
from gradscope.engine.cpu.assembly import Assembly, Buffers, expanded
from gradscope.engine.graphs import Traced, map_tensors, rows_of
from gradscope.engine.request import Request, Results
from gradscope.engine.rows.vectorize import rowwise_ops
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.plan import Plan
from gradscope.models.forward import Feed

_CACHE_BYTES = 16 * 2**20
_MOST_OPERATIONS = 4000  # larger models take long to compile, and their tensors are large already
# XLA is slower at the first two on a CPU, ignores the next two, and draws other random numbers.
_UNSUITED = ("Conv", "Pool", "Assert", "CheckNumerics", "Random", "Scatter")


class Compiled:
    def __init__(self, run: Callable[[Feed], Results], like: Feed, size: int) -> None:
        self._size, self._rows, self._buffers = size, len(like), Buffers()
        self._traced = Traced(run, like, size, xla=True, ours=True)

    def suits(self, rows: int) -> bool:
        return self._size < 2 * rows <= 8 * self._rows

    def __call__(self, feed: Feed) -> Results:
        rows, size = len(feed), self._size
        if rows == size:
            return expanded(self._traced(feed), self._buffers)
        arrays, assembly = (
            map_tensors(np.asarray, feed),
            Assembly(rows, self._traced.outputs, self._buffers),
        )

        def run(start: int) -> None:
            # The last micro-batch repeats its last row, so that nothing is compiled again.
            chosen = np.minimum(np.arange(start, start + size), rows - 1)
            results = self._traced(map_tensors(lambda array: tf.constant(array[chosen]), arrays))
            assembly.fill(start, map_tensors(lambda t: np.asarray(t)[: rows - start], results))

        list(device.pool().map(run, range(0, rows, size)))
        return assembly.results()


def compiled(
    objective: Objective, plan: Plan, request: Request, run: Callable[[Feed], Results], feed: Feed
) -> Compiled | None:
    """For batches like this one. None where XLA would not help, or cannot take an operation."""
    if not _suited(objective, plan, request):
        return None
    weights = objective.network.names.weights.values()
    weight_bytes = 4 * sum(math.prod(weight.shape) for weight in weights)
    found = Compiled(run, feed, _size(len(feed), budget.working_bytes(plan), weight_bytes))
    try:
        found(rows_of(feed, 0, 1))
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
        return None
    return found


def _suited(objective: Objective, plan: Plan, request: Request) -> bool:
    structure, run = objective.structure, plan.run
    forward = graphs.upstream([plan.row.outputs.loss])
    kinds = structure.op_types | {op.type for op in forward}
    # XLA clamps an index that is out of range, so every id and label must have been checked.
    checked = [x for port, x in zip(structure.inputs, run.feed.x, strict=True) if port.vocabulary]
    from_data = forward & graphs.downstream(run.feed.x)
    lookups = [op for op in from_data if _looks_up(op)]
    lookups += [op for op in from_data if "Slice" in op.type and op.inputs[1].op in from_data]
    copies = {id(copy) for x in checked for copy in graphs.copies(x)}
    calls = [call for own in run.calls.values() for call in own if id(call.input) in copies]
    embeddings = [call.ops for call in calls if hasattr(call.layer, "input_dim")]
    return (
        device.on_cpu()
        and bool(request.weights and not request.curvature)
        and not request.forms & {"sum", "moments"}  # padding rows would count
        and not any(word in kind for kind in kinds for word in _UNSUITED)
        and structure.run.graph.version <= _MOST_OPERATIONS
        and all(any(run.positions[op] in ops for ops in embeddings) for op in lookups)
        and all(output.loss != "other" for output in objective.signature().outputs)
    )


def _looks_up(op: tf.Operation) -> bool:
    nested = () if op in rowwise_ops(op.graph) else graphs.operations(*graphs.inside(op))
    return any("Gather" in one.type for one in (op, *nested))


def _size(rows: int, row_bytes: int, weight_bytes: int) -> int:
    """Rows that fit the cache, unless reading the weights again each time would cost more."""
    wanted = rows * row_bytes / max(_CACHE_BYTES, 4 * weight_bytes)
    if wanted < 2:
        return rows
    # A power of two suits vector registers, and divides the usual batch sizes.
    return int(2 ** max(0, round(math.log2(rows / max(wanted, device.cores())))))
