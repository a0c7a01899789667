"""From trials to findings. Slow is not broken: a change that only saves time is a note."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradscope.analysis.doctor.experiments.draft import Change, Ground
from gradscope.analysis.doctor.experiments.trials import Trial, Trials
from gradscope.analysis.doctor.finding import SEVERITIES, Finding, Repair, Severity
from gradscope.base.text import scored
from gradscope.run.reducers import RowSet

_SAME, _FAR_BEHIND = 0.05, 0.3  # of skill
ENOUGH_STEPS = 1000  # to tell that a model is not merely slow
# Thresholds, which only suspect that the model will not learn.
SUSPICIONS = ("unscaled-input", "saturated", "vanishing", "exploding")


def severity(trials: Trials, own: Trial, best: Trial) -> Severity:
    fails = own.skill < best.skill / 2 or own.skill < best.skill - _FAR_BEHIND
    if not fails or own.is_on_its_way(best):
        return "note"
    grounds = {change.ground for change in best.changes}
    if own.spoilt is None and Ground.MILD in grounds and Ground.ODD not in grounds:
        by_heart = trials.held and best.unseen - own.unseen < 2 / np.sqrt(trials.held)
        if by_heart or trials.budget.steps < ENOUGH_STEPS:
            return "note"
    return "warning"


def with_repair(
    findings: list[Finding],
    own: Trial,
    best: Trial,
    changes: Sequence[Change],
    level: Severity,
    beyond: Trial | None = None,
) -> tuple[list[Finding], Finding]:
    """A finding for each of these changes, ahead of the others, and the first of them.

    Where they only improve on `beyond`, the step is quoted at which they gain most on that.
    """
    gaps = [b.skill - a.skill for a, b in zip((beyond or own).scores, best.scores, strict=True)]
    at = int(np.argmax(gaps)) if beyond else len(gaps) - 1
    gains = (
        best.scores[at].value - own.scores[at].value,
        own.scores[at].error - best.scores[at].error,
    )
    if own.scores[0].measure == "accuracy" and gains[0] < _SAME < _FAR_BEHIND < gains[1]:
        own, best, beyond = (
            _by_probability(own),
            _by_probability(best),
            beyond and _by_probability(beyond),
        )
    before, after = ([score.value for score in trial.scores] for trial in (own, best))
    repair = Repair(
        "; ".join(change.words for change in best.changes),
        "\n".join(filter(None, [*(change.lines for change in best.changes), best.compiled])),
        own.scores[0].measure,
        before[at],
        after[at],
        own.steps[at],
        {"steps": list(own.steps), "before": before, "after": after},
    )
    others, made = list(findings), []
    # New weights are the cause only where nothing else has to change.
    for change in [c for c in changes if c.names != ["the weights"]] or changes:
        same = [f for f in others if f.code == change.code and _shares_a_place(f, change)]
        if same:
            others.remove(same[0])
            worst = min(same[0].severity, level, key=SEVERITIES.index)
            made.append(replace(same[0], severity=worst, repair=repair))
            continue
        seen = f"{change.seen} {reached(own, at)}"
        if beyond and beyond.changes:
            value = scored(repair.measure, beyond.scores[at].value)
            seen = f"{change.seen} The repair above gives {value} in {repair.steps:,} steps."
        seen = f"It can learn faster. {seen}" if beyond else seen
        advice = f"{change.words[0].upper()}{change.words[1:]}."
        advice += " The same" if len(best.changes) == 1 else " With the other changes, the same"
        advice += f" steps then give {scored(repair.measure, repair.after)}."
        made.append(Finding(change.code, level, change.names, seen, advice, repair=repair))
    place = sum(finding.repair is not None for finding in others)
    return [*others[:place], *made, *others[place:]], made[0]


def _by_probability(trial: Trial) -> Trial:
    """Where the classes are right either way, and only one model is sure of them."""
    scores = [s._replace(measure="R²", value=max(0.0, 1 - s.error)) for s in trial.scores]
    return replace(trial, scores=scores)


def _shares_a_place(finding: Finding, change: Change) -> bool:
    return finding.repair is None and (
        change.code == "non-finite" or bool({*finding.names} & {*change.names})
    )


def reached(own: Trial, at: int = -1) -> str:
    if own.failure:
        return "As it is, `fit` cannot take a step."
    if own.spoilt is not None and own.spoilt < own.steps[at]:
        return f"In a trial, step {own.spoilt + 1:,} makes the weights NaN or infinite."
    first, last = (scored(score.measure, score.value) for score in (own.scores[0], own.scores[at]))
    way = f"stays at {last}" if first == last else f"goes from {first} to {last}"
    return f"In {own.steps[at]:,} trial steps, the model {way}."


def spoilt(trials: Trials, own: Trial) -> Finding:
    assert trials.autopsy and own.spoilt is not None
    start, rows = trials.autopsy
    when = (
        "The first training step gives NaN, with dropout and a batch's own statistics."
        if not own.spoilt
        else f"In a trial, training step {own.spoilt + 1:,} gives NaN."
    )
    message, named = f"{when} {start.message}", RowSet.of(np.sort(rows))
    return Finding("non-finite", "error", [start.where], message, start.advice, named)


def acquitted(findings: list[Finding], own: Trial, best: Trial) -> list[Finding]:
    """Where the model learns, rows that it has not seen too, and not far slower than it could."""
    if not own.reaches(own.unseen) or own.speed < best.speed / 2:
        return findings
    remark = f" The model learns all the same. {reached(own)}"
    return [
        replace(f, severity="note", message=f.message + remark)
        if f.code in SUSPICIONS and f.severity == "warning"
        else f
        for f in findings
    ]
