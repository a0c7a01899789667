"""Whether an output may be written, and the locked folder where it grows until it is complete."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from filelock import FileLock, Timeout

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.store.reader import command_of, is_result

if TYPE_CHECKING:
    import keras


class Stopped(GradscopeError):
    """A disk or a cluster is at fault and the rows so far are sound, so the run can be resumed."""


def may_pass(error: GradscopeError) -> bool:
    """Whether the same call might succeed later, as after a failed read or a lack of memory."""
    return isinstance(error, Stopped) or isinstance(error.__cause__, OSError | MemoryError)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into the user's."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = f"the disk is full ({error.strerror}).\nFree some space, or choose"
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            cause = f"the folder is read-only ({error.strerror}).\nChoose"
        else:
            cause = f"{error.strerror or error}.\nChoose"
        raise Stopped.of("cannot write {}: {} another place with {-o=}.", path, cause) from error


@contextmanager
def replacing(
    path: Path, sync: bool, move: Callable[[Path], None] | None = None
) -> Iterator[BinaryIO]:
    """A new file that takes the path's place in one step. `move` may put it elsewhere."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".gradscope-{os.urandom(8).hex()}.partial")
    file = draft.open("xb")
    try:
        with file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if move:
            move(draft)
        else:
            os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)


def save_model(model: "keras.Model", path: Path) -> None:
    """In one step. Keras writes in place, and goes by the ending."""
    final = Path(os.path.realpath(path))
    with (
        writing(path),
        tempfile.TemporaryDirectory(dir=final.parent, prefix=".gradscope-") as folder,
    ):
        model.save(str(whole := Path(folder, "model.keras")))
        os.replace(whole, final)


def check_target(path: Path, protect: Iterable[Path], force: bool, command: str) -> None:
    """Refuse to put this command's result where it would destroy something."""
    check_place(path, protect)
    if force or not path.exists() or (earlier := command_of(path)) == command:
        return
    what = "exists and is not a gradscope result"
    if earlier is not None:
        what = "is a training history" if earlier == "history" else f"is a result of `{earlier}`"
    raise GradscopeError(
        f"{path} {what}.\n"
        + Message("Choose another name with {-o=}, or replace it with {--force}.")
    )


def check_place(path: Path, protect: Iterable[Path]) -> None:
    """Refuse an output that cannot be written, or that not even --force may replace."""
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise GradscopeError(
            f"cannot write {path}: the folder {real.parent} does not exist.\n"
            + Message("Create it, or choose another place with {-o=}.")
        )
    if not real.exists():
        return
    if not real.is_file():
        what = "a folder" if real.is_dir() else "not a regular file"
        raise GradscopeError.of("the output {} is {}. Give a file name with {-o=}.", path, what)
    for source in filter(os.path.exists, protect):
        # The parents matter when the model or the data is a folder.
        if any(place.samefile(source) for place in (real, *real.parents)) and not (
            os.path.isdir(source) and is_result(real)
        ):
            raise GradscopeError(
                f"the output {path} would overwrite {source}, which the result is made from.\n"
                + Message("Such a file is never overwritten: choose another name with {-o=}.")
            )
    if not is_result(real) and _holds_weights(real):
        raise GradscopeError(
            f"the output {path} is a saved model or part of one.\n"
            + Message("A model is never overwritten: choose another name with {-o=}.")
        )


def _holds_weights(file: Path) -> bool:
    from gradscope.models import loading  # reading a result needs none of it

    # A checkpoint is known by its prefix, and a SavedModel by its folder.
    name = file.with_suffix("") if file.suffix.startswith((".index", ".data-")) else file
    in_folder = file.suffix == ".pb" or file.name in ("config.json", "metadata.json")
    is_part = loading.is_weights(name) or loading.is_architecture(name)
    return is_part or loading.is_model(file.parent if in_folder else name)


def can_resume(path: Path) -> bool:
    """Whether an interrupted run to this output left a checkpoint."""
    return os.path.exists(_partial_folder(path) / "checkpoint")


def _partial_folder(path: Path) -> Path:
    folder, name = os.path.split(os.path.realpath(path))
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return Path(folder, f".{name}.partial")


class Partial:
    """The hidden folder beside an output that holds an unfinished run. One process owns it."""

    def __init__(self, path: Path, resuming: bool):
        self.final = Path(os.path.realpath(path))
        self.folder = folder = _partial_folder(path)
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.is_symlink():
            raise GradscopeError(f"{folder} is a link, where a folder must go. Remove it.")
        # The system frees the lock however this process ends.
        self._lock = FileLock(folder / "lock", blocking=False, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise GradscopeError(
                f"another gradscope run is writing {path}.\n"
                + Message("Wait for it to end, or choose another name with {-o=}.")
            ) from None
        except (OSError, NotImplementedError) as error:
            if getattr(error, "errno", errno.ENOLCK) not in (errno.ENOLCK, errno.ENOTSUP):
                raise
            if resuming:
                raise GradscopeError(
                    f"cannot resume: the file system of {path} has no locks, so a live run cannot "
                    "be told from a dead one.\n"
                    + Message("Leave out {--resume}, or write elsewhere with {-o=}.")
                ) from error
            self.folder = folder = Path(tempfile.mkdtemp(dir=folder))
        self.data = folder / "data"
        self.text = folder / "text"
        self.checkpoint = folder / "checkpoint"

    def saved(self, earlier_pass: int) -> Path:
        return self.folder / f"pass-{earlier_pass}" if earlier_pass else self.checkpoint

    def clear(self) -> None:
        # The checkpoint goes first: it must never outlive the rows that it vouches for.
        others = [*self.folder.glob("pass-*"), *self.folder.glob(".gradscope-*")]
        for file in (self.checkpoint, self.text, self.data, *others):
            file.unlink(missing_ok=True)

    def release(self, keep: bool) -> None:
        if not keep:
            with suppress(OSError):
                self.clear()
                if os.name != "nt":  # where an open file cannot go, and filelock removes it
                    Path(self._lock.lock_file).unlink()
        self._lock.release()
        for folder in (self.folder, Path(self._lock.lock_file).parent):
            with suppress(OSError):
                folder.rmdir()
