"""What is wrong with a model that has trained: `worse-than-chance` and `stale-statistics`."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gradscope.analysis.chance import chance_loss
from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.base.errors import GradscopeError, listing
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models.dialect import batches_trained
from gradscope.models.optimizers import optimizers_of
from gradscope.run.programs import run_whole

FAR_WORSE, ROWS, ALIKE = 3, 256, 0.8
_AS_IN_TRAINING = "Check that the inputs and labels are prepared as they were in training."


def has_trained(engine: Engine) -> bool:
    """By its optimiser's count, or else by biases that all have left their zeros."""
    if any(map(batches_trained, optimizers_of(engine.network.model))):
        return True
    biases = [
        layer.bias
        for layer in engine.names.layers.values()
        if type(getattr(layer, "bias_initializer", None)).__name__ == "Zeros"
        if getattr(layer, "bias", None) is not None
    ]
    return bool(biases) and all(np.any(bias.numpy()) for bias in biases)


def check(evidence: Evidence) -> Iterator[Finding]:
    if stale := evidence.setup.stale:
        advice = "Lower the layer's momentum, or train for more steps, so that they catch up."
        yield Finding("stale-statistics", "warning", stale.layers, stale.seen, advice)
        return
    loss, chance = (
        float(evidence.totals["loss",].value) / evidence.rows,
        chance_loss(evidence.setup),
    )
    if not (chance and FAR_WORSE * chance < loss < np.inf):
        return
    data = evidence.setup.data
    if len(data) < data.total:  # a guess would do well on a slice of like labels
        with suppress(GradscopeError):
            rows = data.any_rows(np.unique(np.linspace(0, data.total - 1, ROWS).astype(int)))
            if loss < FAR_WORSE * (chance_loss(evidence.setup, rows) or 0):
                return
    seen = f"The loss is {loss:,.3g}, where a constant guess has {chance:.3g}."
    if mixed_up := _mixed_up(evidence):
        yield Finding(
            "worse-than-chance", "warning", ["the labels"], f"{seen} {mixed_up[0]}", mixed_up[1]
        )
    elif has_trained(evidence.engine):
        message = f"The model has been trained, and does far worse than a guess. {seen}"
        advice = f"The cause is not known. {_AS_IN_TRAINING}"
        yield Finding("worse-than-chance", "warning", ["the model and its data"], message, advice)


def _mixed_up(evidence: Evidence) -> tuple[str, str] | None:
    """A classifier that tells the classes apart, and gives them other numbers."""
    engine, (task, *others) = evidence.engine, evidence.sample.tasks
    rows, spec = evidence.sample.rows.take(slice(ROWS)), engine.signature.outputs[0]
    if others or not task or len(spec.shape) > 1 or (task.kind != "classes" and spec.shape != (1,)):
        return None
    if task.kind == "numbers" or not task.measured:
        return None
    out = np.asarray(run_whole(engine, Request(outputs=True), engine.feed(rows)).outputs[spec.name])
    y = rows.y[0].reshape(len(rows), -1)
    truth = y.argmax(1) if y.shape[1] > 1 else (y[:, 0] > 0 if spec.shape == (1,) else y[:, 0])
    said = out.argmax(1) if out.shape[1] > 1 else out[:, 0] > (0 if spec.from_logits else 0.5)
    truth, said = truth.astype(int), said.astype(int)
    usual = {int(k): int(np.bincount(said[truth == k]).argmax()) for k in np.unique(truth)}
    share = np.mean(said == [usual[k] for k in truth])
    moved = [f"{new} for {old}" for old, new in usual.items() if old != new]
    if (
        share < ALIKE
        or len({*usual.values()}) < len(usual)
        or not moved
        or len(rows) < 4 * len(usual)
    ):
        return None
    return (
        f"It predicts class {listing(moved, 4)}. Numbered that way, {share:.0%} of the labels "
        f"would be right, and now {np.mean(said == truth):.0%} are.",
        "Number the classes as they were in training.",
    )
