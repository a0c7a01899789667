"""One thing that the doctor found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from gradscope.base.errors import listing
from gradscope.data import Data
from gradscope.run.reducers import NO_ROWS, RowSet

Severity = Literal["error", "warning", "note"]
SEVERITIES = get_args(Severity)


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    names: Sequence[str]  # of layers, weights, inputs or outputs
    message: str
    advice: str
    rows: RowSet = NO_ROWS

    def record(self, data: Data | None) -> dict[str, Any]:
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
        }
