from typing import Any, get_args

import click

from gradscope.cli.options import command, weights
from gradscope.cli.running import run
from gradscope.options import Reduction


@command("aggregate")
@weights
@click.option(
    "--reduction",
    type=click.Choice(get_args(Reduction)),
    help="The mean (default) or the sum over examples, or the gradient of the loss that Keras "
    "computes with the whole slice as one batch.",
)
@click.option("--stats", is_flag=True, help="Add the variance across examples and signal-to-noise.")
def aggregate(**options: Any) -> None:
    """One gradient for each weight, over all examples.

    The weight regularisers' gradient is included once. Writes <model>.aggregate.h5.

    \b
    Example:
      gradscope aggregate model.keras data.npz --stats
    """
    run("aggregate", options)
