"""`outlier-examples`: rows whose gradient dwarfs the others'."""

from collections import defaultdict
from collections.abc import Iterator

from gradscope.analysis.doctor.evidence import Evidence, float_arrays, row_sizes
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.tallies import quantile
from gradscope.run.reducers import RowSet

ENOUGH_ROWS = 16
OVER_MEDIAN, OVER_MEAN, ODD_VALUES = 10, 5, 25
_ODD_ADVICE = "Look for a wrong unit, a missed scaling, or a code such as -999 for 'missing'."


def check(evidence: Evidence) -> Iterator[Finding]:
    totals = evidence.totals
    if totals["norms",].value.sum() < ENOUGH_ROWS:
        return
    median, total = quantile(totals["norms",], 0.5), float(totals["norm sum",].value)
    groups: dict[tuple[str, str] | None, dict[int, float]] = defaultdict(dict)
    for row, norm in totals["highest",].above(OVER_MEDIAN * median):
        odd = _odd_array(evidence, row)
        if odd or norm > OVER_MEAN * total / evidence.rows:
            groups[odd][row] = norm
    for odd, norms in groups.items():
        message = (
            f"These rows have gradient norms of up to {max(norms.values()):.3g}, against a median "
            f"of {median:.2g}, and make up {sum(norms.values()) / total:.0%} of the sum of norms."
        )
        if not (odd or any(output.loss for output in evidence.engine.signature.outputs)):
            continue  # with no labels, there is nothing to check
        if odd:
            role, where = "inputs" if odd[0] == "input" else odd[0], odd[1]
            message += f" Their {role} hold values over {ODD_VALUES} times the usual size."
            advice = _ODD_ADVICE
        else:
            where = "the data"
            message += " In a trained model, such rows are often hard or mislabelled."
            advice = "Check their labels. `gradscope rank` lists them beside the predictions."
        severity: Severity = "warning" if odd else "note"
        yield Finding("outlier-examples", severity, [where], message, advice, RowSet.of([*norms]))


def _odd_array(evidence: Evidence, row: int) -> tuple[str, str] | None:
    """The array in which this row is far larger than most rows."""
    for key, values in float_arrays(evidence.engine.signature, evidence.read(row)).items():
        usual = quantile(evidence.totals["sizes", *key], 0.75)
        if key[0] != "sample weights" and row_sizes(values)[0] > ODD_VALUES * usual:
            return key
    return None
