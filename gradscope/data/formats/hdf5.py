"""An HDF5 file. A dataset's key is its path, so test/x is x of the split "test"."""

import math
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.hdf5 import read_hdf5
from gradscope.data import limits
from gradscope.data.arrays import SpanArray
from gradscope.data.contents import Contents
from gradscope.data.npyfile import damaged
from gradscope.data.options import DataOptions

MAGIC = b"\x89HDF\r\n\x1a\n"
# h5py reports damage under all of these.
FAULTS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class Dataset(SpanArray):
    def __init__(self, dataset: h5py.Dataset, name: str) -> None:
        self.dataset, self.name = dataset, name
        self.shape, self.dtype = dataset.shape or (), dataset.dtype
        self.problem = self._problem()  # raised on reading: the file may hold it unused

    def _problem(self) -> str | None:
        dataset = self.dataset
        if dataset.external or dataset.is_virtual:
            return "keeps its values in other files. Copy them into one plain dataset."
        if self.dtype.names or (self.dtype.hasobject and not h5py.check_string_dtype(self.dtype)):
            return "holds records or rows of unequal length. Save plain, padded arrays."
        if math.prod(dataset.chunks or ()) * self.dtype.itemsize > limits.ROW_BYTES:
            return "has chunks over the limit of 256 MiB. Save it with smaller chunks."
        if not dataset.id.get_storage_size():
            return "was created but never written. Save it again."
        return None

    def span(self, start: int, stop: int) -> np.ndarray:
        if self.problem:
            raise GradscopeError(f"{self.name} {self.problem}")
        try:
            return self.dataset[start:stop]
        except FAULTS as error:
            raise damaged(self.name, error) from error


def claims(path: Path, head: bytes | None) -> bool:
    # The signature follows a user block, if there is one.
    return head is not None and any(head.startswith(MAGIC, at) for at in (0, 512, 1024, 2048, 4096))


def _other_kind(file: h5py.File) -> str | None:
    if str(file.attrs.get("format")) == "gradscope":
        return "a gradscope result, not data. Look at it with: gradscope show"
    if "model_config" in file.attrs or "model_weights" in file:
        return "a Keras model, not data. The order is MODEL DATA."
    if "layer_names" in file.attrs or isinstance(file.get("vars"), h5py.Group):
        return "a file of Keras weights, not data. The order is MODEL DATA."
    return None


def holds_data(path: Path) -> bool:
    with read_hdf5(path) as file:
        return len(file) > 0 and _other_kind(file) is None


def read(path: Path, options: DataOptions, resources: ExitStack) -> Contents:
    contents, seen = Contents(str(path), options, resources), 0

    def visit(key: str, item: object) -> bool | None:
        nonlocal seen
        seen += 1
        if isinstance(item, h5py.Dataset):
            contents.arrays[str(key)] = Dataset(item, f"'{key}' in {path}")
        return seen > limits.MEMBERS or None

    try:
        file = resources.enter_context(read_hdf5(path, 32 * limits.MIB))
        if kind := _other_kind(file):
            raise GradscopeError(f"{path} is {kind}")
        file.visititems(visit)
    except FAULTS as error:
        raise damaged(str(path), error) from error
    if seen > limits.MEMBERS:
        raise GradscopeError(
            f"{path} has more groups and datasets than the limit of {limits.MEMBERS:,}.\n"
            "Stack the examples into one dataset for each input."
        )
    if not contents.arrays:
        raise GradscopeError(f"{path} is an HDF5 file with no datasets.")
    return contents
