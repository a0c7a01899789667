import sys

import click

import gradscope
from gradscope.cli.program import printing


@click.command()
@click.argument("path", metavar="RESULT")
@click.argument("name", required=False)
@click.option("--csv", is_flag=True, help="Print the command's table, or NAME's values, as CSV.")
@click.option("--json", is_flag=True, help="Print one JSON object in place of the table.")
def show(path: str, name: str | None, csv: bool, json: bool) -> None:
    """Print a result's table, or one tensor's statistics.

    NAME is a name from the table, or a path such as examples/loss or norms/dense1.kernel.

    \b
    Examples:
      gradscope show model.per-example.h5
      gradscope show model.per-example.h5 dense1.kernel
      gradscope show model.per-example.h5 --csv > examples.csv
    """
    from gradscope.base.text import Terminal
    from gradscope.store.reader import intact
    from gradscope.views.export import csv_lines, summary, to_json
    from gradscope.views.reading.statistics import statistics
    from gradscope.views.render.terminal import draw
    from gradscope.views.results import print_result
    from gradscope.views.sections.tensor import tensor

    if csv and json:
        raise click.UsageError("choose either --csv or --json.")
    with gradscope.open(path) as result, intact(result, asked=name), printing():
        if csv:
            sys.stdout.writelines(csv_lines(result, name))
        elif name is None and json:
            click.echo(to_json(summary(result)))
        elif name is None:
            print_result(result, full=True)
        elif json:
            click.echo(to_json({"name": name, **statistics(result[name])}))
        else:
            draw(terminal := Terminal(), tensor(name, statistics(result[name]), terminal.width))
