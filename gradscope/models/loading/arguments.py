"""Noticing the arguments of the user's classes that a file did not save."""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from unittest.mock import patch

from gradscope.models.loading.libraries import is_keras2, private
from gradscope.models.loading.limits import config_nodes
from gradscope.models.runtime import version_numbers

_LIBRARIES = ("keras", "tf_keras", "keras_hub", "tensorflow", "builtins")
_NO_NUMBERS = ("name", "trainable", "dtype", "seed")
_INPUT_SIZES = ("input_dim", "input_shape", "batch_input_shape")  # old layers pass them on
# The functions that make an object from its config. Any other caller is the user's own code,
# which passes now what it passed in training.
_REVIVERS = ("from_config", "deserialize_keras_object", "create")


@dataclass(frozen=True)
class Argument:
    kind: type
    name: str

    def __str__(self) -> str:
        return f"{self.kind.__name__}'s {self.name}"

    @property
    def default(self) -> object:
        return _defaults(self.kind)[self.name]


class Watch:
    """Sees how the objects of one file are created, and can pass them other values."""

    def __init__(self, library: ModuleType, saved_by: str | None) -> None:
        self._library, self._saved_by = library, saved_by
        self._unsaved: dict[Argument, None] = {}
        self.instead: dict[Argument, object] = {}

    def take(self) -> list[Argument]:
        """The arguments that got their defaults since the last call."""
        found, self._unsaved = list(self._unsaved), {}
        return found

    @contextlib.contextmanager
    def over(self, config: object, custom: Mapping[str, object]) -> Iterator[None]:
        """Watch the user's classes that a config names."""
        kinds = set()
        for node in config_nodes(config):
            name = str(node.get("class_name"))
            found = (
                self._library.saving.get_registered_object(str(node.get("registered_name")), custom)
                or self._library.saving.get_registered_object(name, custom)
                or getattr(sys.modules.get(str(node.get("module"))), name, None)
            )
            if isinstance(found, type) and _is_users(found) and _defaults(found):
                kinds.add(found)
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(patch.object(kind, "__init__", self._watching(kind)))
            yield

    def _watching(self, kind: type) -> Callable[..., None]:
        original: Callable[..., None] = inspect.getattr_static(kind, "__init__")
        signature, defaults = inspect.signature(original), _defaults(kind)

        @functools.wraps(original)
        def initialise(instance: object, /, *args: object, **kwargs: object) -> None:
            if type(instance) is kind and sys._getframe(1).f_code.co_name in _REVIVERS:
                given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
                for name in self._lost(kind, defaults, given):
                    self._unsaved[argument := Argument(kind, name)] = None
                    if argument in self.instead:
                        kwargs[name] = self.instead[argument]
            original(instance, *args, **kwargs)

        vars(initialise)["__signature__"] = signature  # Keras reads it with getfullargspec
        return initialise

    def _lost(self, kind: type, defaults: dict[str, object], given: dict[str, object]) -> list[str]:
        """A layer with no get_config of its own saves what it was given, but a model may not."""
        library, absent = self._library, [name for name in defaults if name not in given]
        if issubclass(kind, library.Sequential):  # its layers are added afterwards
            return [name for name in absent if name != "layers"]
        if not issubclass(kind, library.layers.Layer):
            return absent
        if _has_own_config(kind, library):
            return absent
        if not issubclass(kind, library.Model):
            return []
        if records_only_defaults(kind, library):
            return list(defaults)
        # Keras 2 saves no argument at all before 2.12, or if one of them was an object.
        numbers = all(isinstance(default, int | float) for default in defaults.values())
        records = numbers and version_numbers(self._saved_by or "2.12") >= (2, 12)
        return [] if given or records else absent


def records_only_defaults(kind: object, library: ModuleType) -> bool:
    """For a model with no get_config, Keras 3 records the defaults, whatever was passed."""
    if is_keras2(library) or not (isinstance(kind, type) and issubclass(kind, library.Model)):
        return False
    return not _has_own_config(kind, library)


def _has_own_config(kind: type, library: ModuleType) -> bool:
    module = "utils.generic_utils" if is_keras2(library) else "utils.python_utils"
    get_config = inspect.getattr_static(kind, "get_config")
    is_default = private(library, module).is_default
    return not (is_default(get_config) or get_config is library.Model.get_config)


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES


def _defaults(kind: type) -> dict[str, object]:
    """The optional arguments of a class, with those that its **kwargs hand to a base of theirs."""
    found: dict[str, object] = {}
    for base in kind.__mro__:
        # Of Keras's own classes, only Huber drops an argument that always matters.
        if "__init__" in vars(base) and (_is_users(base) or base.__name__ == "Huber"):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            fixed = _keywords_in(kind, below=base)
            rest = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
            named = {p.name: p.default for p in parameters}
            for name, default in (_taken_from(rest, vars(base)["__init__"]) | named).items():
                if name not in (*_NO_NUMBERS, *fixed) and not name.endswith("initializer"):
                    found.setdefault(name, default)
            if not rest:
                break
    return {name: value for name, value in found.items() if value is not inspect.Parameter.empty}


def _taken_from(kwargs: str | None, function: Callable[..., None]) -> dict[str, object]:
    """The arguments that a function reads as in `kwargs.pop("rate", 0.1)`, with their defaults."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError, TypeError):  # a generated constructor, such as a dataclass's
        return {}
    discarded = [node.value for node in nodes if isinstance(node, ast.Expr)]
    found: dict[str, object] = {}
    for node in nodes:
        match node:
            case ast.Call(
                ast.Attribute(ast.Name(owner), "pop" | "get"), [ast.Constant(str(name)), *default]
            ) if owner == kwargs and node not in discarded and name not in _INPUT_SIZES:
                found[name] = None
                with contextlib.suppress(IndexError, ValueError):
                    found[name] = ast.literal_eval(default[0])
    return found


def _keywords_in(kind: type, below: type) -> set[object]:
    """The keywords that the constructors between two classes pass in their own calls."""
    subclasses = kind.__mro__[: kind.__mro__.index(below)]
    own = [inspect.unwrap(vars(c)["__init__"]) for c in subclasses if "__init__" in vars(c)]
    constants = [c for function in own for c in function.__code__.co_consts]
    return {name for c in constants for name in (c if isinstance(c, tuple) else [c])}
