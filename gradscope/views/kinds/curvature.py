"""The eigenvalues and traces of `curvature`."""

import math
from collections.abc import Iterator

from gradscope.base.errors import listing
from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.store.result import missing_tensors
from gradscope.views.drawing import charts
from gradscope.views.drawing.blocks import Block, Chart, Folded, Group, Section, Table, Text
from gradscope.views.drawing.spans import Span, number
from gradscope.views.reading import frames
from gradscope.views.reading.values import MOST_ROWS, Entry, entries
from gradscope.views.view import View


class Curvature(View):
    command, title = "curvature", "Curvature"

    def headline(self) -> Iterator[str]:
        yield from (_eigenvalues(self.result), _stability(self.result))

    def table(self, width: int, full: bool) -> Iterator[Block]:
        yield Text(Span(_eigenvalues(self.result), "bold"))
        yield from (Text(_stability(self.result)), Text())
        yield _listed(shown := self._traces(None if full else MOST_ROWS))
        if len(shown) < (total := len(entries(self.result, "trace"))):
            yield Text(f"The {len(shown)} largest of {total} shown: 'gradscope show' lists all.")
        if missing := missing_tensors(self.result):
            yield Text(listing((entry["name"] for entry in missing), 4), "Left out:")

    def sections(self) -> Iterator[Block]:
        listed = Folded("List the traces", [_listed(self._traces())])
        blocks: list[Block] = [Group("grid", self.plot()), listed]
        yield Section("Eigenvalues and traces", _stability(self.result), blocks)
        yield from super().sections()

    def plot(self) -> list[Chart]:
        values = [(f"λ{n}", v) for n, v in enumerate(self.result["eigenvalues"][:MOST_ROWS], 1)]
        traces = [(entry["name"], entry["trace"]) for entry in self._traces(charts.MOST_WEIGHTS)]
        size = 5.1, 0.6 + 0.22 * min(charts.MOST_WEIGHTS, max(len(values), len(traces)))
        return [
            Chart(charts.bars(values, "eigenvalue"), size, "Largest eigenvalues"),
            Chart(charts.bars(traces, "trace"), size, "Each weight's trace"),
        ]

    def frame(self) -> Iterator[frames.Frame]:
        yield frames.of_records(self._traces(), ("name", "source_shape", "trace", "standard_error"))

    def _traces(self, most: int | None = None) -> list[Entry]:
        """The largest, in model order."""
        result = self.result
        found = [e | {"trace": float(result[e["path"]][()])} for e in entries(result, "trace")]
        shown = sorted(found, key=lambda entry: -abs(entry["trace"]))[:most]
        return [entry for entry in found if entry in shown]


def _listed(shown: list[Entry]) -> Table:
    columns = {
        "weight": [entry["name"] for entry in shown],
        "shape": [shape_text(entry["source_shape"]) for entry in shown],
        "trace": [number(entry["trace"]) for entry in shown],
        "± error": [number(entry["standard_error"], 2) for entry in shown],
        "mean curvature": [number(e["trace"] / math.prod(e["source_shape"])) for e in shown],
    }
    return Table(columns, right=list(columns)[2:])


def _eigenvalues(result: Stored) -> str:
    matrix = "Gauss-Newton matrix" if result.attrs["options"]["matrix"] == "ggn" else "Hessian"
    matrix = result.records.get("matrix", matrix)
    values = ", ".join(number(float(value), 4) for value in result["eigenvalues"][:])
    return f"Largest eigenvalues of the {matrix}: {values}."


def _stability(result: Stored) -> str:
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
