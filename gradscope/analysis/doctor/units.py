"""`dead-units` and `saturated`: activations that let no gradient through."""

from collections.abc import Iterator

import numpy as np

from gradscope.analysis.doctor.activations import Gate
from gradscope.analysis.doctor.anatomy import RELUS
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.run.reducers import Extent

ENOUGH_ROWS = 32
MOSTLY_DEAD, MANY_DEAD = 0.9, 0.5
FAR_DEAD, FAR_UNITS, FAR = 0.25, 4, 2.0
MOSTLY_FLAT, MUCH_FLAT, WRONG_AND_FLAT = 0.7, 0.5, 0.25


def check(evidence: Evidence) -> Iterator[Finding]:
    gates, totals = evidence.activations.gates, evidence.totals
    silent = {key for key in gates if key[0] in RELUS and (totals[key].high <= 0).all()}
    sparse = {}
    for key, gate in gates.items():
        if key not in totals:
            continue
        if key[0] not in RELUS:
            yield from _saturated(evidence, gate, key[0].lower(), *totals[key].value)
            continue
        low, high = totals[key].low, totals[key].high
        # A constant input behind a dead layer is that layer's fault; no finite one is a NaN's.
        if (gate.earlier & silent and (low == high).all()) or not np.isfinite(high).all():
            continue
        if not high.any() and not low.any():
            continue  # fed only zeros, which `zero-gradient` traces to their source
        if finding := _dead(evidence, gate, totals[key]):
            yield finding
        elif (high <= 0).mean() >= MANY_DEAD and evidence.rows >= ENOUGH_ROWS:
            sparse[gate.place] = f"{gate.place} {(high <= 0).mean():.0%}"
    if sparse:
        yield Finding(
            "dead-units",
            "note",
            list(sparse),
            f"Many ReLU units are never active on these rows: {listing(sparse.values(), 4)}. "
            "That is common in deep or trained networks.",
            "Nothing, unless the model underfits. More rows may wake some of them.",
        )


def _dead(evidence: Evidence, gate: Gate, inputs: Extent) -> Finding | None:
    dead = inputs.high <= 0
    far = inputs.high / FAR < -max(inputs.high.max(), 0)
    mostly = dead.mean() >= MOSTLY_DEAD and evidence.rows >= ENOUGH_ROWS
    if not (dead.all() or mostly or (far.mean() >= FAR_DEAD and far.sum() >= FAR_UNITS)):
        return None
    known = evidence.engine.names.weights
    learning = {known[name].layer for name in evidence.weights if name not in evidence.zero}
    blocks = dead.all() and not any(key[1] in learning for key in gate.earlier)
    severity, remark = _weighed(evidence, gate, "error" if blocks else "warning")
    which = "" if dead.all() else f" They are units {listing(np.flatnonzero(dead))}."
    return Finding(
        "dead-units",
        severity,
        [gate.place],
        f"{dead.sum()} of {counted(dead.size, 'ReLU unit')} ({dead.mean():.0%}) are never active "
        f"on {counted(evidence.rows, 'row')}, so they pass no gradient."
        f"{which}{remark}",
        "The cause is not known: look at the biases, the inputs' scale and the learning rate. "
        "leaky_relu and gelu keep a slope below zero.",
    )


def _saturated(
    evidence: Evidence, gate: Gate, function: str, flat: float, count: float
) -> Iterator[Finding]:
    share = flat / max(count, 1)
    if share < (WRONG_AND_FLAT if gate.final else MUCH_FLAT):
        return
    serious = gate.final or share >= MOSTLY_FLAT
    severity, remark = _weighed(evidence, gate, "warning" if serious else "note")
    side = ", at the wrong end for their labels" if gate.final else ""
    advice = "Scale the inputs, start from smaller weights, or normalise before this layer."
    yield Finding(
        "saturated",
        severity,
        [gate.place],
        f"{share:.0%} of its {function} values lie where the slope is under 1% of its greatest"
        f"{side}, so little gradient passes.{remark}",
        f"{advice} Cross-entropy does not stall here." if gate.final else advice,
    )


def _weighed(evidence: Evidence, gate: Gate, severity: Severity) -> tuple[Severity, str]:
    if not gate.trains:
        return "note", " Nothing before it is being trained."
    return evidence.if_calibrated(severity)
