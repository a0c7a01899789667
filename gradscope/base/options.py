"""The options that the commands share, each declared once: for editors, help() and --help."""

import ast
import builtins
import inspect
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    Union,
    cast,
    get_args,
)

from gradscope.base.errors import GradscopeError, nearest
from gradscope.base.messages import Message, Option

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


IN_ONE_GO = ("resume", "workers", "ray")  # of no use to a command that runs in one go
_PLAIN_KINDS = "loss", "step", "output"
Patterns: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True)
class Flag:
    """What an option's type does not say: its bounds, and how the command line takes it."""

    metavar: str | None = None
    least: float | None = None  # as an int, it admits whole numbers alone
    above: float | None = None
    repeats: bool = False
    required: bool = False
    read: Callable[[str], object] | None = None  # of the typed text; may raise ValueError
    off: str | None = None  # the help of --no-NAME, for what is on by default
    section: str = "Options"

    def check(self, name: str, value: object) -> None:
        whole = isinstance(self.least, int)
        number = float(value) if isinstance(value, Integral if whole else Real) else math.nan
        if value is None or (self.least is None and self.above is None):
            return
        if self.above is not None and not self.above < number < math.inf:
            wanted = f"number above {self.above}"
        elif self.least is not None and not self.least <= number < math.inf:
            wanted = f"{'whole number' if whole else 'number'} from {self.least:g} up"
        else:
            return
        raise GradscopeError.of("{} must be a {}, not {!r}.", Option(name), wanted, value)


def _number_or_file(value: str) -> float | Path | str:
    try:
        return value if value == "mean" else float(value)
    except ValueError:
        if not os.path.isfile(path := os.path.expanduser(value)):
            raise ValueError(f"{value!r} is neither a number nor a file, nor 'mean'.") from None
        return Path(path)


Baseline: TypeAlias = Annotated[object, Flag("NUMBER|mean|FILE", read=_number_or_file)]
Count = Flag("K", least=1)
Weights: TypeAlias = Annotated[Patterns, Flag("PATTERN", repeats=True)]
_model, _data, _slice, _objective, _output, _scale = (
    partial(Flag, section=title)
    for title in ("Model", "Data", "Slice", "Objective", "Output", "Scale")
)


class Of(str):
    """What --of says: a kind, and the class, the layers or the function that it names."""

    def __new__(cls, given: object) -> Self:
        name = getattr(given, "__name__", type(given).__name__)
        return str.__new__(cls, f"function:{name}" if callable(given) else given)

    def __init__(self, given: object) -> None:
        self.kind, colon, self.name = self.partition(":")
        self.function: Callable[..., object] | None = (
            given if callable(given) else getattr(given, "function", None)
        )
        kinds = ("class", "layer") if self.name else () if colon else _PLAIN_KINDS
        if self.kind not in kinds and not self.function:
            raise GradscopeError(
                Message("{--of=} cannot be '{}'.\n", given)
                + "Use loss, step, output, class:predicted, class:true, class:K or layer:NAME."
            )
        self.is_loss = self.kind in ("loss", "step")


def is_class_name(word: str) -> bool:
    return not (word in ("predicted", "true") or word.isdecimal())


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def start(self, rows: int, nbytes: int | None, done: int) -> None: ...

    def advance(self, rows: int) -> None: ...


