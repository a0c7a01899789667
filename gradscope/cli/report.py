from contextlib import ExitStack
from pathlib import Path

import click

import gradscope
from gradscope.api.declaring import parameters_of
from gradscope.cli.building import option_for
from gradscope.cli.program import printing


@click.command(params=[option_for(parameter) for parameter in parameters_of(gradscope.report)])
@click.argument("results", metavar="RESULT...", nargs=-1, required=True)
def report(results: tuple[str, ...], **options: Path | bool | None) -> None:
    """Make one self-contained HTML page from result files.

    \b
    Examples:
      gradscope report model.per-example.h5
      gradscope report model.doctor.h5 model.rank.h5 -o review.html
    """
    from gradscope.base.errors import size_text
    from gradscope.base.text import safe
    from gradscope.store.result import holds_samples

    with ExitStack() as stack:
        opened = [stack.enter_context(gradscope.open(path)) for path in results]
        given = {name: value for name, value in options.items() if value is not None}
        path = gradscope.report(opened, **given)  # type: ignore[arg-type]
    with printing():
        click.echo(safe(f"Report: {path} ({size_text(path.stat().st_size)})"))
        if options["samples"] is None and any(map(holds_samples, opened)):
            click.echo("It holds some rows of the data. To leave them out, use --no-samples.")
