"""A pandas DataFrame, whose columns are chosen as those of a CSV file are."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from gradscope.data.arrays import Array, MemoryArray
from gradscope.data.columns import Columns
from gradscope.data.options import DataOptions
from gradscope.errors import GradscopeError


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


class Frame(Columns):
    def __init__(self, frame: Any, options: DataOptions, resources: ExitStack) -> None:
        super().__init__("the DataFrame", options, resources)
        self.frame, self.names = frame, [str(name) for name in frame.columns]
        # A categorical column is of the kind of its categories.
        dtypes = [getattr(dtype, "categories", np.empty(0, object)).dtype for dtype in frame.dtypes]
        self.kinds = [
            "number" if own.kind in "biuf" or inner.kind in "biuf" else "text"
            for own, inner in zip(frame.dtypes, dtypes, strict=True)
        ]

    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str) -> Array:
        part = self.frame.iloc[:, columns]
        if dtype == "object":
            values = np.where(part.isna(), "", part.astype(str).to_numpy(object))
        else:
            try:
                values = part.to_numpy(dtype, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise GradscopeError(f"{self._label(columns)} must be numbers: {error}.") from error
        return MemoryArray(values.reshape(len(part), *shape))
