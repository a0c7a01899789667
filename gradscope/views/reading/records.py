"""What a result records of an example: its name, label, prediction and loss."""

from typing import Any

from gradscope.base.errors import listing
from gradscope.store import Stored
from gradscope.views.drawing.blocks import Card
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading.attributions import Explained
from gradscope.views.reading.examples import Samples

Record = dict[str, Any]

THROUGH_CURVATURE = "divided by the curvature. Use it to order rows, not as an amount of loss."


def row_title(record: Record, split: str | None = None) -> str:
    title = str(record.get("name") or f"row {record['row']}")
    return f"{title} ({split})" if split else title


def facts(result: Stored, record: Record) -> dict[str, str]:
    """What a caption says of an example beside its name."""
    found = {"label": record.get("label"), "prediction": record.get("prediction")}
    if record.get("class", found["prediction"]) != found["prediction"]:
        found["explaining"] = record["class"]
    found["at position"] = record.get("position")
    said = {name: value_text(value) for name, value in found.items() if value is not None}
    if "loss" in record:
        said[objective_name(result)] = number(record["loss"])
    return said


def caption(result: Stored, record: Record) -> str:
    """From the row's number on."""
    name = f" ({record['name']})" if record.get("name") else ""
    said = ", ".join(" ".join(fact) for fact in facts(result, record).items())
    return f"{record['row']}{name}: {said}"


def objective_name(result: Stored) -> str:
    kind = result.attrs.get("options", {}).get("of", "loss").partition(":")[0]
    return {"loss": "loss", "step": "loss", "class": "score"}.get(kind, "objective")


def value_text(value: Any) -> str:
    """A class, a list of classes or a number."""
    if isinstance(value, list):
        return listing(value, most=4) or "none"
    return "" if value is None else str(number(value, 4) if isinstance(value, float) else value)


def is_wrong(record: Record) -> bool:
    label = record.get("label")
    return isinstance(label, int | str | list) and label != record.get("prediction", label)


def card(
    result: Stored, shown: Samples | Explained, record: Record, score: str = "", small: bool = False
) -> Card:
    said: list[str] = [
        Span(f"{name} {text}", "bold yellow" if name == "prediction" and is_wrong(record) else "")
        for name, text in facts(result, record).items()
    ]
    split = shown.split if isinstance(shown, Samples) else result.attrs.get("split")
    row, said = record["row"], [*filter(None, [split and f"{split} split", *said, score])]
    if isinstance(shown, Explained):
        return Card(row_title(record), row, said, shown)
    title = row_title({"name": shown.names.get(row)} | record)
    return Card(title, row, said, shown.inputs(row), small)
