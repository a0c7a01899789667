from typing import get_args

import click

from gradscope.base.options import Store
from gradscope.cli.options import POSITIVE, command, weights
from gradscope.cli.running import run


@command("per-example")
@weights
@click.option(
    "--store",
    type=click.Choice(get_args(Store)),
    help="Keep every gradient (default), a smaller lossless form of it, or only its norm.",
)
@click.option(
    "--project",
    metavar="K",
    type=POSITIVE,
    help="Add a random projection to K numbers an example, which keeps inner products.",
)
def per_example(**options: object) -> None:
    """Each example's own gradient, for each weight.

    Row i is the gradient of example i's loss alone. Writes <model>.per-example.h5.

    \b
    Examples:
      gradscope per-example model.keras data.npz --slice 0:256
      gradscope per-example --weights last --store norms
    """
    run("per_example", options)
