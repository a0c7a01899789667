"""A folder of images with one subfolder a class, in the order that Keras reads it."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import Input, Output
from gradscope.data import keys, limits
from gradscope.data.arrays import Array, Derived, Field, Group, MemoryArray, as_text
from gradscope.data.contents import Contents, Inputs
from gradscope.data.lists import class_names
from gradscope.data.log import Log
from gradscope.data.matching import Selection
from gradscope.data.options import DataOptions

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
DECODERS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
_MAGIC = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|II\*\0|MM\0\*|RIFF.{4}WEBP", re.DOTALL
)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and _visible(entry.name))


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(SUFFIXES)


def _files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for root, _, names in sorted(os.walk(folder, onerror=fail)):
        if all(map(_visible, Path(root).relative_to(folder).parts)):
            yield from (Path(root, name) for name in sorted(names) if _visible(name))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Only the file's header is read."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=DECODERS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise ValueError(f"it has over {limits.IMAGE_PIXELS:,} pixels, the limit")
            yield image
    except Exception as error:  # decoders raise all kinds
        raise GradscopeError(
            f"cannot read the image {path}: {error}.\nReplace it, or take it out of the folder."
        ) from error


def _decoded(path: Path, channels: int) -> np.ndarray:
    """As Keras decodes it. Pillow's JPEG and grey pixels differ, and the gradients far more."""
    import tensorflow as tf  # finding files does without it

    with _opened(path) as image:
        # TensorFlow reads no TIFF, and not every kind of the others with any number of channels.
        with suppress(tf.errors.InvalidArgumentError):
            if image.format != "TIFF":
                pixels = tf.io.decode_image(path.read_bytes(), channels, expand_animations=False)
                if pixels.shape == (image.height, image.width, channels):
                    return np.asarray(pixels)
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and no known range")
        if image.mode.startswith("I;16"):  # converting would clip these, not scale them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.atleast_3d(np.asarray(image.convert("RGBA").convert(MODES[channels])))


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import tensorflow as tf

    with tf.device("CPU"):  # where tf.data does it
        return np.asarray(tf.image.resize(pixels, size, "bilinear"))


class Pictures(Array):
    """Image files, decoded to the size and channels of the model's input."""

    def __init__(self, paths: list[Path], spec: Input, name: str, log: Log) -> None:
        self.paths, self.name, self.log = paths, name, log
        wanted = spec.shape or (None, None, None)
        with _opened(paths[0]) as first:
            grey = first.mode in ("1", "L", "LA") or first.mode.startswith("I;16")
        self.channels_first = len(wanted) == 3 and wanted[0] in MODES and wanted[2] not in MODES
        self.channels_first &= wanted[-1] is not None or wanted[1:] == (None, None)
        if self.channels_first:
            wanted = (*wanted[1:], wanted[0])
        height, width, channels = (*wanted, 1)[:3] if len(wanted) > 1 else (None, None, None)
        channels = channels or (1 if grey else 3)
        if len(wanted) > 3 or channels not in MODES:
            raise GradscopeError(
                f"{name} holds images, but the model's input '{spec.name}' has shape {spec.shape}, "
                "not that of an image with 1, 3 or 4 channels."
            )
        self.size, self.channels = (height or first.height, width or first.width), channels
        shape: tuple[int, ...] = (*self.size, channels)
        if self.channels_first:
            shape = (channels, *self.size)
        elif len(wanted) < 3:
            shape = self.size if len(wanted) == 2 else (self.size[0] * self.size[1] * channels,)
        if first.mode != MODES[channels]:
            log.note(f"{name}: images are converted to mode {MODES[channels]}")
        self.shape = (len(paths), *shape)
        self.dtype = np.dtype(np.uint8 if "int" in (spec.dtype or "") else np.float32)

    def take(self, rows: np.ndarray) -> np.ndarray:
        batch = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for position, row in enumerate(rows):
            pixels = _decoded(self.paths[row], self.channels)
            if pixels.shape[:2] != self.size:
                height, width = self.size
                self.log.note(f"{self.name}: images are resized to {height} × {width} (bilinear)")
                pixels = _resized(pixels, self.size)
            pixels = pixels.transpose(2, 0, 1) if self.channels_first else pixels
            pixels = pixels.round() if self.dtype == np.uint8 else pixels
            batch[position] = pixels.reshape(self.shape[1:])
        return batch


