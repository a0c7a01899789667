"""What `input` and `intermediate` share: a tensor for each row at places in the model."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.attribution.moved import Points
from gradscope.analysis.layouts import described
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.data import Batch
from gradscope.engine.request import Results
from gradscope.engine.trace.tokens import as_written
from gradscope.run.job import Arrays, BatchResult, Job
from gradscope.run.reducers import RowSet, Size, Totals
from gradscope.store import Writer

_SHOWN_ROWS = 12


class AtSites(Job):
    ignores: ClassVar[tuple[str, ...]] = ("include_frozen",)
    stores_classes = True

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        """What to store, given the program's results."""
        values: Arrays = {
            ("activation", place.name): value for place, value in results.values.items()
        }
        return {**values, **{(place.kind, place.label): g for place, g in results.sites.items()}}

    def step(self, batch: Batch) -> BatchResult:
        out, results = self.run(batch)
        if results.classes and self.stores_classes:
            self._keep_classes(batch, out, results.classes)
        with np.errstate(all="ignore"):  # non-finite rows are reported, not warned of
            tensors = self.tensors(batch, out, results)
        for key, values in tensors.items():
            out.rows[key] = values.astype(self.dtype, copy=False)
            out.totals[key] = Size.of(describe.row_squares(values), batch.index)
        return out

    def _keep_classes(self, batch: Batch, out: BatchResult, classes: Points) -> None:
        out.rows |= {("examples", role): values for role, values in classes.items()}
        own = classes["class"].reshape(len(batch), -1)
        counts = (own >= 0) & (own != classes.get("against", -own - 1).reshape(own.shape))
        out.totals["idle",] = RowSet.of(batch.index[~counts.any(axis=1)])
        if words := self._words:
            chosen = (np.unique(row[row >= 0]) for row in own)
            named = [words[n[0]] if len(n) == 1 and n[0] < len(words) else "" for n in chosen]
            out.rows["examples", "token"] = np.array(named, object)

    @cached_property
    def _words(self) -> list[str]:
        return as_written(self.engine.objective.words)

    def finish(self, writer: Writer, totals: Totals) -> None:
        sizes = {key: total for key, total in totals.items() if isinstance(total, Size)}
        describe.describe_rows(writer, self.program, sizes)
        describe.note_method(writer, self.setup, self.program)
        if idle := totals.get(("idle",)):
            writer.warn(
                f"Nothing is explained in {counted(len(idle), 'row')} ({listing(idle.rows, 5)}): "
                "the chosen positions are masked or ignored there, or the class is the one that it "
                "is set against."
            )

    def keep_first_rows(self, writer: Writer) -> None:
        data, positions = self.setup.data, range(min(len(self.setup.data), _SHOWN_ROWS))
        keep_samples(writer, self.setup, positions)
        for number, port in enumerate(self.engine.signature.inputs):
            writer.describe(("input", port.name), **described(self.setup, number))
        if (region := self.engine.objective.region) is not None:
            writer.put(("region",), region.astype(self.dtype))
        rows = self.setup.predictions  # a prediction costs a trace, and a long one is not shown
        said = rows.describe if rows.is_brief else rows.labelled
        writer.record("explained", [said(data, position) for position in positions])
