"""Turning saved configs into Keras objects, with the user's code and within their trust."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import json
import math
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.models.failures import loading, undefined
from gradscope.models.loading import trust
from gradscope.models.loading.arguments import Watch
from gradscope.models.loading.formats import SaveFormat
from gradscope.models.loading.libraries import archive_format, is_keras2, private
from gradscope.models.loading.limits import config_nodes
from gradscope.models.loading.saved import Saved
from gradscope.models.loading.user_code import Code, take_base_arguments
from gradscope.models.loading.versions import check_builtins, upgrade_advice
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras


class Reviver:
    """Builds the parts of one saved file. Each part is checked for code on its own."""

    def __init__(self, saved: Saved, library: ModuleType, code: Code | None, trusted: bool) -> None:
        self.saved = saved
        self.library = library
        self.code = code
        self.trusted = trusted
        self.is_legacy = saved.format in (SaveFormat.HDF5, SaveFormat.SAVED_MODEL)
        if saved.architecture:
            self.is_legacy = saved.version == 2
        self._custom: dict[str, object] = {}  # of the part that is being revived
        self.watch = Watch(library, saved.keras or saved.config.get("keras_version"))

    def model(self) -> Any:
        """The architecture, uncompiled. Only a SavedModel comes with its weights."""
        library, path = self.library, self.saved.architecture or self.saved.path
        saver = f"Keras {self.saved.keras}" if self.saved.keras else "an unknown version of Keras"
        fix = f"It was saved by {saver}, and this is Keras {library.__version__}."
        if self.code:
            fix += Message(" The classes given with {--code=} must be as they were then.")
        with self.reviving(self.saved.config, f"Keras could not rebuild {path}", fix) as config:
            if self.saved.format is SaveFormat.SAVED_MODEL:
                if not self.trusted:
                    trust.check_graph(path)
                self._check_graph_classes()
                loader = private(library, "saving.legacy.save")
                return loader.load_model(str(path.resolve()), compile=False)
            if not self.is_legacy:
                serialization = private(library, "saving.serialization_lib")
                with archive_format(library), serialization.ObjectSharingScope():
                    return serialization.deserialize_keras_object(config)
            if is_keras2(library):
                return self._from_keras2_h5(config)
            return self._from_keras3_h5(config)

    def _check_graph_classes(self) -> None:
        """Keras 2 calls a class that wires its own graph with its defaults, and loads no weight."""
        for node in config_nodes(self.saved.config):
            kind = self.library.saving.get_registered_object(str(node.get("class_name")))
            if kind and node.get("is_graph_network") and "input_layers" in node.get("config", ()):
                takes = inspect.getfullargspec(kind.__init__)
                if not (takes.varargs or "inputs" in takes.args):
                    raise Doubt(
                        f"{self.saved.path} holds the layers of {kind.__name__}, and not its "
                        "arguments.\n"
                        + Message("Leave out {--code=}, or name a function that returns the model ")
                        + Message("as it was trained: {--code FILE.py:Name}")
                    )

    def _from_keras2_h5(self, config: dict[str, Any]) -> "keras.Model":
        """Its later versions write a function as a .keras file has it, and read only a name."""
        for node in config_nodes(config):
            for key, value in node.items():
                if isinstance(value, dict) and value.get("class_name") == "function":
                    node[key] = name = str(value["config"])
                    if not self.library.saving.get_registered_object(name):
                        raise undefined(name)
        return self.library.models.model_from_config(config)

    def _from_keras3_h5(self, config: dict[str, Any]) -> "keras.Model":
        """This reader forgets the scope of custom objects, unless it is handed them.

        It also takes any text for the function of that name, even a layer's own name. So functions
        are handed over under names of their own.
        """
        library, find = self.library, self.library.saving.get_registered_object
        custom = {name: kind for name, kind in self._custom.items() if isinstance(kind, type)}
        for node in config_nodes(config):
            if node.get("class_name") == "function" and (function := find(str(node["config"]))):
                alias = f"function {node['config']}"
                node.update(config=alias, registered_name=alias)
                custom[alias] = function
            for key, name in node.items():  # early versions kept only an activation's name
                if key.endswith("activation") and isinstance(name, str) and find(name):
                    custom |= {} if hasattr(library.activations, name) else {name: find(name)}
        options = private(library, "legacy.saving.saving_options")
        reader = private(library, "legacy.saving.saving_utils")
        with (
            options.keras_option_scope(use_legacy_config=True),
            library.utils.custom_object_scope(custom),
        ):
            return reader.model_from_config(config, custom)

    @contextlib.contextmanager
    def reviving(self, config: Any, failure: str, fix: str) -> Iterator[Any]:
        """Yield a config that is ready for Keras, in the scopes that deserialising it needs."""
        library = self.library
        fix = upgrade_advice(self.saved, library) or fix
        check_builtins(self.saved, config, library)
        with self.code.running(failure, fix) if self.code else loading(failure, fix):
            config = copy.deepcopy(config)  # Keras writes into configs
            if not self.trusted:
                trust.check_config(self.saved.path, config)
            custom = self._custom = self._custom_objects(config)
            if self.trusted:
                custom |= self._stored_functions(config)
            else:
                self._check(config, custom)
            if self.is_legacy:
                module = "saving.legacy.saved_model" if is_keras2(library) else "legacy.saving"
                config = private(library, f"{module}.json_utils").decode(json.dumps(config))
            safe_mode = private(library, "saving.serialization_lib").SafeModeScope
            custom_objects = library.utils.custom_object_scope(custom)
            with (
                custom_objects,
                safe_mode(not self.trusted),
                self._legacy_keras2_format(),
                self.watch.over(config, custom),
            ):
                yield config

    @contextlib.contextmanager
    def _legacy_keras2_format(self) -> Iterator[None]:
        """Outside these scopes, Keras 2 turns a class that it does not know into a string."""
        if not (self.is_legacy and is_keras2(self.library)):
            yield
            return
        sharing = private(self.library, "saving.legacy.serialization").SharedObjectLoadingScope
        options = private(self.library, "saving.legacy.saved_model.utils").keras_option_scope
        with sharing(), options(save_traces=False, in_tf_saved_model_scope=True):
            yield

    def _check(self, config: Any, custom: dict[str, Any]) -> None:
        if is_keras2(self.library):
            trust.check_operator_layers(self.saved.path, config)
            if self.is_legacy:  # these formats look names up in a table, and import nothing
                return
        trust.check_references(self.saved.path, config, self.library, custom)

    def _custom_objects(self, config: Any) -> dict[str, Any]:
        tf = import_tensorflow()
        defined = self.code.objects() if self.code else {}
        # A helper that happens to be called `softmax` must not replace the built-in activation.
        reserved = () if self.is_legacy else dir(self.library.activations)
        custom = {name: value for name, value in defined.items() if name not in reserved}
        for kind in defined.values():
            take_base_arguments(kind, self.library)
        for node in config_nodes(config):
            package = str(node.get("module")).partition(".")[0]
            name = str(node.get("config") if node.get("class_name") == "function" else "")
            if name in defined and package not in ("keras", "tf_keras"):
                custom[name] = defined[name]
            elif self.code and trust.is_arithmetic(self.code.namespace.get(name)):
                custom[name] = self.code.namespace[name]  # from keras.ops import square
            if package == "tensorflow" and name:  # activation=tf.nn.relu6: Keras cannot find it
                found = (getattr(module, name, None) for module in (tf.nn, tf.math, tf))
                if function := next(filter(trust.is_arithmetic, found), None):
                    custom.setdefault(name, function)
            if self.is_legacy and not is_keras2(self.library):
                # Keras writes the operations that make a mask to .h5, and cannot find them again.
                kind = vars(private(self.library, "ops.numpy")).get(str(node.get("class_name")))
                if isinstance(kind, type) and not hasattr(self.library.layers, kind.__name__):
                    custom.setdefault(kind.__name__, kind)
            for label in (name, str(node.get("registered_name")), str(node.get("class_name"))):
                prefix, _, short = label.rpartition(">")
                if prefix and short in defined:  # registered when saved, but not in this code
                    custom[label] = defined[short]
                if "keras_hub" in (package, prefix):
                    _import_keras_hub()
        return custom

    def _stored_functions(self, config: Any) -> dict[str, Any]:
        """Give stored bytecode its globals, which Keras does not save."""
        nodes = [node for node in config_nodes(config) if trust.is_bytecode(node)]
        if not nodes:
            return {}
        library = self.library
        names = {"tf": import_tensorflow(), "np": np, "math": math}
        names |= {"keras": library, "K": library.backend, "ops": getattr(library, "ops", None)}
        if self.code:
            names |= {k: v for k, v in self.code.namespace.items() if not k.startswith("__")}
        if is_keras2(library):  # its Lambda takes globals from the custom objects
            return names
        functions = {}
        for number, node in enumerate(nodes):
            stored = node["config"]
            parts = stored.get("value") or [stored[key] for key in ("code", "defaults", "closure")]
            name = f"stored_function_{number}"
            functions[name] = private(library, "utils.python_utils").func_load(*parts, globs=names)
            node.update(class_name="function", config=name, module=None, registered_name=name)
        return functions


def _import_keras_hub() -> None:
    """Importing it registers its classes."""
    if importlib.util.find_spec("keras_hub") is None:
        raise GradscopeError(
            "the model is built from keras-hub's classes, and keras-hub is not installed.\n"
            "Install it with: pip install keras-hub"
        )
    fix = "Install a version of Keras that this keras-hub supports."
    with loading("the model needs keras-hub, which failed to import", fix):
        importlib.import_module("keras_hub")
