"""The tables of `curvature`."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from gradscope.display.summary import MOST_ROWS
from gradscope.display.values import Entry, entries
from gradscope.errors import listing
from gradscope.store import Result
from gradscope.store.result import missing_tensors
from gradscope.text import labelled, number, plain, shape_text, table


def traces(result: Result) -> list[Entry]:
    return [e | {"trace": float(result[e["path"]][()])} for e in entries(result, "trace")]


def eigenvalues(result: Result) -> str:
    matrix = "Gauss-Newton matrix" if result.attrs["options"]["matrix"] == "ggn" else "Hessian"
    values = ", ".join(number(float(value), 4).plain for value in result["eigenvalues"][:])
    return f"Largest eigenvalues of the {matrix}: {values}."


def stability(result: Result) -> str:
    found = result.records["stability"]
    if not found["sgd_limit"]:
        return "No direction curves upwards, so the curvature sets no limit on the learning rate."
    said = f"Here plain SGD is unstable above a learning rate of 2/λ = {found['sgd_limit']:.3g}."
    if "limit" in found:
        said += " For the model's own SGD,"
        if found["momentum"]:
            said += f" momentum {found['momentum']:g} makes the limit {found['limit']:.3g}, and"
        share = found["rate"] / found["limit"]
        said += f" its rate of {found['rate']:.3g} is {share:.2g} times that."
    elif name := found.get("optimizer"):
        said += f" The model's {name} scales its own steps, so that limit does not hold for it."
    return said


def curvature_table(result: Result, width: int, full: bool) -> Iterator[RenderableType]:
    yield plain(eigenvalues(result), "bold")
    yield plain(stability(result))
    yield Text()
    found = traces(result)
    largest = sorted(found, key=lambda entry: -abs(entry["trace"]))[: None if full else MOST_ROWS]
    shown = [entry for entry in found if entry in largest]
    columns: dict[str, list[str | Text]] = {
        "weight": [entry["name"] for entry in shown],
        "shape": [shape_text(entry["source_shape"]) for entry in shown],
        "trace": [number(entry["trace"]) for entry in shown],
        "± error": [number(entry["standard_error"], 2) for entry in shown],
        "mean curvature": [number(e["trace"] / math.prod(e["source_shape"])) for e in shown],
    }
    yield table({**columns}, width, right=list(columns)[2:])
    if len(shown) < len(found):
        yield Text(f"The {len(shown)} largest of {len(found)} shown: 'gradscope show' lists all.")
    if missing := missing_tensors(result):
        yield labelled("Left out:", listing((entry["name"] for entry in missing), 4))
