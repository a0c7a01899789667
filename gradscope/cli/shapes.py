from gradscope.cli.options import command, weights
from gradscope.cli.running import run


@command("shapes", without=["resume", "workers", "ray"])
@weights
def shapes(**options: object) -> None:
    """Explain the shape of each weight's gradient.

    Says which gradients are dense, IndexedSlices or None and why, and how large a per-example
    result would be. Needs no data, and writes a file only with -o.

    \b
    Example:
      gradscope shapes model.keras
    """
    run("shapes", options, needs_data=False, writes=False)
