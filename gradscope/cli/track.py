from typing import get_args

import click

from gradscope.base.options import Reduction
from gradscope.cli.options import ABOVE_ZERO, command, weights
from gradscope.cli.running import run


@command("track", without=("resume", "workers", "ray"))
@click.option(
    "--steps",
    metavar="K",
    type=click.IntRange(min=0),
    help="Train a copy for K steps with the model's own optimiser, each on the whole slice.",
)
@click.option(
    "--checkpoints",
    metavar="GLOB",
    multiple=True,
    help="Saved models or weights files, taken in natural order. Quote it. Repeatable.",
)
@click.option(
    "--learning-rate",
    metavar="R",
    type=ABOVE_ZERO,
    help="Step with this rate in place of the optimiser's.",
)
@click.option("--keep-gradients", is_flag=True, help="Store the gradients, not only statistics.")
@weights
@click.option(
    "--reduction",
    type=click.Choice(get_args(Reduction)),
    help="As in aggregate. Default: mean.",
)
def track(**options: object) -> None:
    """Gradients over training steps, or over checkpoints.

    Shows how each weight's gradient norm changes. MODEL is never changed. Writes <model>.track.h5.

    \b
    Examples:
      gradscope track model.keras data.npz --steps 10
      gradscope track model.keras data.npz --checkpoints 'run/*.weights.h5'
    """
    if (options["steps"] is None) == (not options["checkpoints"]):
        raise click.UsageError("give either --steps K or --checkpoints GLOB.")
    run("track", options)
