"""A Parquet file, read one group of rows at a time."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np

from gradscope.data.arrays import Array, Field
from gradscope.data.frames import Frame
from gradscope.data.log import Log
from gradscope.data.npyfile import damaged
from gradscope.data.options import DataOptions
from gradscope.errors import GradscopeError, missing_extra


class Groups(Array):
    def __init__(
        self,
        group: Callable[[int], np.ndarray],
        sizes: list[int],
        shape: tuple[int, ...],
        dtype: str,
    ) -> None:
        self._group, self._firsts = lru_cache(1)(group), np.cumsum([0, *sizes])
        self.shape, self.dtype = (sum(sizes), *shape), np.dtype(dtype)

    def take(self, rows: np.ndarray) -> np.ndarray:
        groups = np.searchsorted(self._firsts, rows, "right") - 1
        chosen = np.unique(groups).tolist()
        return np.concatenate([self._group(n)[rows[groups == n] - self._firsts[n]] for n in chosen])


class Parquet(Frame):
    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        try:
            from pyarrow import ArrowException, parquet
        except ModuleNotFoundError as error:
            raise missing_extra("reading Parquet", "pyarrow", "parquet") from error
        except ImportError as error:
            raise GradscopeError(f"Parquet needs pyarrow, which fails here: {error}.") from error
        self._faults, self._lock = (ArrowException, OSError), threading.Lock()
        try:
            self._file = parquet.ParquetFile(resources.enter_context(path.open("rb")))
        except self._faults as error:
            raise damaged(str(path), error) from error
        empty = self._file.schema_arrow.empty_table().to_pandas()
        super().__init__(empty, options, resources, str(path))
        # pandas keeps an index as columns, which the frame above does not have.
        self._index = [name for name in self._file.schema_arrow.names if name not in self.names]

    def own_names(self) -> Field | None:
        if len(self._index) != 1:
            return None
        return Field(f"the index of {self.name}", self._groups(self._index, [], (), "object"))

    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str, log: Log) -> Array:
        return self._groups([self.names[column] for column in columns], columns, shape, dtype)

    def _groups(
        self, names: list[str], columns: list[int], shape: tuple[int, ...], dtype: str
    ) -> Array:
        metadata = self._file.metadata

        def group(number: int) -> np.ndarray:
            try:
                with self._lock:
                    table = self._file.read_row_group(number, names)
            except self._faults as error:
                raise damaged(self.name, error) from error
            return self.values(table.to_pandas(ignore_metadata=True)[names], columns, shape, dtype)

        sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        return Groups(group, sizes, shape, dtype)


def claims(path: Path, head: bytes | None) -> bool:
    return head is not None and head.startswith(b"PAR1") and b"\0" in head


def holds_data(path: Path) -> bool:
    return True


def read(path: Path, options: DataOptions, resources: ExitStack) -> Parquet:
    return Parquet(path, options, resources)
