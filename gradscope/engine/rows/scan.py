"""Any loop with a fixed number of steps, rebuilt so that each step takes all the rows.

TensorFlow's gradient of a loop is another loop, so one rule serves both, and their gradients too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.rows import lists
from gradscope.engine.rows.batching import Batched, NotVectorizable, Value
from gradscope.engine.rows.lists import Count, Item, Listed
from gradscope.engine.rows.sums import Sums

MOST_STEPS = 2**17


class Rebuild(Protocol):
    def graph(
        self,
        graph: tf.Graph,
        inputs: Sequence[Item | None],
        outputs: Sequence[tf.Tensor],
        count: Count,
        untaken: bool = False,
    ) -> list[Item]:
        """These outputs of the graph, with its assertions. `untaken`: some rows avoid it."""

    def tensors(
        self, outputs: Sequence[tf.Tensor], given: Mapping[int, Item | None], count: Count
    ) -> list[Item]:
        """These tensors, from the values that are given for others by their ids."""


class _Crowded(Exception):
    """A step has more tensors to put aside than there are arrays."""


class Scan:
    """Each of the loop's variables is fixed, a counter, a sum over the steps, or else state."""

    def __init__(self, op: tf.Operation, inputs: Sequence[Item], rebuild: Rebuild) -> None:
        self._op, self._inputs, self._rebuild = op, list(inputs), rebuild
        self._test, self._body = graphs.inside(op)
        self._pairs = list(zip(self._body.inputs, self._body.outputs, strict=True))
        self._fixed = {n for n, (a, b) in enumerate(self._pairs) if graphs.source(b) is a}
        self._counters = {
            n: values for n in range(len(inputs)) if (values := self._counted(n)) is not None
        }
        self.steps = self._steps()

    def results(self, wanted: Sequence[int], count: Count) -> list[Item]:
        found = dict(enumerate(self._inputs))
        found |= {n: np.asarray(values[self.steps]) for n, values in self._counters.items()}
        if self.steps and (state := self._state(wanted)):
            draws = any(map(graphs.is_unrepeatable, graphs.operations(self._body)))
            count = count if draws or any(map(lists.has_rows, self._inputs)) else None
            sums = {n: terms for n in state if count is None and (terms := self._terms(n))}
            try:
                found |= self._run(state, sums, [], count)
            except _Crowded as needed:
                found |= self._run(state, sums, needed.args[0], count)
        return [found[n] for n in wanted]

    def _state(self, wanted: Sequence[int]) -> list[int]:
        """The variables that the wanted ones, and the assertions, depend on."""
        checks, known = graphs.assertions(self._body), self._fixed | self._counters.keys()
        state, more = set[int](), set(wanted) - known
        while True:
            state |= more
            used = graphs.needed([*checks, *(self._body.outputs[n] for n in state)])
            more = {n for n, (x, _) in enumerate(self._pairs) if x.op in used} - known - state
            if not more:
                return sorted(state)

    def _terms(self, number: int) -> list[tf.Tensor]:
        """What a step adds to a variable that it does nothing else with."""
        before, after = self._pairs[number]
        op = graphs.source(after).op
        if op.type not in ("AddV2", "AddN") or not before.dtype.is_floating:
            return []
        others = [x for x in op.inputs if graphs.source(x) is not before]
        reached = graphs.downstream([before])
        alone = sum(output.op in reached for output in self._body.outputs) == 1
        users = {user for user in reached if user.type != "Identity"}
        is_plain = len(others) + 1 == len(op.inputs) and users == {before.op, op}
        return others if alone and is_plain else []

    def _counted(self, number: int) -> np.ndarray | None:
        """The values of a variable that begins at a known number, and grows by another."""
        before, after = self._pairs[number]
        start, op = self._inputs[number], graphs.source(after).op
        if not (isinstance(start, np.ndarray) and not start.ndim and op.type in ("AddV2", "Sub")):
            return None
        own = [graphs.source(x) is before for x in op.inputs]
        if own != [True, False] and (own != [False, True] or op.type == "Sub"):
            return None
        stride = self._known(op.inputs[own.index(False)], self._body, {}, None)
        if not isinstance(stride, np.ndarray) or stride.ndim:
            return None
        strides = np.full(MOST_STEPS + 1, -stride if op.type == "Sub" else stride)
        strides[0] = start
        return np.add.accumulate(strides, dtype=start.dtype)

    def _steps(self) -> int:
        """The loop's test is computed for every step at once, as if the steps were rows."""
        with tf.init_scope():
            count = tf.constant(MOST_STEPS + 1)
            counters = {n: Batched(tf.constant(v), (), count) for n, v in self._counters.items()}
            try:
                goes_on = self._known(self._test.outputs[0], self._test, counters, count)
            except tf.errors.OpError:  # it holds only for the steps that the loop takes
                goes_on = None
            if goes_on is None or isinstance(goes_on, Listed):
                raise NotVectorizable(self._op, "a loop whose number of steps depends on values")
            ends = np.flatnonzero(~np.asarray(lists.packed(goes_on, count), bool))
        if not len(ends):
            raise NotVectorizable(self._op, f"a loop of more than {MOST_STEPS:,} steps")
        return int(ends[0])

    def _known(
        self, tensor: tf.Tensor, graph: tf.Graph, more: Mapping[int, Item], count: Count
    ) -> Item | None:
        """Its value, if that follows from constants and the variables in `more`."""
        constants = {n: x for n in self._fixed if isinstance(x := self._inputs[n], np.ndarray)}
        given = {id(graph.inputs[n]): value for n, value in {**constants, **more}.items()}
        used = graphs.needed([tensor])
        if any(x.op in used and id(x) not in given for x in graph.inputs):
            return None
        if any(op.op_def.is_stateful for op in used):
            return None
        return self._rebuild.tensors([tensor], given, count)[0]

    def _run(
        self,
        state: list[int],
        sums: Mapping[int, list[tf.Tensor]],
        dtypes: Sequence[tf.DType],
        count: Count,
    ) -> dict[int, Item]:
        """`dtypes` are those of the tensors that a step puts aside, for the sums to be made of."""
        for n in state:
            if isinstance(stack := self._inputs[n], Listed) and stack.is_new_stack:
                self._inputs[n] = lists.empty(stack.dtype, self.steps)  # XLA needs its size
        carried = [n for n in state if getattr(self._inputs[n], "always", None) is None]
        aside = [lists.array(dtype, self.steps) for dtype in dtypes]
        after: dict[int, Item] = {}
        moved: list[Sums] = []

        def step(number: tf.Tensor, tensors: list[tf.Tensor], arrays: list[tf.Tensor]) -> object:
            given: list[Item | None] = list(self._inputs)
            for n, values in self._counters.items():
                given[n] = _at(values[: self.steps], number)
            for n, tensor in zip(carried, tensors, strict=True):
                given[n] = _carrying(self._inputs[n], tensor, count)
            terms = [term for own in sums.values() for term in own]
            outputs = [*(self._body.outputs[n] for n in state), *terms]
            found = self._rebuild.graph(self._body, given, outputs, count)
            after.update(zip(state, found, strict=False))
            rest = iter(found[len(state) :])
            added = {n: [tf.convert_to_tensor(next(rest)) for _ in own] for n, own in sums.items()}
            moved[:] = [Sums(added, [number, *tensors])]
            if [x.dtype for x in moved[0].kept] != list(dtypes):
                raise _Crowded([x.dtype for x in moved[0].kept])
            for place, (handle, x) in enumerate(zip(arrays, moved[0].kept, strict=True)):
                aside[place] = lists.written(replace(aside[place], handle=handle), number, x, None)
            pairs = zip(carried, tensors, strict=True)
            kept = [
                t if n in moved[0].terms else self._carried(n, after[n], count) for n, t in pairs
            ]
            return number + 1, kept, [one.handle for one in aside]

        first = [self._carried(n, self._inputs[n], count) for n in carried]
        _, last, arrays = tf.while_loop(
            lambda number, *_: number < self.steps,
            step,
            (0, first, [one.handle for one in aside]),
            maximum_iterations=self.steps,
        )
        found = after | {
            n: _carrying(after[n], tensor, count) for n, tensor in zip(carried, last, strict=True)
        }
        for n, end in found.items():
            if isinstance(end, Listed) and isinstance(start := self._inputs[n], Listed):
                if start.always is not None and (end.always is not start.always):
                    raise NotImplementedError
                found[n] = replace(end, depth=start.depth + self.steps * (end.depth - start.depth))
        stacks = [
            lists.stacked(replace(one, handle=handle), None)
            for one, handle in zip(aside, arrays, strict=True)
        ]
        for n, total in moved[0].totals(stacks, self._rebuild.tensors).items():
            found[n] = tf.add(self._inputs[n], total)
        return found

    def _carried(self, number: int, value: Item, count: Count) -> tf.Tensor:
        start = self._inputs[number]
        if isinstance(value, Listed) and isinstance(start, Listed):
            kinds = (start.has_rows, value.has_rows), (start.shape, value.shape)
            if start.size == value.size and all(a is None or a == b for a, b in kinds):
                return value.handle
        elif not isinstance(value, Listed) and not isinstance(start, Listed):
            shape = tuple(value.shape)
            if shape == tuple(start.shape) and None not in shape:
                return lists.packed(value, count)
        raise NotVectorizable(self._op, "a loop whose state grows or changes shape")


def _carrying(like: Item, tensor: tf.Tensor, count: Count) -> Item:
    if isinstance(like, Listed):
        return replace(like, handle=tensor)
    return lists.unpacked(tensor, tuple(like.shape), count)


def _at(values: np.ndarray, step: tf.Tensor) -> Value:
    is_step = values.dtype == np.int32 and np.array_equal(values, np.arange(len(values)))
    return step if is_step else tf.gather(values, step)
