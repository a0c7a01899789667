"""What a view shows, as plain values. A terminal draws only `Text`, `Code`, `Table` and `Group`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradscope.views.drawing.spans import Inline
from gradscope.views.reading.attributions import Explained
from gradscope.views.reading.examples import Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Draw = Callable[["Axes"], object]
Rows = Sequence[Sequence[Inline]]


@dataclass
class Text:
    """A paragraph, which may hang from a label. An empty one is a blank line."""

    content: Inline = ""
    label: str = ""
    kind: str = ""  # here and below, a class in the report's style sheet


@dataclass
class Code:
    """Lines to be copied, so they keep their breaks."""

    text: str


@dataclass
class Table:
    """Columns by heading. Empty ones are left out."""

    columns: Mapping[str, Sequence[Inline]]
    right: Collection[str] = ()
    kind: str = ""

    def __post_init__(self) -> None:
        self.columns = {heading: cells for heading, cells in self.columns.items() if any(cells)}

    @classmethod
    def of(cls, headings: Sequence[str], rows: Rows, right: Collection[str] = ()) -> "Table":
        return cls({name: [row[n] for row in rows] for n, name in enumerate(headings)}, right)


@dataclass(eq=False)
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


Block = Text | Code | Table | Chart | Legend | Card | Group | Section | Folded
