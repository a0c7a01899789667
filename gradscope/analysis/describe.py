"""What a result says about each tensor: its size, its method, and why it is odd or absent."""

from typing import Any

import numpy as np

from gradscope.base.errors import listing
from gradscope.engine.engine import Engine
from gradscope.engine.program import Program
from gradscope.run.programs import site_shapes
from gradscope.run.reducers import Size
from gradscope.run.setup import Setup
from gradscope.store import Key, Writer

_ZERO = (
    "all zero, as behind dead or saturated units, zero weights, masks or zero sample weights; "
    "`gradscope doctor` says which"
)


def row_squares(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    return np.einsum("ij,ij->i", flat, flat, dtype=np.float64)


def norm_of(values: np.ndarray) -> float:
    return float(np.sqrt(row_squares(values[None])[0]))


def size_attributes(size: Size, note: str | None = None) -> dict[str, Any]:
    remarks = [note] if note else []
    if size.bad_rows:
        more = f" and {size.bad_rows - len(size.first_bad)} more" if size.bad_rows > 5 else ""
        rows = f"row{'s' if size.bad_rows > 1 else ''} {listing(size.first_bad)}{more}"
        remarks.append(f"NaN or infinite in {rows}; `gradscope doctor` finds where it starts")
    elif size.squares == 0:
        remarks.append(_ZERO)
    return {"norm": float(np.sqrt(size.squares)), "note": "; ".join(remarks) or None}


def weight_attributes(engine: Engine, name: str) -> dict[str, Any]:
    weight = engine.names.weights[name]
    return {"weight_index": weight.index, "source_shape": weight.shape}


def list_missing_weights(
    writer: Writer, engine: Engine, group: str, reasons: dict[str, str]
) -> None:
    for name, weight in engine.names.weights.items():
        if name in reasons:
            writer.describe((group, name), weight_index=weight.index)
            writer.missing((group, name), reasons[name], weight.shape)


def put_weight(writer: Writer, engine: Engine, key: Key, values: Any, **attributes: object) -> None:
    values = np.asarray(values, engine.network.dtype.name)
    writer.put(key, values)
    norm = norm_of(values)
    bad = "NaN or infinite; `gradscope doctor` finds the rows and where it starts"
    size = {"norm": norm, "note": _ZERO if norm == 0 else None if np.isfinite(norm) else bad}
    writer.describe(key, **weight_attributes(engine, key[1]) | size | attributes)


def describe_rows(writer: Writer, program: Program, sizes: dict[Key, Size]) -> None:
    """Describe tensors taken at layers or inputs, and list those that have no gradient."""
    remarks, shapes = program.plan.remarks, dict[Key, tuple[int, ...]]()
    for place, shape in site_shapes(program).items():
        shapes[place.kind, place.label] = shapes["activation", place.name] = tuple(shape)
    notes: dict[Key, str] = {
        (place.kind, place.label): note for place, note in remarks.notes.items()
    }
    for key, size in sizes.items():
        attributes = size_attributes(size, notes.get(key))
        writer.describe(key, source_shape=shapes.get(key), **attributes)
    for place, reason in remarks.missing.items():
        writer.missing((place.kind, place.label), reason)


def note_method(writer: Writer, setup: Setup, program: Program) -> None:
    """Say why a slower method ran, and whether a batch would have given other numbers."""
    if program.why_loop:
        writer.note(f"Computed in a loop over rows, which is slower: {program.why_loop}.")
    elif program.request.forms != {"sum"}:
        for cause in dict.fromkeys(program.slow.values()):
            names = [name for name, why in program.slow.items() if why == cause]
            writer.note(
                f"Formed in full for each row (vectorized), which is slower: {listing(names, 3)}. "
                f"{'For each, ' + cause if len(names) > 1 else cause[0].upper() + cause[1:]}."
            )
    if (found := setup.coupling(program)) and not found.needs_batch:
        writer.warn(found.warning)
