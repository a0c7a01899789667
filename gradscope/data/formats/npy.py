"""A .npy file: one array of inputs, with labels and weights in files beside it."""

from contextlib import ExitStack
from pathlib import Path

from gradscope.data.contents import Contents
from gradscope.data.npyfile import MAGIC, open_npy
from gradscope.data.options import DataOptions


def claims(path: Path, head: bytes | None) -> bool:
    return head is not None and MAGIC.startswith(head[: len(MAGIC)])


def holds_data(path: Path) -> bool:
    with ExitStack() as resources:
        return bool(open_npy(path, resources).shape)


def read(path: Path, options: DataOptions, resources: ExitStack) -> Contents:
    contents = Contents(str(path), options, resources)
    contents.arrays["x"] = open_npy(path, resources)
    return contents
