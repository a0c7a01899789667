"""A function as a command, and carrying out a call of it."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar, cast, get_args, get_origin

from gradscope.base.errors import check_choice
from gradscope.base.options import Flag, Options, parse
from gradscope.base.public import Arguments, public

if TYPE_CHECKING:
    from gradscope.api.result import Result
    from gradscope.run.job import Job
    from gradscope.store import Stored

Returned = TypeVar("Returned")
Section = Literal["Gradients", "Analyses", "Results"]


@dataclass(frozen=True)
class Parameter:
    """An option of a public function, as its annotation and its docstring declare it."""

    name: str
    meaning: str
    default: object
    flag: Flag
    kinds: tuple[object, ...]  # the members of its type's union

    @property
    def choices(self) -> tuple[str, ...]:
        return next((get_args(kind) for kind in self.kinds if get_origin(kind) is Literal), ())

    def check(self, value: object) -> None:
        if self.choices and not (value is None and type(None) in self.kinds):
            check_choice(self.name, value, self.choices)
        self.flag.check(self.name, value)


@dataclass(frozen=True)
class Command:
    name: str
    function: Callable[..., object]
    listed: tuple[Section, int]  # where --help has it
    help: str
    in_one_go: bool  # so it can neither resume nor use workers
    writes: bool  # a result file, even if the user names none


COMMANDS: list[Command] = []


def command(
    name: str, listed: tuple[Section, int], help: str, in_one_go: bool = False, writes: bool = True
) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Make a function public, and a command too. `help` is the command line's."""

    def declare(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        made = public(function)
        COMMANDS.append(Command(name, made, listed, help, in_one_go, writes))
        return made

    return declare


def parameters_of(function: Callable[..., object]) -> list[Parameter]:
    """All but the files that a public function takes first, and what only Python can give."""
    described = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", function.__doc__ or "", re.MULTILINE)
    meanings, found = {name: " ".join(text.split()) for name, text in described}, []
    for name, given in inspect.signature(function).parameters.items():
        if name not in ("model", "data", "results", "progress"):
            [flag] = getattr(given.annotation, "__metadata__", [Flag()])
            kind = given.annotation.__origin__ if flag != Flag() else given.annotation
            kinds = (kind,) if get_origin(kind) in (None, Literal) else get_args(kind)
            found.append(Parameter(name, meanings[name], given.default, flag, kinds))
    return found


def carry_out(
    function: Callable[..., object],
    job: "type[Job] | Callable[..., Stored]",
    given: Mapping[str, object],
) -> "Result":
    """Check a call, whose `locals()` are given, and run it.

    A `Job` takes the function's own arguments. Any other job takes the model, the data and the
    shared options first.
    """
    from gradscope.api.result import Result
    from gradscope.run.driver import run

    own = [one for one in parameters_of(function) if one.name not in Options.__annotations__]
    for parameter in own:
        parameter.check(given[parameter.name])
    arguments = {parameter.name: given[parameter.name] for parameter in own}
    model, data = given["model"], given["data"]
    options = parse(cast(Options, given["options"]))
    if isinstance(job, type):
        return Result(run(job, model, data, arguments, options))
    return Result(job(model, data, options, **arguments))
