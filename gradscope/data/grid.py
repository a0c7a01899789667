"""The cells of any table, read as numbers or as text."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data.arrays import Array, Field, as_text
from gradscope.data.cells import number
from gradscope.data.textfile import not_unicode

CELLS_AT_ONCE = 1_000_000
SAMPLE_ROWS = 200


class Grid(ABC):
    """What a format of table defines, and the conversions that all of them share."""

    name: str
    names: list[str]
    kinds: list[str]  # "number", "text", "empty", "list" (of numbers) or "other"
    sample: np.ndarray  # the numbers of the first rows, which are quick to read
    has_header = True
    quoted: frozenset[int] = frozenset()  # columns of numbers that the source holds as text
    mark: str | None = None  # the decimal mark, where a cell shows it
    points = True  # without such a cell, 1.234 is a fraction
    guessed_encoding = False

    @abstractmethod
    def length(self, needed: int | None) -> int:
        """The number of rows. Counting may stop some way past those that are needed."""

    @abstractmethod
    def cells(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        """As the source holds them: numbers, or objects with "" for a missing one."""

    @abstractmethod
    def texts(self, columns: list[int], rows: np.ndarray) -> np.ndarray:
        """The cells as strings."""

    def own_names(self, length: int) -> Field | None:
        """Of the rows, where the table has them beside its columns."""
        return None

    def categories(self, column: int) -> tuple[str, ...] | None:
        """A column's texts in the order that the source gives them, if it gives one."""
        return None

    def row_label(self, row: int) -> str:
        return f"row {row} of {self.name}"

    def label(self, columns: list[int]) -> str:
        shown = listing((repr(self.names[column]) for column in columns), most=4)
        return f"column{'s' if len(columns) > 1 else ''} {shown} of {self.name}"

    def cell_shape(self, column: int) -> tuple[int, ...]:
        if self.kinds[column] != "list":
            return ()
        return nested(self.cells([column], self.sample[:1])[0, 0]).shape

    def width(self, columns: list[int]) -> int:
        """How many values the columns hold in a row."""
        return sum(math.prod(self.cell_shape(column)) for column in columns)

    def numbers(self, columns: list[int], rows: np.ndarray, strict: bool = True) -> np.ndarray:
        """Without `strict`, a cell that is no number is NaN."""
        if any(self.kinds[column] == "list" for column in columns):
            return np.hstack([self._flattened(column, rows) for column in columns])
        cells = self.cells(columns, rows)
        if cells.dtype != object:
            return cells
        plain = self.mark == "." or (self.points and self.mark is None)
        with suppress(TypeError, ValueError):
            if plain and "_" not in "".join(cells.ravel().tolist()):  # Python reads 1_0 as 10
                return cells.astype(float)

        @cache
        def value(cell: str) -> float:
            with suppress(ValueError):
                if plain and "_" not in cell:
                    return float(cell)
            return number(cell, self.mark, self.points)

        values = np.full(cells.shape, np.nan)
        for (row, column), cell in np.ndenumerate(cells):
            try:
                values[row, column] = value(cell) if isinstance(cell, str) else _float(cell)
            except ValueError as error:
                if strict:
                    raise GradscopeError(
                        f"{self.row_label(rows[row])} holds {str(cell)[:40]!r} in column "
                        f"{self.names[columns[column]]!r}, which {error}.\n"
                        + Message("Fix the cell, or choose other columns with {--x=} and {--y=}.")
                    ) from error
        return values

    def _flattened(self, column: int, rows: np.ndarray) -> np.ndarray:
        if self.kinds[column] != "list":
            return self.numbers([column], rows)
        lists, shape = [*map(nested, self.cells([column], rows)[:, 0])], self.cell_shape(column)
        for row, values in zip(rows, lists, strict=True):
            if values.shape != shape or not values.ndim:
                raise GradscopeError(
                    f"{self.row_label(row)} holds no list of numbers of shape {shape} in column "
                    f"{self.names[column]!r}, as row 0 does. Fill it or pad it as in training."
                )
        return np.stack(lists).reshape(len(rows), -1)


def _float(cell: object) -> float:
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("is not a number") from None


def nested(cell: object) -> np.ndarray:
    """A list of numbers, or of such lists, as an array. Anything else is one NaN."""
    try:
        if isinstance(cell, np.ndarray) and cell.dtype == object:  # as Arrow gives lists of lists
            return np.array([nested(part) for part in cell])
        return np.asarray(cell, float)
    except (TypeError, ValueError):
        return np.array(np.nan)


class Cells(Array):
    """Some columns of a table, converted as their rows are asked for."""

    def __init__(self, grid: Grid, columns: list[int], shape: tuple[int, ...], dtype: str) -> None:
        self.grid, self.columns, self.shape, self.dtype = grid, columns, shape, np.dtype(dtype)

    def take(self, rows: np.ndarray) -> np.ndarray:
        step = max(32, CELLS_AT_ONCE // max(len(self.columns), 8))
        read = self.grid.texts if self.dtype == object else self.grid.numbers
        parts = [read(self.columns, rows[n : n + step]) for n in range(0, len(rows), step)]
        with np.errstate(over="ignore"):  # reported as non-finite
            return np.concatenate(parts).astype(self.dtype).reshape(len(rows), *self.shape[1:])

    def distinct(self) -> set[str]:
        """Its texts, but for the empty one."""
        blocks = self.blocks(range(self.shape[0]))
        return {text for _, texts in blocks for text in texts.ravel().tolist()} - {""}


class ModelText(Cells):
    """Text that goes into the model, where each character counts."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        texts = super().take(rows)
        for place, text in np.ndenumerate(texts) if self.grid.guessed_encoding else ():
            if not text.isascii():
                raise not_unicode(
                    self.grid.name, f"row {rows[place[0]]} would give the model {text[:40]!r}"
                )
        return texts


class Coded(Array):
    """Texts as their places in a list."""

    def __init__(self, texts: Array, names: tuple[str, ...], label: str) -> None:
        self.texts, self.label, self.shape, self.dtype = texts, label, texts.shape, np.dtype("i4")
        numbers = {as_text(name): number for number, name in enumerate(names)}
        self._number = cache(lambda text: numbers.get(as_text(text), -1))

    def take(self, rows: np.ndarray) -> np.ndarray:
        texts = self.texts.take(rows)
        numbers = np.array([*map(self._number, texts.ravel().tolist())], "i4").reshape(texts.shape)
        if len(blank := np.nonzero(numbers < 0)[0]):
            raise GradscopeError(
                f"row {rows[blank[0]]} of {self.label} has no label. Fill it, or drop the row."
            )
        return numbers
