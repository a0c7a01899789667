"""Finding the code in a model file, which runs only with --trust."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models.failures import undefined
from gradscope.models.loading.libraries import private
from gradscope.models.loading.limits import config_nodes
from gradscope.models.loading.saved import read_graph
from gradscope.models.runtime import import_tensorflow

_PACKAGES = {"builtins", "keras", "tf_keras", "keras_hub", "keras_cv", "keras_nlp", "tensorflow"}
_NAME_KEYS = {"function": "config", "__typespec__": "spec_name"}
_LOADERS = {"TorchModuleWrapper", "TFSMLayer", "KerasLayer"}
# Modules whose functions only compute on tensors.
_ARITHMETIC = re.compile(
    r"(tf_)?keras\.src\.(activations|losses|metrics|ops)(\.|$)|tf_keras\.src\.backend$"
    r"|tensorflow\.python\.framework\.(ops|tensor_conversion)$"
    r"|tensorflow\.python\.ops\.(linalg\.|ragged\.|signal\.|numpy_ops\.|(gen_)?(array|bincount"
    r"|bitwise|check|clip|ctc|embedding|image|linalg|manip|math|nn|random|sort|sparse|special_math"
    r"|spectral|stateless_random|string|tensor_getitem|weak_tensor)_)"
)
_NOT_ARITHMETIC = {"get", "deserialize", "immutable_const"}
# Graph operations that keep state but touch nothing outside the model.
_INNER_STATE = re.compile(
    r"Variable|^VarHandleOp|^VarIsInit|^Resource|Random|^Rng|Normal|^Multinomial|^Stateful|^Cudnn"
    r"|^(If|While|Case|Assert|DisableCopyOnRead)$|^Tensor(List|Array)|Table|LSTM|GRU"
    r"|Iterator"  # left behind by adapt(); a graph that could make a dataset is refused
)
_OUTSIDE = re.compile(r"PyFunc|^(Read|Write)File|MatchingFiles|ImmutableConst|Dataset|^Debug")


def refuse_code(path: Path, what: str) -> GradscopeError:
    return GradscopeError(
        f"{path} holds code that would run on this machine: {what}.\n"
        + Message("If you trust whoever made the file, add {--trust}.")
    )


def is_bytecode(node: dict[str, Any]) -> bool:
    """Whether a config node holds a marshalled Python function."""
    keras2 = any(key.endswith("_type") and value == "lambda" for key, value in node.items())
    return keras2 or node.get("class_name") == "__lambda__"


def check_config(path: Path, config: Any) -> None:
    """Refuse what is code on its face. This needs no TensorFlow."""
    for node in config_nodes(config):
        if is_bytecode(node) or isinstance(node.get("function"), list):
            raise refuse_code(path, "a Python function, as a Lambda layer stores it")
        if str(node.get("class_name")) in _LOADERS:
            raise refuse_code(path, f"a {node['class_name']}, which loads another model")
        if isinstance(node.get("vocabulary"), str):
            raise refuse_code(path, f"a layer that reads the file {node['vocabulary']!r}")


def check_references(path: Path, config: Any, library: ModuleType, custom: dict[str, Any]) -> None:
    """Refuse a config that would import a module, or call more than arithmetic."""
    seen = set()
    for node in config_nodes(config):
        if not node.get("module") or "class_name" not in node:
            continue
        is_function = node["class_name"] == "function"
        name = node[_NAME_KEYS.get(node["class_name"], "class_name")]
        registered, module = node.get("registered_name", node["class_name"]), node["module"]
        if (key := repr((is_function, name, registered, module))) in seen:
            continue
        seen.add(key)
        if library.saving.get_registered_object(name if is_function else registered, custom):
            continue
        if module.partition(".")[0] not in _PACKAGES:
            raise undefined(str(name))
        found = private(library, "saving.serialization_lib")._retrieve_class_or_fn(
            name, registered, module, "function" if is_function else "class", {}, custom
        )
        is_class = inspect.isclass(found) and not is_function
        if not (is_class or is_arithmetic(found) or found in custom.values()):
            raise refuse_code(path, f"a call to {f'{module}.{name}'!r}")


def is_arithmetic(function: Any) -> bool:
    return (
        inspect.isfunction(function)
        and _ARITHMETIC.match(function.__module__) is not None
        and function.__name__ not in _NOT_ARITHMETIC
    )


def check_operator_layers(path: Path, config: Any) -> None:
    """Keras 2 turns bare `tf` calls into layers that name a symbol, and any symbol will do."""
    tf = import_tensorflow()
    from tensorflow.python.util.tf_export import get_symbol_from_name

    for node in config_nodes(config):
        kind, inner = node.get("class_name"), node.get("config")
        if not isinstance(inner, dict):
            continue
        kinds = {str(kind), str(node.get("registered_name"))}
        if kinds & {"TFOpLambda", "SlicingOpLambda"}:
            name = str(inner.get("function"))
            allowed = is_arithmetic(get_symbol_from_name(name))
        elif kinds & {"ClassMethod", "InstanceMethod", "InstanceProperty"}:
            name = str(inner.get("method_name", inner.get("attr_name")))
            allowed = (
                inner.get("cls_symbol", "RaggedTensor") == "RaggedTensor"
                and (hasattr(tf.RaggedTensor, name) or hasattr(tf.SparseTensor, name))
                and not name.startswith(("_", "graph", "op"))
            )
        elif "TensorFlowOpLayer" in kinds:
            name = str(inner["node_def"]["op"])
            allowed = _stays_inside(name)
        else:
            continue
        if not allowed:
            raise refuse_code(path, f"a call to {f'tf.{name}'!r}")


def check_graph(path: Path) -> None:
    """Refuse a SavedModel whose functions could touch files or call Python."""
    graph = read_graph(path)
    library = graph.graph_def.library
    functions = {function.signature.name: function for function in library.function}
    called = set(graph.object_graph_def.concrete_functions)
    called |= {entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)}
    for function in functions.values():
        called.update(_callees(function))
    for name, function in functions.items():
        # Every SavedModel has a saver and a restorer, which Keras never calls.
        if name in called or not name.startswith("__inference__traced_"):
            for operation in {node.op for node in function.node_def} - functions.keys():
                if not _stays_inside(operation):
                    raise refuse_code(path, f"the TensorFlow operation {operation!r}")


def _callees(function: Any) -> Iterator[str]:
    for node in function.node_def:
        yield node.op
        for attr in node.attr.values():
            yield from (callee.name for callee in (attr.func, *attr.list.func))


def _stays_inside(operation: str) -> bool:
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(operation)
    if definition is None or _OUTSIDE.search(operation):
        return False
    return not definition.is_stateful or _INNER_STATE.search(operation) is not None
