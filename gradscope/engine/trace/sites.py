"""The places in a pass, other than weights, at which a request reads values and gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from gradscope.base.errors import listing
from gradscope.engine import graphs
from gradscope.engine.request import Place, Request
from gradscope.engine.trace.encodings import Encoding, as_floats
from gradscope.engine.trace.endings import ending
from gradscope.engine.trace.holding import holding, shifting
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.reasons import why_shape_varies
from gradscope.engine.trace.structure import numbered
from gradscope.models import dialect
from gradscope.models.dialect import is_float
from gradscope.models.forward import Feed, Forward, Hooks


@dataclass(frozen=True)
class Site:
    tensors: list[tf.Tensor]  # the gradients at these add up to the site's
    like: tf.Tensor | None = None  # what they are copies of, where that has no gradient itself
    note: str = ""
    reason: str = ""  # why there is no gradient, where that is plain without differentiating
    ids: tf.Tensor | None = None  # where the value is their embedding
    uneven: bool = False  # it is as long as the row, or as the row's text
    size: graphs.Shape | None = None  # what such a one is padded to

    @property
    def value(self) -> tf.Tensor:
        return self.tensors[0] if self.like is None else self.like

    @property
    def unsized(self) -> bool:
        return self.uneven and self.size is None

    def padded(self, tensor: tf.Tensor) -> tf.Tensor:
        if self.size is None:
            return tensor
        room = tf.stack([[0] * len(self.size), self.size - tf.shape(tensor)], axis=1)
        return tf.ensure_shape(tf.pad(tensor, room), self.size)

    def as_row(self, tensor: tf.Tensor) -> tf.Tensor:
        """In the shape that the results have, even for a row that is longer than theirs."""
        if self.size is not None:
            tensor = self.padded(tensor[tuple(map(slice, self.size))])
        if not tensor.shape[:1].is_compatible_with([1]):
            return tensor[None]
        return tf.ensure_shape(tensor, (1, *tensor.shape[1:]))


def hooks_for(objective: Objective, request: Request, feed: Feed) -> Hooks:
    structure = objective.structure
    encodings = objective.encodings.sites if request.inputs else {}
    lookups = {encoding.layer for encoding in encodings.values()}
    hooks = replace(
        structure.hooks,
        watched={*request.layers, *objective.layers},
        replaced={
            (e.layer, e.number): feed.embedded[n]
            for n, e in encodings.items()
            if n in feed.embedded
        },
        encoders=lookups,
        # A step's own tape would not see the reading.
        reads_once=request.curvature in ("hessian", "ggn")
        and not (structure.written or structure.run.step),
        longest=max((size for _, shape in request.sizes for size in shape[1:2]), default=0),
    )
    rewrites = [holding(objective.network, feed, hooks, lookups)] if feed.real else []
    if integers := [
        (x, feed.embedded[port.name])
        for port, x in zip(structure.inputs, feed.x, strict=True)
        if port.name in feed.embedded and port.name not in encodings
    ]:
        rewrites.append(shifting(integers))
    return replace(hooks, rewrites=tuple(rewrites))


def find_sites(
    run: Forward, objective: Objective, request: Request, values: dict[str, tf.Tensor]
) -> dict[Place, Site]:
    sites = {}
    for layer in request.layers:
        if layer in run.taps:
            found = _cell_sites(run, layer, request.values, list(values.values()))
        else:
            found = _layer_sites(run, layer, request.pre_activation, list(values.values()))
        sites.update({Place("intermediate", name): site for name, site in found.items()})
    if request.inputs:
        sites.update({Place("input", name): site for name, site in _input_sites(run, objective)})
    for place, site in sites.items():
        if not site.tensors or site.value.shape.is_fully_defined():
            continue
        if run.feed.lengths or any(x.dtype == tf.string for x in run.feed.x):
            note = "; ".join(filter(None, [site.note, "padded with zeros to the longest row"]))
            sites[place] = replace(
                site, note=note, uneven=True, size=dict(request.sizes).get(place)
            )
        elif reason := why_shape_varies(run, site.value):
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
            elif (logits := _logits_read(run, output, values)) is not None:
                note = "taken at the logits, before the final softmax or sigmoid"
                sites.append(Site([logits], note=note))
            else:
                note = "taken at the output: the layer has no activation of its own" if pre else ""
                sites.append(Site([output], note=note))
    return numbered(layer, sites or [Site([], reason="the model never calls it")])


def _cell_sites(run: Forward, cell: str, states: bool, values: list[tf.Tensor]) -> dict[str, Site]:
    sites = [
        Site([tap.nudge], tf.gradients(values, tap.mirror)[0] if states else None)
        for tap in run.taps[cell]
    ]
    reason = "its layer is never called, or runs inside a loop or a saved graph"
    return numbered(cell, sites or [Site([], reason=reason)])


def _logits_read(run: Forward, output: tf.Tensor, values: list[tf.Tensor]) -> tf.Tensor | None:
    """A final activation's logits, if the objective reads those rather than its output."""
    if not (found := ending(output)):
        return None
    activation = graphs.origin(output)
    final = any(is_float(end) and graphs.origin(end) is activation for end in run.outputs)
    read = graphs.upstream(values, without=[activation.op])
    if not final and activation.op in graphs.upstream(values):
        return None
    candidates = (dialect.logits_of(output), found.logits)
    return next((x for x in candidates if x is not None and x.op in read), None)


def _input_sites(run: Forward, objective: Objective) -> Iterator[tuple[str, Site]]:
    encodings = objective.encodings
    for port, x in zip(objective.structure.inputs, run.feed.x, strict=True):
        if port.name in encodings.plain:
            yield port.name, _plain_site(x)
        for name, encoding in encodings.sites.items():
            if encoding.inputs[0] == port.name:
                yield name, _encoded_site(run, encoding)


def _plain_site(x: tf.Tensor) -> Site:
    if is_float(x):
        return Site([x])
    if floats := as_floats(x):
        return Site(floats, like=x, note="integer values, differentiated as floats")
    kind = "text" if x.dtype == tf.string else "integers"
    return Site([], reason=f"it holds {kind} that the model never uses as numbers")


def _encoded_site(run: Forward, encoding: Encoding) -> Site:
    call = run.calls[encoding.layer][encoding.number]
    ids = call.input if dialect.is_a(call.layer, "Embedding") else None
    what = f"{'categories' if ids is None else 'token ids'} have no gradient"
    if encoding.inputs[1:]:
        what = f"the cross of {listing(encoding.inputs)}"
    return Site(call.outputs[:1], note=f"{what}: taken at the output of {encoding.layer}", ids=ids)
