"""`curvature`: the largest eigenvalues of the Hessian or of G, and each weight's trace."""

import itertools
from collections.abc import Iterator
from typing import Unpack, get_args

import keras
import numpy as np
from scipy.sparse.linalg import ArpackError, eigsh

from gradscope.analysis import describe
from gradscope.engine.request import Request
from gradscope.errors import GradscopeError, check_choice, check_count
from gradscope.models.forward import Feed
from gradscope.models.optimizers import optimizers_of, schedule_of
from gradscope.models.patterns import Patterns, choose_weights
from gradscope.operators import Operator, not_finite, stand_in
from gradscope.options import Matrix, Model, Options
from gradscope.public import public
from gradscope.run.options import parse
from gradscope.run.setup import Setup
from gradscope.store import Result, Writer

DRAWS, _TOLERANCE, _KEPT_BYTES = 32, 1e-4, 2**28


@public
def curvature(
    model: Model,
    data: object,
    *,
    matrix: Matrix = "hessian",
    top: int = 5,
    weights: Patterns = None,
    **options: Unpack[Options],
) -> Result:
    """How sharply the mean loss bends: `result["eigenvalues"]`, and `result["trace/<weight>"]`.

    Args:
        matrix: The Hessian of the mean loss plus the penalty, or the mean Gauss-Newton matrix.
        top: How many of the largest eigenvalues to find.
    """
    check_choice("matrix", matrix, get_args(Matrix))
    check_count("top", top)
    with (
        Setup(model, data, parse(options), optimizer=True) as setup,
        setup.writer("curvature", {"matrix": matrix, "top": top, "weights": weights}) as writer,
    ):
        engine, seed = setup.engine, setup.options["seed"]
        chosen, reasons = choose_weights(engine.names, weights, setup.options["include_frozen"])
        reasons |= setup.program(Request(chosen)).plan.remarks.no_gradient
        if not (chosen := tuple(name for name in chosen if name not in reasons)):
            raise GradscopeError(
                "none of the chosen weights has a gradient. Choose others with --weights."
            )
        estimates = traces(operator_for(setup, chosen, matrix, "Traces"), seed)
        operator = operator_for(setup, chosen, matrix, "Eigenvalues")
        values = (
            eigenvalues(operator, top, seed)
            if estimates.any()
            else np.zeros(min(top, operator.shape[0]))
        )
        writer.put(("examples", "index"), setup.data.index)
        writer.put(("curvature", "eigenvalues"), values.astype(operator.dtype))
        for name, column in zip(chosen, estimates.T, strict=True):
            error = column.std(ddof=1) / np.sqrt(len(column)) if len(column) > 1 else 0.0
            writer.put(("trace", name), np.asarray(column.mean(), operator.dtype))
            writer.describe(
                ("trace", name), standard_error=error, **describe.weight_attributes(engine, name)
            )
        describe.list_missing_weights(writer, engine, "trace", reasons)
        whole = weights is None and setup.options["of"] in ("loss", "step")
        writer.record(
            "stability", stability(float(values[0]), setup.opened.model if whole else None)
        )
        _remark(writer, setup, operator, matrix)
        return writer.commit()


def operator_for(setup: Setup, weights: tuple[str, ...], matrix: Matrix, title: str) -> Operator:
    """Over the chosen rows. They are read once if they are few, and else for each product."""
    like, count, kept = setup.engine.feed(setup.first()), itertools.count(1), list[Feed]()
    is_small = len(setup.data) * sum(x.nbytes for x in setup.first().x) <= _KEPT_BYTES

    def feeds(size: int) -> Iterator[Feed]:
        setup.begin_pass(f"{title}, pass {next(count):,}", len(setup.data))
        if is_small and not kept:
            kept.extend(setup.feeds(size))
        for feed in kept or setup.feeds(size):
            yield feed
            if setup.progress:
                setup.progress.advance(len(feed))

    return Operator(setup.engine, weights, matrix, feeds, like)


def traces(operator: Operator, seed: int) -> np.ndarray:
    """(draws, weights): Hutchinson's estimates of the traces, or for few values the traces."""
    size = operator.shape[0]
    random, exact = np.random.default_rng(seed), size <= 4 * DRAWS
    found = []
    for number in range(size if exact else DRAWS):
        v = np.eye(1, size, number)[0] if exact else random.choice([-1.0, 1.0], size)
        found.append([part.sum() for part in operator.split(v * (operator @ v)).values()])
        if not np.isfinite(found[-1]).all():
            raise not_finite()
    return np.sum(found, axis=0, keepdims=True) if exact else np.array(found)


def eigenvalues(operator: Operator, top: int, seed: int) -> np.ndarray:
    size = operator.shape[0]
    if size <= max(4 * DRAWS, 2 * top + 1):
        return np.linalg.eigvalsh(operator @ np.eye(size))[::-1][:top]
    start = np.random.default_rng(seed).normal(size=size).astype(operator.dtype)
    try:
        found = eigsh(
            operator,
            top,
            which="LA",
            v0=start,
            tol=_TOLERANCE,
            maxiter=100,
            return_eigenvectors=False,
        )
    except ArpackError as error:
        raise GradscopeError(
            f"SciPy did not find {top} eigenvalues ({error}).\nAsk for fewer with --top."
        ) from error
    return np.sort(found)[::-1]


def stability(largest: float, model: keras.Model | None) -> dict[str, object]:
    """The learning rate above which steps along the sharpest direction grow."""
    found: dict[str, object] = {"sgd_limit": 2 / largest if largest > 0 else None}
    optimizers = optimizers_of(model) if model else []
    if len(optimizers) == 1 and largest > 0:
        [optimizer] = optimizers
        found |= {"optimizer": type(optimizer).__name__, "rate": schedule_of(optimizer)(0)}
        if type(optimizer).__name__ == "SGD":
            momentum = float(optimizer.momentum)
            gain = (1 + momentum) / (1 + 2 * momentum * optimizer.nesterov)
            found |= {"momentum": momentum, "limit": gain * 2 / largest}
    return found


def _remark(writer: Writer, setup: Setup, operator: Operator, matrix: Matrix) -> None:
    if matrix == "ggn" and (text := stand_in(setup.engine)):
        writer.warn(text)
    setup.add_remarks(writer)
    describe.note_method(writer, setup, operator.program)
