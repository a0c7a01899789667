"""Visiting a model's checkpoints, batch after batch, in bounded memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.engine.engine import Engine
from gradscope.engine.graphs import Tree, tensors_in
from gradscope.models.dialect import is_a
from gradscope.models.loading import load_weights_into

MEMO_BYTES = 512 * 2**20


class Memo(Generic[Tree]):
    """Keeps what it is first asked for, until it is full. The rest is made anew each time."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Tree] = {}
        self._room = MEMO_BYTES

    def get(self, key: Hashable, make: Callable[[], Tree]) -> Tree:
        if key in self._kept:
            return self._kept[key]
        arrays = make()
        nbytes = sum(array.nbytes for array in tensors_in(arrays))
        # The first is kept whatever its size: it has to fit in memory once anyway.
        if nbytes <= self._room or not self._kept:
            self._kept[key] = arrays
            self._room -= nbytes
        return arrays


class Snapshots:
    """The sets of weights to sum over: the checkpoints, or without any the model's own."""

    def __init__(self, engine: Engine, paths: Sequence[str] | None) -> None:
        self.paths = [Path(path) for path in paths or ()]
        self._model, self._names = engine.network.model, engine.names
        self._variables = [weight.variable for weight in engine.names.weights.values()]
        self._own = self._values() if self.paths else []
        self._memo: Memo[list[np.ndarray]] = Memo()

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.paths) or 1))

    @contextmanager
    def at(self, number: int) -> Iterator[None]:
        """The model has this snapshot's weights until the block ends."""
        if not self.paths:
            yield
            return
        try:
            self._assign(self._memo.get(number, partial(self._read, self.paths[number])))
            yield
        finally:
            self._assign(self._own)

    def _read(self, path: Path) -> list[np.ndarray]:
        load_weights_into(self._model, path)
        values = self._values()
        for weight, own, new in zip(self._names.weights.values(), self._own, values, strict=True):
            # A trace holds these statistics as constants, so it would go on using the model's.
            fixed = weight.layer and is_a(self._names.layers[weight.layer], "Normalization")
            if fixed and not np.array_equal(own, new, equal_nan=True):
                raise GradscopeError(
                    f"{path} and the model differ in {weight.name}, which training never changes."
                    "\nGive a model and checkpoints from one training run."
                )
        return values

    def _values(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self._variables]

    def _assign(self, values: list[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
