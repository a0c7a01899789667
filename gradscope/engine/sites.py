"""The places in a pass, other than weights, at which a request reads values and gradients."""

from dataclasses import dataclass, replace

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.objectives import Objective
from gradscope.engine.reasons import why_shape_varies
from gradscope.engine.request import Place, Request
from gradscope.engine.structure import Structure, numbered
from gradscope.models import dialect
from gradscope.models.dialect import is_float
from gradscope.models.forward import Feed, Forward, Hooks


@dataclass(frozen=True)
class Site:
    tensors: list[tf.Tensor]  # the gradients at these add up to the site's
    like: tf.Tensor | None = None  # what they are copies of, where that has no gradient itself
    note: str = ""
    reason: str = ""  # why there is no gradient, where that is plain without differentiating

    @property
    def value(self) -> tf.Tensor:
        return self.tensors[0] if self.like is None else self.like


def hooks_for(objective: Objective, request: Request, feed: Feed) -> Hooks:
    structure = objective.structure
    replaced = {
        call: feed.embedded[name]
        for port in structure.inputs
        if feed.embedded
        for name, call in structure.stand_ins(port.name).items()
        if name in feed.embedded
    }
    return replace(structure.hooks, watched={*request.layers, *objective.layers}, replaced=replaced)


def find_sites(
    run: Forward, objective: Objective, request: Request, values: dict[str, tf.Tensor]
) -> dict[Place, Site]:
    sites = {}
    for layer in request.layers:
        found = _layer_sites(run, layer, request.pre_activation, list(values.values()))
        sites.update({Place("intermediate", name): site for name, site in found.items()})
    for port, x in zip(objective.structure.inputs, run.feed.x, strict=True):
        found = _input_sites(run, objective.structure, port.name, x) if request.inputs else {}
        sites.update({Place("input", name): site for name, site in found.items()})
    for place, site in sites.items():
        if site.tensors and (reason := why_shape_varies(run, site.value)):
            sites[place] = Site([], reason=reason)
    return sites


def _layer_sites(run: Forward, layer: str, pre: bool, values: list[tf.Tensor]) -> dict[str, Site]:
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


def _is_bypassed(run: Forward, output: tf.Tensor, values: list[tf.Tensor]) -> bool:
    """Whether the objective reads this final activation's logits rather than its output."""
    logits = dialect.logits_of(output)
    if logits is None:
        return False
    activation = graphs.origin(output)
    if not any(is_float(final) and graphs.origin(final) is activation for final in run.outputs):
        return False
    return logits.op in graphs.upstream(values, without=[activation.op])


def _input_sites(run: Forward, structure: Structure, name: str, x: tf.Tensor) -> dict[str, Site]:
    if embeddings := structure.stand_ins(name):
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
