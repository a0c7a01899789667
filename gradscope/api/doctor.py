"""The declaration of `doctor`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import File, Flag, Model, Options

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Find out why a model does not train, and what repairs it.

Traces NaNs and missing gradients to their source, and trains a copy to see whether it learns.
If not, it tries repairs, and shows the Keras lines of the one that works. Exits with 1 if a
finding is an error. MODEL is never changed. Writes <model>.doctor.h5.

\b
Examples:
  gradscope doctor model.keras data.npz
  gradscope doctor model.keras data.npz --fix fixed.keras
"""


@command("doctor", ("Analyses", 2), HELP)
def doctor(
    model: Model,
    data: object,
    *,
    fix: Annotated[File | None, Flag("FILE.keras")] = None,
    budget: Annotated[float, Flag("FACTOR", least=0.0)] = 1.0,
    **options: Unpack[Options],
) -> "Result":
    """Examine the model. `result.records["findings"]` lists what was found, worst first.

    Args:
        fix: Save the model with the repairs that worked, ready for fit on the same data. A file
            of that name is replaced only with --force.
        budget: Multiply the work that trials may do. 0 trains no copy. Default: 1.
    """
    from gradscope.analysis.doctor.job import compute

    return carry_out(doctor, compute, locals())
