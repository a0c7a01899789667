"""Turning the exceptions of h5py, Keras and users' code into errors of a few lines."""

import contextlib
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message

_SAVE_AGAIN = "Save or copy the model again."
_UNKNOWN_NAME = re.compile(
    r"(?:Unknown [\w ]+:|Could not locate \w+|Cannot deserialize object of type"
    r"|Could not interpret [\w ]+ identifier:) [`']?([\w>.]+)"
)
_PADDING = re.compile(
    r"\x1b\[\d+m|Exception encountered when calling .*|\{\{.*?\}\}"
    r"|(?s:(?:[Aa]rguments received by|Call arguments|Full object config|Target variable:).*)"
)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong: parsers fail on bad bytes in many ways."""
    try:
        yield
    except GradscopeError:
        raise
    except PermissionError as error:
        raise GradscopeError(f"{path} cannot be read: permission denied.") from error
    except Exception as error:
        raise GradscopeError(
            f"{path} is truncated or damaged ({summary(error)}).\n{_SAVE_AGAIN}"
        ) from error


@contextlib.contextmanager
def explained(failure: str, fix: str, code_files: Iterable[Path] = ()) -> Iterator[None]:
    """Report an exception as `failure`, with the line of the user's code that raised it."""
    try:
        yield
    except GradscopeError:
        raise
    except (Exception, SystemExit) as error:
        if _is_damage(error):
            message = f"{failure}: it is truncated or damaged ({summary(error)}).\n{_SAVE_AGAIN}"
        elif place := _place(error, code_files):
            message = f"{failure}: {place}\n{fix}"
        elif unknown := _UNKNOWN_NAME.search(str(error)):
            raise undefined(unknown[1]) from error
        else:
            message = f"{failure}: {summary(error)}\n{fix}"
        raise GradscopeError(message) from error


def undefined(name: str) -> GradscopeError:
    """The error for a custom class or function that no code defines."""
    return GradscopeError(
        f"the model uses {name.rpartition('>')[2]!r}, which is not part of Keras.\n"
        + Message("Give the Python file that defines it with {--code FILE.py}.")
    )


def summary(error: BaseException) -> str:
    """An exception's message as one short line of plain text."""
    # Keras wraps a cause in a message that quotes the whole config.
    text = _PADDING.sub("", str(error).rpartition("Exception encountered: ")[2])
    text = "".join(filter(str.isprintable, " ".join(text.split()))).rstrip(".")
    return text[:300] + "…" * (len(text) > 300) or type(error).__name__


def _is_damage(error: BaseException) -> bool:
    """Whether TensorFlow found a checkpoint's files cut short or corrupt."""
    is_lost = type(error).__name__ == "DataLossError"
    return is_lost or re.search("Read less bytes|not an sstable", str(error)) is not None


def _place(error: BaseException, code_files: Iterable[Path]) -> str | None:
    """Describe the first exception of a chain that passed through the user's code."""
    names = {str(file.resolve()): file for file in code_files}
    place = None
    cause: BaseException | None = error
    while cause is not None:
        frames = traceback.extract_tb(cause.__traceback__)
        lines = [(frame.filename, frame.lineno) for frame in frames if frame.filename in names]
        what = summary(cause)
        if isinstance(cause, SyntaxError) and cause.filename:
            lines, what = [(cause.filename, cause.lineno)], cause.msg
        if lines:
            file, line = lines[-1]
            place = f"{names.get(file, file)}, line {line}: {type(cause).__name__}: {what}"
        cause = cause.__cause__ or cause.__context__
    return place
