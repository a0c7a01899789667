"""The declaration of `shapes`."""

from typing import TYPE_CHECKING, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Model, Options, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Explain the shape of each weight's gradient.

Says which gradients are dense, IndexedSlices or None and why, and how large a per-example
result would be. Needs no data, and writes a file only with -o.

\b
Example:
  gradscope shapes model.keras
"""


@command("shapes", ("Analyses", 1), HELP, in_one_go=True, writes=False)
def shapes(
    model: Model, data: object = None, *, weights: Weights = None, **options: Unpack[Options]
) -> "Result":
    """Explain one batch's gradients. The entries are in `result.records["shapes"]`."""
    from gradscope.analysis.shapes import compute

    return carry_out(shapes, compute, locals())
