"""A pandas DataFrame, whose columns are chosen as those of a CSV file are."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from gradscope.data.arrays import Array, Field, MemoryArray
from gradscope.data.columns import Columns
from gradscope.data.log import Log
from gradscope.data.options import DataOptions
from gradscope.errors import GradscopeError

if TYPE_CHECKING:
    from pandas import DataFrame


def is_frame(data: object) -> "TypeGuard[DataFrame]":
    return hasattr(data, "columns") and hasattr(data, "iloc")


def index_of(frame: "DataFrame", name: str) -> Field | None:
    """Its own index. One that only counts the rows names nothing."""
    index = frame.index
    if index.dtype.kind == "i" and index.name is None and (index == np.arange(len(index))).all():
        return None
    return Field(f"the index of {name}", MemoryArray(index.to_flat_index().to_numpy(object)))


class Frame(Columns):
    def __init__(
        self,
        frame: "DataFrame",
        options: DataOptions,
        resources: ExitStack,
        name: str = "the DataFrame",
    ) -> None:
        super().__init__(name, options, resources)
        self.frame, self.names = frame, [str(name) for name in frame.columns]
        self.has_header = self.names != [str(number) for number in range(len(self.names))]
        # A categorical column is of the kind of its categories.
        dtypes = [getattr(dtype, "categories", np.empty(0, object)).dtype for dtype in frame.dtypes]
        self.kinds = [
            "number" if own.kind in "biuf" or inner.kind in "biuf" else "text"
            for own, inner in zip(frame.dtypes, dtypes, strict=True)
        ]

    def own_names(self) -> Field | None:
        return index_of(self.frame, self.name)

    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str, log: Log) -> Array:
        return MemoryArray(self.values(self.frame.iloc[:, columns], columns, shape, dtype))

    def values(
        self, part: "DataFrame", columns: list[int], shape: tuple[int, ...], dtype: str
    ) -> np.ndarray:
        if dtype == "object":
            values = np.where(part.isna(), "", part.astype(str).to_numpy(object))
        else:
            try:
                values = part.to_numpy(dtype, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise GradscopeError(f"{self._label(columns)} must be numbers: {error}.") from error
        return values.reshape(len(part), *shape)
