"""The declaration of `doctor`."""

from typing import TYPE_CHECKING, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Model, Options

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Find out why a model does not train.

Looks for NaNs, missing, zero, vanishing and exploding gradients, dead and saturated units, a
loss that does not fit the last layer, unscaled inputs and outlying examples. Exits with 1 if
a finding is an error. Writes <model>.doctor.h5.

\b
Examples:
  gradscope doctor model.keras data.npz
  gradscope doctor --sample 256 --json
"""


@command("doctor", ("Analyses", 2), HELP)
def doctor(model: Model, data: object, **options: Unpack[Options]) -> "Result":
    """Examine the gradients. `result.records["findings"]` lists what was found, worst first."""
    from gradscope.analysis.doctor.job import compute

    return carry_out(doctor, compute, locals())
