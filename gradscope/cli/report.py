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
@click.option("--no-samples", is_flag=True, help="Keep rows of the data out of the page.")
def report(results: tuple[str, ...], output: str, force: bool, no_samples: bool) -> None:
    """Make one self-contained HTML page from result files.

    \b
    Examples:
      gradscope report model.per-example.h5
      gradscope report model.doctor.h5 model.rank.h5 -o review.html
    """
    from gradscope.base.errors import size_text
    from gradscope.base.text import safe

    path = gradscope.report(results, output, force=force, samples=not no_samples)
    with printing():
        click.echo(safe(f"Report: {path} ({size_text(path.stat().st_size)})"))
        if not no_samples and any(map(_holds_samples, results)):
            click.echo("It holds some rows of the data. To leave them out, use --no-samples.")


def _holds_samples(path: str) -> bool:
    from gradscope.store.result import holds_samples

    with gradscope.open(path) as result:
        return holds_samples(result)
