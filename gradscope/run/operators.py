"""Curvature over some rows as a SciPy `LinearOperator`, on the weights flattened and joined."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import iadd

import numpy as np
import tensorflow as tf
from scipy.sparse.linalg import LinearOperator

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Matrix
from gradscope.base.progress import SILENT, Reporter
from gradscope.engine import graphs
from gradscope.engine.curvature.products import hessian_product, width
from gradscope.engine.curvature.second_order import twice_differentiable
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.engine.trace.backward import backward
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, forward
from gradscope.run.loop import Loop, Rows

_ASYMMETRY = 1e-3  # that a Hessian may have beyond its rounding, as a share of its size


class OnWeights(LinearOperator):
    """A symmetric matrix, whose product with the engine's direction is `_product`."""

    def __init__(self, engine: Engine, weights: tuple[str, ...]) -> None:
        self._engine = engine
        self.shapes = {name: engine.names.weights[name].shape for name in weights}
        size = sum(map(math.prod, self.shapes.values()))
        super().__init__(np.dtype(engine.network.dtype.name), (size, size))
        engine.aim(self.split(np.zeros(size, self.dtype)))

    def split(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """By weight. The vectors lie along the last axis."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(vectors, ends[:-1], axis=-1), strict=True)
        return {name: part.reshape(*vectors.shape[:-1], *shape) for (name, shape), part in parts}

    def _product(self) -> np.ndarray:
        """With the engine's direction."""
        raise NotImplementedError

    def _joined(self, parts: Mapping[str, tf.Tensor]) -> np.ndarray:
        total = np.zeros(self.shape[0])
        for name, part in self.split(total).items():
            part += np.asarray(parts.get(name, 0))
        return total

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        self._engine.aim(self.split(np.asarray(vector, self.dtype).ravel()))
        return self._product().astype(np.result_type(self.dtype, vector.dtype))

    def _adjoint(self) -> "OnWeights":
        return self

    _transpose = _adjoint

    def _check_symmetric(
        self, product: Callable[[], np.ndarray], graph: tf.Graph, matrix: Matrix = "hessian"
    ) -> None:
        """The derivative of a gradient is symmetric just where it is truly a loss's gradient.

        That tells a `stop_gradient` that changes nothing, as in a variance, from one that does.
        """

        def times(vector: np.ndarray) -> np.ndarray:
            self._engine.aim(self.split(vector))
            return product()

        vectors = np.random.default_rng(0).standard_normal((3, self.shape[0]), self.dtype)
        with np.errstate(all="ignore"):
            products = np.array([times(vector) for vector in vectors])
            rounding = np.linalg.norm(times(vectors.sum(axis=0)) - products.sum(axis=0))
            inner = vectors @ products.T
            allowed = _ASYMMETRY * np.linalg.norm(products[0]) + 10 * rounding
            if not np.abs(inner - inner.T).max() > allowed:
                return
        kinds = {node.op for node in graphs.nodes(graph)}
        causes = {
            "StopGradient": "stop_gradient (the operation StopGradient)",
            "IdentityN": "a custom gradient (the operation IdentityN)",
        }
        found = " or ".join(cause for kind, cause in causes.items() if kind in kinds)
        whose, advice = {
            "hessian": ("model", Message("Use {--matrix ggn}, or choose other {--weights=}.")),
            "ggn": ("loss", Message("Give another with {--loss=}.")),
        }[matrix]
        seen = f"the {whose}'s gradient has a derivative that is not symmetric, "
        if found:
            seen += f"so it has no Hessian. The {whose} has {found}, which can do that.\n"
        else:
            seen += "as a Hessian must be. The cause is unknown.\n"
        raise GradscopeError(seen + advice)


class Penalty(OnWeights):
    """The Hessian of the weight penalty, times `share`."""

    def __init__(
        self, engine: Engine, weights: tuple[str, ...], like: Feed, share: float = 1.0
    ) -> None:
        super().__init__(engine, weights)
        self._like, self._share = like, share
        with twice_differentiable():
            self.penalised = tuple(engine.penalty(weights, like, curved=True))

    def _product(self) -> np.ndarray:
        found = self._engine.penalty(tuple(self.shapes), self._like, curved=True)
        return self._share * self._joined(found)


class Operator(OnWeights):
    """The mean over the rows. Each product is a pass over them.

    The Hessian includes the penalty's, and G does not.
    """

    def __init__(
        self,
        engine: Engine,
        weights: tuple[str, ...],
        matrix: Matrix,
        rows: Rows[Feed],
        size: int | None = None,
        progress: Reporter = SILENT,
        title: str = "",
    ) -> None:
        super().__init__(engine, weights)
        like = rows.read(0, 1)
        self.program = engine.program(Request(weights, frozenset(["sum"]), matrix), like)
        self._rows, self._loop = rows, Loop(size or self.program.batch_size, progress)
        self._titles = (f"{title}, pass {number:,}" for number in itertools.count(1))
        self._penalty = Penalty(engine, weights, like) if matrix == "hessian" else None
        if matrix == "hessian" or any(
            loss and loss.kind == "other" for loss in engine.objective.losses
        ):
            first, quiet = replace(rows, stop=min(rows.stop, self._loop.size)), Loop()
            self._check_symmetric(
                lambda: self._mean(quiet, first), self.program.plan.row.graph, matrix
            )

    def _product(self) -> np.ndarray:
        return self._mean(self._loop, self._rows, next(self._titles))

    def _mean(self, loop: Loop, rows: Rows[Feed], title: str = "") -> np.ndarray:
        total = loop.fold(lambda feed: self._joined(self.program(feed).sums), rows, iadd, title)
        return total / rows.stop + (self._penalty._product() if self._penalty else 0)


class BatchHessian(OnWeights):
    """Of the loss that a training step descends on these rows: its statistics and reduction."""

    def __init__(self, engine: Engine, weights: tuple[str, ...], feed: Feed) -> None:
        super().__init__(engine, weights)
        hooks = replace(
            engine.structure.hooks,
            tokenise=None,
            with_penalty=True,
            batch_statistics=True,
        )

        def product(feed: Feed) -> dict[str, tf.Tensor]:
            with forward(engine.network, feed, hooks) as run:
                value = engine.objective.as_one_batch(run)
            [task] = engine.objective.tasks(run, value, weights)
            with twice_differentiable():
                slope = hessian_product(run, task, engine.direction)
                variables = [engine.names.weights[name].variable for name in slope.weights]
                found = zip(slope.weights, backward(run, slope.loss, variables), strict=True)
            return {name: tf.convert_to_tensor(g) for name, g in found if g is not None}

        self._feed = feed
        with explained("the model failed with the rows as one batch"), engine.structure.guarded():
            self._traced = graphs.Traced(product, feed, rows=len(feed))
            engine.structure.protect(self._traced)
        self._check_symmetric(self._product, self._traced.graph)

    def _product(self) -> np.ndarray:
        with (
            explained("the model failed with the rows as one batch"),
            self._engine.structure.guarded(),
        ):
            return self._joined(self._traced(self._feed))


def stand_in(engine: Engine, like: Feed) -> str | None:
    """A warning, where there is no Gauss-Newton matrix."""
    if width(engine.objective, like):
        return None
    return (
        f"There is no Gauss-Newton matrix for {engine.objective.description}: that takes a loss "
        "that reads only the model's outputs, and curves in them. G is the mean outer product of "
        "the examples' gradients in its place (the empirical Fisher), which uses the labels."
    )


def not_finite() -> GradscopeError:
    return GradscopeError(
        "the curvature is NaN or infinite.\n`gradscope doctor` looks for rows that are."
    )
