"""Reading what a model file says about itself, without building anything."""

import contextlib
import glob
import io
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models.failures import reading
from gradscope.models.loading import limits
from gradscope.models.loading.formats import CONFIG, METADATA, WEIGHTS, SaveFormat, identify
from gradscope.models.loading.libraries import keras_library, private
from gradscope.models.loading.pairs import only_weights_for

_LOOKUPS = ("TextVectorization", "StringLookup", "IntegerLookup")


@dataclass
class Saved:
    """A saved model, weights file or checkpoint that is within the limits."""

    path: Path
    format: SaveFormat
    files: list[Path]
    version: int = 3  # of the Keras that wrote it; for weights alone, the likelier one
    keras: str | None = None  # that version in full, if the file says
    config: dict[str, Any] = field(default_factory=dict)  # the architecture
    training: dict[str, Any] = field(default_factory=dict)  # the arguments of compile()
    architecture: Path | None = None  # the JSON that the config is from, if not the file's own

    @property
    def checkpoint(self) -> str | None:
        """The prefix of the TensorFlow checkpoint that holds the weights, if one does."""
        if self.format in (SaveFormat.SAVED_MODEL, SaveFormat.EXPORT):
            return str(self.path.resolve() / "variables" / "variables")
        if self.format is SaveFormat.CHECKPOINT:
            return str(self.path.absolute().with_suffix(""))
        return None

    def hdf5(self) -> Path | io.BytesIO:
        """The HDF5 file that holds the weights."""
        source: Path | io.BytesIO = self.path / WEIGHTS if self.path.is_dir() else self.path
        with reading(self.path):
            if self.format is SaveFormat.ARCHIVE:
                with limits.open_archive(self.path) as archive:
                    source = io.BytesIO(archive.read(WEIGHTS))
                _check_hdf5(self.path, source)
            return source if self.format is SaveFormat.SHARDS else _with_slashes(source)

    @contextlib.contextmanager
    def assets(self) -> Iterator[Path | None]:
        """The folder of vocabularies and the like, if the model has any."""
        if self.format is not SaveFormat.ARCHIVE:
            folder = self.path / "assets"
            yield folder.resolve() if folder.is_dir() else None
            return
        with tempfile.TemporaryDirectory() as scratch:
            with reading(self.path), limits.open_archive(self.path) as archive:
                names = [name for name in archive.namelist() if name.startswith("assets/")]
                archive.extractall(scratch, names)
            yield Path(scratch, "assets") if names else None


def read_saved(source: str | os.PathLike[str]) -> Saved:
    """Identify and check a file. Only a SavedModel needs TensorFlow for this."""
    path, found = identify(source)
    if found is SaveFormat.JSON:
        return with_architecture(read_saved(only_weights_for(path)), path)
    saved = Saved(path, found, [path])
    with reading(path):
        _READERS[found](saved)
    return _uncompiled(saved)


def with_architecture(weights: Saved, path: Path) -> Saved:
    """Saved weights, as those of the model that `to_json()` described."""
    saved = replace(weights, files=[*weights.files, path], architecture=path, version=3, keras=None)
    with reading(path):
        config = _read_json(path, path.open("rb"))
        _set_config(saved, config, config)  # only Keras 2 names its version
        for node in limits.config_nodes(config):
            inner = node["config"] if node.get("class_name") in _LOOKUPS else {"vocabulary": 1}
            if not inner.get("vocabulary") and not (saved.version == 2 and saved.checkpoint):
                raise GradscopeError(
                    f"neither {path} nor {saved.path} holds the vocabulary of the layer "
                    f"{inner.get('name')!r}.\n"
                    "Save the whole model with model.save(), or name a function that returns "
                    + Message("it with its vocabulary: {--code FILE.py:Name}")
                )
    return _uncompiled(saved)


def _uncompiled(saved: Saved) -> Saved:
    for node in limits.config_nodes(saved.config):
        if "class_name" in node:  # inner models need no optimiser, loss or metric
            node.pop("compile_config", None)
    return saved


def _with_slashes(source: Path | io.BytesIO) -> Path | io.BytesIO:
    """On Windows, Keras 2 joins the names of nested groups with backslashes."""
    with h5py.File(source, "r") as file:
        names = sorted((name for name in file if "\\" in name), key=len)
    if names:
        source = io.BytesIO(source.read_bytes()) if isinstance(source, Path) else source
        with h5py.File(source, "r+") as file:
            for name in names:
                file.move(name, name.replace("\\", "/"))
    return source


def _set_version(saved: Saved, version: object) -> None:
    if version is not None:
        saved.keras = version.decode() if isinstance(version, bytes) else str(version)
        saved.version = 2 if saved.keras.startswith(("1.", "2.")) else 3


def _files_under(folder: Path, *patterns: str) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _check_hdf5(path: Path, source: Path | io.BytesIO) -> None:
    with h5py.File(source, "r") as file:
        limits.check_hdf5(path, file)


