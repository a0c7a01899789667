"""The declaration of `rank`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.api.influence import Damping, check_damping
from gradscope.base.errors import GradscopeError
from gradscope.base.options import Count, Flag, Influence, Keys, Model, Options, Ranking, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """The examples with the largest gradients or losses.

These are often mislabelled or unusual. Every example's score goes to <model>.rank.h5.

\b
Examples:
  gradscope rank model.keras data.npz
  gradscope rank model.keras table.csv --id sample --by loss
  gradscope rank --by self-influence --checkpoints 'run/*.weights.h5'
"""


@command("rank", ("Analyses", 6), HELP)
def rank(
    model: Model,
    data: object,
    *,
    by: Ranking | None = None,
    top: Annotated[int, Count] = 20,
    weights: Weights = None,
    method: Influence = "dot",
    damping: Damping = None,
    checkpoints: Annotated[Keys | None, Flag("GLOB")] = None,
    **options: Unpack[Options],
) -> "Result":
    """Score every example, and list the `top` highest in `result.records["top"]`.

    `checkpoints` may be a list of files.

    Args:
        by: The gradient's norm (default), its square summed over --checkpoints, or the loss.
        top: How many examples to list. Default: 20.
        method: Plain inner products (default), or those divided by the curvature, which EK-FAC
            approximates and conjugate gradients solve for.
        damping: Added to the curvature's eigenvalues. Default: twice their mean.
        checkpoints: Saved models or weights files from training, in quotes. Implies --by
            self-influence.
    """
    by = by or ("norm" if checkpoints is None and method == "dot" else "self-influence")
    check_damping(method, damping)
    if by != "self-influence" and method != "dot":
        raise GradscopeError.of("{--method {}} gives self-influence. Leave out {--by=}.", method)
    if by != "self-influence" and checkpoints is not None:
        raise GradscopeError.of(
            "{--by {}} uses the model's own weights, not {--checkpoints=}.\n"
            "Use {--by self-influence}.",
            by,
        )
    from gradscope.analysis.influence.rank import Rank
    from gradscope.analysis.influence.scoring import with_checkpoints

    model, checkpoints = with_checkpoints(model, checkpoints)
    return carry_out(rank, Rank, locals())
