"""The command line. Modules here import anything heavy inside functions, so --help is instant."""

import click

from gradscope.api import declaring
from gradscope.cli.building import built
from gradscope.cli.program import CommandGroup
from gradscope.cli.report import report
from gradscope.cli.show import show
from gradscope.version import __version__

SECTIONS: dict[str, list[click.Command]] = {
    "Gradients": [],
    "Analyses": [],
    "Results": [show, report],
}
for _declared in sorted(declaring.COMMANDS, key=lambda command: command.listed):
    SECTIONS[_declared.listed[0]].append(built(_declared))
COMMANDS = [command for section in SECTIONS.values() for command in section]


class Listing(CommandGroup):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{c.name:{width}}", c.get_short_help_str(80)) for c in commands]
                )


@click.group(
    "gradscope",
    cls=Listing,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done; 1 doctor found an error; 2 the call, the files or the disk are at "
    "fault; 130 interrupted. Set GRADSCOPE_DEBUG=1 for tracebacks and TensorFlow's log.",
)
@click.version_option(__version__, prog_name="gradscope")
def main() -> None:
    """Compute the gradients of a saved Keras model, write them to HDF5 and summarise them.

    \b
    Examples:
      gradscope per-example model.keras data.npz
      gradscope intermediate --layer dense1
      gradscope show model.per-example.h5 dense1.kernel

    Run 'gradscope COMMAND --help' for a command's options.
    """
