"""The graph of one row. It defines every result, and says what has no gradient and why."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import tensorflow as tf

from gradscope.base.messages import Message
from gradscope.engine import graphs
from gradscope.engine.curvature import products as curvature
from gradscope.engine.factors.terms import Gradient
from gradscope.engine.graphs import Traced
from gradscope.engine.request import Place, Request, Results
from gradscope.engine.trace import reasons
from gradscope.engine.trace.backward import backward
from gradscope.engine.trace.factoring import Factoring
from gradscope.engine.trace.flattening import Expressions, flatten
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.sites import Site, find_sites, hooks_for
from gradscope.models.dialect import is_float
from gradscope.models.forward import Feed, Forward, forward
from gradscope.models.step import GradientTask


@dataclass(frozen=True)
class Remarks:
    no_gradient: dict[str, Message] = field(default_factory=dict)  # the reason, by weight
    formed: dict[str, str] = field(default_factory=dict)  # why a weight has no cheaper factors
    sparse: set[str] = field(default_factory=set)  # weights for which TensorFlow has IndexedSlices
    missing: dict[Place, str] = field(default_factory=dict)
    notes: dict[Place, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    row: Traced[Feed, Results]  # every tensor that it takes or gives has a first axis of 1
    run: Forward
    remarks: Remarks
    flat: Traced[Feed, Results]  # the same, without the nesting that hides factors


def make_plan(
    objective: Objective, request: Request, like: Feed, direction: curvature.Direction
) -> Plan:
    runs, remarks, expressions = [], Remarks(), Expressions()

    def one_row(feed: Feed) -> Results:
        with forward(objective.network, feed, hooks_for(objective, request, feed)) as run:
            runs.append(run)
            values = objective.values(run)
            part = None if request.output is None else objective.of_output(run, request.output)
            sites = find_sites(run, objective, request, values)
            if shapes := {p: tf.shape(s.value)[None] for p, s in sites.items() if s.unsized}:
                return Results(tf.zeros(1, objective.network.dtype), shapes=shapes)
            results = _values(run, objective, request, sites)
        loss = tf.add_n(list(values.values()))
        found: dict[str, Gradient] = {}
        for task in objective.tasks(run, loss if part is None else part, request.weights):
            with curvature.twice_differentiable() if request.curvature else nullcontext():
                found |= _at_weights(
                    run, _curved(run, objective, request, task, direction), remarks, expressions
                )
        gradients = {name: found[name] for name in request.weights if name in found}
        for name in request.weights:
            if name not in found:
                remarks.no_gradient.setdefault(
                    name, reasons.unused("the train_step takes no gradient for it")
                )
        at_sites = _at_sites(run, sites, values, remarks)
        return replace(results, loss=loss, gradients=gradients, sites=at_sites, clip=feed.clip)

    row, structure = Traced(one_row, like, rows=1), objective.structure
    structure.protect(row)
    # The loss may draw where the model does not.
    structure.seeded |= row.inputs.index.op in graphs.upstream([row.outputs.loss])
    flat, formed = flatten(row, expressions, structure, like) or (row, remarks.formed)
    return Plan(row, runs[-1], replace(remarks, formed=formed), flat)


def _curved(
    run: Forward,
    objective: Objective,
    request: Request,
    task: GradientTask,
    direction: curvature.Direction,
) -> GradientTask:
    match request.curvature:
        case "hessian":
            return curvature.hessian_product(run, task, direction)
        case "ggn":
            return curvature.gauss_newton_product(run, objective, task, direction)
        case "balanced":
            return curvature.balanced(run, objective, task)
        case "root":
            return curvature.root_column(run, objective, task)
    return task


def _at_weights(
    run: Forward, task: GradientTask, remarks: Remarks, expressions: Expressions
) -> dict[str, Gradient]:
    weights, names, loss = run.network.names.weights, task.weights, task.loss
    handles = [graphs.handle_of(weights[name].variable) for name in names]
    if not handles:
        return {}
    from_data = graphs.downstream(run.feed.x)
    from_weights = graphs.downstream(handles) - from_data
    uses = [op for op in from_data if any(x.op in from_weights for x in op.inputs)]
    outputs = [tensor for op in uses for tensor in op.outputs if is_float(tensor)]
    found = backward(run, loss, [weights[name].variable for name in names], task.tape, outputs)
    remarks.sparse.update(n for n, g in zip(names, found, strict=False) if _is_slices(g))
    at_weights = [None if g is None else tf.convert_to_tensor(g) for g in found[: len(names)]]
    at_uses = [g.values if _is_slices(g) else g for g in found[len(names) :] if g is not None]
    expressions.at_uses.extend(at_uses)

    factoring, gradients = Factoring(graphs.tensors_in(run.feed), at_uses, run.network.dtype), {}
    for name, handle, tensor in zip(names, handles, at_weights, strict=True):
        if tensor is None:
            remarks.no_gradient[name] = reasons.why_none(run, [handle], loss, task.tape)
            continue
        expressions.at_weights[name] = tensor
        gradients[name], cause = factoring.gradient(tensor, weights[name].shape)
        if cause:
            remarks.formed[name] = cause
    return gradients


def _at_sites(
    run: Forward, sites: Mapping[Place, Site], values: Mapping[str, tf.Tensor], remarks: Remarks
) -> dict[Place, tf.Tensor]:
    results = {}
    sources = [tensor for site in sites.values() for tensor in site.tensors]
    for layer, value in values.items():
        gradients = iter(backward(run, value, sources))
        for place, site in sites.items():
            place = place._replace(of=layer)
            parts = [part for part in (next(gradients) for _ in site.tensors) if part is not None]
            if not parts:
                remarks.missing[place] = site.reason or reasons.why_none(run, site.tensors, value)
                continue
            parts = [tf.reshape(part, tf.shape(site.value)) for part in parts]
            total = tf.add_n([tf.cast(part, run.network.dtype) for part in parts])
            results[place] = _as_row(site.padded(total))
            if site.note:
                remarks.notes[place] = site.note
    return results


def _values(
    run: Forward, objective: Objective, request: Request, sites: Mapping[Place, Site]
) -> Results:
    """The results that need no gradient."""
    dtype, results = run.network.dtype, Results(loss=None)
    for place, site in sites.items():
        if request.values and site.tensors:
            results.values[place] = _as_row(site.padded(tf.cast(site.value, dtype)))
        if request.values and site.ids is not None:
            # Shifted, so that padding is no id.
            ids = site.padded(tf.cast(site.ids, tf.int32)[..., None] + 1)[..., 0] - 1
            results.ids[place] = _as_row(ids)
    for name, output in zip(objective.structure.output_names, run.outputs, strict=True):
        if request.outputs and is_float(output):
            results.outputs[name] = _as_row(tf.cast(output, dtype))
    if request.values:
        results.classes.update(graphs.map_tensors(_as_row, objective.classes(run)))
    return results


def _as_row(value: tf.Tensor) -> tf.Tensor:
    """A layer may see a row as several, or have no row axis."""
    if value.shape.rank is None or value.shape[:1].as_list() == [None]:
        return tf.ensure_shape(value, value.shape[:1].merge_with([1]).concatenate(value.shape[1:]))
    return value if value.shape[:1] == [1] else value[None]


def _is_slices(gradient: object) -> bool:
    return isinstance(gradient, tf.IndexedSlices)
