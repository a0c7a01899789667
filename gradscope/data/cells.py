"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "?", "-"})
TRUTH = {"true": 1.0, "false": 0.0}
# Digits grouped in threes, for each decimal mark.
GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, '’\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. '’\xa0\u202f]\d{3})+(,\d*)?"),
}
_SYMBOL = r"[$¢-¥\u20a0-\u20c0＄￥]"
_AMOUNT = re.compile(
    rf"([+-]?)[A-Z]{{0,2}}{_SYMBOL}\s*([+-]?[\d.].*)|([+-]?[\d.,](?:.*\d)?)\s*(?:{_SYMBOL}|[%％])"
)
_DEBT = re.compile(rf"\({_SYMBOL}.*\)|{_SYMBOL}\s*\(.*\)")  # as a spreadsheet shows it


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING


def _reading(cell: str, mark: str) -> float | None:
    if GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d+\-{mark}]", "", cell)
    if "_" in cell or (mark == "," and "." in cell):
        return None
    try:
        return float(cell.replace(mark, "."))
    except ValueError:
        return TRUTH.get(cell.casefold())


def readings(cell: str, marks: str = ".,") -> dict[str, float]:
    """What a cell is worth under each decimal mark that makes it a number."""
    cell = cell.strip().replace("−", "-")
    if _DEBT.fullmatch(cell):
        cell = "-" + cell[:-1].replace("(", "", 1)
    if amount := _AMOUNT.fullmatch(cell):
        # Where these stand first, a comma groups the thousands.
        if cell.lstrip("+-")[0] in "$£¥" and GROUPED["."].fullmatch(amount[2]):
            marks = marks.replace(",", "") if "," in cell else marks
        cell = "".join(filter(None, amount.groups()))
    return {mark: value for mark in marks if (value := _reading(cell, mark)) is not None}


def is_number(cell: str) -> bool:
    return bool(readings(cell, ".") or readings(cell, ","))


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def is_fraction(cell: str) -> bool:
    return ("." in cell or "," in cell) and is_number(cell)


def kind_of(cells: Iterable[str]) -> str:
    """A column's kind: "number", "text" or "empty"."""
    present = [cell for cell in cells if not is_missing(cell)]
    if not present:
        return "empty"
    return "number" if 2 * sum(map(is_number, present)) >= len(present) else "text"


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark shown by the first cell that can be read in only one way."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(found := readings(cell)) == 1:
            return next(iter(found))
    return None


def number(cell: str, mark: str | None, points: bool) -> float:
    """A cell's value. `points` takes 1.234 as a fraction even when no cell shows the mark."""
    if is_missing(cell):
        return math.nan
    found = readings(cell)
    if not found:
        raise ValueError("is not a number")
    if mark is not None:
        if mark not in found:
            raise ValueError(f"does not use the decimal mark '{mark}' of the rows above")
        return found[mark]
    points = points and "," not in cell and not cell.rstrip().endswith("€")
    if len(found) == 2 and abs(found["."] - found[","]) > 0 and not points:
        raise ValueError(
            f"could be {found['.']:g} or {found[',']:g}. Save the table with commas between "
            "columns, decimal points and no thousands separators"
        )
    return next(iter(found.values()))
