"""The options that mean the same wherever they apply, and the class of command that takes them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

POSITIVE = click.IntRange(min=1)


class Shared(click.Option):
    """An option that --help lists under its section."""

    section = ""


def _option(*names: str, **settings: Any) -> Shared:
    return Shared(names, **settings)


def _flag(*names: str, help: str) -> Shared:
    return Shared(names, is_flag=True, help=help)


SECTIONS = {
    "Model": [
        _option(
            "--code",
            metavar="FILE.py[:Name]",
            help="File with the model's custom classes. Name is a model class or factory; MODEL "
            "is then its weights file.",
        ),
        _flag("--trust", help="Allow code stored inside the model file to run."),
        _flag("--include-frozen", help="Also differentiate weights that are frozen."),
    ],
    "Data": [
        _option(
            "--x",
            metavar="KEY",
            multiple=True,
            help="Array or column of the inputs. Repeat as INPUT=KEY for several inputs.",
        ),
        _option(
            "--y",
            metavar="KEY",
            multiple=True,
            help="Array, column or file of the labels. Repeat as OUTPUT=KEY for several outputs.",
        ),
        _option("--sample-weight", metavar="KEY", help="Array or column of sample weights."),
        _option("--split", metavar="NAME", help="Part of the data, such as train or test."),
        _option("--scale", metavar="FACTOR", help="Multiply the inputs, as in --scale 1/255."),
    ],
    "Slice": [
        _option("--slice", metavar="START:STOP[:STEP]", help="Use these rows of DATA."),
        _option("--sample", metavar="N", type=POSITIVE, help="Use N rows drawn at random."),
        _option(
            "--seed",
            metavar="S",
            type=click.IntRange(min=0),
            help="Seed of everything random: samples, dropout, noise, projections.",
        ),
        _option(
            "--batch-size",
            metavar="B",
            type=POSITIVE,
            help="Rows at a time. No result depends on it. Default: sized to memory.",
        ),
    ],
    "Objective": [
        _option(
            "--of",
            metavar="OBJECTIVE",
            help="What to differentiate: loss (default), class:predicted, class:true, class:K, "
            "output or layer:NAME.",
        ),
        _option("--loss", metavar="NAME", help="A Keras loss, in place of the compiled one."),
        _option(
            "--from-logits/--no-from-logits",
            default=None,
            help="Whether the model's outputs are logits. Default: as compiled.",
        ),
        _flag("--training", help="Turn dropout on, with a fresh mask for each row."),
    ],
    "Output": [
        _option(
            "-o",
            "--output",
            metavar="FILE",
            type=click.Path(path_type=Path, readable=False),
            help="The result file. An earlier result there is replaced.",
        ),
        _flag("--force", help="Replace FILE even if it is not a gradscope result."),
        _flag("--resume", help="Carry on from where the same command was interrupted."),
        _flag("--json", help="Print one JSON object in place of the table."),
        _flag("-q", "--quiet", help="No progress, and no table for a result that is written."),
    ],
    "Scale": [
        _option("--workers", metavar="N", type=POSITIVE, help="Use N local Ray workers."),
        _option("--ray", metavar="ADDRESS", help="Use the Ray cluster at this address."),
    ],
}
for _section, _options in SECTIONS.items():
    for _shared in _options:
        _shared.section = _section

weights = click.option(
    "--weights",
    metavar="PATTERN",
    multiple=True,
    help="A weight (dense1.kernel), a layer, a glob or 'last'. Repeatable. Default: all.",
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
