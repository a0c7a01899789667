"""One check of the data against the model, before the run, of the orders that were guessed."""

import math
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from gradscope.data import Data, orders
from gradscope.data.arrays import Field
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.errors import Doubt, GradscopeError, listing
from gradscope.models.dialect import is_a

COLUMN_ROWS = 2048
_MOST_COLUMNS = 4096  # each is compared with each
_LABEL_ROWS, _FIRST_ROWS, _MOST_ROWS = 20_000, 32, 2048
_MOST_SPELLED = 24


def statistics(engine: Engine, data: Data) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    """Each input in a guessed order, with a layer that normalises it, its means and deviations."""
    run = engine.structure.run
    for number, (field, x) in enumerate(zip(data.fields[0], run.feed.x, strict=True)):
        copies = graphs.copies(x) if 1 < len(field.guessed) <= _MOST_COLUMNS else []
        for name, calls in run.calls.items():
            for call in calls:
                layer = call.layer
                if is_a(layer, "Normalization") and any(call.input is c for c in copies):
                    mean, variance = (
                        np.broadcast_to(np.asarray(part, float), call.input.shape).ravel()
                        for part in (layer.mean, layer.variance)
                    )
                    if not layer.invert and len(mean) == len(field.guessed):
                        yield number, name, mean, np.sqrt(variance)


def check_columns(engine: Engine, data: Data) -> None:
    for number, layer, mean, deviation in statistics(engine, data):
        rows = _drawn(data.total, COLUMN_ROWS)
        try:
            values = data.input_rows(number, rows)
        except GradscopeError:  # a bad row stops only a run that has chosen it
            values = data.input_rows(number, data.index[:COLUMN_ROWS])
        values = values.reshape(len(values), -1).astype(float)
        if (order := orders.shown_column_order(values, mean, deviation)) is None:
            continue
        field, middle = data.fields[0][number], np.nanmedian(values, axis=0)
        moved = np.flatnonzero(order != np.arange(len(order)))
        worst = max(moved, key=lambda n: abs(middle[n] - mean[n]) / (deviation[n] or 1))
        fitting = [field.guessed[n] for n in np.argsort(order)]
        raise Doubt(
            f"{field.label} fit the model's layer '{layer}' in another order than the file's. "
            f"{field.guessed[worst]!r} has {middle[worst]:.4g} ± {np.nanstd(values[:, worst]):.3g}"
            f", and in its place the layer expects {mean[worst]:.4g} ± {deviation[worst]:.3g}.\n"
            f"State the order of training. {_stated(engine, data, number, fitting)}"
        )


def _stated(engine: Engine, data: Data, number: int, fitting: Sequence[str]) -> str:
    """Once one input is given, all must be."""
    inputs = engine.signature.inputs
    keys = [fitting if n == number else f.guessed for n, f in enumerate(data.fields[0])]
    if sum(map(len, keys)) > _MOST_SPELLED:
        own = data.fields[0][number].guessed
        moves = (f"{a!r} in place of {b!r}" for a, b in zip(fitting, own, strict=True) if a != b)
        return f"The layer fits {listing(moves)}: list all the columns with --x."
    flags = (
        "--x " + _quoted((f"{port.name}=" if len(inputs) > 1 else "") + ",".join(own))
        for port, own in zip(inputs, keys, strict=True)
    )
    return f"This one fits the layer: {' '.join(flags)}"


def _quoted(value: str) -> str:
    return shlex.quote(value) if "'" in value else f"'{value}'"


