"""What a page that will be passed on leaves out: folders, and on request the rows of the data."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from gradscope.store.layout import HOLDS_SAMPLES, About
from gradscope.store.result import Stored, edited, sources

Value = TypeVar("Value")


def shareable(result: Stored, samples: bool) -> Stored:
    # A note may spell a folder as the user did, or as Python does.
    given = [result.attrs.get(name) for name in ("model", "data")]
    folders = {os.path.dirname(path.rstrip("/")) for path in given if isinstance(path, str)}
    folders |= {str(path.parent) for path in sources(result.attrs) if "," not in path.name}
    folders |= {os.path.expanduser(folder) for folder in folders}
    folders |= {f"~/{Path(f).relative_to(Path.home())}" for f in folders if _in_home(f)}
    spelled = sorted(map(re.escape, folders - {"", ".", "/"}), key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w./-])(\./)?({'|'.join(spelled) or '(?!)'})[/\\]+")

    def cut(value: Value) -> Value:
        found: object = value
        if isinstance(value, str):
            found = pattern.sub("", value)
        elif isinstance(value, list):
            found = [cut(item) for item in value]
        elif isinstance(value, dict):
            found = {key: item if key in _NAMES else cut(item) for key, item in value.items()}
        return cast(Value, found)

    def edit(about: About) -> About:
        notes = [note for note in about.notes if note != HOLDS_SAMPLES]  # the page says its own
        return replace(
            about,
            attrs=cut(about.attrs),
            notes=cut(notes),
            warnings=cut(about.warnings),
            records=cut(about.records),
        )

    return edited(result, edit, samples)


def _in_home(folder: str) -> bool:
    return Path.home() in Path(folder).parents


# A row's name may be a path within the data, and is kept whole.
_NAMES = ("name", "example_names", "label", "prediction")
