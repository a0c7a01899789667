"""The changes that are worth trying on this model and these rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradscope.analysis.doctor.experiments import layers, rates, scales
from gradscope.analysis.doctor.experiments.draft import Change, is_closed
from gradscope.analysis.doctor.experiments.heads import head_change
from gradscope.analysis.doctor.experiments.search import Choice
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.inputs import amounts
from gradscope.analysis.doctor.losses import place_of
from gradscope.analysis.doctor.sample import Sample
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models.losses import total
from gradscope.models.optimizers import parts_of, unscaled
from gradscope.run.programs import run_whole

_PENALTY_ROWS, _DROWNS = 32, 0.1


def of_outputs(engine: Engine, sample: Sample, faults: Sequence[Finding]) -> Iterator[Change]:
    faulty = {name for f in faults if f.code == "loss-mismatch" and not f.rows for name in f.names}
    for position, task in enumerate(() if is_closed(engine) else sample.tasks):
        y, is_faulty = sample.rows.y[position], place_of(engine, position) in faulty
        if task and (change := head_change(engine, position, task, y, is_faulty)):
            yield change


def of_model(
    engine: Engine, sample: Sample, faults: Sequence[Finding], again: bool
) -> Iterator[Change | None]:
    """In the order of how much each explains. `again`: training will start from new weights."""
    if not is_closed(engine):
        for position, task in enumerate(sample.tasks):
            if task:
                yield scales.label_change(engine, position, task, sample.rows.y[position])
        for position, readers in () if sample.rows.lengths else amounts(engine).items():
            yield scales.input_change(engine, position, readers, sample.rows.x[position])
    yield _penalty(engine, sample, faults)
    yield layers.dropout_change(engine)
    yield from layers.activation_changes(engine, {finding.code for finding in faults})
    yield layers.start_change(engine, again)


def of_optimizer(engine: Engine, steps: int) -> Iterator[Choice]:
    optimizer = unscaled(engine.network.model.optimizer)
    yield from rates.rate_changes(optimizer, steps)
    if not parts_of(optimizer)[1:] and (adam := rates.adam_changes(optimizer)):
        yield adam


def _penalty(engine: Engine, sample: Sample, faults: Sequence[Finding]) -> Change | None:
    structure = engine.structure
    if not (structure.has_penalty or structure.run.activities) or is_closed(engine):
        return None
    if any(finding.code == "loss-mismatch" for finding in faults):
        return None  # the loss to compare it with means nothing, and may refuse the labels
    feed = engine.feed(sample.rows.take(slice(_PENALTY_ROWS)))
    whole = np.asarray(engine.as_one_batch((), feed).loss).item()
    outputs = run_whole(engine, Request(outputs=True), feed).outputs
    flat = [outputs.get(name) for name in structure.output_names]
    loss = np.asarray(total(engine.objective.losses, feed.y, flat, feed.sample_weight) or 0).item()
    return (
        layers.penalty_change(engine, whole - loss, loss) if whole - loss > _DROWNS * loss else None
    )
