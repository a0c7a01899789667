"""Restoring a model from a TensorFlow checkpoint, which a SavedModel also holds."""

from typing import TYPE_CHECKING

from gradscope.base.errors import listing
from gradscope.models.failures import Failed, reading
from gradscope.models.loading.saved import Saved
from gradscope.models.loading.unset import all_set
from gradscope.models.runtime import import_tensorflow

if TYPE_CHECKING:
    import keras


def load_checkpoint(model: "keras.Model", saved: Saved) -> None:
    """The model is the checkpoint's root, or one entry as in `Checkpoint(model=..., step=...)`."""
    keys = _weight_keys(saved)
    entries = sorted({key.partition("/")[0] for key in keys})
    try:
        return _restore(model, saved, "root", keys, keep=True)
    except ValueError as error:
        failure = error
    fitting = []
    for entry in ["model"] if "model" in entries else entries:
        try:
            _restore(model, saved, entry, keys, keep=False)
            fitting.append(entry)
        except ValueError as error:
            failure = error if entry == "model" or len(entries) == 1 else failure
    if not fitting:
        raise failure
    if len(fitting) > 1:
        raise Failed(
            f"{saved.path} holds several models that fit: {listing(fitting)}.",
            "Restore the one you mean, and save it alone with model.save_weights().",
        )
    _restore(model, saved, fitting[0], keys, keep=True)


def _weight_keys(saved: Saved) -> list[str]:
    """The checkpoint's float arrays, apart from the state of optimisers and metrics."""
    with reading(saved.path):
        reader = import_tensorflow().train.load_checkpoint(saved.checkpoint)
    dtypes = reader.get_variable_to_dtype_map()
    return sorted(
        key
        for key, shape in reader.get_variable_to_shape_map().items()
        if shape and dtypes[key].is_floating and "optimizer" not in key.lower()
        if "metrics" not in key
    )


def _restore(model: "keras.Model", saved: Saved, entry: str, keys: list[str], keep: bool) -> None:
    tf = import_tensorflow()
    with all_set(model.weights, keep):
        status = tf.train.Checkpoint(**{entry: model}).read(saved.checkpoint).expect_partial()
        nodes = status._checkpoint.object_graph_proto.nodes
        read = {
            attribute.checkpoint_key
            for number in status._checkpoint.matched_proto_ids
            for attribute in nodes[number].attributes
        }
        own = [key for key in keys if entry == "root" or key.startswith(f"{entry}/")]
        if left := [key.partition("/.")[0] for key in own if key not in read]:
            raise ValueError(f"the model has no place for {listing(left, most=4)}")
