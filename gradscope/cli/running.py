"""What every computing command does: find the files, call the library, print the result."""

import os
import sys
from collections.abc import Collection
from contextlib import nullcontext, redirect_stdout
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import gradscope
from gradscope.api.declaring import Command
from gradscope.base.options import named_files
from gradscope.cli.program import printing

if TYPE_CHECKING:
    from gradscope.store import Stored


def run(command: Command, /, **options: Any) -> None:
    """Call the command's function with the options that were given, and print its result."""
    from gradscope.base.progress import Progress
    from gradscope.cli.discover import discover
    from gradscope.models.runtime import import_tensorflow
    from gradscope.store.target import can_resume, check_target, writing

    given: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if value is not None and value != ()
    }
    as_json, quiet = given.pop("json"), given.pop("quiet")
    progress = None if quiet else Progress()

    # All that can be refused without TensorFlow comes first, as importing it takes seconds.
    model, data = discover(
        given.pop("model", None),
        given.pop("data", None),
        code=given.get("code"),
        needs_data=signature(command.function).parameters["data"].default is not None,
        taken=named_files(given),
        query=given.get("query"),
        note=progress.note if progress else lambda text: None,
    )
    if command.writes:
        given.setdefault("output", Path(f"{Path(os.path.abspath(model)).stem}.{command.name}.h5"))
    if output := given.get("output"):
        given["output"] = output = Path(os.path.expanduser(output))
        with writing(output):
            read = [model, *filter(None, [data]), *filter(os.path.isfile, named_files(given))]
            check_target(output, read, given.get("force", False), command.name)

    try:
        # What the user's own code prints must not end up in the table or the JSON.
        with redirect_stdout(sys.stderr), progress or nullcontext():
            import_tensorflow(quiet=True)
            function = getattr(gradscope, command.function.__name__)
            result = function(model, data, progress=progress, **given)
    except BaseException as error:
        if output and can_resume(output) and not given.get("resume"):
            error.add_note("The rows so far are kept: add --resume to carry on from there.")
        raise
    with result:
        _print(result, as_json, quiet, progress.said if progress else ())
    if any(finding["severity"] == "error" for finding in result.records.get("findings", [])):
        click.get_current_context().exit(1)


def _print(result: "Stored", as_json: bool, quiet: bool, said: Collection[str]) -> None:
    from gradscope.base.text import Terminal
    from gradscope.store.layout import HOLDS_SAMPLES
    from gradscope.store.result import holds_samples
    from gradscope.views.drawing.blocks import Text
    from gradscope.views.export import summary, to_json
    from gradscope.views.kinds.doctor import title_of
    from gradscope.views.render.terminal import draw
    from gradscope.views.results import print_result, warnings

    with printing():
        if as_json:
            click.echo(to_json(summary(result)))
        elif quiet and result.path:
            serious = [f for f in result.records.get("findings", []) if f["severity"] != "note"]
            draw(Terminal(stderr=True), warnings(result) + [Text(title_of(f)) for f in serious])
            if holds_samples(result):
                click.echo(HOLDS_SAMPLES, err=True)
        else:
            one_screen = sys.stdout.isatty() and sys.stderr.isatty()
            print_result(result, full=not result.path, said=said if one_screen else ())
