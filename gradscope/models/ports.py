"""A model's inputs and outputs as flat, named lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from gradscope.base.spec import Input
from gradscope.models import dialect
from gradscope.models.private import optional

if TYPE_CHECKING:
    import keras


def declared_inputs(model: "keras.Model") -> tuple[Input, ...] | None:
    """The inputs that the model declares. A subclassed model declares none."""
    structure = _input_structure(model)
    if structure is None:
        return None
    tensors = dialect.tree_of(model).flatten(structure)
    names = _keys(model, structure) or getattr(model, "input_names", None)
    names = names or [tensor.name for tensor in tensors]
    if len(tensors) == 1 and _is_generated(names[0]):
        names = ["input"]
    return tuple(
        Input(name, tuple(tensor.shape[1:]), tf.as_dtype(tensor.dtype).name)
        for name, tensor in zip(names, tensors, strict=True)
    )


def built_inputs(model: "keras.Model") -> tuple[Input, ...] | None:
    """The one input shape that Keras noted when it built a subclassed model."""
    shapes = list((optional(model, "_build_shapes_dict") or {}).values())
    if len(shapes) != 1 or not all(size is None or isinstance(size, int) for size in shapes[0]):
        return None
    return (Input("input", tuple(shapes[0][1:]), "float32"),)


def flatten_example(example: object) -> dict[str, Any]:
    """Name the arrays given to a model that declares no inputs."""
    if isinstance(example, Mapping):
        return {key: example[key] for key in sorted(example)}
    arrays = list(example) if isinstance(example, list | tuple) else [example]
    if len(arrays) == 1:
        return {"input": arrays[0]}
    return {f"input_{position}": array for position, array in enumerate(arrays)}


def pack_inputs(model: "keras.Model", example: object, flat: Sequence[Any]) -> Any:
    """Arrange flat inputs as the model declares them, or else as the example has them."""
    structure = _input_structure(model)
    if structure is not None:
        return dialect.tree_of(model).pack_sequence_as(structure, list(flat))
    if isinstance(example, Mapping):
        return dict(zip(sorted(example), flat, strict=True))
    return list(flat) if len(flat) > 1 else flat[0]


def takes_composites(model: "keras.Model") -> bool:
    return any(_composers(model))


def as_composites(model: "keras.Model", flat: Sequence[tf.Tensor]) -> list[object]:
    """Dense inputs as the sparse or ragged tensors that the model declares."""
    pairs = zip(_composers(model), flat, strict=True)
    return [make(x) if make and isinstance(x, tf.Tensor) else x for make, x in pairs]


def _composers(model: "keras.Model") -> Iterator[Callable[[tf.Tensor], object] | None]:
    for port in dialect.tree_of(model).flatten(_input_structure(model)):
        kinds = {"sparse": tf.sparse.from_dense, "ragged": tf.RaggedTensor.from_tensor}
        name = type(port).__name__.lower()  # Keras 2 has a class for each
        yield next((f for kind, f in kinds.items() if getattr(port, kind, 0) or kind in name), None)


def output_names(model: "keras.Model", outputs: object) -> list[str]:
    count = len(dialect.tree_of(model).flatten(outputs))
    names = _keys(model, outputs) or list(getattr(model, "output_names", None) or [])
    if len(set(names)) == count:
        return names
    return ["output"] if count == 1 else [f"output_{position}" for position in range(count)]


def declared_outputs(model: "keras.Model") -> list[str]:
    """Their names, as far as they are known before the model is called."""
    if (outputs := optional(model, "_outputs_struct")) is not None:
        return output_names(model, outputs)
    return list(getattr(model, "output_names", None) or ["output"])


def _input_structure(model: "keras.Model") -> Any:
    if dialect.is_keras2(model):
        return optional(model, "_nested_inputs")
    return optional(optional(model, "_functional") or model, "_inputs_struct")


def _keys(model: "keras.Model", structure: Any) -> list[str]:
    """The keys of a flat dict, in the order in which the model flattens it."""
    tree = dialect.tree_of(model)
    if not isinstance(structure, Mapping) or any(map(tree.is_nested, structure.values())):
        return []
    keys = {id(value): str(key) for key, value in structure.items()}
    if len(keys) < len(structure):  # one tensor under two keys
        return sorted(map(str, structure))
    return [keys[id(value)] for value in tree.flatten(structure)]


def _is_generated(name: str) -> bool:
    return name.rstrip("0123456789").rstrip("_") in ("input", "input_layer", "keras_tensor")
