"""The one error that users meet, and the wording that its messages share."""

import difflib
import math
import numbers
from collections.abc import Iterable


class GradscopeError(Exception):
    """The call, a file or the disk is at fault. The message names the cause and the fix."""

    with_flags: str | None = None  # the message, once a public function has named keywords in it


class Doubt(GradscopeError):
    """A guess would decide a number. The message names the option that settles it."""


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
        raise GradscopeError(f"--{option} cannot be {value!r}. Use one of: {listing(choices)}.")


def check_count(option: str, value: object) -> None:
    """Refuse anything but None or a positive whole number."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) > 0):
        raise GradscopeError(f"--{option} must be a whole number from 1 up, not {value!r}.")


def size_text(nbytes: float) -> str:
    """A size as people read it, such as 63.2 MB."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def check_positive(flag: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise GradscopeError(f"--{flag} must be a number above 0, not {value!r}.")
