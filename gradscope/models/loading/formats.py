"""Telling from its content how a model was saved, or what else a file is."""

import enum
import os
import re
from pathlib import Path

import h5py

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.foreign import foreign_kind
from gradscope.base.hdf5 import read_hdf5
from gradscope.models.failures import reading
from gradscope.models.loading import limits

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_CHECKPOINT_MAGIC = bytes.fromhex("57fb808b247547db")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MODEL_JSON = rb'\s*\{.*"class_name":\s*"[^"]*",\s*"(compile_)?config":\s*[{\[]'


class SaveFormat(enum.Enum):
    ARCHIVE = enum.auto()  # .keras
    FOLDER = enum.auto()  # .keras saved with zipped=False
    HDF5 = enum.auto()  # .h5
    SAVED_MODEL = enum.auto()
    EXPORT = enum.auto()  # model.export()
    WEIGHTS = enum.auto()  # .weights.h5
    SHARDS = enum.auto()  # .weights.json
    HDF5_WEIGHTS = enum.auto()  # Keras 2's save_weights("x.h5")
    CHECKPOINT = enum.auto()
    JSON = enum.auto()  # model.to_json(), which has no weights

    @property
    def whole(self) -> bool:
        """Whether the architecture is saved with the weights."""
        return self.value <= SaveFormat.EXPORT.value


def identify(source: str | os.PathLike[str]) -> tuple[Path, SaveFormat]:
    """The file or folder to read and its format. For anything else, an error that names it."""
    path = Path(os.path.expanduser(source))
    with reading(path):
        if path.is_dir():
            return _identify_folder(path)
        if path.is_file():
            return _identify_file(path)
        if path.exists():
            raise _foreign(path, "a pipe or a device")
        if (index := Path(f"{path}.index")).is_file():  # TensorFlow names checkpoints by prefix
            return _identify_file(index)
    if re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
        raise GradscopeError(
            f"{os.fspath(source)} is a remote address, and gradscope downloads nothing.\n"
            "Download the model yourself, and give its local path."
        )
    raise GradscopeError(f"the model file {path} does not exist. Check the path.")


def _foreign(path: Path, what: str) -> GradscopeError:
    return GradscopeError(
        f"{path} is not a Keras model: it is {what}.\n"
        "Give what model.save() wrote: a .keras or .h5 file, or a SavedModel folder."
    )


def _identify_folder(path: Path) -> tuple[Path, SaveFormat]:
    if (path / "saved_model.pb").is_file():
        # Before TensorFlow 2.5 the layers were described inside the graph file.
        if (path / "keras_metadata.pb").is_file() or (
            b"_tf_keras_" in (path / "saved_model.pb").read_bytes()
        ):
            return path, SaveFormat.SAVED_MODEL
        return path, SaveFormat.EXPORT
    if (path / CONFIG).is_file() and (path / WEIGHTS).is_file():
        return path, SaveFormat.FOLDER
    if (path / "checkpoint").is_file():
        with (path / "checkpoint").open(errors="replace") as state:
            latest = re.match(r'model_checkpoint_path: "(.+)"', state.readline(4096))
        # Only the name counts: the folder may have moved since.
        if latest and (index := path / f"{Path(latest[1]).name}.index").is_file():
            return _identify_file(index)
    inside = listing(sorted(entry.name for entry in path.iterdir()), most=5)
    raise _foreign(path, f"a folder holding {inside}" if inside else "an empty folder")


def _identify_file(path: Path) -> tuple[Path, SaveFormat]:
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
        tail = file.read()
    if not head:
        raise GradscopeError(f"{path} is empty (0 bytes). Save or copy the model again.")
    if b"PK\x03\x04".startswith(head[:4]) or head.startswith(b"PK\x05\x06"):
        return path, _identify_archive(path)
    if _HDF5_MAGIC.startswith(head[:8]):
        return path, _identify_hdf5(path)
    if tail == _CHECKPOINT_MAGIC:
        return path, SaveFormat.CHECKPOINT
    if path.name == "saved_model.pb":
        return _identify_folder(path.parent)
    if re.match(rb"\s*\{", head) and b'"weight_map"' in head:
        return path, SaveFormat.SHARDS
    if re.match(_MODEL_JSON, head, re.DOTALL):
        return path, SaveFormat.JSON
    if path.suffix == ".index":
        raise ValueError("it does not end as a checkpoint's index does")
    if re.search(r"\.data-\d+-of-\d+$", path.name):
        raise _foreign(path, "one part of a checkpoint; give the .index file beside it")
    raise _foreign(path, foreign_kind(head, as_model=True) or "a file of an unknown kind")


def _identify_archive(path: Path) -> SaveFormat:
    with limits.open_archive(path) as archive:
        names = archive.namelist()
    if CONFIG in names and WEIGHTS in names:
        return SaveFormat.ARCHIVE
    if CONFIG in names and METADATA in names:
        raise ValueError(f"it has no {WEIGHTS}")
    if any(name.endswith("data.pkl") for name in names):
        raise _foreign(path, "a PyTorch file")
    if names and all(name.endswith(".npy") for name in names):
        raise _foreign(path, "a file of NumPy arrays; the model comes first, then the data")
    raise _foreign(path, f"a zip archive of {listing(map(repr, names), most=3) or 'nothing'}")


def _identify_hdf5(path: Path) -> SaveFormat:
    with read_hdf5(path) as file:
        if str(file.attrs.get("format")) == "gradscope":
            raise _foreign(path, "a gradscope result, which `gradscope show` reads")
        if "model_config" in file.attrs:
            return SaveFormat.HDF5
        if "layer_names" in file.attrs or "layer_names0" in file.attrs:
            return SaveFormat.HDF5_WEIGHTS
        if _has_group(file, "vars") or _has_group(file, "layers"):
            return SaveFormat.WEIGHTS
    raise _foreign(path, "an HDF5 file of other arrays; the model comes first, then the data")


def _has_group(file: h5py.File, name: str) -> bool:
    is_own = isinstance(file.get(name, getlink=True), h5py.HardLink)
    return is_own and isinstance(file[name], h5py.Group)
