import os
from pathlib import Path
from typing import get_args

import click

from gradscope.base.options import Attribution
from gradscope.cli.options import POSITIVE, command
from gradscope.cli.running import run


def _number_or_file(value: str) -> float | Path | str:
    try:
        return value if value == "mean" else float(value)
    except ValueError:
        if not os.path.isfile(path := os.path.expanduser(value)):
            raise click.BadParameter(
                f"{value!r} is neither a number nor a file, nor 'mean'."
            ) from None
        return Path(path)


@command("input")
@click.option(
    "--method",
    type=click.Choice(get_args(Attribution)),
    help="The plain gradient (default), gradient times input, its mean over noisy copies, or "
    "integrated gradients.",
)
@click.option(
    "--baseline",
    metavar="NUMBER|mean|FILE",
    type=_number_or_file,
    help="Where integrated gradients start: a number, the mean of DATA, or one example in a .npy "
    "or .npz file. For ids it is a token id. Default: zeros.",
)
@click.option(
    "--steps",
    metavar="K",
    type=POSITIVE,
    help="SmoothGrad's noisy copies (default 50), or equal integration steps (default: as many as "
    "each example needs to add up within 1%).",
)
@click.option(
    "--noise",
    metavar="SHARE",
    type=click.FloatRange(min=0),
    help="SmoothGrad's noise, as a share of each example's range. Default: 0.15.",
)
def input_gradients(**options: object) -> None:
    """Each example's gradient at the input, or an attribution.

    Token ids have no gradient, so the embedding's output stands in. Writes <model>.input.h5.

    \b
    Examples:
      gradscope input model.keras data.npz
      gradscope input --method integrated --of class:predicted
    """
    run("input_gradients", options)
