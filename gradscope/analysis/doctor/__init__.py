"""`doctor`: what is wrong with a model's gradients, where, and what to try."""

from typing import Any

from gradscope.analysis.doctor.job import Doctor
from gradscope.run.loop import run
from gradscope.store import Result


def doctor(model: Any, data: Any, **options: Any) -> Result:
    """Examine the gradients. `result.records["findings"]` lists what was found, worst first."""
    return run(Doctor, model, data, {}, options)
