"""Data from files and live objects: read a batch at a time, and checked against the model."""

from gradscope.base.spec import Batch, Input, Output, Signature
from gradscope.data.advice import logits_warning, pixel_warning
from gradscope.data.batches import Data, check_batch
from gradscope.data.formats import is_data
from gradscope.data.options import DataOptions
from gradscope.data.source import Source, open_source
from gradscope.data.synthetic import synthetic

__all__ = [
    "Batch",
    "Data",
    "DataOptions",
    "Input",
    "Output",
    "Signature",
    "Source",
    "check_batch",
    "is_data",
    "logits_warning",
    "open_source",
    "pixel_warning",
    "synthetic",
]
