import click

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("intermediate")
@click.option(
    "--layer",
    metavar="PATTERN",
    multiple=True,
    help="A layer (dense1, base.conv1), a glob or 'last'. Repeatable. Default: all.",
)
@click.option("--pre-activation", is_flag=True, help="Look before the layer's own activation.")
@click.option("--activations", is_flag=True, help="Also store the layers' outputs.")
@click.option(
    "--gradcam",
    is_flag=True,
    help="Also store Grad-CAM maps. The defaults become --of class:predicted and the last "
    "convolutional feature map.",
)
def intermediate(**options: object) -> None:
    """Each example's gradient at the layers' outputs.

    Writes <model>.intermediate.h5.

    \b
    Examples:
      gradscope intermediate --layer dense1
      gradscope intermediate --gradcam
    """
    run("intermediate", options)
