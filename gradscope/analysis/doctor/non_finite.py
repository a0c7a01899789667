"""`non-finite`: the rows with a NaN or an infinity, and where it starts."""

from collections.abc import Iterator

import numpy as np

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.origins import RESTORE, Start, find_start

_TOO_LARGE = Start(
    "the model",
    "The gradient is finite, but so large that its norm overflows.",
    "Check the scale of the inputs, the labels and the weights.",
    "exploding",
)


def in_data(evidence: Evidence) -> Iterator[Finding]:
    for (group, *key), rows in evidence.totals.items():
        if group == "bad data" and len(rows):
            role, name = key
            array = f"input '{name}'" if role == "input" else f"the {role} of '{name}'"
            yield Finding(
                "non-finite",
                "error",
                [name],
                f"It starts in the data: these rows hold NaN or infinity in {array}. "
                "One such row spoils the gradient of its whole batch.",
                "Drop these rows, or fill in the missing values.",
                rows,
            )


def check(evidence: Evidence) -> Iterator[Finding]:
    found = evidence.by_cause(
        evidence.totals["bad",], lambda case: find_start(case, evidence.weights) or _TOO_LARGE
    )
    for start, rows, remark in found:
        message = start.message + remark
        yield Finding(start.code, "error", [start.where], message, start.advice, rows)
    yield from _weights(evidence, {start.where for start, _, _ in found})


def _weights(evidence: Evidence, named: set[str]) -> Iterator[Finding]:
    """What no row need show: a weight that these rows do not read, and the penalty."""
    engine, chosen = evidence.engine, evidence.program.request.weights
    spoilt = [name for name in chosen if not np.isfinite(engine.names.weights[name].variable).all()]
    if others := [name for name in spoilt if name not in named]:
        yield Finding("non-finite", "error", others, "These weights hold NaN or infinity.", RESTORE)
    penalties = engine.penalty(chosen, evidence.setup.like())
    if names := [n for n, g in penalties.items() if n not in spoilt and not np.isfinite(g).all()]:
        yield Finding(
            "non-finite",
            "error",
            names,
            "It starts in the weight penalty: the regulariser's gradient is NaN or infinite.",
            "If it takes a square root, as a norm does, add a small constant inside.",
        )
