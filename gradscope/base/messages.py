"""A message is a value: text, the options that it names, and a code for programs to go by.

Whoever shows it spells the options, as flags or as Python's keywords. Users' text goes in as a
value and is never searched, so a file named `a --x.csv` keeps its name.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

# A brace that stands for itself, an option, or the place of a value.
_FIELD = re.compile(r"(\{\{|\}\})|\{(-(?:[^{}]|\{[^{}]*\})+)\}|(\{[^{}]*\})")
# What Python takes as it is: quoted text, a number, or a letter that stands for one.
_BARE = re.compile(r"'.*'|[\d./]*|[A-Z]")


class Option(NamedTuple):
    """`value` is True or False for a switch, and empty where the message gives none."""

    name: str
    value: str | bool = ""

    def flag(self) -> str:
        name = self.name.replace("_", "-")
        if isinstance(self.value, bool):
            return f"--{name}" if self.value else f"--no-{name}"
        return f"{'-o' if name == 'output' else f'--{name}'} {self.value}".rstrip()

    def keyword(self) -> str:
        bare = isinstance(self.value, bool) or _BARE.fullmatch(self.value)
        return f"{self.name}={self.value if bare else repr(self.value)}"


class Message(str):
    """`Message("Give {--y KEY} for {}, or add {--trust}.", name)`. As a str, it has flags.

    `{--y=}` names an option without its value. Values fill each `{}` as in `str.format`, and may be
    messages or options themselves. `+` joins a message with another, or with plain text.
    """

    parts: tuple[str | Option, ...]
    code: str

    def __new__(cls, template: str = "", *values: object, code: str = "") -> Self:
        return cls.of(_parsed(template, iter(values)), code)

    @classmethod
    def of(cls, pieces: Iterable[str | Option], code: str = "") -> Self:
        """From pieces that are taken as they are."""
        parts = tuple(p for piece in pieces for p in getattr(piece, "parts", [piece]))
        message = str.__new__(cls, "".join(p if isinstance(p, str) else p.flag() for p in parts))
        message.parts, message.code = parts, code
        return message

    def __add__(self, other: str) -> "Message":
        return Message.of([self, other], self.code)

    def __radd__(self, other: str) -> "Message":
        return Message.of([other, self], self.code)

    def __reduce__(self) -> tuple[object, ...]:
        return Message.of, (self.parts, self.code)

    @property
    def options(self) -> set[str]:
        return {part.name for part in self.parts if isinstance(part, Option)}

    def renamed(self, names: Mapping[str, str]) -> "Message":
        parts = (
            p if isinstance(p, str) else Option(names.get(p.name, p.name), p.value)
            for p in self.parts
        )
        return Message.of(parts, self.code)


def as_message(text: str) -> Message:
    return text if isinstance(text, Message) else Message.of([str(text)])


def with_keywords(text: str) -> str:
    """For a Python caller: `of='class:true'`, where the command line reads `--of class:true`."""
    return "".join(p if isinstance(p, str) else p.keyword() for p in as_message(text).parts)


def _parsed(template: str, values: Iterator[object]) -> Iterator[str | Option]:
    end = 0
    for match in _FIELD.finditer(template):
        yield template[end : match.start()]
        (brace, option, place), end = match.groups(), match.end()
        if brace:
            yield brace[0]
        elif option:
            yield _option(option, values)
        elif isinstance(value := next(values), Message | Option) and place == "{}":
            yield value
        else:
            yield place.format(value)
    yield template[end:]


def _option(written: str, values: Iterator[object]) -> Option:
    flag, _, value = (Message.of(_parsed(p, values)) for p in written.partition(" "))
    name = flag.strip("-=").replace("-", "_")
    if value or flag.endswith("="):
        return Option("output" if name == "o" else name, str(value))
    return Option(name.removeprefix("no_"), not name.startswith("no_"))
