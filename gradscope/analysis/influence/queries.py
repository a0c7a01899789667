"""The rows that `influence` explains, read as the training data is."""

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message, as_message
from gradscope.base.options import parse
from gradscope.data import Data, DataOptions, Source, open_source
from gradscope.data.alignment import Fields
from gradscope.run.binding import preprocessor_of
from gradscope.run.options import data_options
from gradscope.run.setup import Setup

_OWN = {name: f"query_{name}" for name in ("slice", "rows", "split", "x", "y")}


def open_queries(setup: Setup, query: object, choice: dict[str, Any]) -> Data:
    """`choice` holds the query's own x, y, split, slice and rows."""
    try:
        # A few queries may not name all the classes, so they take the training data's.
        x, y, _ = setup.data.fields
        options = replace(
            _options(setup, query, choice),
            classes=setup.data.class_names,
            known_inputs=_columns(x),
            known_labels=_columns(y),
        )
        source = _with_id(query, options, setup)
        try:
            source.preprocess(preprocessor_of(setup.opened.model, setup.engine.network.settings))
            # Columns that the user listed keep that order, and one column of labels needs no name.
            y = [field if field and len(field.columns or ()) > 1 else None for field in y]
            like = () if _listed(choice["x"]) else x, () if _listed(choice["y"]) else y
            data = source.bind(setup.engine.signature, like)
            setup.settle(data, options)
            return data
        except BaseException:
            source.close()
            raise
    except GradscopeError as error:
        message = "in the query: " + for_query(error.message)
        if (setup.options["x"] or setup.options["y"]) and not message.options & {*_OWN.values()}:
            message += Message(
                "\nIf its arrays have other names, give them with {--query-x=} and {--query-y=}."
            )
        error.args = (message,)
        raise


def _columns(fields: Fields) -> tuple[str, ...]:
    return tuple(name for field in fields if field for name in field.columns or ())


def _listed(keys: object) -> bool:
    """Whether the columns are given one by one. A pattern states no order."""
    items = keys if isinstance(keys, list | tuple) else [keys]
    return bool(keys) and not any(set(str(item)) & set("*?[") for item in items)


def _with_id(query: object, options: DataOptions, setup: Setup) -> Source:
    """--id serves the query too, if that has such a column or array."""
    if key := setup.options["id"]:
        with suppress(GradscopeError), ExitStack() as stack:
            source = stack.enter_context(closing(open_source(query, replace(options, id=key))))
            source.example(setup.engine.signature.inputs)
            stack.pop_all()
            return source
    return open_source(query, replace(options, id=None))


def for_query(message: str) -> Message:
    """A reader's message, naming the options that apply to the query."""
    return as_message(message).renamed(_OWN)


def _options(setup: Setup, query: object, choice: dict[str, Any]) -> DataOptions:
    """How to read carries over, and so do names that can only mean the query's arrays."""
    training = data_options(setup.options)
    shared = {name: getattr(training, name) for name in ("scale", "encoding", "header")}
    own = data_options(parse(choice | shared))
    named = isinstance(query, str | os.PathLike | dict) or hasattr(query, "columns")
    if not named or own.split:
        return own
    if not own.x and _same(query, setup.given[1]):
        rows = replace(training, slice=own.slice, rows=own.rows, sample=None)
        return replace(rows, y=own.y or training.y, class_weight=None)
    # A file of labels belongs to the training rows, and so may the labels of another --x.
    keys = [key for key in training.y if not os.path.isfile(key.rpartition("=")[2])]
    if own.x and _same(query, setup.given[1]):
        keys = []
    return replace(own, x=own.x or training.x, y=own.y or tuple(keys))


def _same(query: object, data: object) -> bool:
    if isinstance(query, str | os.PathLike) and isinstance(data, str | os.PathLike):
        return os.path.realpath(query) == os.path.realpath(data)
    return query is data
