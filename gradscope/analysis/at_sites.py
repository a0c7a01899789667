"""What `input` and `intermediate` share: a tensor for each row at places in the model."""

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.samples import keep_samples
from gradscope.data import Batch
from gradscope.engine.request import Results
from gradscope.run.job import Arrays, BatchResult, Job
from gradscope.run.reducers import Size, Totals
from gradscope.store import Writer

_SHOWN_ROWS = 12


class AtSites(Job):
    ignores = ("include_frozen",)
    stores_classes = True

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        """What to store, given the program's results."""
        values: Arrays = {
            ("activation", place.name): value for place, value in results.values.items()
        }
        return {**values, **{(place.kind, place.label): g for place, g in results.sites.items()}}

    def step(self, batch: Batch) -> BatchResult:
        out, results = self.run(batch)
        if results.classes is not None and self.stores_classes:
            out.rows["examples", "class"] = results.classes
        with np.errstate(all="ignore"):  # non-finite rows are reported, not warned of
            tensors = self.tensors(batch, out, results)
        for key, values in tensors.items():
            out.rows[key] = values.astype(self.dtype, copy=False)
            out.totals[key] = Size.of(describe.row_squares(values), batch.index)
        return out

    def finish(self, writer: Writer, totals: Totals) -> None:
        sizes = {key: total for key, total in totals.items() if isinstance(total, Size)}
        describe.describe_rows(writer, self.program, sizes)
        describe.note_method(writer, self.setup, self.program)

    def keep_first_rows(self, writer: Writer) -> None:
        data, positions = self.setup.data, range(min(len(self.setup.data), _SHOWN_ROWS))
        keep_samples(writer, self.setup, positions)
        for port, field in zip(self.engine.signature.inputs, data.fields[0], strict=True):
            writer.describe(("input", port.name), feature_names=field.columns)
        writer.record("explained", [self.setup.predictions.describe(data, n) for n in positions])
