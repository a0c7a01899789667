from typing import Any

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("report")
def report(**options: Any) -> None:
    run("report", options)
