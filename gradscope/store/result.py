"""A finished result, the same in memory and on disk."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradscope.base.errors import GradscopeError, nearest
from gradscope.base.options import named_files
from gradscope.base.public import keyword_errors
from gradscope.store.layout import SAMPLES, About, Key, to_path
from gradscope.store.lazy import expand

# Where plain names are looked up: the first choice that the result has. Any other command's
# main group has the command's name.
_MAIN_GROUPS: dict[str, list[tuple[str, ...]]] = {
    "per-example": [("per_example", "compact"), ("norms",)],
    "track": [("history/norm",)],
    "history": [("history/norm",)],
    "doctor": [("norms",)],
    "compare": [("cosine",)],
    "rank": [("scores",)],
}


class UnknownName(GradscopeError, KeyError):
    __str__ = GradscopeError.__str__  # KeyError would print the message in quotes


class Stored(Mapping[str, Any]):
    """The tensors, attributes and remarks of one run. `api.result.Result` adds the views."""

    def __init__(
        self,
        arrays: dict[Key, Any],
        about: About,
        path: Path | None = None,
        close: Callable[[], None] = lambda: None,
    ):
        self.path = path
        self.attrs = about.attrs
        self.warnings = about.warnings
        self.notes = about.notes
        self.records = about.records
        self.missing = {key[-1]: entry["reason"] for key, entry in about.missing.items()}
        self._about, self._close, self._stored = about, close, arrays
        self._arrays, entries = _gather(arrays, about)
        self.tensors: list[dict[str, Any]] = list(entries.values())
        self._main = {key[-1]: key for key in _main_keys(entries, about.attrs.get("command", ""))}
        self._main_entries = [entries[key] for key in self._main.values()]

        paths = {spell(key): key for spell in (to_path, "/".join) for key in self._arrays}
        dense = {f"per_example/{key[1]}": key for key in entries if key[0] == "compact"}
        self._exact = dense | paths | self._main
        self._dotted = {name.replace("/", "."): key for name, key in self._exact.items()}

    def __getitem__(self, name: str) -> Any:
        key = self._find(name)
        if key is None:
            with keyword_errors():
                raise self._unknown(str(name))
        array = self._arrays[key]
        return array if self.path else np.asarray(array)

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._main)

    def __len__(self) -> int:
        return len(self._main)

    # Mapping would compare whole tensors.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file. Arrays already read stay usable."""
        self._close()

    def _find(self, name: object) -> Key | None:
        if not isinstance(name, str):
            return None
        return self._exact.get(name) or self._dotted.get(name.replace("/", "."))

    def _unknown(self, name: str) -> UnknownName:
        for key, entry in self._about.missing.items():
            if name.replace("/", ".") in (n.replace("/", ".") for n in (key[-1], "/".join(key))):
                return UnknownName(f"'{key[-1]}' has no gradient: " + entry["reason"])
        others = [path for path, key in self._exact.items() if key not in self._main.values()]
        names = list(self._exact) if "/" in name else [*self._main, *others]
        hint = f"Nearest names: {nearest(name, names)}." if names else "It holds no tensors."
        return UnknownName(f"{self.path or 'the result'} has no tensor '{name}'.\n{hint}")


def main_tensors(result: Stored) -> list[dict[str, Any]]:
    """The entries of `result.tensors` that iteration names, in that order."""
    return result._main_entries


def sources(attrs: Mapping[str, object]) -> list[Path]:
    """What may be the files that a result was made from."""
    given = [Path(str(attrs[name])).expanduser() for name in ("model", "data") if name in attrs]
    options = attrs.get("options")
    return given + named_files(options if isinstance(options, Mapping) else {})


def holds_samples(result: Stored) -> bool:
    return any(key[0] in SAMPLES for key in result._stored)


def edited(result: Stored, edit: Callable[[About], About], samples: bool) -> Stored:
    """The same tensors with other remarks, and perhaps without the rows of the data."""
    arrays = {key: a for key, a in result._stored.items() if samples or key[0] not in SAMPLES}
    return Stored(arrays, edit(result._about), result.path)


def unexpanded(result: Stored, path: str) -> Any:
    """A tensor to be read by rows: a compact one in memory is not made dense as a whole."""
    return result._arrays[result._exact[path]]


def missing_tensors(result: Stored) -> list[dict[str, Any]]:
    """The name, reason, source_shape and other attributes of each tensor with no gradient."""
    by_name = {key[-1]: entry for key, entry in result._about.missing.items()}
    return [{"name": name, **entry} for name, entry in by_name.items()]


def _gather(
    stored: dict[Key, Any], about: About
) -> tuple[dict[Key, Any], dict[Key, dict[str, Any]]]:
    """Every array by key, and an entry for each tensor. A compact weight's parts count as one."""
    tensors: dict[Key, dict[str, Any]] = {}
    for key, array in stored.items():
        compact = key[0] == "compact" and len(key) == 3
        tensors.setdefault(key[:2] if compact else key, {})[key[-1]] = array

    arrays, entries = dict(stored), {}
    for key, parts in tensors.items():
        described = about.described.get(key, {})
        if key not in stored:
            arrays[key] = expand(parts, described["source_shape"])
        array = arrays[key]
        entry = {
            "name": key[-1],
            "group": "/".join(key[:-1]),
            "path": to_path(key),
            "shape": list(array.shape),
            "dtype": "str" if array.dtype == object else array.dtype.name,
            "bytes": sum(part.size * part.dtype.itemsize for part in parts.values()),
        }
        entries[key] = entry | {name: v for name, v in described.items() if name not in entry}
    return arrays, entries


def _main_keys(entries: dict[Key, dict[str, Any]], command: str) -> list[Key]:
    for groups in _MAIN_GROUPS.get(command, [(command,)]):
        keys = [key for key, entry in entries.items() if entry["group"] in groups]
        if keys:
            # Compact and full weights lie in two groups, which weight_index interleaves again.
            return sorted(keys, key=lambda key: entries[key].get("weight_index", 0))
    return []
