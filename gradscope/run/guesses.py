"""One check of the data against the model, before the run, of the orders that were guessed."""

import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data import Batch, Data, orders
from gradscope.data.arrays import Field
from gradscope.data.orders import ClassEvidence
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models.dialect import is_a, is_float
from gradscope.run.loop import Loop, Rows

COLUMN_ROWS = 2048
_MOST_COLUMNS = 4096  # each is compared with each
_LABEL_ROWS, _FIRST_ROWS, _MOST_ROWS = 20_000, 32, 2048
_MOST_SPELLED = 24
_COPYING_OPS = graphs.RESHAPING_OPS | {
    *("Cast", "ConcatV2", "GatherV2", "Pack", "Slice", "Split", "SplitV", "StridedSlice", "Unpack")
}


def statistics(engine: Engine, data: Data) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each input in a guessed order, with the means and deviations that Normalization expects."""
    run = engine.structure.run
    calls = [call for calls in run.calls.values() for call in calls]
    calls = [call for call in calls if is_a(call.layer, "Normalization") and not call.layer.invert]
    for number, (field, x) in enumerate(zip(data.fields[0], run.feed.x, strict=True)):
        if not 1 < len(field.guessed) == x.shape.num_elements() <= _MOST_COLUMNS:
            continue
        found = np.full((2, len(field.guessed)), np.nan)
        for call in calls:
            if (columns := _columns_in(call.input, x)) is not None:
                for row, part in zip(found, (call.layer.mean, call.layer.variance), strict=True):
                    row[columns.astype(int)] = np.broadcast_to(part, columns.shape)
        if np.isfinite(found).any():
            yield number, found[0], np.sqrt(found[1])


def _columns_in(tensor: tf.Tensor, x: tf.Tensor) -> np.ndarray | None:
    """For each value of the tensor, the column of x that it is a copy of, if all are copies."""
    if tensor is x:
        return np.arange(x.shape.num_elements(), dtype=x.dtype.name).reshape(x.shape)
    if not isinstance(tensor, tf.Tensor) or tensor.op.type not in _COPYING_OPS:
        return None
    given = [_columns_in(t, x) if is_float(t) else graphs.constant(t) for t in tensor.op.inputs]
    if any(part is None for part in given):
        return None
    return graphs.evaluate(tensor.op, given)[tensor.value_index]


def check_columns(engine: Engine, data: Data) -> None:
    for number, mean, deviation in statistics(engine, data):
        rows = _drawn(data.total, COLUMN_ROWS)
        try:
            values = data.input_rows(number, rows)
        except GradscopeError:  # a bad row stops only a run that has chosen it
            values = data.input_rows(number, data.index[:COLUMN_ROWS])
        values = values.reshape(len(values), -1).astype(float)
        if (order := orders.shown_column_order(values, mean, deviation)) is None:
            continue
        field, middle = data.fields[0][number], np.nanmedian(values, axis=0)
        moved = np.flatnonzero((order != np.arange(len(order))) & np.isfinite(mean))
        worst = max(moved, key=lambda n: abs(middle[n] - mean[n]) / (deviation[n] or 1))
        fitting = [field.guessed[n] for n in np.argsort(order)]
        raise Doubt(
            f"{field.label} fit the model's Normalization layer in another order than the file's. "
            f"{field.guessed[worst]!r} has {middle[worst]:.4g} ± {np.nanstd(values[:, worst]):.3g}"
            f", and in its place the layer expects {mean[worst]:.4g} ± {deviation[worst]:.3g}.\n"
            "State the order of training. " + _stated(engine, data, number, fitting)
        )


def _stated(engine: Engine, data: Data, number: int, fitting: Sequence[str]) -> str:
    """Once one input is given, all must be."""
    inputs = engine.signature.inputs
    keys = [fitting if n == number else f.guessed for n, f in enumerate(data.fields[0])]
    field = data.fields[0][number]
    if not field.flat:  # a frame among arrays, which takes no option
        moves = _moves(fitting, field.guessed)
        return f"The layer fits {moves}. Reorder the frame, or pass its values alone."
    if sum(map(len, keys)) > _MOST_SPELLED:
        return Message(
            "The layer fits {}. List all the columns with {--x=}.", _moves(fitting, field.guessed)
        )
    stated = Message("This one fits the layer:")
    for port, own in zip(inputs, keys, strict=True):
        name = f"{port.name}=" if len(inputs) > 1 else ""
        stated += Message(" {--x {}}", _quoted(name + ",".join(own)))
    return stated


def _moves(fitting: Sequence[str], own: Sequence[str]) -> str:
    return listing(f"{a!r} in place of {b!r}" for a, b in zip(fitting, own, strict=True) if a != b)


def _quoted(value: str) -> str:
    return shlex.quote(value) if "'" in value else f"'{value}'"


def check_classes(engine: Engine, data: Data) -> None:
    """Refuse sorted class names where some are absent, or the model shows another order."""
    for output, field in zip(engine.signature.outputs, data.labels, strict=True):
        if not (field and field.classes):
            continue
        # --classes serves the first output that has names.
        is_first = field is next(f for f in data.labels if f and f.classes)
        way = Message("List them with {--classes=}") if is_first else "Give these labels as numbers"
        sizes, count = [size for size in output.shape if size != 1], len(field.classes)
        if count < (output.classes or 2) and not (is_first and data.has_stated_classes):
            raise Doubt(
                f"{field.label} names {count} of the model's {output.classes or 2} classes "
                f"({listing(map(repr, field.classes))}), so their numbers are unknown.\n"
                + way
                + ", all of them and in the model's order."
            )
        if field.ordered or sizes not in ([], [count]):
            continue
        try:
            found = _other_order(engine, data, output.name, field, _drawn(data.total, _LABEL_ROWS))
        except GradscopeError:  # a bad row stops only a run that has chosen it
            rows = data.index[_drawn(len(data), _LABEL_ROWS)]
            found = _other_order(engine, data, output.name, field, rows)
        if found is None:
            continue
        names = [field.classes[n] for n in np.argsort(found.best)]
        way += ", in the order of training."
        if found.is_clear():
            inline = is_first and count <= _MOST_SPELLED and "," not in "".join(names)
            fitting = Message("{--classes {}}", _quoted(",".join(names)))
            way += " The model fits " + (fitting if inline else _moves(names, field.classes))
        raise Doubt(
            f"the classes of {field.label} fit the model in another order than the sorted one. "
            f"Of {len(found.labels):,} rows, it gets {found.right().sum():,} right in sorted "
            f"order, and {found.right(found.best).sum():,} in the other.\n" + way
        )


def _other_order(
    engine: Engine, data: Data, output: str, field: Field, rows: np.ndarray
) -> ClassEvidence | None:
    """The evidence for one, from as many of these rows as it takes."""
    blocks = (values.reshape(len(values), -1) for _, values in field.array.blocks(rows))
    known = np.concatenate([b.argmax(1) if b.shape[1] > 1 else b[:, 0] for b in blocks]).astype(int)
    request, count = Request(outputs=True), len(field.classes or ())
    program = engine.program(request, engine.feed(data.read(0, 1)))
    if output not in program.plan.row.outputs.outputs:  # as for a train_step
        return None

    def step(batch: Batch) -> np.ndarray:
        return np.asarray(program(engine.feed(batch)).outputs[output], float)

    def outputs_of(chosen: np.ndarray) -> list[np.ndarray]:
        return loop.each(step, Rows(len(chosen), lambda a, b: data.any_rows(chosen[a:b])))

    loop = Loop(size := program.batch_size)
    shares, untrained = np.bincount(known, minlength=count) / len(known), _is_untrained(engine)
    turns, labels, outputs = _in_turn(known), np.zeros(0, int), []
    wanted = max(_FIRST_ROWS, 8 * count)
    most, shown = wanted if untrained else max(wanted, min(_MOST_ROWS, 16 * size)), None
    while len(new := np.sort(turns[len(labels) : min(wanted, most)])):
        outputs += outputs_of(rows[new])
        labels, chances = np.append(labels, known[new]), _chances(np.concatenate(outputs))
        if not np.isfinite(chances).all():
            return None
        evidence, wanted = ClassEvidence(labels, chances, shares), 4 * wanted
        if evidence.all_right():
            return None
        shown = evidence if evidence.shows_other_order(untrained) else None
        if shown and shown.is_clear() and shown.right(shown.best).mean() > 0.9:
            break
    return shown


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
    """The first step of training makes the last biases differ, and no initialiser draws a 0."""
    for name in reversed(engine.names.called):
        layer = engine.names.layers[name]
        if getattr(layer, "bias", None) is not None and hasattr(layer, "kernel"):
            bias = layer.bias.numpy()
            return not (np.ptp(bias) if bias.size > 1 else bias.any()) and bool(
                np.all(layer.kernel.numpy())
            )
    return False
