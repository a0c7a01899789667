"""The one error that users meet, and the wording that its messages share."""

import difflib
from collections.abc import Iterable
from typing import Self

from gradscope.base.messages import Message, Option, as_message, with_keywords


class GradscopeError(Exception):
    """The call, a file or the disk is at fault. The message names the cause and the fix."""

    for_python = False  # once it has left a public function, it names keywords and not flags

    @classmethod
    def of(cls, template: str, *values: object) -> Self:
        """With a `Message`, whose template may name options."""
        return cls(Message(template, *values))

    @property
    def message(self) -> Message:
        return as_message(self.args[0] if self.args else "")

    def __str__(self) -> str:
        return with_keywords(self.message) if self.for_python else str(self.message)


class Doubt(GradscopeError):
    """A guess would decide a number. The message names the option that settles it."""


class BadLabels(GradscopeError):
    """The labels of an output are not what its loss takes."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.output)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def nearest(word: str, names: Iterable[str]) -> str:
    """List the names most like a mistyped word."""
    return listing(difflib.get_close_matches(word, list(names), n=5, cutoff=0))


def missing_extra(purpose: str, package: str, extra: str) -> GradscopeError:
    """The error for an optional package that is not installed."""
    return GradscopeError(
        f"{purpose} needs the package {package}, which is not installed.\n"
        f"Install it with: pip install {package}   (or, in a checkout: pip install '.[{extra}]')"
    )


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        text = Message(
            "{} cannot be {!r}. Use one of: {}.", Option(option), value, listing(choices)
        )
        raise GradscopeError(text)


def size_text(nbytes: float) -> str:
    """A size as people read it, such as 63.2 MB."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"
