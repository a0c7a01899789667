"""`unscaled-input`: values far from the range that initialisers and learning rates assume."""

from collections.abc import Iterator

import keras
import numpy as np

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.tallies import quantile
from gradscope.base.messages import Message
from gradscope.data import Input, pixel_warning
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a, is_float

PIXEL_ROWS = 32
LARGE, LARGE_IMAGE = 100, 1000
_NORMALISERS = (
    "BatchNormalization",
    "GroupNormalization",
    "LayerNormalization",
    "UnitNormalization",
)


def check(evidence: Evidence) -> Iterator[Finding]:
    rows, inputs = evidence.setup.first(PIXEL_ROWS), evidence.engine.signature.inputs
    for position, readers in amounts(evidence.engine).items():
        if found := _fault(evidence, inputs[position], rows.x[position], readers):
            yield Finding("unscaled-input", "warning", [inputs[position].name], *found)


def amounts(engine: Engine) -> dict[int, list[keras.Layer]]:
    """The inputs whose scale matters, by position, each with the layers that read it."""
    run, found = engine.structure.run, {}
    for position, x in enumerate(run.feed.x):
        copies = list(filter(is_float, graphs.copies(x)))
        readers = [
            call.layer
            for calls in run.calls.values()
            for call in calls
            if (call.args or call.kwargs) and any(call.input is copy for copy in copies)
        ]
        as_numbers = any(graphs.has_gradient_path(copy, run.outputs) for copy in copies)
        normalised = any(is_a(layer, *_NORMALISERS) for layer in readers)
        if as_numbers and not normalised:
            found[position] = readers
    return found


def _fault(
    evidence: Evidence, spec: Input, values: np.ndarray, readers: list[keras.Layer]
) -> tuple[str, str] | None:
    if pixel_warning(spec, values):
        return (
            f"It looks like unscaled pixels ({values.min():g} to {values.max():g}), and the model "
            "does not rescale them.",
            Message(
                "If the model was trained on values in 0-1, add {--scale 1/255}. To train it, "
                "start it with Rescaling(1/255)."
            ),
        )
    sizes = evidence.totals.get(("sizes", "input", spec.name))
    if sizes is None:
        return None
    field = evidence.setup.data.fields[0][evidence.engine.signature.inputs.index(spec)]
    typical = quantile(sizes, 0.5)
    shrinks = any(is_a(x, "Rescaling") and np.max(x.scale) < 0.01 for x in readers)
    if shrinks and quantile(sizes, 1) < 1.1:
        return (
            "It is scaled twice: its values are at most 1, and the model's Rescaling layer "
            "divides them by over 100 again.",
            Message(
                "Give the model raw values: leave out {--scale=}, or undo it with {--scale 255}."
            ),
        )
    if not spec.rescales and typical > (LARGE_IMAGE if values.ndim >= 4 else LARGE):
        return (
            f"A typical row holds values as large as {typical:.2g}"
            f"{_largest(field.columns, values)}, and the model does not rescale them. "
            "Initialisers and learning rates assume about 1.",
            "Standardise each feature, for example with an adapted Normalization layer.",
        )
    return None


def _largest(names: tuple[str, ...] | None, values: np.ndarray) -> str:
    if values.ndim != 2:
        return ""
    column = int(np.median(np.abs(np.nan_to_num(values)), axis=0).argmax())
    return f" (most of all in column {repr(names[column]) if names else column})"
