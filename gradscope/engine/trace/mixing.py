"""Where rows meet when a model takes several at once, as in training.

The pass over a batch is traced once and run with one row or another changed. Its random draws stay
the same, so whatever moves in the other rows was moved by that one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.graphs import Traced, map_tensors
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.plan import Plan
from gradscope.engine.trace.writes import Writes
from gradscope.models.dialect import is_float
from gradscope.models.failures import ModelFailed, explained
from gradscope.models.forward import Feed, Forward, forward

# The relative change that counts, by the size in bytes of the model's coarsest floats.
MOVED = {2: 1e-2, 4: 1e-4, 8: 1e-9}
_CHANGED_ROWS = 3
_LEAST_POOLED = 3  # numbers in a row: any two have a correlation of 1 or -1
_REDUCTIONS = {"Max", "Mean", "Min", "Sum"}
_DIVISIONS, _HINGES = {"RealDiv", "DivNoNan"}, {"Maximum", "Relu"}
_LINEAR = {"AddN", "AddV2", "Cast", "Mean", "Neg", "Pack", "Sub", "Sum", *graphs.RESHAPING_OPS}


class Together:
    """The loss of a batch whose size shows, in any shape, which axes hold rows."""

    def __init__(self, objective: Objective, plan: Plan, feed: Feed) -> None:
        self._objective, self._feed = objective, feed
        sizes = {n for op in plan.run.graph.get_operations() for t in op.outputs for n in _sizes(t)}
        primes = (n for n in count(3) if all(n % k for k in range(2, n)))
        self.rows = next(n for n in primes if all(size % n for size in sizes if size))
        self._empty_alone = _empty(graphs.upstream([plan.row.outputs.loss]))
        with explained("the model failed with the rows as one batch"):
            self._traced = _opened(lambda: Traced(self._trace, feed, self.rows))
            objective.structure.protect(self._traced)

    def compares_rows(self) -> bool:
        """Whether the loss sets a row against others. A mean, or Dice, only pools them."""
        # A slice such as z[1::2] is empty for one row.
        if self._pairs or (self._empty_alone and not _empty(self._live)):
            return True
        mixed = self.mixed
        # What follows a layer that mixes rows shows nothing about the loss.
        layers = [t for t in mixed if id(t) in self._features]
        inside = graphs.downstream(layers) | graphs.upstream(layers)
        return any(t.op not in inside for t in mixed)

    def summed_draws(self) -> int | None:
        """How many rows the step makes up whatever the batch holds, if it adds up their losses."""
        run = self._run
        made_up = graphs.downstream([run.feed.index]) - self._from_data
        for call in (call for calls in run.calls.values() for call in calls):
            # Such as a generator's call on noise, and not a layer that draws its own weights.
            noise = [x for x in call.args if is_float(x) and x.op in made_up and _sizes(x)[1:]]
            size = noise[0].shape[0] if noise and call.layer.weights else None
            if size and size > 1 and size % self.rows:
                outputs = [t for t in call.outputs if is_float(t) and _sizes(t)[:1] == [size]]
                if any(t.op in made_up and self._summed(t) for t in outputs):
                    return int(size)
        return None

    def _summed(self, start: tf.Tensor) -> bool:
        size, found = start.shape[0], [start]
        seen = {start.op}
        for tensor in found:
            for op in set(tensor.consumers()) & self._live - seen:
                seen.add(op)
                if op.type == "ConcatV2" and op in self._from_data:
                    return bool(_sizes(op.outputs[0])[:1] != [size])  # a row is one among them
                kept = [t for t in op.outputs if _sizes(t)[:1] == [size]]
                if op.type == "Sum" and not kept and not _is_divided(op.outputs[0]):
                    return True
                found += kept if op not in self._from_data else []
        return False

    def _trace(self, feed: Feed) -> list[tf.Tensor]:
        objective = self._objective
        with forward(objective.network, feed, objective.structure.hooks) as run:
            loss = objective.as_one_batch(run)
        self._run, self._live = run, graphs.upstream([loss])
        given = [t for t in (*feed.x, *feed.y, *feed.sample_weight) if t is not None]
        self._from_data = graphs.downstream(given)
        smooth = _smooth(run) & self._from_data
        ops = [op for op in run.graph.get_operations() if op in self._live]
        tensors = [t for op in ops if op in smooth for t in op.outputs if is_float(t)]
        self._pairs = any(
            len(self._axes(t)) > 1
            and any("DiagPart" not in op.type for op in t.consumers() if op in self._live)
            for t in tensors
        )
        # A count over the batch, of a mask or of labels, only weighs the rows.
        counts = [
            t
            for op in ops
            if op in self._from_data and op not in smooth
            for t in op.outputs
            if t.shape.is_fully_defined() and not self._axes(t)
        ]
        # And a variable, such as a class's centre, holds what a single row writes there.
        held = [t for op in Writes(run.graph).readers for t in op.outputs]
        outputs = [t for calls in run.calls.values() for call in calls for t in call.outputs]
        wide = [t for t in outputs if is_float(t) and t.shape.num_elements() != self.rows]
        in_layers = graphs.upstream(t for t in wide if self._axes(t))
        pools = [t for op in ops if op not in in_layers and self._pools(op) for t in op.outputs]
        pooling = graphs.downstream([*counts, *held, *pools]) | _linear_end(ops, smooth)
        kept = {id(t): t for t in tensors if len(self._axes(t)) == 1 and t.op not in pooling}
        self._features = {id(t) for t in wide if id(t) in kept}
        # Mixing is handed on, so the last tensors that hold rows are enough, short of a hinge.
        self._watched = [
            t
            for key, t in kept.items()
            if key in self._features
            or any(op.type in _HINGES for op in t.consumers())
            or any(
                op in self._live and not any(id(result) in kept for result in op.outputs)
                for op in t.consumers()
            )
        ]
        return [loss, *map(self._by_row, self._watched)]

    def _pools(self, op: tf.Operation) -> bool:
        """Whether it takes all pixels or positions alike, as a variance or a choice of the worst
        does. A row alone has enough of those for the same statistic."""
        if op.type in _REDUCTIONS:
            whole = op.outputs[0].shape.num_elements() == 1
        else:
            whole = op.type == "TopKV2" and op.inputs[0].shape.rank == 1
        if not (whole and self._axes(op.inputs[0])):
            return False
        return (op.inputs[0].shape.num_elements() or 0) >= _LEAST_POOLED * self.rows

    def _axes(self, tensor: tf.Tensor) -> list[int]:
        return [axis for axis, size in enumerate(_sizes(tensor)) if size and not size % self.rows]

    def _by_row(self, tensor: tf.Tensor) -> tf.Tensor:
        others = [axis for axis in range(tensor.shape.rank) if axis != self._axes(tensor)[0]]
        return tf.reduce_sum(tf.square(tf.cast(tensor, tf.float64)), others)

    @cached_property
    def mixed(self) -> list[tf.Tensor]:
        """The tensors in which one row of the data moves more than one row's share."""
        structure = self._objective.structure

        def moved(a: tf.Tensor, b: tf.Tensor) -> int:
            with np.errstate(all="ignore"):
                return int(np.sum(np.abs(a - b) > MOVED[structure.precision] * np.abs(a).max()))

        def run(changed: int | None) -> list[tf.Tensor]:
            feed = varied(self._feed, self.rows, changed, text=False)
            with explained("the model failed with the rows as one batch"), structure.guarded():
                return self._traced(feed)[1:]

        first = run(None)
        again = run(None) if structure.unseeded else first
        others = [run(row) for row in range(_CHANGED_ROWS)]
        return [
            tensor
            for tensor, a, same, *changed in zip(self._watched, first, again, *others, strict=True)
            if not moved(a, same) and any(moved(a, b) > len(a) // self.rows for b in changed)
        ]


def spread_sizes(plan: Plan) -> list[tuple[int, int]]:
    """Each (axis, size) to which one row's graph widens an axis of 1, as broadcasting does."""
    from_data = graphs.downstream(graphs.tensors_in(replace(plan.row.inputs, index=None)))
    return sorted(
        (axis, size)
        for op in from_data & graphs.upstream([plan.row.outputs.loss])
        if op.type not in {*graphs.RESHAPING_OPS, "Transpose"}
        for x in op.inputs
        for t in op.outputs
        if x.op in from_data
        for axis, (before, size) in enumerate(zip(_sizes(x), _sizes(t), strict=False))
        if before == 1 and size and size > 1
    )


def fixed_size(objective: Objective, plan: Plan, feed: Feed) -> int | None:
    """For a model that failed on some batch: the size to which it spreads a single row."""
    sizes = list(dict.fromkeys(size for _, size in spread_sizes(plan)))[:3]
    takes = partial(_takes, objective, feed)
    # If it takes one more row as well, the size was not what failed.
    return next((size for size in sizes if takes(size) and not takes(size + 1)), None)


def varied(feed: Feed, rows: int, changed: int | None = None, text: bool = True) -> Feed:
    """So many rows of the feed, with another in the place of one. The draws are always the same."""
    picks = np.arange(rows)
    if changed is not None:
        picks[changed] += rows
    found = map_tensors(lambda t: tf.gather(t, picks % len(feed)), feed)

    def inputs(all_rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if x.dtype == tf.string and not text:  # its length would change every row's padding
            return tf.gather(all_rows, np.arange(rows) % len(feed))
        if not is_float(x):
            return x
        repeats = (picks // len(feed)).reshape(-1, *[1] * (x.shape.rank - 1))
        return x / tf.cast(1 + repeats, x.dtype)  # so that a few rows are enough

    x = tuple(map(inputs, feed.x, found.x))
    return replace(found, index=tf.range(rows, dtype=tf.int64), x=x)


def _takes(objective: Objective, feed: Feed, rows: int) -> bool:
    feed = map_tensors(lambda t: tf.gather(t, np.arange(rows) % len(feed)), feed)

    def loss(feed: Feed) -> tf.Tensor:
        with forward(objective.network, feed, objective.structure.hooks) as run:
            return objective.as_one_batch(run)

    with suppress(ModelFailed), explained("the model failed"), objective.structure.guarded():
        traced = Traced(loss, feed, len(feed))
        objective.structure.protect(traced)
        traced(feed)
        return True
    return False


def _opened(trace: Callable[[], Traced[Feed, list[tf.Tensor]]]) -> Traced[Feed, list[tf.Tensor]]:
    """With the tensors of the user's own tf.functions in view, if those run as plain Python."""
    traced = trace()
    calls = [op for op in traced.graph.get_operations() if op.type in graphs.CALLS]
    if not any("_XlaMustCompile" not in op.node_def.attr for op in calls):
        return traced
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with suppress(ModelFailed), explained("a function needs AutoGraph"):
            return trace()
    finally:
        tf.config.run_functions_eagerly(before)
    return trace()


def _smooth(run: Forward) -> set[tf.Operation]:
    """The operations that a weight or a floating-point input reaches with a slope."""
    handles = [graphs.handle_of(w.variable) for w in run.network.names.weights.values()]
    return set(_spread([*handles, *filter(is_float, run.feed.x)]))


def _spread(sources: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
    waiting, seen = list(sources), set()
    for tensor in waiting:
        for op in tensor.consumers():
            if not (op in seen or op.type in graphs.SHAPE_OPS or graphs.blocks_gradient(op)):
                seen.add(op)
                waiting += op.outputs
                yield op


def _linear_end(ops: list[tf.Operation], smooth: set[tf.Operation]) -> set[tf.Operation]:
    """Where terms are only weighed and added up, as when Dice is added to each row's loss."""
    live, found = set(ops), set[tf.Operation]()
    for op in reversed(ops):
        varies = [x.op in smooth for x in op.inputs]
        scales = (op.type == "Mul" and not all(varies)) or (op.type in _DIVISIONS and not varies[1])
        users = (user for t in op.outputs for user in t.consumers() if user in live)
        if (scales or op.type in _LINEAR) and found.issuperset(users):
            found.add(op)
    return found


def _empty(ops: Iterable[tf.Operation]) -> bool:
    return any(is_float(t) and 0 in _sizes(t) for op in ops for t in op.outputs)


def _is_divided(total: tf.Tensor) -> bool:
    users = (op for copy in graphs.copies(total) for op in copy.consumers())
    return any(op.type in _DIVISIONS for op in users)


def _sizes(tensor: tf.Tensor) -> list[int | None]:
    return list(tensor.shape) if tensor.shape.rank else []
