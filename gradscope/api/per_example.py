"""The declaration of `per-example`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Count, Model, Options, Store, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Each example's own gradient, for each weight.

Row i is the gradient of example i's loss alone. Writes <model>.per-example.h5.

\b
Examples:
  gradscope per-example model.keras data.npz --slice 0:256
  gradscope per-example --weights last --store norms
"""


@command("per-example", ("Gradients", 2), HELP)
def per_example(
    model: Model,
    data: object,
    *,
    weights: Weights = None,
    store: Store | None = None,
    project: Annotated[int | None, Count] = None,
    **options: Unpack[Options],
) -> "Result":
    """Row i is the gradient of example i's loss.

    With `project`, `store` is "norms" by default.

    Args:
        store: Keep every gradient (default), a smaller lossless form of it, or only its norm.
        project: Add a random projection to K numbers an example, which keeps inner products.
    """
    from gradscope.analysis.per_example import PerExample

    store = store or ("norms" if project else "full")
    return carry_out(per_example, PerExample, locals())
