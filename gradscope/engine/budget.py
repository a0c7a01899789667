"""The batch size that fits a memory budget."""

import math
import os

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.rowwise import OneRow
from gradscope.store import Key

MEMORY = 512 * 2**20
MOST_ROWS = 512  # more is no faster, and makes the progress bar jump
_SAVED_PER_STEP = 24  # tensors of a recurrent state's size that a step keeps for the way back


def working_bytes(row: OneRow) -> int:
    """What one row needs beside its results.

    From the tensors in the graph of one row, of which about a third are alive at once.
    """
    graph = row.traced.function.graph
    from_data = graphs.downstream(graph.inputs[: len(graph.inputs) - len(graph.internal_captures)])
    weights = row.objective.subject.names.weights
    shapes = {weight.shape for weight in weights.values()}
    passing = sum(
        _size(tensor)
        for op in from_data
        for tensor in op.outputs
        # Weight gradients are counted below, by how they are really kept.
        if op.type not in ("Identity", "Reshape") and tuple(tensor.shape or ()) not in shapes
    )
    for calls in row.objective.survey.run.calls.values():
        for call in calls:
            if hasattr(call.layer, "cell"):
                steps = tf.nest.flatten(call.input)[0].shape[1] or 1
                passing += 3 * 4 * _SAVED_PER_STEP * steps * getattr(call.layer.cell, "units", 256)
    return int(passing // 3)


def batch_size(row: OneRow, working: int, methods: dict[Key, str]) -> int:
    request = row.request
    formed = bool(request.forms & {"full", "spread"} or request.project)
    kept = 0
    for key, shape in row.shapes.items():
        fallback = methods.get(key) in ("vectorized", "loop")
        if key[0] != "weight" or formed or fallback:
            kept += 4 * math.prod(size or 1 for size in shape)
    # Results are held three times: being computed, waiting, and being written.
    return max(1, min(MOST_ROWS, _budget() // (working + 3 * kept + 1)))


def _size(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None or not tensor.dtype.is_numeric:
        return 0
    return int(math.prod(size or 1 for size in tensor.shape) * tensor.dtype.size)


def _budget() -> int:
    try:
        return min(MEMORY, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    except (AttributeError, ValueError):  # no sysconf on Windows
        return MEMORY