def _read_json(path: Path, file: Any) -> dict[str, Any]:
    with file:
        return limits.parse_config(path, file.read(limits.MAX_CONFIG_BYTES + 1))


def _set_config(saved: Saved, config: dict[str, Any], metadata: dict[str, Any]) -> None:
    if not isinstance(config.get("class_name"), str):
        raise ValueError("its config describes no model")
    saved.config = config
    saved.training = dict(config.get("compile_config") or {})
    _set_version(saved, metadata.get("keras_version"))


def _read_archive(saved: Saved) -> None:
    with limits.open_archive(saved.path) as archive:
        config = _read_json(saved.path, archive.open(CONFIG))
        has_metadata = METADATA in archive.namelist()
        metadata = _read_json(saved.path, archive.open(METADATA)) if has_metadata else {}
    _set_config(saved, config, metadata)


def _read_folder(saved: Saved) -> None:
    path = saved.path
    saved.files = _files_under(path, CONFIG, METADATA, WEIGHTS, "assets/**/*")
    _check_hdf5(path, path / WEIGHTS)
    metadata = _read_json(path, (path / METADATA).open("rb")) if (path / METADATA).exists() else {}
    _set_config(saved, _read_json(path, (path / CONFIG).open("rb")), metadata)


def _read_hdf5(saved: Saved) -> None:
    with h5py.File(saved.path, "r") as file:
        limits.check_hdf5(saved.path, file)
        attrs = file.attrs
        if saved.format is SaveFormat.WEIGHTS:  # only Keras 3 records the names of layers
            saved.version = 2 if "vars" in file and "name" not in file["vars"].attrs else 3
            return
        saved.version = 2
        _set_version(saved, attrs.get("keras_version"))
        if saved.format is SaveFormat.HDF5:
            config = limits.parse_config(saved.path, attrs["model_config"])
            _set_config(saved, config, {})
            saved.training = limits.parse_config(saved.path, attrs.get("training_config", "{}"))


def _read_shards(saved: Saved) -> None:
    index = _read_json(saved.path, saved.path.open("rb"))["weight_map"]
    names = {n for entry in index.values() for n in ([entry] if isinstance(entry, str) else entry)}
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"the shard {name!r} is outside its folder")
        saved.files.append(saved.path.with_name(name))
        _check_hdf5(saved.path, saved.files[-1])


def _read_checkpoint(saved: Saved) -> None:
    parts = _files_under(saved.path.parent, glob.escape(saved.path.stem) + ".data-*-of-*")
    if not parts:
        raise GradscopeError(
            f"the checkpoint {saved.path} has no {saved.path.stem}.data-* file beside it.\n"
            "Copy all of a checkpoint's files together."
        )
    saved.files += parts
    with saved.path.open("rb") as index:  # these attributes exist only in Keras 3
        is_new = re.search(rb"_kernel|_embeddings|_operations|_functional", index.read(1 << 20))
    saved.version = 3 if is_new else 2


def _read_saved_model(saved: Saved) -> None:
    path = saved.path
    saved.version = 2
    saved.files = _files_under(path, "*.pb", "variables/*", "assets/**/*")
    if not (path / "variables" / "variables.index").is_file():
        raise ValueError("it has no variables/variables.index")
    described = path / "keras_metadata.pb"
    if described.is_file():
        limits.check_config_size(path, described.stat().st_size)
        loader = private(keras_library(2), "saving.legacy.saved_model.load")
        metadata = loader.saved_metadata_pb2.SavedMetadata.FromString(described.read_bytes())
        texts = [node.metadata for node in metadata.nodes]
    else:
        texts = [node.user_object.metadata for node in read_graph(path).object_graph_def.nodes]
    nodes = [limits.parse_config(path, text) for text in texts if text]
    if not nodes or "class_name" not in nodes[0]:
        raise ValueError("it describes no layers")
    saved.training = nodes[0].get("training_config") or {}
    for node in nodes:
        node.pop("training_config", None)
    saved.config = {**nodes[0], "other_nodes": nodes[1:]}


def _read_export(saved: Saved) -> None:
    saved.files = _files_under(saved.path, "*.pb", "variables/*", "assets/**/*")


def read_graph(path: Path) -> Any:
    """The MetaGraphDef of a SavedModel."""
    keras_library(3)
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    with reading(path):
        return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0]


_READERS = {
    SaveFormat.ARCHIVE: _read_archive,
    SaveFormat.FOLDER: _read_folder,
    SaveFormat.HDF5: _read_hdf5,
    SaveFormat.SAVED_MODEL: _read_saved_model,
    SaveFormat.EXPORT: _read_export,
    SaveFormat.WEIGHTS: _read_hdf5,
    SaveFormat.SHARDS: _read_shards,
    SaveFormat.HDF5_WEIGHTS: _read_hdf5,
    SaveFormat.CHECKPOINT: _read_checkpoint,
}
