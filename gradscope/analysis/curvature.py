"""`curvature`: the largest eigenvalues of the Hessian or of G, and each weight's trace."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from gradscope.analysis import describe
from gradscope.analysis.clauses import as_clause, seen_and_advice
from gradscope.base import device, machine
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Matrix, Model, Options, Patterns
from gradscope.engine.budget import working_bytes
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models import losses, optimizers
from gradscope.models.forward import Feed
from gradscope.models.loading.compiling import NO_OPTIMIZER
from gradscope.models.patterns import choose_weights
from gradscope.run.loop import Rows, one_batch
from gradscope.run.operators import BatchHessian, OnWeights, Operator, not_finite, stand_in
from gradscope.run.programs import no_gradient
from gradscope.run.result_file import add_remarks, writer_for
from gradscope.run.setup import Setup
from gradscope.store import Stored

DRAWS, _TOLERANCE, _KEPT_BYTES = 32, 1e-4, 2**28


def compute(
    model: Model, data: object, options: Options, matrix: Matrix, top: int, weights: Patterns
) -> Stored:
    arguments = {"matrix": matrix, "top": top, "weights": weights}
    with (
        Setup(model, data, options, optimizer=True, about_training=True) as setup,
        writer_for(setup, "curvature", arguments) as writer,
    ):
        engine, seed = setup.engine, setup.options["seed"]
        chosen, reasons = choose_weights(engine.names, weights, setup.options["include_frozen"])
        reasons |= no_gradient(setup.program(Request(chosen)))
        if not (chosen := tuple(name for name in chosen if name not in reasons)):
            raise GradscopeError.of(
                "none of the chosen weights has a gradient. Choose others with {--weights=}."
            )
        operator = operator_for(setup, chosen, matrix, "Curvature")
        estimates = traces(operator, seed)
        values = eigenvalues(operator, top, seed)
        writer.put(("examples", "index"), setup.data.index)
        writer.put(("curvature", "eigenvalues"), values.astype(operator.dtype))
        for name, column in zip(chosen, estimates.T, strict=True):
            error = column.std(ddof=1) / np.sqrt(len(column)) if len(column) > 1 else 0.0
            writer.put(("trace", name), np.asarray(column.mean(), operator.dtype))
            writer.describe(
                ("trace", name), standard_error=error, **describe.weight_attributes(engine, name)
            )
        describe.list_missing_weights(writer, engine, "trace", reasons)
        writer.record("stability", found := _stability(setup, operator, weights))
        writer.record("rate_limit", found.get("limit"))
        if matrix == "ggn" and (text := stand_in(engine, setup.like())):
            writer.record("matrix", "empirical Fisher")
            writer.warn(text)
        add_remarks(writer, setup)
        describe.note_method(writer, setup, operator.program)
        return writer.commit()


def operator_for(setup: Setup, weights: tuple[str, ...], matrix: Matrix, title: str) -> Operator:
    """Over the chosen rows. They are read once if they are few, and else for each product."""
    rows, size = setup.feeds(), setup.options["batch_size"]
    if len(setup.data) * sum(x.nbytes for x in setup.first().x) <= _KEPT_BYTES:
        rows = Rows(rows.stop, cache(rows.read))
    return Operator(setup.engine, weights, matrix, rows, size, setup.progress, title)


def traces(operator: OnWeights, seed: int) -> np.ndarray:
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


def eigenvalues(operator: LinearOperator, top: int, seed: int) -> np.ndarray:
    """The largest, each as often as it occurs."""
    size, random = operator.shape[0], np.random.default_rng(seed)
    is_small = size <= max(4 * DRAWS, 2 * top + 1)
    seen = operator @ (np.eye(size) if is_small else random.normal(size=size))
    if not np.isfinite(seen).all():
        raise not_finite()
    if is_small:
        return np.linalg.eigvalsh(seen)[::-1][:top]
    if not seen.any():
        return np.zeros(top)
    values, vectors = _lanczos(operator, top, random)
    # Lanczos sees one direction for each distinct eigenvalue. So move those found out of the way,
    # and look again, until the largest of the rest would not be listed.
    for _ in range(top - 1):
        least, lift = np.sort(values)[-top], np.abs(values).max() / 100
        rest = _deflated(operator, vectors, values - min(least, 0), lift)
        [value], vector = _lanczos(rest, 1, random)
        if value - lift <= least + _TOLERANCE * abs(value):
            break
        values, vectors = np.append(values, value - lift), np.hstack([vectors, vector])
    return np.sort(values)[::-1][:top]


def _deflated(
    operator: LinearOperator, vectors: np.ndarray, lowered: np.ndarray, lift: float
) -> LinearOperator:
    """All is raised by `lift`, because a relative tolerance is never met at zero."""

    def times(v: np.ndarray) -> np.ndarray:
        return np.asarray(operator @ v - vectors @ (lowered * (v @ vectors)) + lift * v)

    return LinearOperator(operator.shape, times, dtype=operator.dtype)


def _lanczos(
    operator: LinearOperator, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    start = random.normal(size=operator.shape[0]).astype(operator.dtype)
    try:
        values, vectors = eigsh(operator, count, which="LA", v0=start, tol=_TOLERANCE, maxiter=100)
    except ArpackError as error:
        raise GradscopeError(
            f"SciPy did not find the eigenvalues ({error}).\n"
            + Message("Ask for fewer with {--top=}.")
        ) from error
    return values, vectors


def sharpness(engine: Engine, feed: Feed, seed: int = 0) -> float:
    """The largest eigenvalue of the Hessian that `fit` meets on this batch."""
    network = engine.network
    if not network.settings.training:
        engine = Engine(network.model, network.example, replace(network.settings, training=True))
    if engine.structure.unseeded:
        raise GradscopeError("the model draws other random numbers at each call.")
    weights = tuple(name for name, weight in engine.names.weights.items() if weight.trainable)
    return float(eigenvalues(BatchHessian(engine, weights, feed), 1, seed)[0])


def _stability(setup: Setup, operator: Operator, weights: Patterns) -> dict[str, object]:
    """The "limit" on the rate of the model's SGD, or of a plain one if it has no optimiser.

    Or else the "reason" that there is none.
    """
    if reason := _why_no_limit(setup, weights):
        return {"sgd_limit": None, "reason": reason}
    try:
        memory = machine.available_memory() // 4 if device.on_cpu() else device.memory()
        most = max(1, memory // (working_bytes(operator.program.plan) + 1))
        if len(setup.data) > most:
            raise GradscopeError.of("the rows are too many for one batch. Use {--sample {}}.", most)
        with one_batch("the limit", len(setup.data)):
            largest = sharpness(setup.engine, setup.whole(), setup.options["seed"])
    except GradscopeError as error:  # the eigenvalues that were asked for are still right
        return {"sgd_limit": None, "reason": seen_and_advice(error.message)[0]}
    if largest <= 0:
        return {"sgd_limit": None, "reason": "no direction curves upwards."}
    found: dict[str, object] = {"sgd_limit": 2 / largest, "limit": 2 / largest}
    for optimizer in optimizers.optimizers_of(setup.opened.model):
        found |= {
            "optimizer": type(optimizer).__name__,
            "rate": optimizers.schedule_of(optimizer)(0),
            "momentum": optimizers.momentum_of(optimizer),
            "limit": optimizers.sgd_limit(optimizer, largest),
        }
    return found


def _why_no_limit(setup: Setup, weights: Patterns) -> str | None:
    engine, model = setup.engine, setup.opened.model
    found, step = optimizers.optimizers_of(model), engine.structure.run.step
    if (problem := setup.opened.optimizer_problem) and problem != NO_OPTIMIZER:
        return Message("the model's optimiser is unknown ({}).", as_clause(problem))
    if len(found) > 1:
        return "the model has several optimisers."
    if found and (why := optimizers.why_unbound(found[0])):
        return f"the model's optimiser, {type(found[0]).__name__}, {why}."
    if not engine.network.settings.of.is_loss:
        return Message("training descends the loss, and {--of=} chose something else.")
    if not step and losses.overrides(model, "train_step"):
        return Message("the model has its own train_step. For that, use {--of step}.")
    if step and (len(step.tasks) > 1 or step.again or step.changed):
        return "the train_step does not simply descend one loss."
    if any(weight.constraint for weight in model.trainable_weights):
        return "a constraint moves some weights after each step."
    trained = {name for name, weight in engine.names.weights.items() if weight.trainable}
    if weights is not None and trained - set(choose_weights(engine.names, weights, False)[0]):
        return Message("{--weights=} leaves out some that are trained.")
    return None
