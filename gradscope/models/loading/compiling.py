"""Compiling a loaded model with its saved loss and, on request, its optimiser. Never metrics."""

from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import CROSSENTROPY
from gradscope.models.failures import loading, undefined
from gradscope.models.loading.formats import SaveFormat
from gradscope.models.loading.libraries import hdf5_format, is_keras2, library_of
from gradscope.models.loading.limits import config_nodes
from gradscope.models.loading.origin import Use
from gradscope.models.loading.reviving import Reviver
from gradscope.models.loading.saved import Saved
from gradscope.models.loading.trust import is_arithmetic
from gradscope.models.loading.unset import all_set
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras

NO_OPTIMIZER = "the model has no optimiser.\nCompile it with one before saving it."
# The arguments of its own losses that some version of Keras 3 does not save.
_DROPPED = (
    (Use.LOSS, "Huber", "delta", 1.0),
    (Use.COSINE_AXIS, "CosineSimilarity", "axis", -1),
    (Use.CLASS_AXIS, "SparseCategoricalCrossentropy", "axis", -1),
)
# Names of Keras's losses that people also give to their own, with other constants.
_OFTEN_OWN = ("huber", "huber_loss", "dice", "tversky", "circle", "ctc")


def saved_loss(reviver: Reviver) -> dict[str, Any]:
    """The arguments `loss` and `loss_weights` of compile(), or nothing if no loss was saved."""
    stored = {key: reviver.saved.training.get(key) for key in ("loss", "loss_weights")}
    if not stored["loss"]:
        return {}
    fix = Message("Give the file that defines it with {--code=}, or choose a loss with {--loss=}.")
    with reviver.reviving(stored, "the saved loss could not be rebuilt", fix) as config:
        return {key: _revive(reviver, value) for key, value in config.items()}


def loss_doubts(reviver: Reviver) -> dict[Use, str]:
    """What the file does not say of the loss that has just been rebuilt."""
    path, stored = reviver.saved.path, reviver.saved.training.get("loss")
    nodes = [node for node in config_nodes(stored) if "class_name" in node]
    lost = [(Use.LOSS, a.kind.__name__, a.name, a.default) for a in reviver.watch.take()]
    lost += [
        (use, kind, name, default)
        for use, kind, name, default in ([] if reviver.saved.version == 2 else _DROPPED)
        if any(node["class_name"] == kind and name not in node["config"] for node in nodes)
    ]
    is_single = isinstance(stored, str) or (
        isinstance(stored, dict) and stored.get("class_name", "__tuple__") != "__tuple__"
    )

    def stated(loss: str) -> str:
        if is_single:
            return Message("{--loss '{}'}", loss)
        in_list = Message("in a list with the loss of each output: {--loss '[FIRST, SECOND]'}")
        return f"{loss}, " + in_list

    doubts = {}
    for use, kind, _, _ in lost:
        defaults = {name: default for _, owner, name, default in lost if owner == kind}
        configs = [node["config"] for node in nodes if node["class_name"].endswith(kind)]
        kept = configs[0] if configs else {}
        plain = {k: v for k, v in kept.items() if k != "name" and not isinstance(v, dict | None)}
        shown = _apart_from_defaults(reviver, kind, plain) | defaults
        call = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in shown.items())
        doubts[use] = (
            f"{path} does not hold {listing(defaults)} of its loss {kind}.\n"
            "State what training used. For the default, that is " + stated(f"{kind}({call})")
        )
    for name in _bare_names(reviver, stored):
        doubts[Use.LOSS] = (
            f"{path} knows its loss only as {name!r}, which may be Keras's or a function of your "
            + Message("own.\nFor yours, give the file that defines it with {--code FILE.py}. ")
            + Message("For Keras's, add {}", stated(name))
        )
    return doubts


def _apart_from_defaults(
    reviver: Reviver, kind: str, saved: dict[str, object]
) -> dict[str, object]:
    stock = getattr(reviver.library.losses, kind, None)
    usual = stock().get_config() if stock else {"reduction": "sum_over_batch_size"}
    return {k: v for k, v in saved.items() if v not in (usual.get(k), "auto")}


