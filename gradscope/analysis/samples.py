"""The few inputs that a result keeps, so that a report can show them without the data."""

import math
from collections.abc import Iterable

import numpy as np

from gradscope.data import Data, Signature
from gradscope.store import Writer

MOST_ROWS = 64
_MOST_BYTES = 32 * 2**20


def keep_samples(
    writer: Writer,
    signature: Signature,
    data: Data,
    positions: Iterable[int],
    group: str = "samples",
) -> None:
    """Store the rows at these positions in the slice, the most wanted first.

    <group>/position and <group>/index (the row numbers in the data) are (K,), in ascending order.
    <group>/x/<input> is (K, ...), as the model received it.
    """
    wanted = list(dict.fromkeys(map(int, positions)))[:MOST_ROWS]
    if not wanted:
        return
    row_bytes = sum(x.nbytes for x in data.read(wanted[0], wanted[0] + 1).x)
    kept = sorted(wanted[: math.ceil(_MOST_BYTES / max(row_bytes, 1))])
    batches = [data.read(position, position + 1) for position in kept]
    writer.put((group, "position"), np.array(kept))
    writer.put((group, "index"), data.index[kept])
    for number, port in enumerate(signature.inputs):
        key = (group, "x", port.name)
        writer.put(key, np.concatenate([batch.x[number] for batch in batches]))
        features = data.feature_names if len(signature.inputs) == 1 else None
        writer.describe(key, vocabulary=port.vocabulary, feature_names=features)
