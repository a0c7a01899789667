"""Where a report may go, and writing it there in one step."""

from pathlib import Path

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.store.reader import is_result
from gradscope.store.result import Stored, sources
from gradscope.store.target import check_place, replacing, writing

# Every report starts so, which is how an earlier one is told from the user's own page.
OPENING = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    '<meta name="generator" content="gradscope report">'
)


def check(path: Path, results: list[Stored], force: bool) -> None:
    with writing(path):
        check_place(path, [file for result in results for file in sources(result.attrs)])
        if not path.exists():
            return
        if any(r.path and r.path.exists() and path.samefile(r.path) for r in results):
            advice = Message("Choose another name with {-o=}, such as report.html.")
            raise GradscopeError(
                f"the output {path} is a result that this report reads.\n" + advice
            )
        with path.open("rb") as file:
            if force or file.read(len(OPENING)) == OPENING.encode():
                return
    what = "is a gradscope result" if is_result(path) else "exists and is not a gradscope report"
    advice = Message("Choose another name with {-o=}, or replace it with {--force}.")
    raise GradscopeError(f"{path} {what}.\n" + advice)


def save(path: Path, page: str) -> None:
    with writing(path), replacing(path, sync=True) as file:
        file.write(page.encode())
