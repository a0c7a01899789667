"""The declaration of `compare`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.errors import GradscopeError
from gradscope.base.options import Flag, Model, Options, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Which classes, outputs or groups pull against each other.

Gives the cosines between their mean gradients, over all weights and for each. Writes
<model>.compare.h5.

\b
Examples:
  gradscope compare model.keras data.npz
  gradscope compare model.keras table.csv --by site
"""


@command("compare", ("Analyses", 5), HELP)
def compare(
    model: Model,
    data: object,
    *,
    by: Annotated[str, Flag("class|output|KEY")] = "class",
    weights: Weights = None,
    **options: Unpack[Options],
) -> "Result":
    """Which groups pull against each other: `result["groups/cosine"]`, and one for each weight.

    Args:
        by: The groups: the labels' classes (default), the model's losses, or a column or array.
    """
    if not (by and isinstance(by, str)):
        raise GradscopeError.of(
            "{--by=} must be class, output, or the name of a column or an array."
        )
    from gradscope.analysis.compare import Compare

    return carry_out(compare, Compare, locals())
