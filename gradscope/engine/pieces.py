"""A program compiled by XLA for a fixed, small number of rows, and run on each core at once.

Per-example work is made of small tensors. TensorFlow spreads each over all cores, which then wait
for each other and for memory. XLA fuses them, and a piece of a batch stays in one core's cache.
Compiling takes a second or more, so it waits until a program is known to run many times.
"""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from gradscope.engine import cpu, graphs
from gradscope.engine.assembly import Assembly
from gradscope.engine.graphs import Tensors, Traced
from gradscope.engine.objectives import Objective
from gradscope.engine.request import Request
from gradscope.models import dialect

_PIECE_BYTES = 16 * 2**20
_MOST_OPERATIONS = 4000  # larger models take long to compile, and their tensors are large already


def worth_compiling(objective: Objective, request: Request) -> bool:
    survey = objective.survey
    # XLA's convolutions and pooling are slower than TensorFlow's on a CPU.
    slow = any("Conv" in name or "Pool" in name for name in survey.op_types)
    # XLA clamps an index that is out of range, so every id and label must have been checked.
    checked = [
        copy
        for port, x in zip(survey.inputs, survey.run.x, strict=True)
        if port.vocabulary
        for copy in graphs.copies(x)
    ]
    lookups = [
        call.input
        for calls in survey.run.calls.values()
        for call in calls
        if dialect.is_a(call.layer, "Embedding")
    ]
    gathers = sum("Gather" in op.type for op in survey.run.graph.get_operations())
    return (
        cpu.on_cpu()
        and bool(request.weights)
        and not request.forms & {"sum", "spread"}  # padding rows would count
        and not slow
        and survey.run.graph.version <= _MOST_OPERATIONS
        and gathers <= sum(any(ids is copy for copy in checked) for ids in lookups)
        and all(output.loss != "other" for output in objective.signature().outputs)
    )


def piece_size(rows: int, row_bytes: int, weight_bytes: int) -> int:
    """Rows that fit the cache, unless reading the weights again for each piece would cost more."""
    wanted = rows * row_bytes / max(_PIECE_BYTES, 4 * weight_bytes)
    if wanted < 2:
        return rows
    # A power of two suits vector registers, and divides the usual batch sizes.
    return 2 ** max(0, round(math.log2(rows / max(wanted, cpu.cores()))))


class Pieces:
    def __init__(self, traced: Traced, size: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.size, self._shapes, self._keys = size, shapes, traced.keys
        inputs = traced.function.structured_input_signature[0]
        specs = [tf.TensorSpec((size, *spec.shape[1:]), spec.dtype) for spec in inputs]
        compiled = tf.function(lambda *x: traced.function(*x), jit_compile=True, autograph=False)
        self._function = compiled.get_concrete_function(*specs)

    def whole(self, feed: Tensors) -> Tensors:
        """The results of exactly one piece, with nothing copied or expanded."""
        return dict(zip(self._keys, self._function(*feed.values()), strict=True))

    def __call__(self, feed: Tensors) -> Tensors:
        arrays = [np.asarray(value) for value in feed.values()]
        rows = len(arrays[0])
        assembly = Assembly(rows, self._shapes)

        def piece(start: int) -> None:
            # The last piece repeats its last row, so that nothing is compiled again.
            chosen = np.minimum(np.arange(start, start + self.size), rows - 1)
            results = self._function(*(tf.constant(array[chosen]) for array in arrays))
            found = zip(self._keys, results, strict=True)
            assembly.fill(start, {key: np.asarray(value)[: rows - start] for key, value in found})

        list(cpu.pool().map(piece, range(0, rows, self.size)))
        return assembly.tensors()
