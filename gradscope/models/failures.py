"""Turning what goes wrong inside a model into a few plain lines."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message

_PACKAGE = str(Path(__file__).parents[1])
# Keras's check of a layer's input, and a lookup or a label out of range.
_MISMATCH = re.compile(r"incompatible with the layer|is not in \[0, |outside the valid range")


class OutOfMemory(GradscopeError):
    """A smaller batch may fit. Users see this only once the batch cannot be made smaller."""

    def __init__(self) -> None:
        super().__init__(
            Message(
                "out of memory. Choose fewer {--weights=} or layers, or with {--reduction "
                "batch} fewer rows."
            )
        )


class ModelFailed(GradscopeError):
    """`seen` is the message without any advice."""

    def __init__(self, what: str, error: Exception | None = None) -> None:
        self.seen = what if error is None else f"{what}: {cause(error)}"
        super().__init__(self.seen if error is None else f"{self.seen}\n{_advice(error)}")


@contextmanager
def explained(what: str, unless: type[Exception] = GradscopeError) -> Iterator[None]:
    try:
        yield
    except (GradscopeError, unless):
        raise
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise OutOfMemory() from error
    except Exception as error:
        raise ModelFailed(what, error) from error


def cause(error: Exception) -> str:
    """The line that says what happened, without TensorFlow's stack and Keras's arguments."""
    text = re.sub(r"\x1b\[\d+m", "", str(getattr(error, "message", error)))
    text = re.split(r"(Call a|A)rguments received by|\[\[\{\{node", text)[0]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if isinstance(error, tf.errors.OpError):
        lines = lines[-1:]
    return " ".join(lines)[:400] or type(error).__name__


def _advice(error: Exception) -> str:
    if re.search(r"symbolic ?(`tf\.)?tensor", str(error), re.IGNORECASE):
        return (
            "The model must run as a graph, as in `fit` without run_eagerly: replace .numpy() and "
            "Python tests on tensors with TensorFlow operations."
        )
    if _MISMATCH.search(str(error)):
        return Message(
            "Check that this is the data the model was trained on. Choose other arrays with "
            "{--x=}, {--y=}."
        )
    return _place(error) or "GRADSCOPE_DEBUG=1 shows where it was raised."


def _place(error: Exception) -> str | None:
    """The last line of the user's own code that it passed through."""
    libraries = (sysconfig.get_path("stdlib"), str(Path(tf.__file__).parents[1]), _PACKAGE, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f
        for f in frames
        if not f.filename.startswith(libraries) and "__autograph" not in f.filename
    ]
    return f"It was raised under {own[-1].filename}, line {own[-1].lineno}." if own else None
