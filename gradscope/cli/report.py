import click

import gradscope
from gradscope.cli.program import printing


@click.command()
@click.argument("results", metavar="RESULT...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="report.html",
    help="The page. An earlier report there is replaced. Default: report.html.",
)
@click.option("--force", is_flag=True, help="Replace FILE even if it is not a gradscope report.")
def report(results: tuple[str, ...], output: str, force: bool) -> None:
    """Make one self-contained HTML page from result files.

    \b
    Examples:
      gradscope report model.per-example.h5
      gradscope report model.doctor.h5 model.rank.h5 -o review.html
    """
    from gradscope.errors import size_text
    from gradscope.text import safe

    path = gradscope.report(results, output, force=force)
    with printing():
        click.echo(safe(f"Report: {path} ({size_text(path.stat().st_size)})"))
