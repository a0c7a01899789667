"""Whether a row alone stands for that row in a batch, which is how training takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradscope.base.errors import Doubt, listing
from gradscope.engine.engine import Engine
from gradscope.engine.graphs import Traced, map_tensors, rows_of
from gradscope.engine.request import Request
from gradscope.engine.trace.mixing import Together, fixed_size, spread_sizes, varied
from gradscope.engine.trace.objectives import Loss
from gradscope.engine.trace.plan import Plan
from gradscope.models.dialect import is_float, mask_of
from gradscope.models.failures import ModelFailed, OutOfMemory, explained
from gradscope.models.forward import Feed, forward

# Relative differences allowed, by the size in bytes of the model's coarsest floats: when only the
# other rows change, and against a batch of one, which takes other kernels.
_TOLERANCES = {2: (1e-3, 1e-1), 4: (1e-5, 1e-2), 8: (1e-10, 1e-6)}
_MODEL_ROWS, _LEAST_JUDGED_ROWS, _SCOPE_ROWS, _LEAST_SHARE = 3, 4, 32, 1e-3


@dataclass(frozen=True)
class Coupling:
    cause: str
    needs_batch: bool = False  # a row alone has no gradient to speak of
    size: int | None = None  # the one number of rows that the model is written for

    @property
    def warning(self) -> str:
        return f"{self.cause} {self.advice}" if self.needs_batch else self.cause

    @property
    def advice(self) -> str:
        if self.size is None:
            return "Use `aggregate --reduction batch`."
        return (
            f"Use `aggregate --reduction batch` on {self.size} rows, or take the batch's size from "
            "the data, as in keras.ops.shape(x)[0]."
        )

    def refuse_rows(self) -> None:
        """Before any result that is made of single rows' gradients."""
        if self.needs_batch:
            raise Doubt(f"{self.cause[0].lower()}{self.cause[1:]}\n{self.advice}")


_ALONE = "Each row was computed alone, as a batch of one."
_MIXES = Coupling(
    f"A row's output depends on the other rows in its batch, so some layer mixes rows. {_ALONE}"
)


def coupling(engine: Engine, plan: Plan, feed: Feed) -> Coupling | None:
    """`feed` holds some rows of the data: one shows most, and a few dozen show all."""
    objective = engine.objective
    uneven, feed = bool(feed.lengths), replace(feed, lengths=(), clip=None)
    by_row = objective.is_by_row
    try:
        found = None if by_row else _in_loss(Together(objective, plan, feed))
        found = found or _in_model(engine, feed, uneven)
        judged = isinstance(objective, Loss) and len(feed) >= _LEAST_JUDGED_ROWS and not uneven
        if judged and (not found.needs_batch if found else not by_row):
            return _in_gradients(engine, feed, mixes=found) or found
        return found
    except ModelFailed:
        size = fixed_size(objective, plan, feed)  # or else it takes no batch but one
        return None if size is None else _fixed(size, "spreads a single row over as many")
    except OutOfMemory:  # so training took no such batch either
        return None


def refuse_rows(engine: Engine, plan: Plan, feed: Feed) -> None:
    """For a caller that gives no warnings, and whose rows may be those of a graph."""
    if engine.objective.is_by_row and all(axis for axis, _ in spread_sizes(plan)):
        return

    def made_up(like: tf.Tensor) -> tf.Tensor:
        shape = (1, *like.shape[1:])
        if is_float(like):
            return tf.random.stateless_uniform(shape, (0, 0), dtype=like.dtype)
        return tf.fill(shape, "1") if like.dtype == tf.string else tf.ones(shape, like.dtype)

    known = tf.executing_eagerly()
    with tf.init_scope():
        rows = rows_of(feed, 0, _SCOPE_ROWS) if known else map_tensors(made_up, feed)
        if found := coupling(engine, plan, rows):
            found.refuse_rows()


def _fixed(size: int, effect: str) -> Coupling:
    return Coupling(
        f"The model is written for batches of exactly {size} rows, and {effect}. So a row's "
        "gradient would not be the one that it has in training.",
        needs_batch=True,
        size=size,
    )


def _needs_batch(evidence: str) -> Coupling:
    return Coupling(
        f"This loss needs a batch, as triplet and contrastive losses do: {evidence}. So a row has "
        "no gradient of its own.",
        needs_batch=True,
    )


def _in_loss(together: Together) -> Coupling | None:
    if together.compares_rows():
        return _needs_batch("it compares each row with others")
    if size := together.summed_draws():
        return _fixed(size, "counts that many random rows beside each single one")
    return _MIXES if together.mixed else None


