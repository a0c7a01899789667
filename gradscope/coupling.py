"""Whether training, which takes rows in batches, sees what batches of one do not.

These look at a few rows, so they can miss a case. They decide a warning, and no number.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradscope.engine.engine import Engine
from gradscope.engine.graphs import Traced, rows_of
from gradscope.engine.objectives import Loss
from gradscope.engine.request import Request
from gradscope.errors import GradscopeError
from gradscope.models.dialect import is_float, mask_of
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, forward
from gradscope.spec import Batch

# Relative differences allowed, by the size in bytes of the model's coarsest floats: when only the
# other rows change, and against a batch of one, which takes other kernels.
_TOLERANCES = {2: (1e-3, 1e-1), 4: (1e-5, 1e-2), 8: (1e-10, 1e-6)}


@dataclass(frozen=True)
class Coupling:
    warning: str
    needs_batch: bool = False  # a row alone has no gradient to speak of


def coupling(engine: Engine, batch: Batch) -> Coupling | None:
    if len(batch) < 2 or batch.lengths:
        return None
    try:
        return _in_model(engine, batch.take(slice(3))) or _in_loss(engine, engine.feed(batch))
    except GradscopeError:  # a model may take no batch but one
        return None


def _in_model(engine: Engine, batch: Batch) -> Coupling | None:
    structure = engine.structure
    if not _repeatable(engine) or not any(map(is_float, structure.run.outputs)):
        return None
    feeds = [engine.feed(batch), engine.feed(batch.take(np.full(len(batch), -1)))]

    def outputs(feed: Feed) -> list[tf.Tensor]:
        with forward(engine.network, feed, structure.hooks) as run:
            return list(filter(is_float, run.outputs))

    with explained("the model failed with the rows as one batch"), structure.guarded():
        together, repeated = map(Traced(outputs, feeds[0], len(batch)), feeds)
        alone = structure.traced(rows_of(Feed(feeds[1].index, feeds[1].x), 0, 1))
    triples = [
        (a[-1], b[-1], c[0])
        for a, b, c in zip(together, repeated, alone, strict=True)
        if a.shape[:1] == [len(batch)] and a.shape == b.shape and a.shape[1:] == c.shape[1:]
    ]
    tight, loose = _TOLERANCES[structure.precision]
    alone_too = "Each row was computed alone, as a batch of one."
    if any(_gap(a, b) > tight for a, b, _ in triples):
        return Coupling(
            "A row's output depends on the other rows in its batch, so some layer mixes rows. "
            + alone_too
        )
    if (gap := max((_gap(b, c) for _, b, c in triples), default=0)) > loose:
        return Coupling(
            f"A row's output is {gap:.0%} different among copies of itself. Either the model "
            f"depends on a batch's size, or it magnifies rounding that much. {alone_too}"
        )
    return None


def _in_loss(engine: Engine, feed: Feed) -> Coupling | None:
    objective, outputs = engine.objective, engine.signature.outputs
    if not isinstance(objective, Loss) or objective.is_by_row:
        return None
    weights = tuple(name for name, weight in engine.names.weights.items() if weight.trainable)
    rows = _arrays(engine.run(Request(weights, frozenset(["sum"])), feed).sums)
    whole = _arrays(engine.as_one_batch(weights, feed, as_rows=True).gradients)
    sound = [name for name, g in whole.items() if np.isfinite(g).all() and g.any()]
    if not sound:
        return None
    a, b = (np.concatenate([found.get(n, 0 * whole[n]) for n in sound]) for found in (rows, whole))
    if not (np.isfinite(a).all() and a.any()):
        return Coupling(
            f"This loss needs a batch, as triplet and contrastive losses do: {len(feed)} rows have "
            f"a gradient together, and alone theirs are {'not finite' if a.any() else 'zero'}. "
            "So a per-example gradient means nothing here. Use `aggregate --reduction batch`.",
            needs_batch=True,
        )
    # A mask makes rows count unequally, which is no dependence on each other.
    masked = any(mask_of(output) is not None for output in engine.structure.run.outputs)
    if masked or any(output.ignore_class is not None for output in outputs):
        return None
    gap = _gap(a * (a @ b) / (a @ a), b)
    if _repeatable(engine) and gap > _TOLERANCES[engine.structure.precision][1]:
        return Coupling(
            f"Part of the loss depends on the batch: {len(feed)} rows together have a gradient "
            f"that is {gap:.0%} away from any multiple of the sum of their own. Per-example "
            "gradients leave that out. Training follows `aggregate --reduction batch`."
        )
    return None


def _repeatable(engine: Engine) -> bool:
    return not (engine.structure.seeded or engine.structure.unseeded or engine.structure.written)


def _arrays(tensors: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
    return {name: np.asarray(tensor, float).ravel() for name, tensor in tensors.items()}


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    a, b = np.asarray(a, float), np.asarray(b, float)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(a - b) / np.linalg.norm(b)))
