"""The declaration of `input`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Attribution, Count, Flag, Model, Options

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Each example's gradient at the input, or an attribution.

Token ids have no gradient, so the embedding's output stands in. Writes <model>.input.h5.

\b
Examples:
  gradscope input model.keras data.npz
  gradscope input --method integrated --of class:predicted
"""


def _number_or_file(value: str) -> float | Path | str:
    try:
        return value if value == "mean" else float(value)
    except ValueError:
        if not os.path.isfile(path := os.path.expanduser(value)):
            raise ValueError(f"{value!r} is neither a number nor a file, nor 'mean'.") from None
        return Path(path)


@command("input", ("Gradients", 4), HELP)
def input_gradients(
    model: Model,
    data: object,
    *,
    method: Attribution = "gradient",
    baseline: Annotated[object, Flag("NUMBER|mean|FILE", read=_number_or_file)] = None,
    steps: Annotated[int | None, Count] = None,
    noise: Annotated[float | None, Flag("SHARE", least=0.0)] = None,
    **options: Unpack[Options],
) -> "Result":
    """Row i is the gradient of example i's loss at its input, or an attribution of that loss.

    `baseline` may also be an array, or a dict with one for each input.

    Args:
        method: The plain gradient (default), gradient times input, its mean over noisy copies, or
            integrated gradients.
        baseline: Where integrated gradients start: a number, the mean of DATA, or one example in a
            .npy or .npz file. For ids it is a token id. Default: zeros.
        steps: SmoothGrad's noisy copies (default 50), or equal integration steps (default: as many
            as each example needs to add up within 1%).
        noise: SmoothGrad's noise, as a share of each example's range. Default: 0.15.
    """
    from gradscope.analysis.attribution.inputs import compute

    return carry_out(input_gradients, compute, locals())
