"""`shapes`: the form in which TensorFlow gives each weight's gradient, and why."""

import math
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.options import Model, Options, Patterns
from gradscope.data import Batch
from gradscope.engine.request import Request
from gradscope.engine.trace.batch import BatchGradients
from gradscope.engine.trace.objectives import NoLoss
from gradscope.models.failures import ModelFailed
from gradscope.models.patterns import choose_weights
from gradscope.run.loop import Loop, data_rows
from gradscope.run.programs import no_gradient
from gradscope.run.result_file import writer_for
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer


def compute(model: Model, data: object, options: Options, weights: Patterns) -> Stored:
    try:
        return _shapes(model, data, weights, options)
    except ModelFailed as error:
        if data is not None:
            raise
        raise GradscopeError(
            error.seen + "\nThose rows were made up, as there is no data. If the model needs "
            "other sizes or values, give DATA: a few real rows are enough."
        ) from error


def _shapes(model: Model, data: object, weights: Patterns, options: Options) -> Stored:
    notes = []
    try:
        setup = Setup(model, data, options, made_up=True)
    except NoLoss:
        at = ":" if options["at"] is None else options["at"]
        setup = Setup(model, data, {**options, "of": "output", "at": at}, made_up=True)
        notes.append("The model has no loss, so these are gradients of the sum of its outputs.")
    with setup, writer_for(setup, "shapes", {"weights": weights}) as writer:
        entries = _entries(setup, weights, writer, real=data is not None)
        found = [entry["shape"] for entry in entries if entry["kind"] != "none"]
        per_row = len(setup.data) * setup.engine.network.dtype.size
        sizes = {
            "rows": len(setup.data),
            "full_bytes": per_row * sum(map(math.prod, found)),
            "norms_bytes": per_row * len(found),
        }
        writer.record("shapes", entries)
        writer.record("sizes", sizes)
        writer.note(*notes, *setup.opened.notes, *setup.data.notes)
        writer.warn(*setup.data.warnings)
        return writer.commit()


def _entries(setup: Setup, patterns: Patterns, writer: Writer, real: bool) -> list[dict[str, Any]]:
    engine = setup.engine
    chosen, reasons = choose_weights(engine.names, patterns, setup.options["include_frozen"])
    program = engine.program(Request(chosen, frozenset(["sum"])), setup.like())
    if real and (found := setup.coupling(program)) and found.needs_batch:
        writer.warn(found.warning)
    reasons |= no_gradient(program)

    def together(batch: Batch) -> tuple[int, BatchGradients]:
        try:
            return len(batch), engine.as_one_batch(chosen, engine.feed(batch))
        except ModelFailed:
            program(engine.feed(batch))  # fails too, unless the model takes only one row at a time
            found = engine.as_one_batch(chosen, engine.feed(batch.take(slice(1))))
            writer.note("The model failed on several rows together, so the batch is one row.")
            return 1, found

    size = 1 if setup.first().lengths else setup.options["batch_size"] or program.batch_size
    rows, results = Loop().first(together, data_rows(setup.data, stop=size))
    entries = []
    for name, weight in engine.names.weights.items():
        entry: dict[str, Any] = {"name": name, "kind": "dense", "shape": list(weight.shape)}
        if name in results.indices:
            indices = np.asarray(results.indices[name])
            entry |= _slices(weight.shape, indices, rows, real)
        elif name in results.gradients:
            if name in program.plan.remarks.sparse:
                entry["explanation"] = [
                    "The lookup alone would give IndexedSlices; its regulariser makes it dense."
                ]
        elif name in reasons:
            entry |= {"kind": "none", "reason": reasons[name]}
        else:
            continue
        entries.append(entry)
    return entries


def _slices(shape: tuple[int, ...], indices: np.ndarray, rows: int, real: bool) -> dict[str, Any]:
    values = (len(indices), *shape[1:])
    unique = len(np.unique(indices))
    by_row = rows > 1 and len(indices) % rows == 0
    count = f"{rows} rows × {len(indices) // rows} ids" if by_row else "the batch"
    touched = (
        f"Those {len(indices):,} lookups touch {unique:,} of the table's {shape[0]:,} rows"
        if real
        else "Give DATA to count the table's rows that are really touched"
    )
    return {
        "kind": "indexed_slices",
        "values_shape": list(values),
        "unique_rows": unique if real else None,
        "explanation": [
            f"TensorFlow gives IndexedSlices, whose values have shape {values}: one row for each "
            f"lookup in {count}, not one for each row of the table.",
            f"{touched}. Repeats are not summed, so a norm or mean of .values is wrong.",
            f"tf.convert_to_tensor(gradient) gives the dense {shape} gradient, which is what "
            "gradscope stores.",
            "Apply it with optimizer.apply_gradients([(dense, weight)]); Adam and RMSprop can "
            "step differently on the unsummed repeats.",
        ],
    }
