"""The options that the commands share, each declared once: for editors, help() and --help."""

import ast
import builtins
import inspect
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypedDict, Union

if TYPE_CHECKING:
    import keras

File: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = Union[File, "keras.Model"]
Keys: TypeAlias = File | Sequence[File]
ClassWeight: TypeAlias = str | Mapping[int, float] | Mapping[str, float]

Reduction = Literal["mean", "sum", "batch"]
Store = Literal["full", "compact", "norms"]
Attribution = Literal["gradient", "times-input", "smoothgrad", "integrated"]
Matrix = Literal["hessian", "ggn"]
Influence = Literal["dot", "ekfac", "cg"]
Ranking = Literal["norm", "self-influence", "loss"]
Rows: TypeAlias = str | int | Sequence[int] | Sequence[str]


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def start(self, rows: int, nbytes: int | None, done: int) -> None: ...

    def advance(self, rows: int) -> None: ...


class OptionsButOutput(TypedDict, total=False):
    code: str | None
    """FILE.py with the model's custom classes. FILE.py:Name, a class or factory, takes weights."""
    trust: bool
    """Allow code stored inside the model file to run."""
    include_frozen: bool
    """Also differentiate weights that are frozen."""
    x: Keys | None
    """The array or column of the inputs. For several inputs, INPUT=KEY for each."""
    y: Keys | None
    """The array, column or file of the labels. For several outputs, OUTPUT=KEY for each."""
    sample_weight: str | None
    """The array or column of sample weights."""
    class_weight: ClassWeight | None
    """Weights for the classes, as in fit: 0=0.5,2=7, or balanced. Other classes weigh 1."""
    id: str | None
    """The column or array that names the rows. It is never a feature."""
    classes: Keys | None
    """The class names in the model's order: a,b,c or a file of lines. Default: labels, sorted."""
    vocabulary: Keys | None
    """The word for each token id: a file of lines. Default: the model's own."""
    split: str | None
    """The part of the data, such as train or test."""
    scale: float | str | None
    """Multiply the inputs by this, such as 1/255."""
    encoding: str | None
    """The encoding of text files, such as shift_jis. Default: a UTF, or else Windows-1252."""
    header: bool | None
    """Whether a text table's first row names its columns. Default: as the file shows."""
    slice: str | builtins.slice | None
    """Use these rows of the data, such as 0:256."""
    rows: Rows | None
    """Use these rows, by number or name, such as 59,37 or name:7; or wrong: misclassified ones."""
    sample: int | None
    """Use this many rows, drawn at random."""
    seed: int
    """The seed of everything random: samples, dropout, noise, projections."""
    batch_size: int | None
    """Rows at a time. No result depends on it. Default: sized to memory."""
    of: str
    """What to differentiate: loss, step, class:predicted|true|K|NAME, output or layer:NAME."""
    loss: object
    """A Keras loss in place of the compiled one, such as mse or 'Huber(delta=0.05)'."""
    from_logits: bool | None
    """Whether the model's outputs are logits. Default: as compiled."""
    training: bool
    """Turn dropout on, with a fresh mask for each row."""
    force: bool
    """Replace the output even if it is not this command's result. Never a model or an input."""
    samples: bool
    """Keep a few rows of the data in the result, to show beside the answers. Default: yes."""
    resume: bool
    """Carry on from where the same run was interrupted."""
    workers: int | None
    """Use this many local Ray workers."""
    ray: str | None
    """Use the Ray cluster at this address."""
    progress: Progress | bool | None
    """True for a progress bar, or an object that is told of notes, the start and each batch."""


class Options(OptionsButOutput, total=False):
    output: File | None
    """The result file. An earlier result of the same command is replaced."""


class _Arguments(TypedDict):
    model: Model
    """The path of a saved model, or a live one."""
    data: object
    """The path of a file or an image folder; arrays as (x, y); a dict, DataFrame or dataset."""
    weights: str | Sequence[str] | None
    """Weights by name (dense1.kernel), by layer, by a glob, or 'last'. Default: all."""


def _meanings(kind: type) -> dict[str, str]:
    """Editors read the text under a field, but Python keeps it only in the source."""
    found = {}
    for field, text in itertools.pairwise(ast.walk(ast.parse(inspect.getsource(kind)))):
        match field, text:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(meaning))):
                found[name] = meaning
    return found


MEANINGS = _meanings(_Arguments) | _meanings(OptionsButOutput) | _meanings(Options)
DEFAULTS: dict[str, object] = {
    **{name: False if kind is bool else None for name, kind in Options.__annotations__.items()},
    "seed": 0,
    "of": "loss",
    "samples": True,
}

# These take a file. The others take the name of an array, which may be a .npy file.
_FILES = ("code", "classes", "vocabulary", "baseline", "query", "checkpoints")
_ARRAYS = ("x", "y", "sample_weight", "id", "by", "query_x", "query_y")


def named_files(options: Mapping[str, object]) -> list[Path]:
    """What may be a file among the options, such as y.npy in --y out=y.npy."""
    found = []
    for name in (*_FILES, *_ARRAYS):
        given = options.get(name)
        for value in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(value, str | os.PathLike):
                continue
            text = os.fspath(value)
            if name == "code":
                text = re.sub(r":\w+$", "", text)
            if name in _ARRAYS:
                text = text.split("=", 1)[-1]
            if name in _FILES or text.lower().endswith(".npy") or os.path.isfile(text):
                found.append(Path(os.path.expanduser(text)))
    return found
