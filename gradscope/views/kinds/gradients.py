"""The gradients of the weights."""

from collections.abc import Iterator

from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.reading import frames
from gradscope.views.view import View


class PerExample(View):
    command, title = "per-example", "Per-example gradients"


class Aggregate(View):
    command, title = "aggregate", "Aggregate gradients"

    def frame(self) -> Iterator[frames.Frame]:
        weights = main_tensors(self.result) + missing_tensors(self.result)
        weights.sort(key=lambda entry: entry.get("weight_index", 0))
        keys = ("name", "source_shape", "norm", "snr", "note", "reason")
        yield frames.of_records(weights, [k for k in keys if any(k in e for e in weights)])
