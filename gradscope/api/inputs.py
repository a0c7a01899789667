"""The declaration of `input`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Attribution, Baseline, Count, Flag, Model, Options

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Each example's gradient at the input, or an attribution.

Token ids have no gradient, so the embedding's output stands in. Writes <model>.input.h5.

\b
Examples:
  gradscope input model.keras data.npz
  gradscope input --method integrated --of class:predicted --check
"""


@command("input", ("Gradients", 4), HELP)
def input_gradients(
    model: Model,
    data: object,
    *,
    method: Attribution = "gradient",
    baseline: Baseline = None,
    steps: Annotated[int | None, Count] = None,
    noise: Annotated[float | None, Flag("SHARE", least=0.0)] = None,
    check: bool = False,
    **options: Unpack[Options],
) -> "Result":
    """Row i is the gradient of example i's loss at its input, or an attribution of that loss.

    `baseline` may also be an array, or a dict with one for each input.

    Args:
        method: The plain gradient (default), gradient times input, its mean over noisy copies, or
            integrated gradients.
        baseline: Where integrated gradients start, and what a check puts in place of a feature: a
            number, the mean of DATA, or one example in a .npy or .npz file. For ids it is a token
            id. Default: zeros.
        steps: SmoothGrad's noisy copies (default 50), or equal integration steps (default: as many
            as each example needs to add up within 1%).
        noise: SmoothGrad's noise, as a share of each example's range. Default: 0.15.
        check: Delete the tenth of the features that score highest, and compare the change in the
            objective with that of a random deletion.
    """
    from gradscope.analysis.attribution.inputs import compute

    return carry_out(input_gradients, compute, locals())