class Folder(Contents):
    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        if (path / "saved_model.pb").exists():
            raise GradscopeError(f"{path} is a SavedModel, not data. The order is MODEL DATA.")
        self.root = path
        folder = _split_folder(path, options)
        super().__init__(str(folder), options, resources)
        if folder != path:
            parts = listing(_subfolders(path))
            self.log.note(Message("using {} ({--split=} chooses among {})", folder, parts))
        self.classes = tuple(_subfolders(folder))
        found = [list(_files(folder / name)) for name in self.classes]
        groups = [[file for file in files if _is_image(file.name)] for files in found]
        self.paths = [image for group in groups for image in group]
        self.labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        beside = [
            file for file in sorted(folder.iterdir()) if file.is_file() and _visible(file.name)
        ]
        loose = [file for file in beside if _is_image(file.name)]
        if not self.paths:
            self.paths, self.classes, found = loose, (), [beside]
        elif loose:
            self.log.note(f"{folder}: left out {len(loose)} image(s) that are in no class folder")
        if not self.paths:
            raise GradscopeError(
                f"{folder} is a folder with no images ({listing(SUFFIXES)}).\n"
                "Give a data file, or a folder with one subfolder of images for each class."
            )
        if others := [file for files in found for file in files if not _is_image(file.name)]:
            kinds = listing(sorted({file.suffix.lower() or file.name for file in others}))
            self.log.note(f"{folder}: skipped {len(others):,} file(s) of types not read: {kinds}")
        self.files += self.paths

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        if self.options.x:
            raise GradscopeError.of(
                "{--x=} does not apply to a folder of images, such as {}.", self.name
            )
        pictures = Pictures(self.paths, inputs[0] if inputs else Input("input"), self.name, log)
        x = Field(f"the images in {self.name}", pictures, flat=True)
        names = Field(f"the paths in {self.name}", Derived((len(self.paths),), object, self._names))
        names = self.field(self.options.id) if self.options.id else names
        if not outputs:
            return Selection(x, names=names)
        y: Group | None = self.assign(self.options.y, outputs, "y", self.field)
        if y is None and self.classes:
            label = f"the subfolders of {self.name}"
            y = Field(label, MemoryArray(self.labels), flat=True, classes=self.classes)
        missing = f"{self.name} is in no subfolders named for classes. "
        missing += Message("Give {--y FILE.npy}.")
        return Selection(x, y, self.given_weights(), missing, names)

    def _names(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.paths[n].relative_to(self.root).as_posix() for n in rows], object)


class OneImage(Folder):
    """Its label is its folder's name, if that is known to be a class."""

    def __init__(self, path: Path, options: DataOptions, resources: ExitStack) -> None:
        Contents.__init__(self, str(path), options, resources)
        self.paths, self.root, self.labels = [path], path.parent, np.zeros(1, int)
        folder = as_text(path.absolute().parent.name)
        self.classes = (folder,) if folder in (class_names(options.classes) or ()) else ()


def _split_folder(path: Path, options: DataOptions) -> Path:
    """The folder itself, or its train or test part."""
    names, split = _subfolders(path), options.split
    if not split and not all(keys.plain(name) in keys.SPLIT_NAMES for name in names):
        return path
    for wanted in [split] if split else keys.preferred(options.about_training):
        if found := keys.spelled(names, [""], wanted):
            return path / found[0]
    if split:
        raise GradscopeError(f"{path} has no subfolder '{split}'. It has: {listing(names)}.")
    return path


def claims(path: Path, head: bytes | None) -> bool:
    return head is None or bool(_MAGIC.match(head))


def holds_data(path: Path) -> bool:
    """A stray folder of figures does not count: there must be classes, each with images."""
    if path.is_file():
        return False
    folder = _split_folder(path, DataOptions())
    classes = _subfolders(folder)
    for name in classes[:20]:
        with os.scandir(folder / name) as entries:
            if not any(_is_image(entry.name) for entry in entries):
                return False
    return len(classes) > 1


def read(path: Path, options: DataOptions, resources: ExitStack) -> Folder:
    return (OneImage if path.is_file() else Folder)(path, options, resources)
