from typing import Any

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("influence")
def influence(**options: Any) -> None:
    run("influence", options)
