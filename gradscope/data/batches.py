"""Checked batches: from chosen rows of a source, or from arrays in hand."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message, Option
from gradscope.base.spec import Batch, Input, Output, Signature
from gradscope.data.advice import logits_warning, pixel_warning, warn_non_finite
from gradscope.data.arrays import BLOCK_BYTES, Array, Field, is_text
from gradscope.data.class_weights import class_weighted
from gradscope.data.classes import check_classes, with_classes
from gradscope.data.contents import Contents
from gradscope.data.inputs import adapt_input, takes_scale
from gradscope.data.labels import adapt_labels, adapt_weights, refuse_broadcast
from gradscope.data.limits import MIB
from gradscope.data.lists import class_names
from gradscope.data.live import to_selection
from gradscope.data.log import Excerpt, Log
from gradscope.data.matching import count_rows, match
from gradscope.data.npyfile import reading
from gradscope.data.options import parse_scale
from gradscope.data.uneven import Padded

# Labels, weights and ids up to this size are checked before the run starts.
CHECKED_BYTES = 256 * MIB


@dataclass(frozen=True)
class Adapter:
    """A field, with the function that adapts its rows to one input or output."""

    field: Field
    adapt: Callable[..., np.ndarray]

    def check(self, rows: np.ndarray, values: np.ndarray, log: Log, scan: bool) -> np.ndarray:
        excerpt = Excerpt(self.field.label, rows, log, self.field.hint, typed=not self.field.flat)
        values = self.adapt(values, excerpt=excerpt)
        if scan:
            warn_non_finite(values, excerpt)
        return values

    def read(self, rows: np.ndarray, log: Log, scan: bool = True) -> np.ndarray:
        return self.check(rows, self.field.array.take(rows), log, scan)


def input_adapters(
    fields: Sequence[Field], inputs: Sequence[Input], scale: float | None
) -> list[Adapter]:
    adapters = []
    for field, spec in zip(fields, inputs, strict=True):
        if isinstance(field.array, Padded) and spec.shape and spec.shape[0] is not None:
            raise GradscopeError(
                f"the rows of {field.label} differ in length, but the model's input '{spec.name}' "
                f"has shape {spec.shape}. Pad them as in training."
            )
        scaled = scale is not None and takes_scale(spec, field.array.dtype, len(inputs) == 1)
        adapters.append(
            Adapter(field, partial(adapt_input, spec=spec, scale=scale if scaled else None))
        )
    return adapters


def _output_adapters(
    fields: Sequence[Field | None], signature: Signature, adapt: Callable[..., np.ndarray]
) -> list[Adapter | None]:
    double = any(spec.dtype == "float64" for spec in signature.inputs)
    real = np.dtype(np.float64 if double else np.float32)
    return [
        Adapter(field, partial(adapt, spec=spec, real=real)) if field else None
        for field, spec in zip(fields, signature.outputs, strict=True)
    ]


def _batch(
    rows: np.ndarray, roles: Sequence[Sequence[Adapter | None]], log: Log, scan: bool = True
) -> Batch:
    x, y, weights = (
        tuple(adapter.read(rows, log, scan) if adapter else None for adapter in adapters)
        for adapters in roles
    )
    arrays = (adapter and adapter.field.array for adapters in roles for adapter in adapters)
    lengths = tuple(array.lengths[rows] if isinstance(array, Padded) else None for array in arrays)
    return Batch(rows, x, y, weights, lengths if any(n is not None for n in lengths) else ())


def check_batch(signature: Signature, x: Any, y: Any = None, sample_weight: Any = None) -> Batch:
    """Adapt or refuse one batch of arrays or eager tensors, copying nothing that is right."""
    inputs, labels, weights = match(to_selection(x, y, sample_weight), signature)
    rows = np.arange(count_rows([field for field in (*inputs, *labels, *weights) if field]))
    refuse_broadcast(signature, inputs, labels)
    roles = (
        input_adapters(inputs, signature.inputs, None),
        _output_adapters(labels, signature, adapt_labels),
        _output_adapters(weights, signature, adapt_weights),
    )
    return _batch(rows, roles, Log(), scan=False)


def _classified(labels: Sequence[Field | None], signature: Signature) -> int:
    """The output that class names belong to."""
    if signature.head is not None:
        return signature.head
    named = (n for n, f in enumerate(labels) if f and (f.classes or is_text(f.array.dtype)))
    return next(chain(named, (n for n, spec in enumerate(signature.outputs) if spec.classes)), 0)


class Data:
    """The chosen rows of a source, bound to a model's inputs and outputs."""

    def __init__(
        self,
        signature: Signature,
        fields: tuple[list[Field], list[Field | None], list[Field | None]],
        index: np.ndarray,
        log: Log,
        contents: Contents,
        names: Array | None,
    ) -> None:
        (x, y, weights), options = fields, contents.options
        scale = parse_scale(options.scale)
        given, chosen = class_names(options.classes), _classified(y, signature)
        y = [
            with_classes(field, spec, given if number == chosen else None, log) if field else None
            for number, (field, spec) in enumerate(zip(y, signature.outputs, strict=True))
        ]
        refuse_broadcast(signature, x, y)
        if options.class_weight is not None and signature.labels != "unused":
            weights = class_weighted(options.class_weight, y, weights, signature.outputs, log)
        self.fields, self.index, self._names = fields, index, names
        self.files, self.close = tuple(contents.files), contents.resources.close
        self.class_names = given or next((f.classes for f in y if f and f.classes), None)
        # The labels to show beside a prediction, even where the objective reads none.
        self.labels, self.has_stated_classes = y, bool(given)
        self.groups: Array | None = None
        self.split = ""  # such as train or test, where that is known
        self.notes, self.warnings = log.notes, log.warnings
        self.log, self._scale, self._live = log, scale, contents.is_live
        spec = signature.outputs[chosen] if signature.outputs else None
        if given and spec and spec.classes:
            check_classes(Option("classes"), given, spec.classes)
            if len(given) < spec.classes:
                counts = f"{len(given)} of {spec.classes}"
                log.warn(Message("{--classes=} names only the first {} classes.", counts))
        self._x = input_adapters(x, signature.inputs, scale)
        self._y = _output_adapters(y, signature, adapt_labels)
        self._weights = _output_adapters(weights, signature, adapt_weights)
        self._check_inputs(signature.inputs)
        self._check_outputs(signature.outputs)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def total(self) -> int:
        """The number of rows to choose from, as far as the source has been read."""
        return self.fields[0][0].array.shape[0]

    @property
    def truth(self) -> Field | None:
        return next(filter(None, self.labels), None)

    def forget_classes(self) -> None:
        """Show numbers, where the names' order may not be the model's."""
        self.labels, self.class_names = [None] * len(self.labels), None

    def read(self, start: int, stop: int) -> Batch:
        """The chosen rows at positions start to stop."""
        rows = self.index[start:stop]
        if not len(rows):
            raise ValueError(f"positions {start}:{stop} hold none of the {len(self)} rows")
        return self._read(rows)

    def position(self, row: int) -> int:
        """Among the chosen rows, of the one with this number in the data."""
        return int(np.searchsorted(self.index, row))

    def names(self, rows: np.ndarray) -> np.ndarray | None:
        """Of these rows, which are ascending numbers in the data."""
        with reading("the data"):
            return self._names.take(rows) if self._names else None

    def spread(self, count: int) -> Batch:
        """Up to this many rows, in runs from four places: the data may be sorted by class."""
        starts = np.linspace(0, max(0, len(self) - count // 4), 4).astype(int)
        positions = np.unique(starts[:, None] + np.arange(count // 4))
        return self._read(self.index[positions[positions < len(self)]])

    def any_rows(self, rows: np.ndarray) -> Batch:
        """Rows that need not be chosen ones, so nothing is said about them."""
        with reading("the data"):
            return _batch(rows, (self._x, self._y, self._weights), Log(), scan=False)

    def input_rows(self, number: int, rows: np.ndarray) -> np.ndarray:
        """As `any_rows`, for one input."""
        with reading("the data"):
            return self._x[number].read(rows, Log(), scan=False)

    def _read(self, rows: np.ndarray) -> Batch:
        with reading("the data"):
            return _batch(rows, (self._x, self._y, self._weights), self.log)

    def fingerprint(self) -> str:
        """A hash of the rows chosen, the files' sizes and times, and some or all values."""
        digest = hashlib.sha256(repr((self._scale, self.class_names)).encode())
        digest.update(self.index.data)
        with reading("the data"):
            for path in self.files:
                if path.is_file():  # a folder's time changes when a result is written into it
                    status = path.stat()
                    digest.update(f"{status.st_size} {status.st_mtime_ns};".encode())
            for adapter in filter(None, (*self._x, *self._y, *self._weights)):
                array = adapter.field.array
                digest.update(f"{array.shape} {array.dtype};".encode())
                # Live data has no time to go by, so all of it counts.
                for _, values in array.blocks(self.index if self._live else self.index[:16]):
                    text = is_text(values.dtype)
                    digest.update(repr(values.tolist()).encode() if text else values.tobytes())
        return digest.hexdigest()

    def _check_all(self, adapter: Adapter) -> None:
        array = adapter.field.array
        cheap = len(self) * array.row_bytes <= CHECKED_BYTES
        for rows, values in array.blocks(self.index if cheap else self.index[:1]):
            adapter.check(rows, values, self.log, scan=True)

    def _check_inputs(self, inputs: Sequence[Input]) -> None:
        for adapter, spec in zip(self._x, inputs, strict=True):
            array = adapter.field.array
            count = min(32, math.ceil(BLOCK_BYTES / max(1, array.row_bytes)))
            self.log.warn(pixel_warning(spec, adapter.read(self.index[:count], self.log)))
            if spec.vocabulary is not None or len(self) * array.row_bytes <= MIB:
                self._check_all(adapter)
            if getattr(array, "fortran", False):
                self.log.note(f"{adapter.field.label}: stored in Fortran order, read by rows")
        if self._scale is not None and not any(
            takes_scale(spec, adapter.field.array.dtype, len(inputs) == 1)
            for adapter, spec in zip(self._x, inputs, strict=True)
        ):
            self.log.warn(Message("{--scale=} is not applied: the model's inputs are ids or text."))

    def _check_outputs(self, outputs: Sequence[Output]) -> None:
        for present in filter(None, (*self._y, *self._weights)):
            self._check_all(present)
        for adapter, spec in zip(self._y, outputs, strict=True):
            if adapter:
                self.log.warn(logits_warning(spec))
