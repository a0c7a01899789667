"""The few inputs that a result keeps, so that a report can show them without the data."""

import math
from collections.abc import Iterable

import numpy as np

from gradscope.analysis.layouts import described
from gradscope.analysis.words import vocabularies
from gradscope.data import Data
from gradscope.run.setup import Setup
from gradscope.store import Writer

MOST_ROWS = 64
_MOST_BYTES = 32 * 2**20


def keep_samples(
    writer: Writer,
    setup: Setup,
    positions: Iterable[int],
    data: Data | None = None,
    group: str = "samples",
) -> None:
    """Store the rows at these positions in the slice, the most wanted first.

    <group>/position and <group>/index (the row numbers in the data) are (K,), in ascending order.
    <group>/x/<input> is (K, ...), as the model received it. <group>/words/<input> spells its ids,
    and <group>/text/<input> joins those words.
    """
    data = data or setup.data
    wanted = list(dict.fromkeys(map(int, positions)))[:MOST_ROWS]
    if not wanted:
        return
    row_bytes = sum(x.nbytes for x in data.read(wanted[0], wanted[0] + 1).x)
    kept = sorted(wanted[: math.ceil(_MOST_BYTES / max(row_bytes, 1))])
    batches = [data.read(position, position + 1) for position in kept]
    writer.put((group, "position"), np.array(kept))
    writer.put((group, "index"), data.index[kept])
    if (names := data.names(data.index[kept])) is not None:
        writer.put((group, "name"), names)
    known, inputs = vocabularies(setup), setup.engine.signature.inputs
    for number, port in enumerate(inputs):
        key, x = (group, "x", port.name), np.concatenate([batch.x[number] for batch in batches])
        writer.put(key, x)
        writer.describe(key, vocabulary=port.vocabulary, **described(setup, number))
        if port.name in known and port.vocabulary:
            words = [known[port.name].words(batch.x[number], batch) for batch in batches]
            writer.put((group, "words", port.name), np.concatenate(words))
            texts = [known[port.name].texts(batch.x[number], batch) for batch in batches]
            writer.put((group, "text", port.name), np.array(texts, object).ravel())
