"""Whether the model learns, and if not, what makes it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gradscope.analysis.clauses import as_clause
from gradscope.analysis.doctor.experiments import choices, layers, rates, verdicts
from gradscope.analysis.doctor.experiments.budget import budget_for
from gradscope.analysis.doctor.experiments.draft import Change, Ground
from gradscope.analysis.doctor.experiments.search import GAIN, SOMETHING, Choice, Search
from gradscope.analysis.doctor.experiments.trials import Trial, Trials
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.sample import Sample
from gradscope.analysis.doctor.trained import has_trained
from gradscope.analysis.training.stepping import as_given_to_fit, own_random_state
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.text import counted
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.isolation import is_stateful
from gradscope.models.loading.compiling import NO_OPTIMIZER
from gradscope.models.losses import overrides
from gradscope.models.optimizers import held_optimizers, optimizers_of
from gradscope.run.setup import Setup

Note = Callable[[str], None]
_PROMPT = 600  # steps


@dataclass(frozen=True)
class Wanted:
    fix: Path | None
    budget: float


@dataclass
class Outcome:
    findings: list[Finding]
    changes: Sequence[Change] = field(default_factory=list)  # all those that worked
    cause: Finding | None = None
    cure: Sequence[Change] = field(default_factory=list)  # those of the cause


def experiment(
    setup: Setup,
    sample: Callable[[], Sample],
    findings: list[Finding],
    wanted: Wanted,
    note: Note,
    size: int | None = None,
    refused: bool = False,
) -> Outcome:
    """`size`: the one batch size that the model takes. `refused`: the loss refuses the labels."""
    engine = setup.engine
    trainable = [w for w in engine.names.weights.values() if w.trainable]
    if not (engine.network.settings.of.is_loss and trainable):
        return Outcome(findings)
    broken = not all(np.isfinite(np.asarray(w.variable, float)).all() for w in trainable)
    if not (problem := _why_not(setup, findings, wanted.budget, broken)):
        try:
            with (
                own_random_state(setup.options["seed"]),
                engine.structure.undone(),
                explained("a trial on a copy failed"),
                warnings.catch_warnings(action="ignore"),  # NumPy's, and the model's own again
            ):
                run = _Experiment(setup, sample(), findings, wanted, size, note)
                outcome = run.outcome(broken, refused)
            if run.unjudged:
                note(f"The learning rate was not judged: {run.unjudged}.")
            return outcome
        except GradscopeError as error:
            problem = error.message
    note(
        Message("No copy was trained, so the learning rate was not judged: {}.", as_clause(problem))
    )
    return Outcome(findings)


def _why_not(setup: Setup, findings: Sequence[Finding], budget: float, broken: bool) -> str | None:
    if not budget:
        return Message("{--budget 0} allows no trial")
    if any(map(is_stateful, setup.engine.names.layers.values())):
        return "a stateful layer needs its rows in the order of your own training"
    for finding in findings:
        is_cut = finding.code == "no-gradient" and finding.severity == "error"
        if is_cut or finding.code == "not-updated" or (finding.code == "non-finite" and not broken):
            return f"the finding {finding.code} comes first"
    model, problem = setup.opened.model, setup.opened.optimizer_problem
    if problem == NO_OPTIMIZER and (held_optimizers(model) or not overrides(model, "train_step")):
        return None
    return problem


class _Experiment:
    def __init__(
        self,
        setup: Setup,
        sample: Sample,
        findings: list[Finding],
        wanted: Wanted,
        size: int | None,
        note: Note,
    ) -> None:
        self.setup, self.engine, self.sample, self.note = setup, setup.engine, sample, note
        self.findings, self.wanted = findings, wanted
        self.faults = [finding for finding in findings if finding.severity != "note"]
        self.budget = budget_for(self.engine, len(sample.rows), size, wanted.budget)
        self.trained = has_trained(self.engine)
        self.trials = Trials(setup, sample, self.budget, self.trained)
        self.optimizers = (
            [] if setup.opened.optimizer_problem else optimizers_of(setup.opened.model)
        )

    def outcome(self, broken: bool, refused: bool) -> Outcome:
        trials, step = self.trials, self.engine.structure.run.step
        heads = list(choices.of_outputs(self.engine, self.sample, self.faults))
        base = [change for change in heads if change.ground is Ground.ODD]
        again = broken or any(map(dialect.batches_trained, self.optimizers))
        others = filter(None, choices.of_model(self.engine, self.sample, self.faults, again))
        options: list[Choice] = [[c] for c in (*heads, *others) if c not in base]
        options += () if self.unjudged else choices.of_optimizer(self.engine, self.budget.steps)
        own = self._refused() if refused else trials.own(0 if base else self._patience(options))
        found = self._statistics()
        if trials.autopsy and not broken and (own.spoilt == 0 or not trials.autopsy[0].overflow):
            return replace(found, findings=[verdicts.spoilt(trials, own), *found.findings])
        if own.passed:
            self.note(f"A copy learns, with the learning rate as it is. {verdicts.reached(own)}")
            return found
        if step and step.tasks[1:]:
            self.note("No repair was tried: the train_step's losses do not tell whether it learns.")
            return found
        if (
            any(f.code == "loss-mismatch" and f.severity == "error" for f in self.faults)
            and not base
        ):
            self.note("No repair was tried, since none is known for this output.")
            return found
        improves = own.scores[-1].error < min(1, own.scores[0].error)
        if self.budget.steps < verdicts.ENOUGH_STEPS and improves and not (base or self.wanted.fix):
            # Trials this short could show only that something else is faster.
            options = [choice for choice in options if choice[0].ground is not Ground.MILD]
        restart = [layers.restart(broken)] if again and own.scores[0].skill < SOMETHING else []
        return self._repairs(found, own, base, [] if own.learns else restart, options)

    def _patience(self, options: Sequence[Choice]) -> int:
        """The steps within which a model that learns is left alone."""
        if self.trained:
            return self.budget.steps
        if any(finding.code in verdicts.SUSPICIONS for finding in self.faults):
            return 0
        odd = [choice[0] for choice in options if choice[0].ground is Ground.ODD]
        if any(change.calms for change in odd):  # steps that large may be lucky for a while
            return 0
        return _PROMPT if odd or self.wanted.fix else self.budget.steps

    def _refused(self) -> Trial:
        try:
            return self.trials.own(0, xla=False)  # XLA makes NaN of a label that `fit` refuses
        except GradscopeError as error:
            return self.trials.flat(error.message)

    @cached_property
    def unjudged(self) -> str | None:
        """Why no other rate is tried."""
        steps = self.budget.steps
        if held_optimizers(self.engine.network.model):
            return "the model holds optimisers of its own"
        if not self.optimizers:
            return "the model has no optimiser, so the trials used Adam"
        if any(rates.is_warming_up(optimizer, steps) for optimizer in self.optimizers):
            return f"its schedule is still rising after the {steps:,} steps of a trial"
        return None

    def _statistics(self) -> Outcome:
        """The findings so far, where stale statistics have been estimated again."""
        if not (self.setup.stale and not self.trials.by_loss and self.budget.take()):
            return Outcome(self.findings)
        rows, size = self.sample.rows, self.budget.size
        unpack = dialect.keras_of(self.engine.network.model).utils.unpack_x_y_sample_weight

        def inputs(number: int) -> object:
            batch = rows.take(np.arange(number * size, (number + 1) * size) % len(rows))
            return unpack(as_given_to_fit(self.engine, self.engine.feed(batch)))[0]

        change = layers.new_statistics(self.setup.stale.layers, inputs)
        own, new = (Trial(c, [0], [self.trials.standing(c, False)]) for c in ([], [change]))
        if new.skill <= own.skill:
            return Outcome(self.findings)
        findings, cause = verdicts.with_repair(self.findings, own, new, [change], "warning")
        return Outcome(findings, [change], cause, [change])

    def _repairs(
        self,
        found: Outcome,
        own: Trial,
        base: list[Change],
        restart: list[Change],
        options: list[Choice],
    ) -> Outcome:
        trials, search = self.trials, Search(self.trials, options)
        start = trials([*base, *restart]) or own
        best = search.better(start)
        kept = [change for change in best.changes if change not in restart]
        if restart and kept and (without := trials(kept)) and without.skill > best.skill - GAIN / 2:
            best = without
        # What only adds to a certain fault's repair is no part of the cause.
        is_enough = (
            base and start.skill >= SOMETHING and verdicts.severity(trials, start, best) == "note"
        )
        cure = start if is_enough else best
        # That repair need only do no harm, and learn something.
        floor = max(SOMETHING / 2, own.skill - GAIN / 3) if base else own.skill + GAIN
        if not (cure.scores and cure.skill >= floor):
            cure = best = own
        findings, cause = found.findings, found.cause
        if cure is not own:
            severity = verdicts.severity(trials, own, cure)
            findings, cause = verdicts.with_repair(findings, own, cure, cure.changes, severity)
        if best.skill >= SOMETHING and not self.trained:
            best = search.faster(best)
        if added := [change for change in best.changes if change not in cure.changes]:
            findings, first = verdicts.with_repair(findings, own, best, added, "note", cure)
            cause = cause or first
        if own.learns and not self.trained:
            findings = verdicts.acquitted(findings, own, best)
        if own.spoilt is not None and best is own and trials.autopsy and not restart:
            findings = [verdicts.spoilt(trials, own), *findings]
        self._sum_up(own, best)
        changes = [*found.changes, *best.changes]
        return Outcome(findings, changes, cause, cure.changes or changes)

    def _sum_up(self, own: Trial, best: Trial) -> None:
        trials, budget = self.trials, self.budget
        done = (
            f"These findings rest on {counted(len(trials), 'trial')} of "
            f"{budget.steps:,} steps, in batches of {budget.size} from {trials.rows:,} rows, "
            "and are scored on such rows."
        )
        if best is own and not own.learns:
            done += f" {verdicts.reached(own)} No repair that was tried did clearly better."
            is_short = budget.steps < verdicts.ENOUGH_STEPS
            done += " So few steps cannot show that it fails to learn." if is_short else ""
        self.note(done)
        tried = {change.code for change in best.changes}
        if skipped := dict.fromkeys(c.code for c in trials.skipped if c.code not in tried):
            self.note(
                Message(
                    "The budget left some repairs untried: {}. {--budget 3} triples it.",
                    listing(skipped),
                )
            )
