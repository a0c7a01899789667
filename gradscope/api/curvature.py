"""The declaration of `curvature`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Count, Matrix, Model, Options, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """The loss's largest curvatures, and each weight's trace.

Says which learning rates they allow. It takes many passes over the data, so a few
hundred rows are a good start. Writes <model>.curvature.h5.

\b
Example:
  gradscope curvature model.keras data.npz --sample 256
"""


@command("curvature", ("Analyses", 4), HELP, in_one_go=True)
def curvature(
    model: Model,
    data: object,
    *,
    matrix: Matrix = "hessian",
    top: Annotated[int, Count] = 5,
    weights: Weights = None,
    **options: Unpack[Options],
) -> "Result":
    """How sharply the mean loss bends: `result["eigenvalues"]`, and `result["trace/<weight>"]`.

    `result.records["rate_limit"]` is the learning rate above which the model's SGD is unstable on
    these rows as one batch, or None.

    Args:
        matrix: The Hessian of the mean loss plus the penalty (default), or the Gauss-Newton matrix.
        top: How many eigenvalues. Default: 5.
    """
    from gradscope.analysis.curvature import compute

    return carry_out(curvature, compute, locals())
