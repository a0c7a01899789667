"""The result file: its writer and its lazy reader."""

from gradscope.store.layout import Key
from gradscope.store.reader import open
from gradscope.store.result import Stored
from gradscope.store.writer import Writer

__all__ = ["Key", "Stored", "Writer", "open"]