def check_classes(engine: Engine, data: Data) -> None:
    """Refuse sorted class names where the model shows that it was trained on another order."""
    for output, field in zip(engine.signature.outputs, data.labels, strict=True):
        if not (field and field.classes and not field.ordered):
            continue
        if [size for size in output.shape if size != 1] not in ([], [len(field.classes)]):
            continue
        try:
            found = _class_order(engine, data, output.name, field, _drawn(data.total, _LABEL_ROWS))
        except GradscopeError:  # a bad row stops only a run that has chosen it
            rows = data.index[_drawn(len(data), _LABEL_ROWS)]
            found = _class_order(engine, data, output.name, field, rows)
        if found is None:
            continue
        order, labels, predicted = found
        names = [field.classes[n] for n in np.argsort(order)]
        way = f"This one fits the model: --classes {_quoted(','.join(names))}"
        if len(names) > _MOST_SPELLED or any("," in name for name in names):
            way = f"List them in a file for --classes. This one fits the model: {listing(names)}."
        if field is not next(f for f in data.labels if f and f.classes):
            way = f"Give these labels as numbers. This one fits the model: {listing(names)}."
        raise Doubt(
            f"the classes of {field.label} fit the model in another order than the sorted one. "
            f"Of {len(labels):,} rows, it gets {(predicted == labels).sum():,} right in sorted "
            f"order, and {(predicted == order[labels]).sum():,} in the other.\n"
            f"State the order of training. {way}"
        )


def _class_order(
    engine: Engine, data: Data, output: str, field: Field, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Another order, with the labels and predictions that show it, on as many rows as needed."""
    blocks = (values.reshape(len(values), -1) for _, values in field.array.blocks(rows))
    known = np.concatenate([b.argmax(1) if b.shape[1] > 1 else b[:, 0] for b in blocks]).astype(int)
    request, count = Request(outputs=True), len(field.classes or ())
    size = engine.program(request, engine.feed(data.read(0, 1))).batch_size
    most, untrained = min(_MOST_ROWS, max(8 * size, 128)), _is_untrained(engine)
    turns, labels, outputs = _in_turn(known), np.zeros(0, int), []
    wanted = min(most, max(_FIRST_ROWS, 8 * count))
    while len(new := np.sort(turns[len(labels) : wanted])):
        for part in np.array_split(new, math.ceil(len(new) / size)):
            found = engine.run(request, engine.feed(data.any_rows(rows[part]))).outputs
            if output not in found:  # a train_step has none
                return None
            outputs.append(np.asarray(found[output], float))
        chances = _chances(np.concatenate(outputs))
        labels, predicted = np.append(labels, known[new]), chances.argmax(1)
        if not np.isfinite(chances).all():
            return None
        if (order := orders.shown_class_order(labels, chances)) is not None:
            # Random weights often tell classes apart, but not so surely.
            sure = chances[np.arange(len(labels)), order[labels]].mean() > 0.8
            return (order, labels, predicted) if sure or not untrained else None
        as_sorted = (orders.best_class_order(labels, chances) == np.arange(count)).all()
        if untrained or (as_sorted and (predicted == labels).mean() > 0.8):
            return None
        wanted = min(most, 4 * wanted)
    return None


def _drawn(total: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))


def _in_turn(labels: np.ndarray) -> np.ndarray:
    """All positions: by turns one at random, and one that goes round the classes."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    within = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    both = np.column_stack([shuffled, grouped[np.argsort(within, kind="stable")]]).ravel()
    return np.asarray(both[np.sort(np.unique(both, return_index=True)[1])])


def _chances(outputs: np.ndarray) -> np.ndarray:
    """A probability for each class, from probabilities or logits."""
    outputs = outputs.reshape(len(outputs), -1)
    bounded = ((outputs >= 0) & (outputs <= 1)).all()
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs if bounded else 0 * outputs, outputs])
    if not bounded:
        outputs = np.exp(outputs - outputs.max(1, keepdims=True))
    return np.asarray(outputs / np.maximum(outputs.sum(1, keepdims=True), 1e-300))


def _is_untrained(engine: Engine) -> bool:
    """The first step of training moves the last bias off zero, and no initialiser draws a zero."""
    for name in reversed(engine.names.called):
        layer = engine.names.layers[name]
        if getattr(layer, "bias", None) is not None and hasattr(layer, "kernel"):
            return not np.any(layer.bias.numpy()) and bool(np.all(layer.kernel.numpy()))
    return False
