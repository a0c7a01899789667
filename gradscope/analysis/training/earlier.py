"""The history that an earlier run left in the logger's file, and whether this run continues it."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradscope.analysis.training.history import Row
from gradscope.analysis.training.probe import Probe, Reading
from gradscope.store import reader

# With another value for one of these, the same weights would give other records.
_MEANING = (
    "weights",
    "entries",
    "reduction",
    "of",
    "head",
    "at",
    "against",
    "loss",
    "from_logits",
    "training",
    "class_weight",
)


@dataclass(frozen=True)
class Earlier:
    """Its weights go by the names that they have now: Keras numbers them anew in each model."""

    rows: list[Row]
    entries: dict[str, np.ndarray]  # the flat positions of each weight's single entries

    def passes_through(self, reading: Reading, noisy: bool) -> bool:
        """Whether one of its records is of the weights as they are now, and of the same data.

        Only the loss shows other values in the same rows, and it cannot if it is `noisy`.
        """
        now = {
            ("history", "entry_value", name): reading.weights[name].take(places)
            for name, places in self.entries.items()
            if name in reading.weights
        }
        losses = [row["history", "loss"] for row in self.rows]
        close = np.isclose(losses, reading.loss, rtol=1e-3, atol=0) | bool(noisy and now)
        # A weight has NaN in the records during which it was frozen.
        return any(
            all((np.isnan(row[key]) | (row[key] == values)).all() for key, values in now.items())
            for row in itertools.compress(self.rows, close)
        )


def read_earlier(path: Path, probe: Probe, options: dict[str, object]) -> Earlier | None:
    """None if it measured other weights, on other rows or with other options."""
    weights = {weight.index: (name, weight) for name, weight in probe.engine.names.weights.items()}
    columns, entries = {}, {}
    with reader.open(path) as result, reader.intact(result):
        if any(result.attrs["options"].get(name) != options.get(name) for name in _MEANING):
            return None
        if not np.array_equal(result["examples/index"][:], probe.setup.data.index):
            return None
        for tensor in result.tensors:
            group, name = tuple(tensor["group"].split("/")), tensor["name"]
            if group[0] != "history":
                continue
            if group[1:]:
                name, weight = weights.get(tensor["weight_index"], ("", None))
                if not weight or list(weight.shape) != list(tensor["source_shape"]):
                    return None
                if group[1] == "entry_value":
                    positions = np.arange(np.prod(weight.shape, dtype=int)).reshape(weight.shape)
                    entries[name] = np.array([positions[tuple(at)] for at in tensor["entries"]])
            columns[*group, name] = result[tensor["path"]][:]
    count = len(columns["history", "step"])
    rows = [{key: np.asarray(values[n]) for key, values in columns.items()} for n in range(count)]
    return Earlier(rows, entries)
