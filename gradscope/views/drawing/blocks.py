"""What a view shows, as plain values. A terminal draws only `Text`, `Table` and `Group`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradscope.views.drawing.spans import Inline
from gradscope.views.reading.examples import Explained, Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Draw = Callable[["Axes"], object]


@dataclass
class Text:
    """A paragraph, which may hang from a label. An empty one is a blank line."""

    content: Inline = ""
    label: str = ""
    kind: str = ""  # here and below, a class in the report's style sheet


@dataclass
class Table:
    """Columns by heading. Empty ones are left out."""

    columns: Mapping[str, Sequence[Inline]]
    right: Collection[str] = ()
    kind: str = ""

    def __post_init__(self) -> None:
        self.columns = {heading: cells for heading, cells in self.columns.items() if any(cells)}


@dataclass
class Chart:
    draw: Draw
    size: tuple[float, float]  # in inches
    title: str = ""
    caption: str = ""


@dataclass
class Legend:
    colours: Mapping[str, str]


@dataclass
class Card:
    """One example: its inputs or their attributions, with a caption."""

    title: str
    row: int
    facts: list[str]
    shown: list[Sample] | Explained
    small: bool = False


@dataclass
class Group:
    kind: str
    blocks: Sequence["Block"]
    title: Inline = ""


@dataclass
class Section:
    title: str
    lead: str
    blocks: Sequence["Block"]


@dataclass
class Folded:
    summary: str
    blocks: Sequence["Block"]


Block = Text | Table | Chart | Legend | Card | Group | Section | Folded
MOST_ROWS, MOST_LISTED = 40, 1000  # in a short table, and in a report's list


def columns_of(
    headings: Sequence[str], rows: Sequence[Sequence[Inline]]
) -> dict[str, list[Inline]]:
    return {heading: [row[n] for row in rows] for n, heading in enumerate(headings)}
