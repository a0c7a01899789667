from typing import Any

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("rank")
def rank(**options: Any) -> None:
    run("rank", options)
