"""Files that people mistake for a model or for data, known by their first bytes."""

import re

_KINDS = {
    rb"\x80[\x02-\x05]": "a Python pickle, which is never opened because it can run code",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"...\0TFL3": "a TensorFlow Lite model, which has no gradients",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"GGUF.\0": "a GGUF model",
    rb"\x08[\x03-\x0f][\x12\x3a]": "an ONNX model",
    rb"ARROW1": "an Arrow file",
    rb"MATLAB 5": "a MATLAB file from before version 7.3",
    rb"\xd0\xcf\x11\xe0": "an Excel or Office file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF": "a PDF document",
}
# What is surely no model, though it may be data.
_NO_MODELS = {
    rb"\x93NUMPY": "a NumPy array; the model comes first, then the data",
    rb"\s*<(?i:!doctype|html)": "a web page, perhaps from a failed download",
    rb"\x1f\x8b": "gzip-compressed; unpack it first",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"\s*\{": "a JSON file, with no weights",
    rb"[^\0-\x08\x0e-\x1f]+\Z": "a text file",
}


def foreign_kind(head: bytes, as_model: bool = False) -> str | None:
    """What to call a file that starts so, if gradscope cannot read it as data, or as a model."""
    kinds = _KINDS | _NO_MODELS if as_model else _KINDS
    return next((what for start, what in kinds.items() if re.match(start, head, re.DOTALL)), None)
