from typing import get_args

import click

from gradscope.base.options import Matrix
from gradscope.cli.options import POSITIVE, command, weights
from gradscope.cli.running import run


@command("curvature", without=("resume", "workers", "ray"))
@click.option(
    "--matrix",
    type=click.Choice(get_args(Matrix)),
    help="The Hessian of the mean loss plus the penalty (default), or the Gauss-Newton matrix.",
)
@click.option("--top", metavar="K", type=POSITIVE, help="How many eigenvalues. Default: 5.")
@weights
def curvature(**options: object) -> None:
    """The loss's largest curvatures, and each weight's trace.

    Says which learning rates they allow. It takes many passes over the data, so a few
    hundred rows are a good start. Writes <model>.curvature.h5.

    \b
    Example:
      gradscope curvature model.keras data.npz --sample 256
    """
    run("curvature", options)
