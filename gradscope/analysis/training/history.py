"""From readings to the rows of `history/`, for `track` and the callback alike."""

import math
import zlib

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.training.alarms import Alarms
from gradscope.analysis.training.probe import Arrays, Probe, Reading
from gradscope.store import Key, Writer

Row = dict[Key, np.ndarray]  # one record of each dataset


class History:
    """Remembers what one record needs of the last: the weights, and what has been warned of."""

    def __init__(self, entries: int = 0, seed: int = 0, keep_gradients: bool = False) -> None:
        self.previous: Arrays = {}  # the weights that the next update is measured from
        self.warnings: list[str] = []
        self._count, self._seed, self._keep = entries, seed, keep_gradients
        self._entries: dict[str, np.ndarray] = {}
        self.alarms = Alarms()

    def row(self, reading: Reading, step: int, where: str) -> Row:
        """The next record. `where` names it in a warning, as in "step 3"."""
        values: dict[Key, object] = {}
        norms = {}
        with np.errstate(all="ignore"):
            for name, gradient in reading.gradients.items():
                weight = reading.weights[name]
                values["norm", name] = norms[name] = describe.norm_of(gradient)
                values["mean_abs", name] = np.abs(gradient).sum(dtype=np.float64) / gradient.size
                values["update_ratio", name] = _update_ratio(self.previous.get(name), weight)
                if self._count:
                    chosen = self._chosen(name, weight.size)
                    values["entry_value", name] = weight.take(chosen)
                    values["entry_gradient", name] = gradient.take(chosen)
                if self._keep:
                    values["gradient", name] = gradient
            whole = {("loss",): reading.loss, ("global_norm",): math.hypot(*norms.values())}
            dtype = np.result_type(np.float32, *{g.dtype for g in reading.gradients.values()})
            row = {("history", *key): np.asarray(v, dtype) for key, v in (whole | values).items()}
        self.previous = reading.weights
        seen = self.alarms.after(reading.loss, norms, reading.chance, where)
        spoilt = self.alarms.spoilt(reading.weights, where)
        self.warnings += [" ".join([spoilt, *seen])] if spoilt else seen
        return {("history", "step"): np.asarray(step, np.int64), **row}

    def resume(self, rows: list[Row], entries: Arrays, chance: float | None) -> None:
        """Go on from an earlier run's records, with its single entries and its warnings."""
        self._entries |= entries
        for row in rows:
            norms = {key[2]: float(value) for key, value in row.items() if key[1] == "norm"}
            if np.isfinite(row["history", "global_norm"]):  # so any NaN is a frozen weight's
                norms = {name: norm for name, norm in norms.items() if not math.isnan(norm)}
            where = f"step {row['history', 'step']}"
            self.warnings += self.alarms.after(float(row["history", "loss"]), norms, chance, where)

    def places(self, name: str, shape: tuple[int, ...]) -> list[list[int]]:
        """The index of each of a weight's single entries."""
        chosen = self._chosen(name, math.prod(shape))
        return [[int(i) for i in np.unravel_index(entry, shape)] for entry in chosen]

    def describe(self, writer: Writer, probe: Probe, keys: list[Key]) -> None:
        """Add all that is not a number to a history of these datasets."""
        by_weight = [key for key in keys if len(key) == 3]
        for key in by_weight:
            attributes = describe.weight_attributes(probe.engine, key[2])
            if key[1].startswith("entry_"):
                attributes["entries"] = self.places(key[2], attributes["source_shape"])
            writer.describe(key, **attributes)
        probe.describe(writer, {key[2] for key in by_weight})
        for text in self.warnings:
            writer.warn(text)

    def _chosen(self, name: str, size: int) -> np.ndarray:
        if name not in self._entries:
            # Seeded by name, so a weight keeps its entries whichever others are chosen.
            random = np.random.default_rng([self._seed, zlib.crc32(ascii(name).encode())])
            self._entries[name] = np.sort(random.choice(size, min(self._count, size), False))
        return self._entries[name]


def _update_ratio(before: np.ndarray | None, now: np.ndarray) -> float:
    size = 0.0 if before is None else describe.norm_of(before)
    return describe.norm_of(now - before) / size if size else math.nan
