"""The rows that `influence` explains, read as the training data is."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from gradscope.data import Batch, Data, DataOptions, open_source
from gradscope.errors import GradscopeError, listing
from gradscope.run.options import data_options, parse
from gradscope.run.setup import Setup


def open_queries(setup: Setup, query: Any, choice: dict[str, Any]) -> Data:
    """`choice` holds the query's own x, y, split and slice."""
    try:
        source = open_source(query, _options(setup, query, choice))
        try:
            x, y, _ = setup.data.fields
            # Columns that the user named keep that order, and one column of labels needs no name.
            y = [field if field and len(field.columns or ()) > 1 else None for field in y]
            like = () if choice["x"] else x, () if choice["y"] else y
            data = source.bind(setup.engine.signature, like)
            return _renumbered(data, setup.data.class_names)
        except BaseException:
            source.close()
            raise
    except GradscopeError as error:
        message = f"in the query: {for_query(str(error))}"
        if (setup.options["x"] or setup.options["y"]) and "--query-" not in message:
            message += "\nIf its arrays have other names, give them with --query-x and --query-y."
        error.args = (message,)
        raise


def for_query(message: str) -> str:
    """A reader's message, naming the options that apply to the query."""
    for option in ("--slice", "--split", "--x ", "--x.", "--y ", "--y."):
        message = message.replace(option, f"--query-{option[2:]}")
    return message


def _options(setup: Setup, query: Any, choice: dict[str, Any]) -> DataOptions:
    """--scale and --encoding carry over, and names that can only mean the query's arrays."""
    training = data_options(setup.options)
    own = data_options(parse({**choice, "scale": training.scale, "encoding": training.encoding}))
    named = isinstance(query, str | os.PathLike | dict) or hasattr(query, "columns")
    if not named or own.split:
        return own
    if not own.x and _same(query, setup.given[1]):
        return replace(
            training, y=own.y or training.y, slice=own.slice, sample=None, class_weight=None
        )
    # A file of labels belongs to the training rows, and so may the labels of another --x.
    keys = [key for key in training.y if not os.path.isfile(key.rpartition("=")[2])]
    if own.x and _same(query, setup.given[1]):
        keys = []
    return replace(own, x=own.x or training.x, y=own.y or tuple(keys))


def _same(query: Any, data: Any) -> bool:
    if isinstance(query, str | os.PathLike) and isinstance(data, str | os.PathLike):
        return os.path.realpath(query) == os.path.realpath(data)
    return query is data


def _renumbered(data: Data, names: tuple[str, ...] | None) -> Data:
    """Number named classes as the training data does: a few queries may not name them all."""
    own = data.class_names
    if not own or not names or own == names:
        return data
    if unknown := sorted(set(own) - set(names)):
        raise GradscopeError(
            f"the class {unknown[0]!r} is not among the training data's: {listing(names)}.\n"
            "Spell the classes alike in both."
        )
    if sum(y is not None for y in data.read(0, 1).y) > 1:
        raise GradscopeError(
            "it names fewer classes than the training data.\nGive class numbers as its labels."
        )
    return _Renumbered(data, np.array([names.index(name) for name in own]))


class _Renumbered(Data):
    def __init__(self, data: Data, numbers: np.ndarray) -> None:
        vars(self).update(vars(data))
        self._numbers = numbers
        self.notes = [note for note in data.notes if "numbered in sorted order" not in note]
        self.warnings[:] = [text for text in data.warnings if "may not be the model's" not in text]

    def read(self, start: int, stop: int) -> Batch:
        batch = super().read(start, stop)
        return replace(batch, y=tuple(y if y is None else self._changed(y) for y in batch.y))

    def _changed(self, y: np.ndarray) -> np.ndarray:
        if y.dtype.kind == "f" and y.ndim == 2 and y.shape[1] > 1:  # one-hot
            return np.eye(y.shape[1], dtype=y.dtype)[self._numbers[y.argmax(axis=1)]]
        return self._numbers[y.astype(int)].astype(y.dtype)
