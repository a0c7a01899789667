"""A pandas DataFrame, whose columns are chosen as those of a CSV file are."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.data.arrays import Field, MemoryArray
from gradscope.data.cells import decimal_mark, kind_of
from gradscope.data.columns import Columns
from gradscope.data.grid import SAMPLE_ROWS, nested
from gradscope.data.options import DataOptions

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def is_frame(data: object) -> "TypeGuard[DataFrame]":
    return hasattr(data, "columns") and hasattr(data, "iloc")


def index_of(frame: "DataFrame", name: str) -> Field | None:
    """Its own index. One that only counts the rows names nothing."""
    index = frame.index
    if index.dtype.kind == "i" and index.name is None and (index == np.arange(len(index))).all():
        return None
    return Field(f"the index of {name}", MemoryArray(index.to_flat_index().to_numpy(object)))


def ordered_categories(dtype: object) -> tuple[str, ...] | None:
    """Those of an ordered Categorical, unless they are numbers, which stay numbers."""
    categories = getattr(dtype, "categories", None) if getattr(dtype, "ordered", False) else None
    if categories is None or categories.dtype.kind in "biuf":
        return None
    return tuple(categories.astype(str))


def texts_of(part: "DataFrame | Series") -> np.ndarray:
    return np.where(part.isna(), "", np.asarray(part.astype(str), object))


def _kind(cells: list[object]) -> str:
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return "list" if nested(cells[0]).ndim else "other"
    return kind_of(map(str, cells))


class Frame(Columns):
    def __init__(
        self,
        frame: "DataFrame",
        options: DataOptions,
        resources: ExitStack,
        name: str = "the DataFrame",
    ) -> None:
        super().__init__(name, options, resources)
        if frame.empty:
            raise GradscopeError(f"{name} is empty: its shape is {frame.shape}.")
        self.frame, self.names = frame, [str(name) for name in frame.columns]
        self.has_header = self.names != [str(number) for number in range(len(self.names))]
        self.sample = np.arange(min(len(frame), SAMPLE_ROWS))
        objects = {
            column: frame.iloc[:, column].dropna().head(SAMPLE_ROWS).tolist()
            for column, dtype in enumerate(frame.dtypes)
            if dtype.kind not in "biuf"
        }
        self.kinds = [
            _kind(objects[column]) if column in objects else "number"
            for column in range(len(self.names))
        ]
        spelled = {
            column: texts
            for column, cells in objects.items()
            if self.kinds[column] == "number"
            and (texts := [c for c in cells if isinstance(c, str)])
        }
        self.quoted = frozenset(spelled)
        self.mark = decimal_mark(cell for texts in spelled.values() for cell in texts)

    def part(self, columns: list[int], rows: np.ndarray) -> "DataFrame":
        return self.frame.iloc[rows[0] : rows[-1] + 1].iloc[rows - rows[0], columns]

    def length(self, needed: int | None) -> int:
        return len(self.frame)

    def cells(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        part = self.part(columns, rows)
        if all(dtype.kind in "biuf" for dtype in part.dtypes):
            return part.to_numpy(float, na_value=np.nan)
        return np.where(part.isna(), "", part.astype(object))

    def texts(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        return texts_of(self.part(columns, rows))

    def own_names(self, length: int) -> Field | None:
        return index_of(self.frame.iloc[:length], self.name)

    def categories(self, column: int) -> tuple[str, ...] | None:
        return ordered_categories(self.frame.dtypes.iloc[column])
