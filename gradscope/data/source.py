"""An opened source of data, before and after the model's signature is known."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message, Option
from gradscope.base.spec import Input, Output, Signature
from gradscope.data import keys
from gradscope.data.alignment import Fields, aligned
from gradscope.data.arrays import Array, Derived, Field, as_text, is_text
from gradscope.data.batches import Data, input_adapters
from gradscope.data.classes import with_classes
from gradscope.data.contents import Contents, Inputs
from gradscope.data.formats import open_file
from gradscope.data.formats.table import Table
from gradscope.data.frames import Frame, is_frame
from gradscope.data.lists import class_names
from gradscope.data.live import open_live
from gradscope.data.log import Log
from gradscope.data.matching import count_rows, match, match_inputs, match_outputs, members
from gradscope.data.npyfile import reading
from gradscope.data.options import DataOptions, parse_scale, parse_slice
from gradscope.data.preprocessed import Preprocessed, Preprocessor, holds_text
from gradscope.data.rows import choose_rows
from gradscope.data.streams import Stream, is_stream


class Source:
    """Opened data. Closing it, or any Data bound from it, releases its files."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._options = contents, contents.options
        self._scale = parse_scale(self._options.scale)
        self.close = contents.resources.close

    def example(self, inputs: tuple[Input, ...] | None) -> Any:
        """The slice's first two rows of x: an array for each input, or as given if undeclared."""
        log, name = Log(), self._contents.name
        with reading(name):
            group = self._contents.select(inputs, (), log).x
            fields = members(group) if inputs is None else match_inputs(group, inputs)
            total = count_rows(fields)
            first = range(total)[parse_slice(self._options.slice)][:2]
            rows = np.array(first or range(1))  # bind refuses an empty slice
            specs = inputs or [Input("input")] * len(fields)
            arrays = [feed.read(rows, log) for feed in input_adapters(fields, specs, self._scale)]
        if inputs is not None:
            return tuple(arrays)
        if isinstance(group, dict):
            return dict(zip(group, arrays, strict=True))
        return arrays if isinstance(group, list) else arrays[0]

    def labels(self, inputs: tuple[Input, ...] | None) -> dict[str, np.ndarray] | list[np.ndarray]:
        """The first row of whatever labels there are, for a model that declares none."""
        with reading(self._contents.name):
            group = self._contents.select(inputs, (Output("labels", (), "other"),), Log()).y or []
            fields = members(group)
            for field in fields:
                count_rows([field])
            rows = [field.array.take(np.arange(1)) for field in fields]
        pairs = zip(fields, rows, strict=True)
        rows = [np.zeros(y.shape, np.int32) if f.flat and is_text(y.dtype) else y for f, y in pairs]
        return dict(zip(group, rows, strict=True)) if isinstance(group, dict) and rows[1:] else rows

    def preprocess(self, preprocessor: Preprocessor | None) -> bool:
        """From now on, give what the preprocessor makes of the data, if that is text."""
        raw = self._contents
        if preprocessor and not isinstance(raw, Preprocessed) and holds_text(raw):
            self._contents = Preprocessed(raw, preprocessor)
        return isinstance(self._contents, Preprocessed)

    def bind(self, signature: Signature, like: tuple[Fields, Fields] = ((), ())) -> Data:
        """Choose arrays and rows for this model, and check what is cheap to check now.

        A table's columns are put in the order of those of `like`: other inputs, and other labels.
        """
        contents = self._contents
        outputs = () if signature.labels == "unused" else signature.outputs
        log, truth = deepcopy(contents.log), None
        head = signature.head or 0
        if signature.labels == "unused" and signature.outputs and signature.outputs[head].classes:
            truth = self.truth(signature.inputs, [spec.name for spec in signature.outputs], head)
        with reading(contents.name):
            selection = contents.select(signature.inputs, outputs, log)
            x, y, weights = match(selection, signature)
            fields = aligned(x, like[0], log), aligned(y, like[1], log), weights
            total = count_rows([field for role in fields for field in role if field])
            names = _row_names(selection.names, x[0], "id") if selection.names else None
            index = choose_rows(total, contents, names, log)
            data = Data(signature, fields, index, log, contents, names)
            named = (selection.split, keys.qualifier(Path(contents.name).stem))
            data.split = self._options.split or next(
                filter(keys.SPLIT_NAMES.__contains__, named), ""
            )
            if key := self._options.group:
                data.groups = _row_names(selection.groups or contents.field(key), x[0], "by")
        if truth and truth.array.shape[0] >= total:
            data.labels[head], data.class_names = truth, data.class_names or truth.classes
            count = len(data.class_names or ())
            if count > (signature.outputs[head].classes or 0) and not self._options.classes:
                data.forget_classes()
        return data

    def by_number(self) -> None:
        """Once it is bound: refuse, if a row's number would not find the same example again."""
        self._contents.by_number()

    def class_names(self, inputs: Inputs, outputs: Sequence[str], head: int) -> tuple[str, ...]:
        truth = self.truth(inputs, outputs, head)
        return class_names(self._options.classes) or (truth and truth.classes) or ()

    def truth(self, inputs: Inputs, outputs: Sequence[str], head: int) -> Field | None:
        """One output's labels. They are only shown, so whatever is wrong with them is no error."""
        specs, log = [Output(name, (), "other") for name in outputs], Log()
        # The data may hold labels for all the outputs, or for this one alone.
        for own in (specs, [replace(s, loss=s.loss if s is specs[head] else None) for s in specs]):
            with suppress(GradscopeError), reading(self._contents.name):
                group = self._contents.select(inputs, own, log).y
                if field := match_outputs(group, own, "labels")[head]:
                    count_rows([field])
                    names = class_names(self._options.classes)
                    return with_classes(replace(field, flat=True), specs[head], names, log)
        return None


def _row_names(names: Field, x: Field, option: str) -> Array:
    """As text. A whole number has no decimal point."""
    count_rows([x, names])
    if math.prod(names.array.shape[1:]) > 1:
        seen = f"{names.label} has {names.array.shape[1:]}"
        raise GradscopeError.of("{} needs one value a row, and {}.", Option(option), seen)

    def take(rows: np.ndarray) -> np.ndarray:
        values = names.array.take(rows).ravel().tolist()
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        return np.array([as_text(v) for v in whole], object)

    return Derived(names.array.shape[:1], object, take)


def open_source(data: object, options: DataOptions) -> Source:
    """Open a path, or wrap live data."""
    parse_scale(options.scale)  # to refuse a bad option before any file is read
    parse_slice(options.slice)
    options = replace(options, classes=class_names(options.classes, options.encoding))
    with ExitStack() as on_failure, reading("the data"):
        resources = on_failure.enter_context(ExitStack())
        if isinstance(data, str | os.PathLike):
            contents = open_file(Path(data), options, resources)
        elif is_stream(data):
            contents = Stream(data, options, resources)
        elif is_frame(data):
            contents = Frame(data, options, resources)
        else:
            contents = open_live(data, options, resources)
        name, warn = contents.name, contents.log.warn
        if not isinstance(contents, Table) and options.header is not None:
            warn(Message("{--header=} has no effect on {}: it is no text table.", name))
        lists = options.classes is not None or options.vocabulary is not None
        if options.encoding and not (contents.is_text or lists):
            warn(Message("{--encoding=} has no effect on {}: it is no text file.", name))
        on_failure.pop_all()
    return Source(contents)
