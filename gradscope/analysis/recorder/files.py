"""A failure's three files, under a name that no earlier one has."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradscope.data import Batch, Signature
from gradscope.data.arrays import as_text
from gradscope.store.target import replacing, writing

MODEL, BATCH = ".keras", ".npz"


def claim(output: Path) -> Path:
    """The first free name. Its batch's file is created, so that no other run takes it too."""
    for number in itertools.count(1):
        path = output.with_stem(f"{output.stem}-{number}") if number > 1 else output
        if not any(map(os.path.lexists, (path, path.with_suffix(MODEL)))):
            with writing(path), suppress(FileExistsError):
                path.with_suffix(BATCH).touch(exist_ok=False)
                break
    return path


def save_batch(path: Path, signature: Signature, batch: Batch) -> None:
    arrays = {}
    outputs = [port.name for port in signature.outputs]
    for role, names, values in (
        ("x", [port.name for port in signature.inputs], batch.x),
        ("y", outputs, batch.y),
        ("sample_weight", outputs, batch.sample_weight),
    ):
        for name, array in zip(names, values, strict=True):
            if array is not None:
                plain = np.vectorize(as_text)(array) if array.dtype == object else array
                arrays[f"{role}_{name}" if names[1:] else role] = plain
    with writing(path), replacing(path, sync=False) as file:
        np.savez(file, **arrays)
