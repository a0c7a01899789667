"""The options that every command shares."""

import builtins
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

from gradscope.data import DataOptions
from gradscope.errors import GradscopeError, check_count, nearest
from gradscope.models.network import Settings


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def start(self, rows: int, nbytes: int | None, done: int) -> None: ...

    def advance(self, rows: int) -> None: ...


# These say how a run is carried out, and change no number in its result.
_MEANS = {"batch_size", "output", "force", "resume", "workers", "ray", "progress", "trust"}


@dataclass(frozen=True)
class Options:
    code: str | None = None
    trust: bool = False
    include_frozen: bool = False
    x: str | Sequence[str] | None = None
    y: str | Sequence[str] | None = None
    sample_weight: str | None = None
    split: str | None = None
    scale: float | str | None = None
    slice: str | builtins.slice | None = None
    sample: int | None = None
    seed: int = 0
    batch_size: int | None = None
    of: str = "loss"
    loss: Any = None
    from_logits: bool | None = None
    training: bool = False
    output: str | os.PathLike[str] | None = None
    force: bool = False
    resume: bool = False
    workers: int | None = None
    ray: str | None = None
    progress: Progress | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise GradscopeError(
                    f"there is no option '{name}'.\nNearest names: {nearest(name, known)}."
                )
        options = cls(**{name: value for name, value in given.items() if value is not None})
        check_count("batch-size", options.batch_size)
        check_count("workers", options.workers)
        if options.resume and options.output is None:
            raise GradscopeError("resume needs a file to carry on with. Give output= as well.")
        return options

    @property
    def data(self) -> DataOptions:
        return DataOptions(
            _keys("x", self.x),
            _keys("y", self.y),
            self.sample_weight,
            self.split,
            self.scale,
            self.slice,
            self.sample,
            self.seed,
        )

    @property
    def settings(self) -> Settings:
        return Settings(self.of, self.loss, self.from_logits, self.training, self.seed)

    def meaning(self) -> dict[str, Any]:
        """The options that decide the numbers."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _MEANS}


def as_json(value: Any) -> Any:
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
        return {"class": type(value).__name__, **as_json(value.get_config())}
    return getattr(value, "__qualname__", type(value).__name__)


def _keys(option: str, value: Any) -> tuple[str, ...]:
    keys = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(key, str | os.PathLike) for key in keys):
        raise GradscopeError(
            f"{option}= names an array or a column in a file.\nPass live arrays as data=(x, y)."
        )
    return tuple(map(os.fspath, keys))