def _in_model(engine: Engine, feed: Feed, uneven: bool) -> Coupling | None:
    structure = engine.structure
    if not any(map(is_float, structure.run.outputs)):
        return None

    def outputs(feed: Feed) -> list[tf.Tensor]:
        with forward(engine.network, feed, structure.hooks) as run:
            return list(filter(is_float, run.outputs))

    different = varied(feed, _MODEL_ROWS)
    last = rows_of(different, _MODEL_ROWS - 1, _MODEL_ROWS)
    copies = replace(different, x=tuple(tf.repeat(x, _MODEL_ROWS, 0) for x in last.x))
    with explained("the model failed with the rows as one batch"), structure.guarded():
        traced = Traced(outputs, feed, _MODEL_ROWS)
        structure.protect(traced)
        together, repeated = traced.unoptimised(different), traced.unoptimised(copies)
        alone = structure.traced.unoptimised(Feed(last.index, last.x))
        tight, loose = _TOLERANCES[structure.precision]
        pairs = zip([*together, *repeated], 2 * alone, strict=True)
        if all(
            a.shape.rank and a[-1:].shape == c.shape and _gap(a[-1:], c) <= tight for a, c in pairs
        ):
            return None
    square = any(
        a.shape[:2] == [_MODEL_ROWS] * 2 and c.shape[:2] == [1, 1]
        for a, c in zip(together, alone, strict=True)
    )
    if square and isinstance(engine.objective, Loss):
        return _needs_batch("an output holds a number for each pair of rows")
    if uneven or structure.unseeded:
        return None
    triples = [
        (a[-1], b[-1], c[0])
        for a, b, c in zip(together, repeated, alone, strict=True)
        if a.shape[:1] == [_MODEL_ROWS] and a.shape == b.shape and a.shape[1:] == c.shape[1:]
    ]
    if any(_gap(a, b) > tight for a, b, _ in triples):
        return _MIXES
    gap = max((_gap(b, c) for _, b, c in triples), default=0)
    if gap > loose and not structure.seeded:
        return Coupling(
            f"A row's output is {gap:.0%} different among copies of itself. Either the model "
            f"depends on a batch's size, or it magnifies rounding that much. {_ALONE}"
        )
    return None


def _in_gradients(engine: Engine, feed: Feed, mixes: Coupling | None) -> Coupling | None:
    """For what the graph does not show, such as a loss made of sums over the batch."""
    structure = engine.structure
    weights = tuple(name for name, weight in engine.names.weights.items() if weight.trainable)
    together = engine.as_one_batch(weights, feed, as_rows=True)
    whole = _arrays(together.gradients)
    sound = [name for name, g in whole.items() if np.isfinite(g).all() and g.any()]
    # The logarithm of a negative number is NaN, and yet has a gradient.
    if not (sound and np.isfinite(np.asarray(together.loss, float))):
        return None
    results = engine.run(Request(weights, frozenset(["sum"])), feed)
    rows = {name: 0 * whole[name] for name in sound} | _arrays(results.sums)
    a, b = (np.concatenate([found[name] for name in sound]) for found in (rows, whole))
    if not np.isfinite(results.loss).any():
        return _needs_batch(f"{len(feed)} rows have a gradient together, and alone no finite loss")
    random = structure.seeded or structure.unseeded
    loose = _TOLERANCES[structure.precision][1]
    # Rounding is all that some weights ever get, and other draws may silence a layer.
    strong = [n for n in sound if np.linalg.norm(whole[n]) > loose * np.linalg.norm(b)]
    if (silent := [n for n in strong if not rows[n].any()]) and not (random and a.any()):
        return _needs_batch(
            f"{len(feed)} rows together have a gradient at {listing(silent, 3)}, and alone none"
        )
    if not np.isfinite(a).all():
        norms = engine.run(Request(weights, frozenset(["norms"])), feed).norms
        if not np.isfinite(sum(norms.values())).any():
            return _needs_batch(f"{len(feed)} rows have a finite gradient together, and none alone")
        return None
    # A mask makes rows count unequally, which is no dependence on each other.
    if mixes or random or has_masks(engine) or not a.any():
        return None
    share = (a @ b) / (a @ a)  # of a row in the batch: 1 for a sum, and 1/N for a mean
    gap = _gap(share * a, b)
    if gap <= loose and share * len(feed) < _LEAST_SHARE:  # as where R² divides by no variance
        return _needs_batch(f"alone, a row's gradient is {1 / share:.2g} times its part in a batch")
    if gap > loose:
        return Coupling(
            f"Part of the loss depends on the batch: {len(feed)} rows together have a gradient "
            f"that is {gap:.0%} away from any multiple of the sum of their own. Each row's loss "
            "is that of a batch of one. Training follows `aggregate --reduction batch`."
        )
    return None


def has_masks(engine: Engine) -> bool:
    """Whether the loss may leave some of a row's outputs out."""
    masked = any(mask_of(output) is not None for output in engine.structure.run.outputs)
    return masked or any(output.ignore_class is not None for output in engine.signature.outputs)


def _arrays(tensors: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
    return {name: np.asarray(tensor, float).ravel() for name, tensor in tensors.items()}


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    a, b = np.asarray(a, float), np.asarray(b, float)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(a - b) / np.linalg.norm(b)))