class OptionsButOutput(TypedDict, total=False):
    code: Annotated[str | None, _model("FILE.py[:Name]")]
    """FILE.py with the model's custom classes. FILE.py:Name, a class or factory, takes weights."""
    trust: Annotated[bool, _model()]
    """Allow code stored inside the model file to run."""
    include_frozen: Annotated[bool, _model()]
    """Also differentiate weights that are frozen."""
    x: Annotated[Keys | None, _data("KEY", repeats=True)]
    """The array or column of the inputs. For several inputs, INPUT=KEY for each."""
    y: Annotated[Keys | None, _data("KEY", repeats=True)]
    """The array, column or file of the labels. For several outputs, OUTPUT=KEY for each."""
    sample_weight: Annotated[str | None, _data("KEY")]
    """The array or column of sample weights."""
    class_weight: Annotated[ClassWeight | None, _data("CLASS=W,...|balanced")]
    """Weights for the classes, as in fit: 0=0.5,2=7, or balanced. Other classes weigh 1."""
    id: Annotated[str | None, _data("KEY")]
    """The column or array that names the rows. It is never a feature."""
    classes: Annotated[Keys | None, _data("A,B,...|FILE")]
    """The class names in the model's order: a,b,c or a file of lines. Default: labels, sorted."""
    vocabulary: Annotated[Keys | None, _data("FILE")]
    """The word for each token id: a file of lines. Default: the model's own."""
    split: Annotated[str | None, _data("NAME")]
    """The part of the data, such as train or test."""
    scale: Annotated[float | str | None, _data("FACTOR")]
    """Multiply the inputs by this, such as 1/255."""
    encoding: Annotated[str | None, _data("NAME")]
    """The encoding of text files, such as shift_jis. Default: a UTF, or else Windows-1252."""
    header: Annotated[bool | None, _data()]
    """Whether a text table's first row names its columns. Default: as the file shows."""
    slice: Annotated[str | builtins.slice | None, _slice("START:STOP[:STEP]")]
    """Use these rows of the data, such as 0:256."""
    rows: Annotated[Rows | None, _slice("R,R,...|wrong")]
    """Use these rows, by number or name, such as 59,37 or name:7; or wrong: misclassified ones."""
    sample: Annotated[int | None, _slice("N", least=1)]
    """Use this many rows, drawn at random."""
    seed: Annotated[int, _slice("S", least=0)]
    """The seed of everything random: samples, dropout, noise, projections."""
    batch_size: Annotated[int | None, _slice("B", least=1)]
    """Rows at a time. No result depends on it. Default: sized to memory."""
    of: Annotated[str | Callable[..., object], _objective("OBJECTIVE")]
    """What to differentiate: loss, step, class:predicted|true|K|NAME|WORD, output or layer:NAME."""
    head: Annotated[str | None, _objective("NAME")]
    """The model's output that 'class:' and 'output' refer to. Default: the first, or all."""
    at: Annotated[object, _objective("INDEX|FILE")]
    """The part of a row's output to sum: an index such as 3,2 or 10:20, last, or a .npy mask."""
    against: Annotated[str | int | None, _objective("CLASS")]
    """Subtract this class's score: why that class, and not this one?"""
    loss: Annotated[object, _objective("LOSS")]
    """A Keras loss in place of the compiled one, such as mse or 'Huber(delta=0.05)'."""
    from_logits: Annotated[bool | None, _objective()]
    """Whether the model's outputs are logits. Default: as compiled."""
    training: Annotated[bool, _objective()]
    """Turn dropout on, with a fresh mask for each row."""
    force: Annotated[bool, _output()]
    """Replace the output even if it is not this command's result. Never a model or an input."""
    samples: Annotated[bool, _output(off="Keep rows of the data out of the result.")]
    """Keep a few rows of the data in the result, to show beside the answers. Default: yes."""
    resume: Annotated[bool, _output()]
    """Carry on from where the same run was interrupted."""
    workers: Annotated[int | None, _scale("N", least=1)]
    """Use this many local Ray workers."""
    ray: Annotated[str | None, _scale("ADDRESS")]
    """Use the Ray cluster at this address."""
    progress: Progress | bool | None
    """True for a progress bar, or an object that is told of notes, the start and each batch."""


class Options(OptionsButOutput, total=False):
    output: Annotated[File | None, _output("FILE")]
    """The result file. An earlier result of the same command is replaced."""


class _Arguments(TypedDict):
    model: Model
    """The path of a saved model, or a live one."""
    data: object
    """The path of a file or an image folder; arrays as (x, y); a dict, DataFrame or dataset."""
    weights: Weights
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
    **{n: False if get_args(k)[0] is bool else None for n, k in Options.__annotations__.items()},
    "seed": 0,
    "of": "loss",
    "samples": True,
}


def parse(given: Mapping[str, object]) -> Options:
    """Every option, checked, with its default where none is given."""
    for name, value in given.items():
        if name not in DEFAULTS:
            raise GradscopeError(
                f"there is no option '{name}'.\nNearest names: {nearest(name, DEFAULTS)}."
            )
        for flag in getattr(Options.__annotations__[name], "__metadata__", ()):
            flag.check(name, value)
    options = DEFAULTS | {name: value for name, value in given.items() if value is not None}
    return cast(Options, options | {"of": Of(options["of"])})


# These take a file. The others take the name of an array, which may be a .npy file.
_FILES = ("code", "classes", "vocabulary", "baseline", "query", "checkpoints")
_ARRAYS = ("x", "y", "sample_weight", "id", "by", "at", "query_x", "query_y")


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
