"""The small differences between Keras 3 and Keras 2 (the tf-keras package)."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.distribute.values import DistributedVariable

from gradscope.models.private import known, optional

if TYPE_CHECKING:
    import keras


def is_keras2(thing: Any) -> bool:
    return any(cls.__module__.startswith("tf_keras.") for cls in type(thing).__mro__)


def keras_of(thing: Any) -> Any:
    """The Keras package that a model, layer or loss belongs to."""
    return importlib.import_module("tf_keras" if is_keras2(thing) else "keras")


def tree_of(model: "keras.Model") -> Any:
    """The module that flattens this model's inputs and outputs in the model's own order."""
    return tf.nest if is_keras2(model) else keras_of(model).tree


def is_a(layer: "keras.Layer", *class_names: str) -> bool:
    """Whether the layer is one of these Keras layers, or a subclass of one."""
    layers = keras_of(layer).layers
    return any(isinstance(layer, getattr(layers, name, ())) for name in class_names)


def is_encoder(layer: "keras.Layer") -> bool:
    """Whether it turns categories into one-hot rows, counts or the like."""
    kinds = "CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup StringLookup"
    mode = getattr(layer, "output_mode", None) or optional(layer, "_output_mode", "int")
    return mode != "int" and is_a(layer, "TextVectorization", *kinds.split())


def plain_type(layer: "keras.Layer") -> str | None:
    """The class name of a built-in layer that computes just what its class says."""
    name = type(layer).__name__
    altered = (
        getattr(keras_of(layer).layers, name, None) is not type(layer)
        or "call" in vars(layer)
        or getattr(layer, "lora_enabled", False)
        or optional(layer, "quantization_mode")
    )
    return None if altered else name


def is_graph_model(layer: "keras.Layer") -> bool:
    """Whether this is a Functional or Sequential model, whose layers go by their own names."""
    return (
        isinstance(layer, keras_of(layer).Sequential)
        or hasattr(layer, known("_inputs_struct"))
        or bool(optional(layer, "_is_graph_network"))
    )


def children(layer: "keras.Layer") -> list[Any]:
    """The layers directly inside this one."""
    found = list(layer.layers) if is_graph_model(layer) else []
    found += layer._flatten_layers(include_self=False, recursive=False)
    twin = optional(layer, "_functional")  # a Sequential's private copy of itself
    return [child for child in {id(c): c for c in found}.values() if child is not twin]


def own_weights(layer: "keras.Layer") -> list[Any]:
    """The weights that this layer holds itself, rather than through a child."""
    inner = {id(weight) for child in children(layer) for weight in child.weights}
    attributes = {id(value) for value in vars(layer).values()}
    return [w for w in layer.weights if id(w) not in inner or id(w) in attributes]


def has_regularizers(layers: "list[keras.Layer]") -> bool:
    """Whether any weight is penalised. `layers` starts with the model."""
    if is_keras2(layers[0]):
        return any(layer._callable_losses for layer in layers)
    return any(weight.regularizer is not None for weight in layers[0].trainable_weights)


def tf_variable(weight: "keras.Variable") -> tf.Variable:
    variable = weight if isinstance(weight, tf.Variable) else weight._value
    # One copy, under a distribution strategy.
    return variable._primary if isinstance(variable, DistributedVariable) else variable


def steps_per_execution(model: "keras.Model") -> int:
    steps = getattr(model, "steps_per_execution", None) or 1
    return int(steps) if isinstance(steps, int | tf.Variable) else 1


def batches_trained(optimizer: "keras.Optimizer") -> int:
    """With gradient accumulation, `iterations` counts only the updates."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    count = optional(optimizer, "_iterations")
    return int(getattr(optimizer, "iterations", 0) if count is None else count.numpy())


def is_float(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def mask_of(tensor: tf.Tensor) -> Any:
    return optional(tensor, "_keras_mask")


def logits_of(tensor: tf.Tensor) -> Any:
    """The tensor from which Keras takes cross-entropy, if this is a softmax or sigmoid output."""
    if bare_activation(tensor):
        return tensor.op.inputs[0]
    return optional(tensor, "_keras_logits")


def bare_activation(tensor: tf.Tensor) -> str | None:
    """Keras knows the result of tf.nn.softmax or tf.sigmoid only by its operation's type."""
    if not tf.is_symbolic_tensor(tensor) or hasattr(tensor, known("_keras_logits")):
        return None
    return tensor.op.type if tensor.op.type in ("Softmax", "Sigmoid") else None


class Keras2Callback:
    """What Keras 2's `fit` asks of a Keras 3 callback that acts on training batches."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def annotated(tensor: tf.Tensor, mask: Any, logits: Any) -> Any:
    """Attach what Keras passes along on tensors, and every TensorFlow operation drops."""
    if mask is not None:
        tensor._keras_mask = mask
    if logits is not None:
        tensor._keras_logits = logits
    return tensor


def twin(tensor: tf.Tensor) -> tf.Tensor:
    """A copy that has a gradient of its own, and that Keras cannot tell from the tensor.

    Keras sets and removes masks on tensors in place, so the two share theirs from now on.
    """
    copy = annotated(tf.identity(tensor), None, logits_of(tensor))
    shared = vars(tensor).setdefault("_shared_mask", [mask_of(tensor)])
    vars(copy)["_shared_mask"] = shared
    kind: type = type(copy)
    tensor.__class__ = copy.__class__ = _sharing(kind)
    return copy


@cache
def _sharing(kind: type) -> type:
    mask = property(lambda t: t._shared_mask[0], lambda t, m: t._shared_mask.__setitem__(0, m))
    return type(kind)(kind.__name__, (kind,), {"_keras_mask": mask})
