"""Asking a program what it computes, and running it on more rows than fit at once."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.engine.engine import Engine
from gradscope.engine.graphs import map_tensors, tensors_in, with_tensors
from gradscope.engine.program import Program
from gradscope.engine.request import Place, Request, Results
from gradscope.models.forward import Feed
from gradscope.run.loop import Loop, Rows, feed_rows

_MEASURED_ROWS = 256


def measured_weights(program: Program) -> tuple[str, ...]:
    """Those that have a gradient."""
    return tuple(program.plan.row.outputs.gradients)


def no_gradient(program: Program) -> dict[str, str]:
    """The other weights, each with its reason."""
    return dict(program.plan.remarks.no_gradient)


def site_shapes(program: Program) -> dict[Place, tf.TensorShape]:
    """Of one row's gradient, at each layer or input that has one."""
    return {place: g.shape[1:] for place, g in program.plan.row.outputs.sites.items()}


def missing_sites(program: Program) -> dict[Place, str]:
    """The other layers and inputs, each with its reason."""
    return dict(program.plan.remarks.missing)


def varying_sites(program: Program) -> list[Place]:
    """Those whose shape differs from row to row, until the request is `sized`."""
    return list(program.plan.row.outputs.shapes)


def as_arrays(results: Results) -> Results:
    return map_tensors(np.asarray, results)  # .numpy() would copy


def sized(engine: Engine, request: Request, like: Feed, rows: Rows[Feed] | None = None) -> Request:
    """With room for the largest of the rows, which by default are those of `like`."""
    if not varying_sites(program := engine.program(request, like)):
        return request

    def largest(feed: Feed) -> dict[Place, np.ndarray]:
        return {place: np.max(s, axis=0, initial=1) for place, s in program(feed).shapes.items()}

    sizes = Loop(_MEASURED_ROWS).fold(
        largest, rows or feed_rows(like), lambda a, b: {p: np.maximum(a[p], b[p]) for p in a}
    )
    return replace(request, sizes=tuple((p, tuple(s.tolist())) for p, s in sizes.items()))


def in_parts(program: Program, feed: Feed, size: int | None = None) -> Results:
    """At most `size` rows at a time, and fewer where memory runs out."""
    if not tf.executing_eagerly():
        return program(feed)
    parts: list[Results] = []
    sums: dict[str, tf.Tensor] = {}
    for _, _, part in Loop(size or len(feed)).steps(program, feed_rows(feed)):
        sums = {name: total + sums[name] if sums else total for name, total in part.sums.items()}
        parts.append(replace(part, sums={}))
    if len(parts) == 1:
        return part
    columns = zip(*map(tensors_in, parts), strict=True)
    return replace(with_tensors(parts[0], (tf.concat(column, 0) for column in columns)), sums=sums)


def run_whole(engine: Engine, request: Request, feed: Feed) -> Results:
    return in_parts(engine.program(sized(engine, request, feed), feed), feed)
