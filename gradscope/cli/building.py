"""A click command from a declaration in `api/`."""

import inspect
from functools import partial
from pathlib import Path

import click

from gradscope.api.declaring import Command, Parameter, parameters_of
from gradscope.base.options import IN_ONE_GO
from gradscope.cli.running import run

_SECTIONS = ("Options", "Model", "Data", "Slice", "Objective", "Output", "Scale")


class Sectioned(click.Option):
    """An option that --help lists under its section."""

    section = "Options"


class Built(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _SECTIONS}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                # The metavar says enough; click's "[x>=1]" reads as the option --x.
                record = record[0], record[1].partition("  [x>")[0]
                sections[getattr(parameter, "section", "Options")].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)


def option_for(parameter: Parameter) -> click.Option:
    """Left out, it is None and is not passed on, so defaults live in the library alone."""
    name, flag, text = parameter.name, parameter.flag, parameter.meaning
    spelled = name.replace("_", "-")
    if parameter.default is True:
        option = Sectioned([f"--no-{spelled}", name], flag_value=False, default=None, help=flag.off)
    elif bool in parameter.kinds:
        negation = f"/--no-{spelled}" if parameter.default is None else ""
        option = Sectioned([f"--{spelled}{negation}"], is_flag=True, default=None, help=text)
    else:
        option = Sectioned(
            ["-o", "--output"] if name == "output" else [f"--{spelled}"],
            type=_type_of(parameter),
            metavar=flag.metavar,
            multiple=flag.repeats,
            required=flag.required,
            help=f"{text} Repeatable." if name == "weights" else text,
        )
    option.section = flag.section
    return option


def _type_of(parameter: Parameter) -> object:
    flag = parameter.flag
    if parameter.choices:
        return click.Choice(parameter.choices)
    if flag.least is not None:
        least = flag.least
        return click.IntRange(least) if isinstance(least, int) else click.FloatRange(least)
    if flag.above is not None:
        return click.FloatRange(min=flag.above, min_open=True)
    return click.Path(path_type=Path, readable=False) if parameter.name == "output" else flag.read


def built(command: Command) -> click.Command:
    """For a function that takes a model and data."""
    left_out = IN_ONE_GO if command.in_one_go else ()
    parameters = [one for one in parameters_of(command.function) if one.name not in left_out]
    options = list(map(option_for, sorted(parameters, key=lambda one: one.name != "output")))
    for names, text in (
        (["--json"], "Print one JSON object in place of the table."),
        (["-q", "--quiet"], "No progress, and no table for a result that is written."),
    ):
        options.append(option := Sectioned(names, is_flag=True, help=text))
        option.section = "Output"
    return Built(
        command.name,
        callback=partial(run, command),
        params=[*(click.Argument([name], required=False) for name in ("model", "data")), *options],
        help=inspect.cleandoc(command.help),
        epilog="Without MODEL or DATA, gradscope uses GRADSCOPE_MODEL and GRADSCOPE_DATA, then the "
        "only model and the only data file in the current folder.",
    )
