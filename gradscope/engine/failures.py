"""Turning what goes wrong inside a model into a few plain lines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from gradscope.errors import GradscopeError


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except GradscopeError:
        raise
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise GradscopeError(
            "out of memory. Use a smaller --batch-size, fewer --weights, or fewer rows with "
            "--reduction batch."
        ) from error
    except Exception as error:
        raise GradscopeError(f"{what}: {_cause(error)}\n{_advice(error)}") from error


def _cause(error: Exception) -> str:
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
