"""What `input` and `intermediate` share: a tensor for each row at places in the model."""

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.samples import keep_samples
from gradscope.data import Batch
from gradscope.engine.request import Results
from gradscope.run.job import Job, Step
from gradscope.run.reducers import Size, Totals
from gradscope.store import Key, Writer

Arrays = dict[Key, np.ndarray]

_SHOWN_ROWS = 12


class AtSites(Job):
    stores_classes = True

    def tensors(self, batch: Batch, step: Step, results: Results) -> Arrays:
        """What to store, given the program's results."""
        values: Arrays = {
            ("activation", place.name): value for place, value in results.values.items()
        }
        return {**values, **{(place.kind, place.label): g for place, g in results.sites.items()}}

    def step(self, batch: Batch) -> Step:
        step, results = self.run(batch)
        if results.classes is not None and self.stores_classes:
            step.rows["examples", "class"] = results.classes
        with np.errstate(all="ignore"):  # non-finite rows are reported, not warned of
            tensors = self.tensors(batch, step, results)
        for key, values in tensors.items():
            step.rows[key] = values.astype(self.dtype, copy=False)
            step.totals[key] = Size.of(describe.row_squares(values), batch.index)
        return step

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
