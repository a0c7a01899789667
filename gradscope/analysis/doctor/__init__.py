"""`doctor`: what is wrong with a model's gradients, where, and what to try."""

from typing import Unpack

from gradscope.analysis.doctor.doubt import as_result
from gradscope.analysis.doctor.job import Doctor
from gradscope.base.errors import Doubt
from gradscope.base.options import Model, Options
from gradscope.base.public import public
from gradscope.run.loop import run
from gradscope.run.options import parse
from gradscope.store import Result


@public
def doctor(model: Model, data: object, **options: Unpack[Options]) -> Result:
    """Examine the gradients. `result.records["findings"]` lists what was found, worst first."""
    try:
        return run(Doctor, model, data, {}, options)
    except Doubt as doubt:
        return as_result(doubt, model, data, parse(options))
