"""The declaration of `report`."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from gradscope.base.errors import GradscopeError
from gradscope.base.options import File, Flag
from gradscope.base.public import public

if TYPE_CHECKING:
    from gradscope.api.result import Result


@public
def report(
    results: "File | Result | Iterable[File | Result]",
    output: Annotated[File, Flag("FILE")] = "report.html",
    *,
    force: bool = False,
    samples: Annotated[bool, Flag(off="Keep rows of the data out of the page.")] = True,
) -> Path:
    """Write one HTML page.

    Args:
        results: Paths of result files, or Result objects.
        output: The page. An earlier report there is replaced. Default: report.html.
        force: Replace FILE even if it is not a gradscope report.
        samples: Show the rows of the data that the results hold.
    """
    from gradscope import store
    from gradscope.views.report.page import write

    kinds = str, os.PathLike, store.Stored
    several = isinstance(results, Iterable) and not isinstance(results, kinds)
    given = list(results) if several else [results]  # type: ignore[arg-type]
    if not given or not all(isinstance(one, kinds) for one in given):
        raise GradscopeError("a report needs results: give their paths, or Result objects.")
    path = Path(output).expanduser()
    with ExitStack() as stack:
        opened = [
            one if isinstance(one, store.Stored) else stack.enter_context(store.open(str(one)))
            for one in given
        ]
        write(opened, path, force, samples)
    return path
