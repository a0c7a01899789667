from typing import get_args

import click

from gradscope.base.options import Reduction
from gradscope.cli.options import ABOVE_ZERO, command, weights
from gradscope.cli.running import run


@command("aggregate")
@weights
@click.option(
    "--reduction",
    type=click.Choice(get_args(Reduction)),
    help="The mean (default) or the sum over examples, or the gradient of the loss that Keras "
    "computes with the whole slice as one batch.",
)
@click.option(
    "--stats", is_flag=True, help="Add the variance, signal-to-noise and the noise scale."
)
@click.option(
    "--clip",
    metavar="C",
    type=ABOVE_ZERO,
    help="First shorten each example's gradient to a norm of at most C.",
)
def aggregate(**options: object) -> None:
    """One gradient for each weight, over all examples.

    The weight regularisers' gradient is included once. Writes <model>.aggregate.h5.

    \b
    Example:
      gradscope aggregate model.keras data.npz --stats
    """
    run("aggregate", options)
