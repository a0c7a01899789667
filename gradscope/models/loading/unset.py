"""Noticing the variables that a loader left as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gradscope.base.errors import listing
from gradscope.models.runtime import import_tensorflow

# Marks a variable as unset. Not NaN, which a diverged model really holds.
_UNSET = -12345.678


@contextlib.contextmanager
def all_set(variables: list[Any], keep: bool = True) -> Iterator[None]:
    """Raise unless the block assigns every float variable; undo it on failure, or unless `keep`.

    Keras skips weights silently in several ways, so this watches the values themselves.
    """
    tf = import_tensorflow()
    variables = [v for v in variables if hasattr(v, "assign")]
    before = [tf.convert_to_tensor(v) for v in variables]
    marked = [
        (variable, tf.constant(_UNSET, value.dtype))
        for variable, value in zip(variables, before, strict=True)
        if value.dtype.is_floating and value.shape.num_elements()
    ]
    undo = True
    try:
        for variable, mark in marked:
            variable.assign(tf.fill(variable.shape, mark))
        yield
        unset = [v for v, mark in marked if tf.reduce_all(tf.convert_to_tensor(v) == mark)]
        if unset:
            names = listing((getattr(v, "path", v.name) for v in unset), most=4)
            raise ValueError(f"it has no value for {names}")
        undo = not keep
    finally:
        if undo:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)
