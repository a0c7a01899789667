"""`zero-gradient`: weights whose gradient is zero for every row, and rows whose gradient is."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from gradscope.analysis.doctor.blockage import Blockage, find_blockage
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.base.text import counted
from gradscope.models.isolation import is_stateful
from gradscope.run.coupling import has_masks
from gradscope.run.reducers import NO_ROWS, RowSet

FITTED = 1e-3  # a row with a smaller loss has nothing left to teach
_VOTES = 5  # rows traced to name the reason for a weight


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _weights(evidence)
    if evidence.of_loss and len(evidence.zero) < len(evidence.weights):
        yield from _rows(evidence)


def _weights(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.zero:
        return
    index, totals = evidence.setup.data.index, evidence.totals
    spaced = index[np.linspace(0, len(index) - 1, _VOTES).astype(int)]
    # Rows with a loss to lower say the most.
    rows = totals["stuck",].rows[:_VOTES] if len(totals["stuck",]) else np.unique(spaced)
    cases = [evidence.case(row) for row in rows]
    groups = defaultdict(list)
    for name in evidence.zero:
        votes = Counter(find_blockage(case, [name]) for case in cases)
        groups[_of_state(evidence, name) or votes.most_common(1)[0][0]].append(name)
    everything = len(evidence.zero) == len(evidence.weights)
    for blockage, weights in groups.items():
        severity, remark = _severity(evidence, blockage, everything)
        yield Finding(
            "zero-gradient",
            severity,
            evidence.layers(weights),
            f"The gradient of {counted(len(weights), 'weight')} is zero for every row, because "
            f"{blockage.reason}.{remark}",
            blockage.advice,
            RowSet.of(index) if everything else NO_ROWS,
        )


def _of_state(evidence: Evidence, weight: str) -> Blockage | None:
    """A recurrent kernel meets only the state, if it is given one step at a time."""
    names = evidence.engine.names
    owner = names.weights[weight].layer
    if owner and is_stateful(names.layers[owner]) and weight.endswith("recurrent_kernel"):
        return Blockage("state", owner)
    return None


def _severity(evidence: Evidence, blockage: Blockage, everything: bool) -> tuple[Severity, str]:
    if not evidence.of_loss or (blockage.kind in ("cancels", "tiny", "state") and not everything):
        return "note", ""
    if blockage.kind == "zero weights":
        if blockage.place in evidence.weights and blockage.place not in evidence.zero:
            return "note", " That weight has a gradient itself, so one training step ends this."
        return "error", " That weight gets no gradient either, so training cannot end this."
    unused = blockage.kind in ("unweighted", "masked", "one unit", "zero constant")
    if everything and not unused and not len(evidence.totals["stuck",]):
        return "note", " The loss is already zero, or nearly."
    severity: Severity = "error" if everything else "warning"
    if blockage.kind in ("dead", "saturated"):
        return evidence.if_calibrated(severity)
    return severity, ""


def _rows(evidence: Evidence) -> Iterator[Finding]:
    totals = evidence.totals
    if len(rows := totals["unweighted",]):
        yield Finding(
            "zero-gradient",
            "note",
            ["sample weights"],
            "These rows have no gradient, because their sample weights are zero.",
            "Nothing, if they are meant to be left out.",
            rows,
        )
    # With masks, a loss of zero can mean that nothing was counted, rather than a perfect fit.
    for kind in ("stuck", "lossless") if has_masks(evidence.engine) else ("stuck",):
        found = evidence.by_cause(totals[kind,], lambda case: find_blockage(case, evidence.weights))
        for blockage, rows, remark in found:
            if kind == "lossless" and blockage.kind != "masked":
                continue
            fault = kind == "stuck" and blockage.kind != "masked"
            loss = ", though their loss is not" if fault else ""
            yield Finding(
                "zero-gradient",
                "warning" if fault else "note",
                [blockage.place or "the model"],
                f"The whole gradient of these rows is zero{loss}, because {blockage.reason}. "
                f"Training learns nothing from them.{remark}",
                blockage.advice,
                rows,
            )
