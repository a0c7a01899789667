import click

from gradscope.cli.options import command, weights
from gradscope.cli.running import run


@command("compare")
@click.option(
    "--by",
    metavar="class|output|KEY",
    help="The groups: the labels' classes (default), the model's losses, or a column or array.",
)
@weights
def compare(**options: object) -> None:
    """Which classes, outputs or groups pull against each other.

    Gives the cosines between their mean gradients, over all weights and for each. Writes
    <model>.compare.h5.

    \b
    Examples:
      gradscope compare model.keras data.npz
      gradscope compare model.keras table.csv --by site
    """
    run("compare", options)
