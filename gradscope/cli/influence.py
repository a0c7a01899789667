import click

from gradscope.cli.options import POSITIVE, command, damping, method, weights
from gradscope.cli.running import run


@command("influence")
@click.option(
    "--query",
    metavar="DATA",
    required=True,
    type=click.Path(exists=True),
    help="The examples to explain, with their labels. Read as DATA is.",
)
@click.option("--query-slice", metavar="START:STOP[:STEP]", help="Use these rows of the query.")
@click.option("--query-rows", metavar="R,R,...|wrong", help="As --rows, for the query.")
@click.option("--query-split", metavar="NAME", help="As --split, for the query.")
@click.option("--query-x", metavar="KEY", multiple=True, help="As --x, for the query.")
@click.option("--query-y", metavar="KEY", multiple=True, help="As --y, for the query.")
@click.option(
    "--top", metavar="K", type=POSITIVE, help="Examples to list on each side. Default: 5."
)
@weights
@method
@damping
@click.option(
    "--checkpoints",
    metavar="GLOB",
    help="Sum over these saved models or weights files (TracIn). Put the pattern in quotes.",
)
@click.option(
    "--project",
    metavar="K",
    type=POSITIVE,
    help="Compare random projections to K numbers: approximate, and faster for many queries.",
)
def influence(**options: object) -> None:
    """The training examples that most help and hurt each query.

    A score is positive where a small step on the example lowers the query's loss. --method ekfac
    divides that step by the curvature, which orders the examples more as retraining would.
    DATA is the training data. Writes <model>.influence.h5.

    \b
    Examples:
      gradscope influence model.keras train.npz --query test.npz --query-slice 0:4
      gradscope influence --query test.npz --checkpoints 'run/*.weights.h5'
    """
    run("influence", options)
