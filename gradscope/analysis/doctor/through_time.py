"""`vanishing` and `exploding` through time: the gradient at a recurrent layer's state, by step."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradscope.analysis.doctor import flow
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.engine.request import Request
from gradscope.models.dialect import is_a
from gradscope.run.programs import run_whole

ROWS, FACTOR, LEAST_STEPS, FEW = 16, 4, 8, 0.25


def check(evidence: Evidence) -> Iterator[Finding]:
    """With the findings from layer to layer. One that has the same cause is said once."""
    by_layer = list(flow.check(evidence))
    for found in _by_step(evidence):
        same = [f for f in by_layer if f.code == found.code and found.names[0] in f.names]
        if same and found.code == "exploding":
            severity = "error" if same[0].severity == "error" else found.severity
            message = f"{found.message} {same[0].message}"
            by_layer.remove(same[0])
            found = replace(found, names=same[0].names, severity=severity, message=message)
        by_layer.append(found)
    yield from by_layer


def _by_step(evidence: Evidence) -> Iterator[Finding]:
    engine = evidence.engine
    if not (cells := engine.names.cells) or not evidence.weights:
        return
    feed = engine.feed(evidence.setup.first(ROWS))
    sites = run_whole(engine, Request(layers=tuple(cells)), feed).sites
    for cell in cells:
        own = [g for p, g in sites.items() if cell in (p.name, p.name.rpartition(":")[0])]
        if own and all(g.shape[:2] == own[0].shape[:2] for g in own):
            parts = [np.asarray(g, float).reshape(*g.shape[:2], -1) for g in own]
            yield from _judged(evidence, cell, np.linalg.norm(np.concatenate(parts, 2), axis=2))


def _judged(evidence: Evidence, cell: str, norms: np.ndarray) -> Iterator[Finding]:
    name = cell.removesuffix(".cell")
    layer = evidence.engine.names.layers[name]
    calls = evidence.engine.structure.run.calls[name]
    masked = bool(evidence.setup.first().lengths) or calls[0].kwargs.get("mask") is not None
    # Padding has no gradient, and neither has a step at which the gradient has underflowed.
    rows = [
        row[row > 0] if masked else row for row in norms if np.isfinite(row).all() and row.any()
    ]
    rows = [row[::-1] if layer.go_backwards else row for row in rows if len(row) >= LEAST_STEPS]
    if not rows:
        return
    steps = int(np.median([len(row) for row in rows]))
    reached = int(np.median([(row > row.max() / 10**FACTOR).sum() for row in rows]))
    growth = np.median([row[0] / row[row > 0][-1] for row in rows])
    see = f"`gradscope intermediate --layer {cell}` gives it for each step."
    if growth > 10**FACTOR:
        message = f"Back through {steps} steps, the gradient at its state grows {growth:.0e} times."
        advice = f"Set the optimiser's clipnorm, or start from a smaller recurrent kernel. {see}"
        yield Finding("exploding", "warning", [name], message, advice)
    elif growth < 10**-FACTOR and reached <= steps / 2:
        # Gates can learn to keep a gradient, and most start with a short memory.
        plain = is_a(layer.cell, "SimpleRNNCell")
        remedy = "an LSTM, or pooling" if plain else "pooling"
        yield Finding(
            "vanishing",
            "warning" if plain and reached <= FEW * steps else "note",
            [name],
            f"The gradient fades back through time: only {reached} of {steps} steps get over "
            f"1e-{FACTOR} of the greatest, so what comes earlier hardly affects learning.",
            f"If early steps matter, try {remedy} over the steps. {see}",
        )
