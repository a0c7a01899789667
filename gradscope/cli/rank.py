from typing import get_args

import click

from gradscope.base.options import Ranking
from gradscope.cli.options import POSITIVE, command, damping, method, weights
from gradscope.cli.running import run


@command("rank")
@click.option(
    "--by",
    type=click.Choice(get_args(Ranking)),
    help="The gradient's norm (default), its square summed over --checkpoints, or the loss.",
)
@click.option("--top", metavar="K", type=POSITIVE, help="How many examples to list. Default: 20.")
@weights
@method
@damping
@click.option(
    "--checkpoints",
    metavar="GLOB",
    help="Saved models or weights files from training, in quotes. Implies --by self-influence.",
)
def rank(**options: object) -> None:
    """The examples with the largest gradients or losses.

    These are often mislabelled or unusual. Every example's score goes to <model>.rank.h5.

    \b
    Examples:
      gradscope rank model.keras data.npz
      gradscope rank model.keras table.csv --id sample --by loss
      gradscope rank --by self-influence --checkpoints 'run/*.weights.h5'
    """
    run("rank", options)
