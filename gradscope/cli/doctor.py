from typing import Any

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("doctor")
def doctor(**options: Any) -> None:
    run("doctor", options)
