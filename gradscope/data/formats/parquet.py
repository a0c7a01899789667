"""A Parquet file, or a folder of parts, read one group of rows at a time."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gradscope.base.errors import GradscopeError, listing, missing_extra
from gradscope.data import keys
from gradscope.data.arrays import Field
from gradscope.data.frames import Frame, ordered_categories
from gradscope.data.grid import SAMPLE_ROWS, Cells
from gradscope.data.npyfile import damaged
from gradscope.data.options import DataOptions

if TYPE_CHECKING:
    from pandas import DataFrame

_NOTES = (".md", ".txt", ".json")  # what may lie beside the parts


def _files(folder: Path) -> Iterator[Path]:
    """All but those that Spark and Hive hide, such as _SUCCESS and checksums."""
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] not in "._"]
        yield from (
            Path(root, name)
            for name in names
            if name[0] not in "._" and not name.lower().endswith(_NOTES)
        )


def _parts(folder: Path) -> list[str]:
    if (folder / "_delta_log").exists():
        raise GradscopeError(
            f"{folder} is a Delta table, whose parts may hold deleted rows. Export it as Parquet."
        )
    parts = sorted(map(str, _files(folder)))
    words = {
        w for part in parts for w in re.split(r"[\W_]+", os.path.relpath(part, folder).lower())
    }
    splits = [group[0] for group in keys.SPLITS if words & set(group)]
    if len(splits) > 1:
        raise GradscopeError(
            f"{folder} holds parts of several splits: {listing(splits)}.\n"
            "Give one file, or a folder with the parts of one split."
        )
    return parts


class Parquet(Frame):
    """Its `frame` holds the first rows only."""

    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        try:
            import pyarrow as arrow
            from pyarrow import dataset
        except ModuleNotFoundError as error:
            raise missing_extra("reading Parquet", "pyarrow", "parquet") from error
        except ImportError as error:
            raise GradscopeError(f"Parquet needs pyarrow, which fails here: {error}.") from error
        self.name, self._faults = str(path), (arrow.ArrowException, OSError)
        self._lock = threading.Lock()
        # Each choice of columns keeps the group that it read last.
        self._reader = cache(lambda *columns: lru_cache(1)(partial(self._read_group, columns)))
        parts = _parts(path) if path.is_dir() else []
        with self._reading():
            whole = dataset.dataset(
                [os.path.abspath(part) for part in parts or [self.name]],
                partitioning="hive" if parts else None,
                partition_base_dir=os.path.abspath(path),
            )
            files = list(whole.get_fragments())
            schemas = [file.physical_schema for file in files]
            self._schema = arrow.unify_schemas(
                [whole.schema, *schemas], promote_options="permissive"
            )
            self._groups = [group for file in files for group in file.split_by_row_group()]
            self._firsts = np.cumsum([0, *(group.row_groups[0].num_rows for group in self._groups)])
            head = whole.replace_schema(self._schema).head(SAMPLE_ROWS, use_threads=False)
        # pandas keeps an index as columns.
        stored = (self._schema.pandas_metadata or {}).get("index_columns", ())
        index = [n for n in head.column_names if n in stored or n.startswith("__index_level_")]
        for file, schema in zip(files, schemas, strict=True):
            if other := (set(schema.names) ^ set(schemas[0].names)) - set(index):
                raise GradscopeError(
                    f"{path} is not one table: only one of {Path(files[0].path).name} and "
                    f"{Path(file.path).name} has {listing(map(repr, sorted(other)))}.\n"
                    "Give one file."
                )
        frame = head.drop_columns(index).to_pandas(ignore_metadata=True)
        super().__init__(frame, options, resources, str(path))
        self._stored = [*self.names, *index]
        self._has_index = len(index) == 1 and all(index[0] in schema.names for schema in schemas)
        self.files += map(Path, parts)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except self._faults as error:
            raise damaged(self.name, error) from error

    def _read_group(self, columns: tuple[int, ...], number: int) -> "DataFrame":
        names = [self._stored[column] for column in columns]
        with self._reading():
            table = self._groups[number].to_table(self._schema, list(dict.fromkeys(names)))
            frame: DataFrame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        return frame[names]

    def part(self, columns: list[int], rows: np.ndarray) -> "DataFrame":
        import pandas as pd

        groups = np.searchsorted(self._firsts, rows, "right") - 1
        return pd.concat(
            self._reader(*columns)(number).take(rows[groups == number] - self._firsts[number])
            for number in np.unique(groups).tolist()
        )

    def length(self, needed: int | None) -> int:
        return int(self._firsts[-1])

    def own_names(self, length: int) -> Field | None:
        names = Cells(self, [len(self.names)], (length,), "object")
        return Field(f"the index of {self.name}", names) if self._has_index else None

    def categories(self, column: int) -> tuple[str, ...] | None:
        """Each group has a dictionary of its own, and they state an order only if they agree."""
        if not super().categories(column):
            return None
        filled = np.flatnonzero(np.diff(self._firsts)).tolist()
        orders = {ordered_categories(self._reader(column)(n).dtypes.iloc[0]) for n in filled}
        return orders.pop() if len(orders) == 1 else None


def _is_part(path: Path) -> bool:
    if path.suffix.lower() in (".parquet", ".pq"):
        return True
    if not path.is_file():  # reading a pipe would hang
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return any(_files(path)) and all(map(_is_part, _files(path)))
    return head.startswith(b"PAR1") and b"\0" in head


def holds_data(path: Path) -> bool:
    return True


read = Parquet
