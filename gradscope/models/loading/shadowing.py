"""Replacing a class's method for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(kind: type, name: str, method: object) -> Iterator[None]:
    own = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(kind, name)
        else:
            setattr(kind, name, own)
