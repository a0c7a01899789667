"""The tables of `curvature`."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from gradscope.base.errors import listing
from gradscope.base.text import labelled, number, plain, shape_text, table
from gradscope.store import Stored
from gradscope.store.result import missing_tensors
from gradscope.views.summary import MOST_ROWS
from gradscope.views.values import Entry, entries


def traces(result: Stored) -> list[Entry]:
    return [e | {"trace": float(result[e["path"]][()])} for e in entries(result, "trace")]


def eigenvalues(result: Stored) -> str:
    matrix = "Gauss-Newton matrix" if result.attrs["options"]["matrix"] == "ggn" else "Hessian"
    matrix = result.records.get("matrix", matrix)
    values = ", ".join(number(float(value), 4).plain for value in result["eigenvalues"][:])
    return f"Largest eigenvalues of the {matrix}: {values}."


def stability(result: Stored) -> str:
    found = result.records["stability"]
    if "rate_limit" not in result.records:  # older files took it from another loss than fit's
        return "For the limit on the learning rate, run `gradscope curvature` again."
    if not (limit := result.records["rate_limit"]):
        return f"No limit on the learning rate is given: {found['reason']}"
    said = "In training on these rows as one batch, "
    if "optimizer" not in found:
        return f"{said}plain SGD is unstable above a learning rate of 2/λ = {limit:.3g}."
    said += f"the model's SGD is unstable above a learning rate of {limit:.3g}"
    if limit != found["sgd_limit"]:
        said += f" (plain SGD: 2/λ = {found['sgd_limit']:.3g})"
    return f"{said}. Its rate of {found['rate']:.3g} is {found['rate'] / limit:.2g} times that."


def curvature_table(result: Stored, width: int, full: bool) -> Iterator[RenderableType]:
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
