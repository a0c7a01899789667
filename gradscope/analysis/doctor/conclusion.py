"""The findings in their order, with symptoms under their cause, and the repaired model."""

from collections.abc import Callable, Collection
from dataclasses import replace

from gradscope.analysis.doctor.experiments.experiment import Outcome, Wanted
from gradscope.analysis.doctor.experiments.saving import save
from gradscope.analysis.doctor.finding import SEVERITIES, Finding
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import GradscopeError
from gradscope.run.setup import Setup
from gradscope.store import Writer

_SAMPLES_EACH = 12


def folded(outcome: Outcome, remaining: Callable[[], Collection[str] | None]) -> Outcome:
    """A symptom is a finding that the repaired model no longer has. `remaining` gives its codes."""
    others = [finding for finding in outcome.findings if not finding.repair]
    if not (outcome.cause and others) or (left := remaining()) is None:
        return outcome
    cause = next(f for f in outcome.findings if f.repair is outcome.cause.repair)
    symptoms = [replace(f, cause=cause.code) for f in others if f.code not in left]
    worst = min((f.severity for f in (cause, *symptoms)), key=SEVERITIES.index)
    rest = [f for f in outcome.findings if f is not cause and (f.repair or f.code in left)]
    return replace(outcome, findings=[replace(cause, severity=worst), *symptoms, *rest])


def conclude(writer: Writer, setup: Setup, outcome: Outcome, wanted: Wanted) -> None:
    findings: list[Finding] = sorted(outcome.findings, key=lambda f: SEVERITIES.index(f.severity))
    writer.record("findings", [finding.record(setup.data) for finding in findings])
    named = (row for finding in findings for row in finding.rows.rows[:_SAMPLES_EACH])
    keep_samples(writer, setup, map(setup.data.position, named))
    if wanted.fix:
        try:
            writer.note(save(setup, outcome.changes, wanted.fix))
        except GradscopeError as error:  # the findings are still worth having
            writer.warn(f"{wanted.fix.name} was not written: " + error.message)
