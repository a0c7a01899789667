"""The user's Python file (--code): its custom objects, and the model that it names."""

import builtins
import contextlib
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradscope.base.errors import GradscopeError, nearest
from gradscope.base.messages import Message
from gradscope.models.failures import loading
from gradscope.models.loading.libraries import is_keras2, library_of

_serial = itertools.count()
# A script imports these for its evaluation, under the names of Keras's losses and activations.
_NOT_CUSTOM = ("keras", "tf_keras", "sklearn", "scipy")
_BASE_ARGUMENTS = ("name", "trainable", "dtype", "batch_input_shape", "autocast")


def parse_code(spec: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split FILE.py[:Name]."""
    text = os.path.expanduser(spec)
    file, _, name = text.rpartition(":")
    named = file and name.isidentifier() and not os.path.isfile(text)
    path = Path(file if named else text)
    if not os.path.isfile(path):
        raise GradscopeError(
            f"the code file {path} does not exist.\n"
            + Message("Give {--code FILE.py}, or {--code FILE.py:Name}.")
        )
    return path, name if named else None


class Code:
    """A Python file, run so that `keras` and `tf.keras` in it mean the model's own Keras."""

    def __init__(self, path: Path, library: ModuleType) -> None:
        self.path = path
        self.library = library
        self.files = [path]  # and the modules that it imports from its own folder
        self._folder = path.resolve().parent
        module = types.ModuleType(f"gradscope_code_{next(_serial)}")
        module.__file__ = str(path.resolve())
        sys.modules[module.__name__] = module  # dataclasses and autograph look it up
        self.namespace = vars(module)
        fix = 'Fix the file. Keep training code under `if __name__ == "__main__":`.'
        with self.running("the code failed", fix):
            source = compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True)
            exec(source, self.namespace)

    def objects(self) -> dict[str, Any]:
        """The classes and functions that a saved model may refer to."""
        return {
            name: value
            for name, value in self.namespace.items()
            if (inspect.isclass(value) or inspect.isfunction(value) or _is_tf_function(value))
            and str(value.__module__).partition(".")[0] not in _NOT_CUSTOM
        }

    def create(self, name: str, arguments: dict[str, Any]) -> Any:
        """The model that `name` is, or returns. It gets those of `arguments` that it names."""
        if name not in self.namespace:
            close = nearest(name, self.objects())
            raise GradscopeError(
                f"{self.path} does not define {name!r}.\n"
                + (f"Nearest names: {close}." if close else "It defines no class or function.")
            )
        model = self.namespace[name]
        if callable(model) and not library_of(model):
            fix = "If it takes arguments, name a function that returns the model instead."
            with self.running(f"{name}() failed", fix):
                named = inspect.signature(model.__init__ if inspect.isclass(model) else model)
                model = model(**{k: v for k, v in arguments.items() if k in named.parameters})
        if not library_of(model):
            raise GradscopeError(
                f"{name} in {self.path} gives a {type(model).__name__}, not a Keras model.\n"
                "After the colon, name a model class or a function that returns a model."
            )
        return model

    @contextlib.contextmanager
    def running(self, failure: str, fix: str) -> Iterator[None]:
        """Run the user's code: it can import its neighbours, and cannot print among results."""
        modules, real_import = set(sys.modules), builtins.__import__
        with loading(failure, fix, self.files), contextlib.redirect_stdout(sys.stderr):
            sys.path.insert(0, str(self._folder))
            if is_keras2(self.library):
                builtins.__import__ = self._keras2_importer(real_import)
            try:
                yield
            finally:
                builtins.__import__ = real_import
                with contextlib.suppress(ValueError):
                    sys.path.remove(str(self._folder))
                self._forget_neighbours(set(sys.modules) - modules)

    def _is_own(self, namespace: dict[str, Any]) -> bool:
        file, name = namespace.get("__file__"), str(namespace.get("__name__"))
        if not isinstance(file, str):
            return False
        top = self._folder / name.partition(".")[0]
        return namespace is self.namespace or file == f"{top}.py" or top in Path(file).parents

    def _forget_neighbours(self, names: set[str]) -> None:
        """Unload them, since the next model may have its own `layers.py`, or another Keras."""
        for name in sorted(names):
            namespace = getattr(sys.modules[name], "__dict__", {})
            if self._is_own(namespace):
                del sys.modules[name]
                if (file := Path(namespace["__file__"])) not in self.files:
                    self.files.append(file)

    def _keras2_importer(self, real_import: Any) -> Any:
        """TF_USE_LEGACY_KERAS for this code alone: it is too late to set it for the process."""
        tensorflow: Any = types.ModuleType("tensorflow")
        tensorflow.__getattr__ = lambda name: getattr(sys.modules["tensorflow"], name)
        tensorflow.keras = self.library
        for name in ("initializers", "losses", "metrics", "optimizers"):
            setattr(tensorflow, name, getattr(self.library, name))

        def importer(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            top = name.partition(".")[0]
            if level or top not in ("keras", "tensorflow") or not self._is_own(globals or {}):
                return real_import(name, globals, locals, fromlist, level)
            target = name.removeprefix("tensorflow.")
            if target.partition(".")[0] == "keras":
                name = f"tf_{target}"
            module = real_import(name, globals, locals, fromlist, level)
            wants_top = not fromlist or name == "tensorflow"
            return tensorflow if top == "tensorflow" and wants_top else module

        return importer


def take_base_arguments(kind: Any, library: ModuleType) -> None:
    """Let a layer whose __init__ has no **kwargs load: Keras saves its name all the same."""
    if library.layers.Layer not in getattr(kind, "__mro__", ()):
        return
    parameters = inspect.signature(kind.__init__).parameters
    is_users = kind.__module__.partition(".")[0] not in ("keras", "tf_keras", "keras_hub")
    inherited = kind.from_config.__module__.startswith(library.__name__ + ".")
    if not (is_users and inherited) or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return

    def from_config(cls: type, config: dict[str, Any], custom_objects: object = None) -> object:
        base = {n: config.pop(n) for n in _BASE_ARGUMENTS if n in config and n not in parameters}
        if is_keras2(library):
            layer = cls(**config)
            layer._name = name = base.get("name", layer.name)
            assert layer.name == name
            layer._set_dtype_policy(base.get("dtype", layer.dtype_policy))
        else:
            layer = cls(**library.saving.deserialize_keras_object(config))
            layer.name = base.get("name", layer.name)
            layer.dtype_policy = library.dtype_policies.get(base.get("dtype", layer.dtype_policy))
        if not base.get("trainable", True):  # setting True would thaw the layers inside
            layer.trainable = False
        return layer

    kind.from_config = classmethod(from_config)


def _is_tf_function(value: Any) -> bool:
    return isinstance(value, sys.modules["tensorflow"].types.experimental.PolymorphicFunction)
