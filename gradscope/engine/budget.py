"""The batch size that fits the device's memory, and whose results fit the host's."""

import math
from collections.abc import Iterable

import tensorflow as tf

from gradscope.base import device
from gradscope.engine import graphs
from gradscope.engine.factors.terms import Scattered, Windowed
from gradscope.engine.request import Request
from gradscope.engine.rows.vectorize import steps_of
from gradscope.engine.trace.plan import Plan

MOST_ROWS = 512  # more is no faster, and makes the progress bar jump
_STORING = ("TensorListPushBack", "TensorListSetItem")


def working_bytes(plan: Plan) -> int:
    """What one row needs beside its results.

    From the tensors in the graph of one row, of which about a third are alive at once.
    """
    row = plan.flat
    factors = graphs.tensors_in(row.outputs)
    live = graphs.upstream(factors) & graphs.downstream(graphs.tensors_in(row.inputs))
    passing = _bytes(t for op in live if op.type not in graphs.RESHAPING_OPS for t in op.outputs)
    return passing // 3 + _kept_bytes(live)


def _kept_bytes(ops: Iterable[tf.Operation], steps: int = 1) -> int:
    """What functions and loops keep for the way back, which is alive throughout."""
    nested = [op for op in ops if graphs.inside(op)]
    counts = {op: steps_of(op) for op in nested if op.type in graphs.LOOPS}
    # A backward loop is as long as some forward one.
    steps, total = max([steps, *filter(None, counts.values())]), 0
    for op in nested:
        inner = graphs.inside(op)
        if op in counts:
            pairs = zip(inner[1].inputs, inner[1].outputs, strict=True)
            varying = graphs.downstream(x for x, after in pairs if graphs.source(after) is not x)
            stored = [one.inputs[-1] for one in varying if one.type in _STORING]
            own = _bytes(x for x in stored if x.op in varying) + _kept_bytes(varying, steps)
            total += (counts[op] or steps) * own
        else:
            total += _bytes(op.outputs) + sum(_kept_bytes(g.get_operations(), steps) for g in inner)
    return total


def batch_size(plan: Plan, request: Request) -> int:
    results = plan.flat.outputs
    kept = _bytes(graphs.tensors_in([results.sites, results.values, results.outputs]))
    formed = [0]  # gradients and windows that are made on the way to something smaller
    for gradient in results.gradients.values():
        size = math.prod(gradient.shape) * results.loss.dtype.size
        factors = _bytes(graphs.tensors_in(gradient))
        is_table = all(isinstance(term, Scattered) for term in gradient.terms)
        if "kronecker" in request.forms:
            kept += sum(
                4 * t.sizes[0] * sum(t.sizes[1:]) if isinstance(t, Windowed) else factors
                for t in gradient.terms
            )
        elif "full" in request.forms or (
            not is_table and (request.project or request.forms & {"moments", "inner"})
        ):
            kept += size
        elif request.forms & {"compact", "inner"}:
            kept += min(size, factors)
        for term in gradient.terms:
            if isinstance(term, Windowed):
                formed.append(_bytes([term.x]) * math.prod(gradient.shape[:-2]))
        formed.append(0 if is_table else min(size, 2 * factors))
    # Results are held three times: being computed, waiting, and being written.
    needed = working_bytes(plan) + max(formed) + 3 * kept
    fitting = device.memory() // (needed + 1), device.host_memory() // (3 * kept + 1)
    return max(1, min(MOST_ROWS, *fitting))


def _bytes(tensors: Iterable[tf.Tensor]) -> int:
    known = (t for t in tensors if t.shape.rank is not None and t.dtype.is_numeric)
    return sum(math.prod(size or 1 for size in t.shape) * t.dtype.size for t in known)
