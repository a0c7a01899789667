"""`batch-loss`: a loss that needs a batch is judged by batches, as its rows alone say nothing."""

from collections.abc import Iterator

import numpy as np

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.base.text import counted
from gradscope.run.loop import one_batch
from gradscope.run.reducers import RowSet

BATCH_ROWS, MOST_BATCHES = 32, 64


def check(evidence: Evidence) -> Iterator[Finding]:
    engine, data, names = evidence.engine, evidence.setup.data, evidence.weights
    coupled = evidence.setup.coupling(evidence.program)
    assert coupled
    size = coupled.size or min(BATCH_ROWS, len(data))
    batches = [range(n, n + size) for n in range(0, len(data) - size + 1, size)][:MOST_BATCHES]
    peaks = np.zeros((len(batches), len(names)))
    for found, batch in zip(peaks, batches, strict=True):
        feed = engine.feed(data.read(batch.start, batch.stop))
        with one_batch("judging this loss", size, by_choice=False):
            gradients = engine.as_one_batch(names, feed, penalty=False).gradients
        found[:] = [np.abs(gradients.get(name, 0)).max() for name in names]
    noun = "batch" if len(batches) == 1 else "batches"
    judged = f"{len(batches)} {noun} of {size} rows, in the data's order"
    yield Finding(
        "batch-loss",
        "note",
        ["the loss"],
        f"{coupled.cause} It was judged on {judged}. Single rows, and the gradient's size from "
        "layer to layer, were not judged.",
        coupled.advice,
    )
    if not batches:
        return
    bad = ~np.isfinite(peaks).all(axis=1)
    if bad.any():
        rows = [row for number in np.flatnonzero(bad) for row in data.index[batches[number]]]
        yield Finding(
            "non-finite",
            "error" if bad.all() else "warning",
            ["the loss"],
            f"The gradient is NaN or infinite for {bad.sum()} of {judged}.",
            "See what the loss does with these batches, as when one has no two rows of a class. "
            "Training's own batches may differ.",
            RowSet.of(rows),
        )
    if zero := [name for name, column in zip(names, peaks.T, strict=True) if not column.any()]:
        yield Finding(
            "zero-gradient",
            "warning" if len(zero) == len(names) else "note",
            evidence.layers(zero),
            f"The gradient of {counted(len(zero), 'weight')} is zero in all {judged}.",
            "If the data is sorted by class, shuffle it: a batch may need several classes.",
        )
