"""One forward and one backward pass over a whole batch.

Where rows do not mix, the gradient of the summed objective holds every row's gradient at each
layer and at the input, and a rule turns that into per-example gradients of the layer's weights.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import tensorflow as tf

from gradscope.engine import sites as places
from gradscope.engine.factors import Factors
from gradscope.engine.forward import Call, Forward, forward, is_float
from gradscope.engine.graphs import Tensors, handle_of
from gradscope.engine.objectives import Objective
from gradscope.engine.request import Request
from gradscope.engine.rowwise import OneRow
from gradscope.engine.rules import Rule, rule_for
from gradscope.store import Key


@dataclass
class Batched:
    """What the pass could give. Whatever it lacks is left to the fallback."""

    results: Tensors = field(default_factory=dict)
    factors: dict[str, Factors] = field(default_factory=dict)


def batched(
    objective: Objective, request: Request, feed: Tensors, row: OneRow, barred: Collection[Key]
) -> Batched:
    subject = objective.subject
    wanted = [
        subject.names.weights[name]
        for name in request.weights
        if ("weight", name) in row.shapes and ("weight", name) not in barred
    ]
    owners = {} if request.sum_only else {w.layer: None for w in wanted if w.layer}
    rules = {name: rule for name in owners if (rule := _rule(objective, name))}
    taps = places.taps_for(objective, request, feed)
    taps.substitutes = {name: rule.forward for name, rule in rules.items() if rule.forward}

    with forward(subject, feed, taps) as run:
        values = objective.values(run)
        sites = places.find_sites(run, objective, request, values)
        results = places.read_values(run, objective, request, sites)
        if request.sum_only:
            sources: Tensors = {("sum", w.name): handle_of(w.variable) for w in wanted}
        else:
            wanted = _confined(run, [w for w in wanted if w.layer in rules])
            sources = {
                ("site", name, str(number)): rules[name].site(call)
                for name in dict.fromkeys(w.layer for w in wanted)
                for number, call in enumerate(run.calls[name])
            }
        gradients = places.differentiate(run, values, sites, sources)
        shares = _shares(run, objective, rules, gradients)

    found = Batched()
    found.factors = {w.name: shares[id(w.source)] for w in wanted if id(w.source) in shares}
    found.results["examples", "loss"] = tf.add_n(list(values.values()))
    for key, value in (results | gradients).items():
        if value is None or key in barred:
            continue
        if key[0] == "sum":
            found.results[key] = tf.cast(tf.convert_to_tensor(value), subject.dtype)
        elif key in row.shapes and value.shape.rank and value.shape[0] is None:
            shape = row.shapes[key]
            found.results[key] = value if None in shape else tf.reshape(value, (-1, *shape))
    return found


def _rule(objective: Objective, name: str) -> Rule | None:
    """The layer's rule, if the layer is called in the open, on tensors of known shapes."""
    survey = objective.survey.run
    calls = survey.calls.get(name)
    if not calls or name in survey.hidden:
        return None
    tensors = [tf.nest.flatten(part)[0] for call in calls for part in (call.input, call.outputs)]
    known = all(isinstance(t, tf.Tensor) and t.shape.is_fully_defined() for t in tensors)
    rule = rule_for(objective.subject.names.layers[name])
    return rule if known and all(tensor.shape.rank for tensor in tensors) else None


def _confined(run: Forward, weights: list[Any]) -> list[Any]:
    """The weights that only their own layer reads, and only for inputs that have a row axis.

    A rule sees nothing of a use elsewhere, as in a tied embedding.
    """
    positions = {op: position for position, op in enumerate(run.graph.get_operations())}

    def confined(weight: Any) -> bool:
        calls = run.calls[weight.layer]
        readers = [positions[op] for op in handle_of(weight.variable).consumers()]
        return all(any(reader in call.ops for call in calls) for reader in readers) and all(
            _first(call).shape[0] is None for call in calls
        )

    return list(filter(confined, weights))


def _shares(
    run: Forward, objective: Objective, rules: dict[str, Rule], gradients: Tensors
) -> dict[int, Factors]:
    """Apply the rules, and add up each weight's calls. Keyed by the weight's id."""
    parts: dict[int, list[Factors]] = {}
    for key, g in gradients.items():
        if key[0] != "site" or g is None:
            continue
        name, number = key[1], int(key[2])
        call, alone = run.calls[name][number], objective.survey.run.calls[name][number]
        size, *shape = _first(alone).shape
        x = tf.reshape(_first(call), (-1, *shape))
        x = tf.cast(x, run.subject.dtype) if is_float(x) else x
        g = tf.cast(tf.convert_to_tensor(g), run.subject.dtype)
        site = rules[name].site(call).shape
        if site.rank and site[0] is not None:  # a recurrent layer's site has time first
            g = tf.ensure_shape(g, site)
        else:
            g = tf.reshape(g, (-1, *alone.outputs[0].shape[1:]))
        for weight, share in rules[name].shares(call, x, g):
            parts.setdefault(id(weight), []).append(share if size == 1 else share.regrouped(size))
    return {key: reduce(lambda a, b: a.plus(b), shares) for key, shares in parts.items()}


def _first(call: Call) -> Any:
    return tf.nest.flatten(call.input)[0]
