"""Loading saved weights into a built model: every one of them, or none."""

import contextlib
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any

import h5py

from gradscope.base.errors import listing
from gradscope.models.failures import loading
from gradscope.models.loading.checkpoints import load_checkpoint
from gradscope.models.loading.formats import SaveFormat
from gradscope.models.loading.libraries import (
    archive_format,
    hdf5_format,
    is_keras2,
    library_of,
    private,
)
from gradscope.models.loading.saved import Saved
from gradscope.models.loading.unset import all_set
from gradscope.models.loading.versions import upgrade_advice

if TYPE_CHECKING:
    import keras

_FIX = "The model must have the layers, sizes and attribute names that it had when it was saved."
_IN_ORDER = (SaveFormat.HDF5, SaveFormat.HDF5_WEIGHTS)


def load_weights(model: "keras.Model", saved: Saved) -> None:
    """Set every weight of `model` from `saved`, or raise and leave them as they were."""
    library = library_of(model)
    failure = f"the weights in {saved.path} do not fit the model"
    fix = f"{_FIX}\n{upgrade_advice(saved, library) or ''}".rstrip()
    with loading(failure, fix), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns of what we refuse
        if saved.checkpoint:
            load_checkpoint(model, saved)
        else:
            load = _load_in_order if saved.format in _IN_ORDER else _load_by_attribute
            with all_set(model.weights):
                load(model, saved, library)
    for layer in model._flatten_layers():
        if isinstance(layer, library.layers.Normalization) and layer.built:
            layer.finalize_state()  # it computes from copies of its weights


def _load_in_order(model: "keras.Model", saved: Saved, library: ModuleType) -> None:
    with h5py.File(saved.path, "r") as file:
        group = file["model_weights"] if saved.format is SaveFormat.HDF5 else file
        hdf5_format(library).load_weights_from_hdf5_group(group, model)


def _load_by_attribute(model: "keras.Model", saved: Saved, library: ModuleType) -> None:
    saving = private(library, "saving.saving_lib")
    visited = set()

    class Store(saving.ShardedH5IOStore if saved.format is SaveFormat.SHARDS else saving.H5IOStore):  # type: ignore[misc]
        """Notes which layers' weights were read. Keras 3 reads through the store itself."""

        def get(self, path: str) -> Any:
            self.layer_path = path
            if is_keras2(library):
                visited.add(path)
            return super().get(path)

        def __getitem__(self, key: str) -> Any:
            visited.add(self.layer_path)
            return super().__getitem__(key)

    training = [getattr(model, "optimizer", None)]
    if is_keras2(library) and model.compiled_loss:
        training += [*model.compiled_loss.metrics, *model.compiled_metrics.metrics]
    source = saved.hdf5()
    store = Store(source, mode="r")
    with contextlib.closing(store), saved.assets() as folder, archive_format(library):
        assets = saving.DiskIOStore(str(folder), mode="r") if folder else None
        skipped = {id(item) for item in training}
        if is_keras2(library):
            saving._load_state(model, store, assets, "", visited_trackables=skipped)
        else:
            errors = _FirstErrors()
            saving._load_state(model, store, assets, "", False, skipped, set(), errors)
            for layer, error in errors.values():
                raise ValueError(f"layer {layer.name!r}: {error}")
    shards = [file for file in saved.files[1:] if file != saved.architecture]
    sources = shards if saved.format is SaveFormat.SHARDS else [source]
    if left := [layer for one in sources for layer in _layers_in(one) if layer not in visited]:
        raise ValueError(f"the model has no place for {listing(left, most=4)}")


class _FirstErrors(dict[int, Any]):
    """Keras tries a failed layer again under its other paths, whose errors only mislead."""

    def __setitem__(self, layer: int, error: Any) -> None:
        self.setdefault(layer, error)


def _layers_in(source: Any) -> list[str]:
    """The paths of the layers that have weights in a .weights.h5 file."""
    names: list[str] = []
    with h5py.File(source, "r") as file:
        file.visit(names.append)
        # The first variable of an optimiser is its step count, and most metrics hold scalars.
        return [
            name.removesuffix("/vars/0").replace("_layer_checkpoint_dependencies", "layers")
            for name in names
            if name.endswith("/vars/0")
            and not name.lstrip("_").startswith(("optimizer", "metrics", "compile"))
            and file[name].shape
        ]
