"""The places in a pass, other than weights, at which a request reads values and gradients."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.forward import Forward, Taps, is_float
from gradscope.engine.graphs import Tensors
from gradscope.engine.objectives import ClassScore, Objective
from gradscope.engine.request import Request
from gradscope.engine.survey import Survey, numbered
from gradscope.models import dialect
from gradscope.store import Key


@dataclass
class Site:
    tensors: list[Any]  # the gradients at these add up to the site's
    like: Any = None  # has the result's shape, where the tensors do not
    note: str = ""
    reason: str = ""  # why there is no gradient, where that is plain without differentiating


def taps_for(objective: Objective, request: Request, feed: Tensors) -> Taps:
    survey = objective.survey
    replaced = {
        place: feed["point", name]
        for port in survey.inputs
        for name, place in survey.stand_ins(port.name).items()
        if ("point", name) in feed
    }
    fresh = {*request.layers, *objective.layers}
    return Taps(fresh, replaced=replaced, constant_terms=survey.constant_terms)


def find_sites(
    run: Forward, objective: Objective, request: Request, values: dict[str, Any]
) -> dict[Key, Site]:
    sites: dict[Key, Site] = {}
    for layer in request.layers:
        found = _layer_sites(run, layer, request.pre_activation, list(values.values()))
        sites.update({("intermediate", name): site for name, site in found.items()})
    if request.inputs:
        for port in objective.survey.inputs:
            found = _input_sites(run, objective.survey, port.name)
            sites.update({("input", name): site for name, site in found.items()})
    return sites


def read_values(
    run: Forward, objective: Objective, request: Request, sites: dict[Key, Site]
) -> Tensors:
    """The results that need no gradient."""
    dtype = run.subject.dtype
    results: Tensors = {}
    for (group, name), site in sites.items():
        wanted = request.activations if group == "intermediate" else request.points
        if wanted and site.tensors:
            value = site.tensors[0] if site.like is None else site.like
            results["activation" if group == "intermediate" else "point", name] = tf.cast(
                value, dtype
            )
    if request.points and isinstance(objective, ClassScore):
        results["classes",] = objective.classes(run)
    if request.outputs:
        for name, output in zip(objective.survey.output_names, run.outputs, strict=True):
            if is_float(output):
                results["output", name] = tf.cast(output, dtype)
    return results


def differentiate(
    run: Forward, values: dict[str, Any], sites: dict[Key, Site], others: Tensors
) -> Tensors:
    """One backward pass: the gradients at the sites and at `others`. None where there is none."""
    results: Tensors = {}
    sources = [tensor for site in sites.values() for tensor in site.tensors] + list(others.values())
    for layer, value in values.items():
        gradients = iter(tf.gradients(value, sources) if sources else [])
        for (group, name), site in sites.items():
            parts = [part for part in (next(gradients) for _ in site.tensors) if part is not None]
            parts = [tf.cast(tf.convert_to_tensor(part), run.subject.dtype) for part in parts]
            if site.like is not None:
                parts = [tf.reshape(part, tf.shape(site.like)) for part in parts]
            results[group, f"{name}@{layer}" if layer else name] = sum(
                parts[1:], *parts[:1] or [None]
            )
        results.update(zip(others, gradients, strict=True))
    return results


def _layer_sites(run: Forward, layer: str, pre: bool, values: list[Any]) -> dict[str, Site]:
    if layer in run.hidden:
        reason = "it runs inside a loop or a saved graph; choose the layer that wraps it"
        return {layer: Site([], reason=reason)}
    sites = []
    for call in run.calls.get(layer, []):
        if pre and call.pre_activation is not None:
            sites.append(Site([call.pre_activation]))
            continue
        for output in call.outputs:
            if not is_float(output):
                sites.append(Site([], reason="its output is not a floating-point tensor"))
            elif _is_bypassed(run, output, values):
                note = "taken at the logits, before the final softmax or sigmoid"
                sites.append(Site([dialect.logits_of(output)], note=note))
            else:
                note = "taken at the output: the layer has no activation of its own" if pre else ""
                sites.append(Site([output], note=note))
    return numbered(layer, sites or [Site([], reason="the model never calls it")])


def _is_bypassed(run: Forward, output: Any, values: list[Any]) -> bool:
    """Whether the objective reads this final activation's logits rather than its output."""
    logits = dialect.logits_of(output)
    if logits is None:
        return False
    activation = graphs.origin(output)
    if not any(is_float(final) and graphs.origin(final) is activation for final in run.outputs):
        return False
    return logits.op in graphs.upstream(values, without=[activation.op])


def _input_sites(run: Forward, survey: Survey, name: str) -> dict[str, Site]:
    x = run.feed["x", name]
    if embeddings := survey.stand_ins(name):
        return {
            site: Site(
                run.calls[layer][number].outputs[:1],
                note=f"token ids have no gradient: taken at the output of {layer}",
            )
            for site, (layer, number) in embeddings.items()
        }
    if is_float(x):
        return {name: Site([x])}
    floats = [c for c in graphs.copies(x) if is_float(c) and not is_float(c.op.inputs[0])]
    if floats:
        return {name: Site(floats, like=x, note="integer values, differentiated as floats")}
    kind = "text" if x.dtype == tf.string else "integers"
    return {name: Site([], reason=f"it holds {kind} that the model never uses as numbers")}
