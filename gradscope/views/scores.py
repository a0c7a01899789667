"""The tables of `rank` and `influence`."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import listing
from gradscope.base.options import Of
from gradscope.base.text import number, plain, table
from gradscope.store import Stored

Record = dict[str, Any]

MOST_QUERIES = 8
_THROUGH = "divided by the curvature. Use it to order rows, not as an amount of loss."


def rank_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    top = result.records.get("top", [])
    by = result.attrs.get("options", {}).get("by", "score")
    columns: dict[str, Any] = {
        "rank": [str(place) for place in range(1, len(top) + 1)],
        "row": [str(record["row"]) for record in top],
        "name": [record.get("name") or "" for record in top],
        by: [number(record["score"]) for record in top],
        objective_name(result): [number(record["loss"]) for record in top],
        "label": [value_text(record["label"]) for record in top],
        "prediction": [plain(value_text(r["prediction"]), "yellow" * is_wrong(r)) for r in top],
    }
    yield table(columns, width, right=("rank", "row", by, objective_name(result)))
    if "inverse" in result.records:
        yield Text()
        yield Text(f"Self-influence is a row's gradient times itself, {_THROUGH}")


def influence_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
    queries = result.records.get("queries", [])
    shown = queries if full else queries[:MOST_QUERIES]
    for query in shown:
        yield plain(f"Query r{caption(result, query)[1:]}", "bold")
        pairs = list(zip_longest(query["helps"], query["hurts"]))
        if pairs:
            helps, hurts = zip(*pairs, strict=True)
            # A space keeps the two sides' headings distinct.
            columns = _side("helps", helps, "") | _side("   hurts", hurts, " ")
            yield table(
                columns,
                width,
                right=[name for name in columns if name.strip() not in ("label", "name")],
            )
        else:
            yield Text("No example helps or hurts it: its scores are all zero or not finite.")
        yield Text()
    if len(shown) < len(queries):
        yield Text(f"{len(shown)} of {len(queries):,} queries shown: 'gradscope show' lists all.")
    yield Text(influence_meaning(result))


def influence_meaning(result: Stored) -> str:
    if "inverse" not in result.records:
        return "A small step on a row that helps lowers the query's loss; one that hurts raises it."
    summed = ", summed over the checkpoints" * (len(result.records["inverse"]["damping"]) > 1)
    return (
        f"A score is positive where the row helps the query, and negative where it hurts{summed}. "
        f"It is the product of their gradients, {_THROUGH}"
    )


def _side(title: str, records: tuple[Record | None, ...], pad: str) -> dict[str, Any]:
    return {
        f"{title}: row": [str(record["row"]) if record else "" for record in records],
        f"name{pad}": [(record or {}).get("name") or "" for record in records],
        f"{pad}score": [number(record["score"]) if record else "" for record in records],
        f"label{pad}": [value_text(record["label"]) if record else "" for record in records],
    }


def row_title(record: Record) -> str:
    return str(record.get("name") or f"row {record['row']}")


def facts(result: Stored, record: Record) -> dict[str, str]:
    """What a caption says of an example beside its name."""
    found = {"label": record.get("label"), "prediction": record.get("prediction")}
    if record.get("class", found["prediction"]) != found["prediction"]:
        found["explaining"] = record["class"]
    said = {name: value_text(value) for name, value in found.items() if value is not None}
    return said | (
        {objective_name(result): number(record["loss"]).plain} if "loss" in record else {}
    )


def caption(result: Stored, record: Record) -> str:
    name = f" ({record['name']})" if record.get("name") else ""
    said = ", ".join(" ".join(fact) for fact in facts(result, record).items())
    return f"Row {record['row']}{name}: {said}"


def objective_name(result: Stored) -> str:
    of = Of(result.attrs.get("options", {}).get("of", "loss"))
    return "loss" if of.is_loss else "score" if of.kind == "class" else "objective"


def value_text(value: Any) -> str:
    """A class, a list of classes or a number."""
    if isinstance(value, list):
        return listing(value, most=4) or "none"
    return "" if value is None else str(number(value, 4) if isinstance(value, float) else value)


def is_wrong(record: Record) -> bool:
    label = record.get("label")
    return isinstance(label, int | str | list) and label != record.get("prediction", label)
