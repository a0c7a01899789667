"""The options that mean the same wherever they apply, and the class of command that takes them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

import click

from gradscope.base.options import MEANINGS, Influence

ABOVE_ZERO = click.FloatRange(min=0, min_open=True)
POSITIVE = click.IntRange(min=1)


class Shared(click.Option):
    """An option that --help lists under its section."""

    section = ""


def _option(*names: str, **settings: Any) -> Shared:
    option = Shared(names, **settings)
    option.help = option.help or MEANINGS[str(option.name)]
    return option


def _flag(*names: str, help: str | None = None) -> Shared:
    return _option(*names, is_flag=True, help=help)


SECTIONS = {
    "Model": [
        _option("--code", metavar="FILE.py[:Name]"),
        _flag("--trust"),
        _flag("--include-frozen"),
    ],
    "Data": [
        _option("--x", metavar="KEY", multiple=True),
        _option("--y", metavar="KEY", multiple=True),
        _option("--sample-weight", metavar="KEY"),
        _option("--class-weight", metavar="CLASS=W,...|balanced"),
        _option("--id", metavar="KEY"),
        _option("--classes", metavar="A,B,...|FILE"),
        _option("--vocabulary", metavar="FILE"),
        _option("--split", metavar="NAME"),
        _option("--scale", metavar="FACTOR"),
        _option("--encoding", metavar="NAME"),
        _option("--header/--no-header", default=None),
    ],
    "Slice": [
        _option("--slice", metavar="START:STOP[:STEP]"),
        _option("--rows", metavar="R,R,...|wrong"),
        _option("--sample", metavar="N", type=POSITIVE),
        _option("--seed", metavar="S", type=click.IntRange(min=0)),
        _option("--batch-size", metavar="B", type=POSITIVE),
    ],
    "Objective": [
        _option("--of", metavar="OBJECTIVE"),
        _option("--loss", metavar="LOSS"),
        _option("--from-logits/--no-from-logits", default=None),
        _flag("--training"),
    ],
    "Output": [
        _option("-o", "--output", metavar="FILE", type=click.Path(path_type=Path, readable=False)),
        _flag("--force"),
        _option(
            "--no-samples",
            "samples",
            flag_value=False,
            default=None,
            help="Keep rows of the data out of the result.",
        ),
        _flag("--resume"),
        _flag("--json", help="Print one JSON object in place of the table."),
        _flag("-q", "--quiet", help="No progress, and no table for a result that is written."),
    ],
    "Scale": [
        _option("--workers", metavar="N", type=POSITIVE),
        _option("--ray", metavar="ADDRESS"),
    ],
}
for _section, _options in SECTIONS.items():
    for _shared in _options:
        _shared.section = _section

weights = click.option(
    "--weights", metavar="PATTERN", multiple=True, help=f"{MEANINGS['weights']} Repeatable."
)

method = click.option(
    "--method",
    type=click.Choice(get_args(Influence)),
    help="Plain inner products (default), or those divided by the curvature, which EK-FAC "
    "approximates and conjugate gradients solve for.",
)
damping = click.option(
    "--damping",
    metavar="NUMBER",
    type=ABOVE_ZERO,
    help="Added to the curvature's eigenvalues. Default: twice their mean.",
)


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                # The metavar says enough; click's "[x>=1]" reads as the option --x.
                record = record[0], record[1].partition("  [x>")[0]
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


def command(name: str, without: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Command]:
    """Declare a command that takes MODEL, DATA and every shared option not named in `without`."""
    files = [click.Argument([argument], required=False) for argument in ("model", "data")]
    shared = [o for section in SECTIONS.values() for o in section if o.name not in without]
    return click.command(
        name,
        cls=Command,
        params=[*files, *shared],
        epilog="Without MODEL or DATA, gradscope uses GRADSCOPE_MODEL and GRADSCOPE_DATA, then the "
        "only model and the only data file in the current folder.",
    )
