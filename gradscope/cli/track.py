from typing import Any

from gradscope.cli.options import command
from gradscope.cli.running import run


@command("track")
def track(**options: Any) -> None:
    run("track", options)
