"""What to change: the initial weights or the learning rate, where no other fault comes first."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from gradscope.analysis.chance import LEARNT, chance_loss
from gradscope.analysis.clauses import as_clause
from gradscope.analysis.doctor import initial, rates
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.trials import Trials
from gradscope.analysis.training.stepping import own_random_state
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models.dialect import batches_trained
from gradscope.models.failures import explained
from gradscope.models.optimizers import optimizers_of

# Too high a rate can cause any other finding.
_NOT_FROM_TRAINING = ("loss-mismatch", "unscaled-input", "no-gradient", "outlier-examples")


def verdicts(
    evidence: Evidence, earlier: Sequence[Finding], note: Callable[[str], None]
) -> list[Finding]:
    setup, known = evidence.setup, evidence.engine.names.weights
    if not (evidence.of_loss and any(known[name].trainable for name in evidence.weights)):
        return []
    optimizers = optimizers_of(setup.opened.model)
    several = "the model has several optimisers" if len(optimizers) > 1 else ""
    problem = setup.opened.optimizer_problem or several
    trials = cache(lambda: Trials(setup, evidence.program, not problem))
    loss, chance = float(evidence.totals["loss",].value) / evidence.rows, chance_loss(setup)
    broken = not all(
        np.isfinite(np.asarray(known[n].variable, float)).all() for n in evidence.weights
    )
    trained = broken or (not problem and batches_trained(optimizers[0]) > 0)
    learnt = chance is not None and loss < LEARNT * chance
    wrecked = broken or (trained and chance is not None and not learnt)
    found: list[Finding] = []
    try:
        with (
            own_random_state(setup.options["seed"]),
            explained("a trial on a copy failed"),
            np.errstate(all="ignore"),
        ):
            if not (learnt or broken):
                found += initial.check(evidence, trials, loss, chance, trained)
            faults = [f for f in (*found, *earlier) if f.severity != "note"]
            faults = [
                f for f in faults if not wrecked or f in found or f.code in _NOT_FROM_TRAINING
            ]
            if not problem and faults:
                problem = f"the finding {faults[0].code} comes first"
            elif not problem and not (broken or math.isfinite(loss)):
                problem = "the loss is not finite"
            elif not problem:
                fresh = initial.fresh_weights(trials()) if wrecked else None
                found += filter(None, [rates.judge(trials(), loss, chance, fresh)])
    except GradscopeError as error:
        found, problem = [], error.message
    if problem:
        note(Message("The learning rate was not judged: {}.", as_clause(problem)))
    return found
