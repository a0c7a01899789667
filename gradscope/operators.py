"""Curvature over some rows as a SciPy `LinearOperator`, on the weights flattened and joined."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gradscope.engine.curvature import has_gauss_newton
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.errors import GradscopeError
from gradscope.models.forward import Feed
from gradscope.options import Matrix


class Operator(LinearOperator):
    """The mean over the rows of `feeds()`, which is called for each product."""

    def __init__(
        self,
        engine: Engine,
        weights: tuple[str, ...],
        matrix: Matrix,
        feeds: Callable[[int], Iterable[Feed]],
        like: Feed,
    ) -> None:
        self._engine, self._feeds, self._like = engine, feeds, like
        self.shapes = {name: engine.names.weights[name].shape for name in weights}
        size = sum(map(math.prod, self.shapes.values()))
        super().__init__(np.dtype(engine.network.dtype.name), (size, size))
        engine.aim(self.split(np.zeros(size, self.dtype)))
        self.program = engine.program(Request(weights, frozenset(["sum"]), matrix), like)

    def split(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """By weight. The vectors lie along the last axis."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(vectors, ends[:-1], axis=-1), strict=True)
        return {name: part.reshape(*vectors.shape[:-1], *shape) for (name, shape), part in parts}

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        request, rows, total = self.program.request, 0, np.zeros(self.shape[0])
        self._engine.aim(self.split(np.asarray(vector, self.dtype).ravel()))

        def add(parts: Mapping[str, object]) -> None:
            for name, part in self.split(total).items():
                part += np.asarray(parts.get(name, 0))

        for feed in self._feeds(self.program.batch_size):
            add(self._engine.run(request, feed).sums)
            rows += len(feed)
        total /= rows
        if request.curvature == "hessian":
            add(self._engine.penalty(request.weights, self._like, curved=True))
        return total.astype(np.result_type(self.dtype, vector.dtype))

    def _adjoint(self) -> "Operator":
        return self

    _transpose = _adjoint


def stand_in(engine: Engine) -> str | None:
    """A warning, where G is not the Gauss-Newton matrix."""
    if has_gauss_newton(engine.objective):
        return None
    return (
        f"No Gauss-Newton form is known for {engine.objective.description}. G is the mean outer "
        "product of the examples' gradients in its place (the empirical Fisher), which uses the "
        "labels."
    )


def not_finite() -> GradscopeError:
    return GradscopeError(
        "the curvature is NaN or infinite.\n`gradscope doctor` looks for rows that are."
    )
