"""One thing that the doctor found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, get_args

import numpy as np

from gradscope.base.errors import listing
from gradscope.data import Data
from gradscope.run.reducers import NO_ROWS, RowSet

Severity = Literal["error", "warning", "note"]
SEVERITIES = get_args(Severity)


@dataclass(frozen=True)
class Repair:
    """A change that was tried. `before` is of the user's model, after as many steps as `after`."""

    change: str
    code: str  # the Keras lines
    measure: str
    before: float
    after: float
    steps: int
    curve: dict[str, list[float]]  # "steps", "before" and "after"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    names: Sequence[str]  # of layers, weights, inputs or outputs
    message: str
    advice: str
    rows: RowSet = NO_ROWS
    repair: Repair | None = None
    cause: str | None = None  # the code of the finding whose repair ends this one too

    def record(self, data: Data | None) -> dict[str, object]:
        rows, order = np.unique(self.rows.rows, return_inverse=True)
        named = data.names(rows) if data and len(rows) else None
        names = list(dict.fromkeys(self.names))
        return {
            "code": self.code,
            "severity": self.severity,
            "where": listing(names, most=4),
            "names": names,
            "examples": self.rows.rows.tolist(),
            "example_names": None if named is None else named[order].tolist(),
            "example_count": len(self.rows),
            "message": self.message,
            "advice": self.advice,
            "repair": self.repair and asdict(self.repair),
            "cause": self.cause,
        }
