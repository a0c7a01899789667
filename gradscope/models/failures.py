"""Turning what goes wrong inside a model into a few plain lines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from gradscope.errors import GradscopeError


class OutOfMemory(GradscopeError):
    """A smaller batch may fit. Users see this only once the batch cannot be made smaller."""

    def __init__(self) -> None:
        super().__init__(
            "out of memory. Choose fewer --weights or layers, or with --reduction batch fewer rows."
        )


@contextmanager
def explained(what: str, unless: type[Exception] = GradscopeError) -> Iterator[None]:
    try:
        yield
    except (GradscopeError, unless):
        raise
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise OutOfMemory() from error
    except Exception as error:
        raise GradscopeError(f"{what}: {cause(error)}\n{_advice(error)}") from error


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
    return (
        "Check that this is the data the model was trained on. Choose other arrays with --x, --y."
    )
