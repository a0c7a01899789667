"""The rows that labels are judged on, and that trials train on."""

import numpy as np

from gradscope.analysis.doctor.tasks import Task, task_of
from gradscope.run.setup import Setup

MOST_ROWS, MOST_BYTES, LEAST_ROWS = 2304, 2**27, 32


class Sample:
    """In random order, since the data may be sorted by class."""

    def __init__(self, setup: Setup) -> None:
        data, engine, first = setup.data, setup.engine, setup.first()
        row_bytes = sum(array.nbytes for array in (*first.x, *first.y) if array is not None)
        count = min(len(data), MOST_ROWS, max(LEAST_ROWS, MOST_BYTES // max(row_bytes, 1)))
        chosen = np.random.default_rng(setup.options["seed"]).choice(len(data), count, False)
        self.rows = data.any_rows(data.index[np.sort(chosen)]).take(chosen.argsort().argsort())
        outputs = zip(self.rows.y, engine.signature.outputs, engine.objective.losses, strict=True)
        self.tasks: list[Task | None] = [task_of(*output) for output in outputs]
