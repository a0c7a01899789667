"""The record of how far an unfinished run has come."""

import json
import platform
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message, Option
from gradscope.store.layout import Key
from gradscope.store.target import Partial, replacing


@dataclass
class Checkpoint:
    header: dict[str, Any]
    state: dict[Key, np.ndarray]
    # Whether the rows were forced to the disk. If not, they last only until the machine restarts.
    synced: bool

    def save(self, partial: Partial, earlier_pass: int = 0) -> None:
        own = {"keys": list(self.state), "synced": self.synced, "boot": _boot()}
        header = np.frombuffer(json.dumps([self.header, own]).encode(), np.uint8)
        with replacing(partial.saved(earlier_pass), self.synced) as file:
            np.savez(file, *self.state.values(), header=header)


def load(partial: Partial, earlier_pass: int = 0) -> Checkpoint | None:
    """The last checkpoint, if there is one that can be trusted."""
    try:
        with partial.saved(earlier_pass).open("rb") as stream, np.load(stream) as file:
            header, own = json.loads(file["header"].tobytes())
            state = {tuple(key): file[f"arr_{i}"] for i, key in enumerate(own["keys"])}
    except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None
    (host, started), (old_host, old_started) = _boot(), own["boot"]
    same_boot = host == old_host and abs(started - old_started) < 2
    return Checkpoint(header, state, own["synced"]) if own["synced"] or same_boot else None


def _boot() -> tuple[str, float]:
    return platform.node(), time.time() - time.monotonic()


def check_identity(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse to join the rows of two different runs."""
    if changes := list(_changes(old, new)):
        raise GradscopeError(
            Message("cannot resume: " + "; ".join("{}" for _ in changes) + ".\n", *changes)
            + "Repeat the interrupted command as it was, "
            + Message("or leave out {--resume} to start afresh.")
        )


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in _differing(old, new):
        was, now = old.get(name), new.get(name)
        if not (name == "options" and isinstance(was, dict) and isinstance(now, dict)):
            yield f"the {name} has changed"
            continue
        for option in _differing(was, now):
            if option == "samples":
                yield Message("{--no-samples} has changed")
            else:
                values = _shown(was.get(option)), _shown(now.get(option))
                yield Message("{} has changed from {} to {}", Option(option), *values)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _shown(value: Any) -> str:
    return "its default" if value is None else json.dumps(value, ensure_ascii=False)
