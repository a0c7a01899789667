"""Handing each part of gradscope its own share of the options."""

import hashlib
import os
from collections.abc import Collection, Mapping

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message, Option
from gradscope.base.options import DEFAULTS, IN_ONE_GO, Of, Options
from gradscope.data import DataOptions
from gradscope.data.lists import class_names, read_list
from gradscope.engine.trace.objectives import Objective
from gradscope.models.network import Settings

# These say how a run is carried out, and change no number in its result.
_MEANS = {"batch_size", "output", "force", "resume", "workers", "ray", "progress", "trust"}
# Why a command may have no use for an option.
_IGNORED = {
    **dict.fromkeys(IN_ONE_GO, "this runs in one process and one go"),
    "vocabulary": "no words are shown",
    "include_frozen": "no weight is differentiated",
}


def data_options(options: Options) -> DataOptions:
    x, y = _keys("x", options["x"]), _keys("y", options["y"])
    others = {name: value for name, value in options.items() if name in vars(DataOptions())}
    derived = {"x": x, "y": y, "stated_slice": options["slice"]}
    return DataOptions(**others | derived)  # type: ignore[arg-type]


def settings(options: Options) -> Settings:
    given = {name: value for name, value in options.items() if name in vars(Settings())}
    of, encoding = Of(options["of"]), options["encoding"]
    if of.kind == "class":
        given["names"] = class_names(options["classes"], encoding) or ()
        vocabulary = options["vocabulary"]
        given["words"] = () if vocabulary is None else read_list(vocabulary, encoding)
    return Settings(**given | {"of": of})  # type: ignore[arg-type]


def meaning(options: Options) -> dict[str, object]:
    """The options that decide the numbers."""
    return {name: value for name, value in options.items() if name not in _MEANS}


def unused(
    options: Options,
    objective: Objective,
    ignores: Collection[str] = (),
    live_model: bool = False,
    has_data: bool = True,
) -> list[str]:
    """A warning for each option that was given, and that this run cannot use."""
    of = Of(options["of"])
    chosen = Message("{--of {}}", of)
    has_lists = options["classes"] is not None or options["vocabulary"] is not None
    cases = [
        (live_model, "code trust", "the model is a live one"),
        (
            not has_data,
            "x y id sample_weight split scale header slice rows sample",
            "there is no data",
        ),
        (not (has_data or has_lists), "encoding", "no text is read"),
        (options["output"] is None, "force", "no file is written"),
        (not of.is_loss, "sample_weight class_weight", chosen + " has no sample weights"),
    ]
    ignores = [name for name in ignores if name != "vocabulary" or not objective.words]
    reasons: dict[str, str] = {name: _IGNORED[name] for name in ignores} | objective.ignores
    reasons |= {name: why for applies, names, why in cases if applies for name in names.split()}
    return [
        Message("{} has no effect, because {}.", Option(name), reasons[name])
        for name, value in options.items()
        if name in reasons and value is not DEFAULTS[name]
    ]


def as_json(value: object) -> object:
    """An option as a file can hold it, and the same from one process to the next."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, slice):
        return ":".join("" if n is None else str(n) for n in (value.start, value.stop, value.step))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return (
            array.item()
            if not array.ndim
            else f"array {hashlib.sha256(array.tobytes()).hexdigest()}"
        )
    if hasattr(value, "get_config"):
        return as_json({"class": type(value).__name__, **value.get_config()})
    return getattr(value, "__qualname__", type(value).__name__)


def _keys(option: str, value: object) -> tuple[str, ...]:
    keys = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(key, str | os.PathLike) for key in keys):
        raise GradscopeError(
            f"{option}= names an array or a column in a file.\nPass live arrays as data=(x, y)."
        )
    return tuple(map(str, keys))
