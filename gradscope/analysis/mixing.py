"""Whether training, which takes rows in batches, sees another model than a batch of one does."""

import numpy as np
import tensorflow as tf

from gradscope.engine.graphs import Traced, rows_of
from gradscope.errors import GradscopeError
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, forward
from gradscope.run.setup import Setup

_ROWS = 3
# Relative differences allowed, by the size in bytes of the model's coarsest floats: when only the
# other rows change, and against a batch of one, which takes other kernels.
_TOLERANCES = {2: (1e-3, 1e-1), 4: (1e-5, 1e-2), 8: (1e-10, 1e-6)}


def rows_mix(setup: Setup) -> bool:
    """From the first few rows, so it can miss a case. It decides a warning, and no number."""
    engine, batch = setup.engine, setup.first(_ROWS)
    structure = engine.structure
    if len(batch) < 2 or structure.seeded or structure.unseeded or structure.written:
        return False
    feeds = [engine.feed(batch), engine.feed(batch.take(np.full(len(batch), -1)))]

    def outputs(feed: Feed) -> list[tf.Tensor]:
        with forward(engine.network, feed, structure.hooks) as run:
            return list(filter(is_float, run.outputs))

    try:
        with explained("the model failed with the rows as one batch"), structure.guarded():
            together, repeated = map(Traced(outputs, feeds[0], len(batch)), feeds)
            alone = structure.traced(rows_of(Feed(feeds[1].index, feeds[1].x), 0, 1))
    except GradscopeError:  # a model may take no batch but one
        return False
    tight, loose = _TOLERANCES[structure.precision]
    return any(
        _differ(a[-1], b[-1], tight) or _differ(b[-1], c[0], loose)
        for a, b, c in zip(together, repeated, alone, strict=True)
        if a.shape[:1] == [len(batch)] and a.shape == b.shape and a.shape[1:] == c.shape[1:]
    )


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(a - b) > tolerance * np.linalg.norm(b))
