"""Compiling a loaded model with its saved loss and, on request, its optimiser. Never metrics."""

from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from gradscope.errors import GradscopeError
from gradscope.models.loading.layouts import Layout
from gradscope.models.loading.libraries import hdf5_format, is_keras2, library_of
from gradscope.models.loading.limits import config_nodes
from gradscope.models.loading.problems import explained, undefined
from gradscope.models.loading.reviving import Reviver
from gradscope.models.loading.saved import Saved
from gradscope.models.loading.unset import all_set
from gradscope.models.runtime import import_tensorflow
from gradscope.spec import CROSSENTROPY

if TYPE_CHECKING:
    import keras

NO_OPTIMIZER = "the model has no optimiser.\nCompile it with one before saving it."


def saved_loss(reviver: Reviver) -> dict[str, Any]:
    """The arguments `loss` and `loss_weights` of compile(), or nothing if no loss was saved."""
    stored = {key: reviver.saved.training.get(key) for key in ("loss", "loss_weights")}
    if not stored["loss"]:
        return {}
    fix = "Give the file that defines it with --code, or choose a loss with --loss."
    with reviver.reviving(stored, "the saved loss could not be rebuilt", fix) as config:
        return {key: _revive(reviver, value) for key, value in config.items()}


def loss_doubts(reviver: Reviver) -> list[str]:
    """Notes on what the file does not say of its losses, so that a default stands in."""
    defined = reviver.code.namespace if reviver.code else {}
    nodes = list(config_nodes(reviver.saved.training.get("loss")))
    return [
        f"The file names the loss {node['config']!r} without its module, so Keras's own is used. "
        "If it was your function, give it with --code."
        for node in nodes
        if node.get("module") == "builtins" and str(node.get("config")) not in defined
        if hasattr(reviver.library.losses, str(node.get("config")))
    ] + [
        "The Keras that saved the file left out Huber's delta, so it is 1. For another, pass "
        "the loss itself in Python."
        for node in nodes
        if node.get("class_name") == "Huber" and "delta" not in node.get("config", ())
    ]


def _revive(reviver: Reviver, node: Any) -> Any:
    """Deserialise each loss or loss weight of a nest."""
    library = reviver.library
    if isinstance(node, list | tuple):
        return type(node)(_revive(reviver, item) for item in node)
    if isinstance(node, str):
        # Only the older formats store a custom function as its bare name.
        custom = library.saving.get_registered_object(node) if reviver.is_legacy else None
        if not custom and node not in CROSSENTROPY and not callable(library.losses.get(node)):
            raise undefined(node)
        return custom() if isinstance(custom, type) else custom or node
    if not isinstance(node, dict):
        return node
    if "class_name" not in node:
        return {key: _revive(reviver, item) for key, item in node.items()}
    if node["class_name"] == "__tuple__":
        inner = node["config"]
        return tuple(_revive(reviver, inner["value"] if isinstance(inner, dict) else inner))
    if "module" in node or node["class_name"].startswith("__"):
        return library.saving.deserialize_keras_object(node)
    legacy = {"use_legacy_format": True} if is_keras2(library) else {}
    return library.losses.deserialize(node, **legacy)


def saved_optimizer(reviver: Reviver) -> Any:
    """A fresh optimiser like the saved one, or None if none was saved."""
    library, training = reviver.library, reviver.saved.training
    stored = training.get("optimizer") or training.get("optimizer_config")
    if not stored:
        return None
    fix = "Give the file that defines it with --code."
    with reviver.reviving([stored], "the saved optimiser could not be rebuilt", fix) as (config,):
        if isinstance(config, dict) and "module" in config:
            return library.saving.deserialize_keras_object(config)
        optimizer = library.optimizers.get(config)
        if isinstance(optimizer, str):  # Keras 2 hands an unknown name back
            raise undefined(optimizer)
        return optimizer


def compile_model(model: "keras.Model", loss: dict[str, Any], optimizer: "keras.Optimizer") -> None:
    """Compile through the base class: a subclass's compile() may take other arguments."""
    library = library_of(model)
    if optimizer is None and is_keras2(library):
        optimizer = "sgd"  # it insists on one
    with explained("the saved loss does not fit the model", "Choose a loss with --loss."):
        library.Model.compile(model, optimizer=optimizer, jit_compile=False, **loss)


def restore_optimizer(model: "keras.Model", saved: Saved) -> bool:
    """Give the model's optimiser its saved state. False if the file holds none."""
    failure = f"the optimiser's state in {saved.path} does not fit the model"
    fix = "One cause is freezing or unfreezing layers between training and saving."
    with explained(failure, fix):
        if saved.checkpoint:
            return _restore_from_checkpoint(model, saved)
        values = _optimizer_values(model, saved)
        variables = _variables(model.optimizer)
        if values and len(values) != len(variables):
            variables = _build(model)
        if values and [tuple(v.shape) for v in variables] != [v.shape for v in values]:
            raise ValueError(f"it has {len(values)} arrays, for {len(variables)} variables")
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        return bool(values)


def _variables(optimizer: "keras.Optimizer") -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def _build(model: "keras.Model") -> list[Any]:
    optimizer = model.optimizer
    build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
    build(model.trainable_variables)
    return _variables(optimizer)


def _optimizer_values(model: "keras.Model", saved: Saved) -> list[np.ndarray]:
    library = library_of(model)
    if saved.layout is Layout.SHARDS:
        raise GradscopeError("the optimiser's state is not read from sharded weights.")
    with h5py.File(saved.hdf5(), "r") as file:
        if "optimizer_weights" in file:
            values = hdf5_format(library).load_optimizer_weights_from_hdf5_group(file)
            return [np.asarray(value) for value in values]
        scaled = library.mixed_precision.LossScaleOptimizer
        if "optimizer/inner_optimizer" in file and not isinstance(model.optimizer, scaled):
            model.optimizer = scaled(model.optimizer)  # compile() added it under mixed_float16
        group = file.get("optimizer/vars", {})
        return [np.asarray(group[str(number)]) for number in range(len(group))]


def _restore_from_checkpoint(model: "keras.Model", saved: Saved) -> bool:
    tf = import_tensorflow()
    listed = tf.train.list_variables(saved.checkpoint)
    keys = [key for key, _ in listed if "optimizer" in key.lower()]
    if not keys:
        return False
    has_slots = any(shape for key, shape in listed if key in keys)
    variables = _build(model) if has_slots else []
    # Slots hang from the weights, so the model is read again with its optimiser.
    entry = "model" if any(key.startswith("model/") for key, _ in listed) else "root"
    with all_set(variables):
        both = {entry: model, "optimizer": model.optimizer}
        tf.train.Checkpoint(**both).read(saved.checkpoint).expect_partial()
    return True
