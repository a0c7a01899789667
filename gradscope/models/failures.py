"""Turning what goes wrong in loading or running a model into a few plain lines."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message

_PACKAGE = str(Path(__file__).parents[1])
# Keras's check of a layer's input, and a lookup or a label out of range.
_MISMATCH = re.compile(r"incompatible with the layer|is not in \[0, |outside the valid range")
_SAVE_AGAIN = "Save or copy the model again."
_UNKNOWN_NAME = re.compile(
    r"(?:Unknown [\w ]+:|Could not locate \w+|Cannot deserialize object of type"
    r"|Could not interpret [\w ]+ identifier:) [`']?([\w>.]+)"
)
_NOISE = re.compile(
    r"\x1b\[\d+m|(?s:(?:[Aa]rguments received by|Call arguments|Full object config"
    r"|Target variable:|\[\[\{\{node).*)|\{\{.*?\}\}"
)


class OutOfMemory(GradscopeError):
    """A smaller batch may fit. Users see this only once the batch cannot be made smaller."""

    def __init__(self) -> None:
        fewer = Message("{--weights=} or layers, or with {--reduction batch} fewer rows.")
        super().__init__("out of memory. Choose fewer " + fewer)


class Failed(GradscopeError):
    """`seen` is the message without its advice."""

    def __init__(self, seen: str, advice: str = "") -> None:
        super().__init__(seen + "\n" + advice if advice else seen)
        self.seen = seen


class ModelFailed(Failed):
    """The model is loaded, and fails when it runs."""


@contextmanager
def explained(what: str, unless: type[Exception] = GradscopeError) -> Iterator[None]:
    """Around a model that runs."""
    try:
        yield
    except (GradscopeError, unless):
        raise
    except Exception as error:
        if _is_a(error, "ResourceExhaustedError") or isinstance(error, MemoryError):
            raise OutOfMemory() from error
        raise ModelFailed(what + f": {cause(error)}", _advice(error)) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong: parsers fail on bad bytes in many ways."""
    try:
        yield
    except GradscopeError:
        raise
    except PermissionError as error:
        raise GradscopeError(f"{path} cannot be read: permission denied.") from error
    except Exception as error:
        raise _damaged(str(path), error) from error


@contextmanager
def loading(failure: str, fix: str, code_files: Iterable[Path] = ()) -> Iterator[None]:
    """Report an exception as `failure`, with the line of the user's code that raised it."""
    try:
        yield
    except GradscopeError:
        raise
    except (Exception, SystemExit) as error:
        if _is_a(error, "DataLossError") or re.search("Read less bytes|not an sstable", str(error)):
            raise _damaged(f"{failure}: it", error) from error
        in_code = _raised_in(code_files, error)
        if not in_code and (unknown := _UNKNOWN_NAME.search(str(error))):
            raise undefined(unknown[1]) from error
        raise Failed(f"{failure}: {in_code or cause(error, brief=True)}", fix) from error


def undefined(name: str) -> GradscopeError:
    """The error for a custom class or function that no code defines."""
    return GradscopeError(
        f"the model uses {name.rpartition('>')[2]!r}, which is not part of Keras.\n"
        + Message("Give the Python file that defines it with {--code FILE.py}.")
    )


def cause(error: BaseException, brief: bool = False) -> str:
    """One line, without TensorFlow's stack and Keras's arguments. `brief` names no layer."""
    # Keras wraps a cause in a message that quotes the whole config.
    text = str(getattr(error, "message", error)).rpartition("Exception encountered: ")[2]
    if brief:
        text = re.sub("Exception encountered when calling .*", "", text)
    text = _NOISE.sub("", text).strip()
    if _is_a(error, "OpError"):
        text = text.rpartition("\n")[2]
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    text, most = (text.rstrip("."), 300) if brief else (text, 400)
    return f"{text[:most]}…" if len(text) > most else text or type(error).__name__


def _is_a(error: BaseException, name: str) -> bool:
    """By name, since telling a model's file from others needs no TensorFlow."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _damaged(what: str, error: BaseException) -> Failed:
    return Failed(f"{what} is truncated or damaged ({cause(error, brief=True)}).", _SAVE_AGAIN)


def _advice(error: Exception) -> str:
    if re.search(r"symbolic ?(`tf\.)?tensor", str(error), re.IGNORECASE):
        return (
            "The model must run as a graph, as in `fit` without run_eagerly: replace .numpy() and "
            "Python tests on tensors with TensorFlow operations."
        )
    if _MISMATCH.search(str(error)):
        fix = Message("Choose other arrays with {--x=}, {--y=}.")
        return "Check that this is the data the model was trained on. " + fix
    installed = Path(str(sys.modules["tensorflow"].__file__)).parents[1]
    libraries = (sysconfig.get_path("stdlib"), str(installed), _PACKAGE, "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "__autograph" not in frame.filename:
            return f"It was raised under {frame.filename}, line {frame.lineno}."
    return "GRADSCOPE_DEBUG=1 shows where it was raised."


def _raised_in(code_files: Iterable[Path], error: BaseException) -> str | None:
    """Describe the first exception of a chain that passed through the user's code."""
    names = {str(file.resolve()): file for file in code_files}
    place = None
    link: BaseException | None = error
    while link is not None:
        frames = traceback.extract_tb(link.__traceback__)
        lines = [(frame.filename, frame.lineno) for frame in frames if frame.filename in names]
        what = cause(link, brief=True)
        if isinstance(link, SyntaxError) and link.filename:
            lines, what = [(link.filename, link.lineno)], link.msg
        if lines:
            file, line = lines[-1]
            place = f"{names.get(file, file)}, line {line}: {type(link).__name__}: {what}"
        link = link.__cause__ or link.__context__
    return place