def _bare_names(reviver: Reviver, stored: object) -> list[str]:
    """The losses that a file names without their module, and that --code does not settle."""
    names = [
        node.get("config") for node in config_nodes(stored) if node.get("module") == "builtins"
    ]
    if reviver.is_legacy:  # these formats write a function as they write a string
        names += _strings(stored)
    code = reviver.code
    return [
        name
        for name in _OFTEN_OWN
        if name in names and not reviver.library.saving.get_registered_object(name)
        if not (code and (name in code.objects() or is_arithmetic(code.namespace.get(name))))
    ]


def _strings(nest: object) -> list[str]:
    if isinstance(nest, dict) and nest.get("class_name", "__tuple__") == "__tuple__":
        nest = list(nest.values())
    if isinstance(nest, list):
        return [text for item in nest for text in _strings(item)]
    return [nest] if isinstance(nest, str) else []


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
    fix = Message("Give the file that defines it with {--code=}.")
    with reviver.reviving([stored], "the saved optimiser could not be rebuilt", fix) as (config,):
        if isinstance(config, dict) and "module" in config:
            optimizer = library.saving.deserialize_keras_object(config)
        else:
            optimizer = library.optimizers.get(config)
    if isinstance(optimizer, str):  # Keras 2 hands an unknown name back
        raise undefined(optimizer)
    if lost := reviver.watch.take():
        raise Doubt(
            f"{reviver.saved.path} does not hold {listing(lost)}, which the optimiser needs.\n"
            + Message("Name a function that returns the model compiled: {--code FILE.py:Name}")
        )
    return optimizer


def compile_model(model: "keras.Model", loss: dict[str, Any], optimizer: "keras.Optimizer") -> None:
    """Compile through the base class: a subclass's compile() may take other arguments."""
    library = library_of(model)
    if optimizer is None and is_keras2(library):
        optimizer = "sgd"  # it insists on one
    fix = Message("Choose a loss with {--loss=}.")
    with loading("the saved loss does not fit the model", fix):
        library.Model.compile(model, optimizer=optimizer, jit_compile=False, **loss)


def restore_optimizer(model: "keras.Model", saved: Saved) -> bool:
    """Give the model's optimiser its saved state. False if the file holds none."""
    failure = f"the optimiser's state in {saved.path} does not fit the model"
    fix = "One cause is freezing or unfreezing layers between training and saving."
    with loading(failure, fix):
        if saved.checkpoint:
            return _restore_from_checkpoint(model, saved)
        values = _optimizer_values(model, saved)
        variables = _variables(model.optimizer)
        if values and len(values) != len(variables):
            variables = build_optimizer(model)
        if values and [tuple(v.shape) for v in variables] != [v.shape for v in values]:
            raise ValueError(f"it has {len(values)} arrays, for {len(variables)} variables")
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        return bool(values)


def _variables(optimizer: "keras.Optimizer") -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def build_optimizer(model: "keras.Model") -> "list[keras.Variable]":
    optimizer = model.optimizer
    library = library_of(model)
    is_old = is_keras2(library) and isinstance(optimizer, library.optimizers.legacy.Optimizer)
    build = optimizer._create_all_weights if is_old else optimizer.build
    if not getattr(optimizer, "built", False):
        build(model.trainable_variables)
    return _variables(optimizer)


def _optimizer_values(model: "keras.Model", saved: Saved) -> list[np.ndarray]:
    library = library_of(model)
    if saved.format is SaveFormat.SHARDS:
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
    variables = build_optimizer(model) if has_slots else []
    # Slots hang from the weights, so the model is read again with its optimiser.
    entry = "model" if any(key.startswith("model/") for key, _ in listed) else "root"
    with all_set(variables):
        both = {entry: model, "optimizer": model.optimizer}
        tf.train.Checkpoint(**both).read(saved.checkpoint).expect_partial()
    return True
