"""The declaration of `aggregate`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Flag, Model, Options, Reduction, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """One gradient for each weight, over all examples.

The weight regularisers' gradient is included once. Writes <model>.aggregate.h5.

\b
Example:
  gradscope aggregate model.keras data.npz --stats
"""


@command("aggregate", ("Gradients", 1), HELP)
def aggregate(
    model: Model,
    data: object,
    *,
    weights: Weights = None,
    reduction: Reduction = "mean",
    stats: bool = False,
    clip: Annotated[float | None, Flag("C", above=0)] = None,
    **options: Unpack[Options],
) -> "Result":
    """The mean or sum of the examples' gradients plus the penalty's, or Keras's batch gradient.

    Args:
        reduction: The mean (default) or the sum over examples, or the gradient of the loss that
            Keras computes with the whole slice as one batch.
        stats: Add the variance, signal-to-noise and the noise scale.
        clip: First shorten each example's gradient to a norm of at most C.
    """
    from gradscope.analysis.aggregate import Aggregate
    from gradscope.base.spec import check_reduction

    check_reduction(reduction, clip is not None)
    return carry_out(aggregate, Aggregate, locals())
