"""Whether an output may be written, and the locked folder where it grows until it is complete."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.store.reader import is_result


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
        raise Stopped(f"cannot write {path}: {cause} another place with -o.") from error


def check_target(path: Path, protect: Iterable[Path], force: bool) -> None:
    """Refuse an output that cannot be written, or that would destroy something."""
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise GradscopeError(
            f"cannot write {path}: the folder {real.parent} does not exist.\n"
            "Create it, or choose another place with -o."
        )
    if not real.exists():
        return
    if not real.is_file():
        what = "a folder" if real.is_dir() else "not a regular file"
        raise GradscopeError(f"the output {path} is {what}. Give a file name with -o.")
    for source in filter(os.path.exists, protect):
        # The parents matter when the model or the data is a folder.
        if any(place.samefile(source) for place in (real, *real.parents)) and not (
            os.path.isdir(source) and is_result(real)
        ):
            raise GradscopeError(
                f"the output {path} would overwrite {source}, which this run reads.\n"
                "The model and the data are never overwritten: choose another name with -o."
            )
    if not force and not is_result(real):
        raise GradscopeError(
            f"{path} exists and is not a gradscope result.\n"
            "Choose another name with -o, or replace it with --force."
        )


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

    def __init__(self, path: Path):
        self.final = Path(os.path.realpath(path))
        folder = _partial_folder(path)
        try:
            self._lock = _lock(folder, path)
        except _NoLocks:
            # With no way to tell a live run from a dead one, share nothing.
            folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
            self._lock = _lock_file(folder)
        self.folder = folder
        self.data = folder / "data"
        self.text = folder / "text"
        self.checkpoint = folder / "checkpoint"
        self.next_checkpoint = folder / "next-checkpoint"

    def clear(self) -> None:
        # The checkpoint goes first: it must never outlive the rows that it vouches for.
        for file in (self.checkpoint, self.next_checkpoint, self.text, self.data):
            file.unlink(missing_ok=True)

    def release(self, keep: bool) -> None:
        if not keep:
            with suppress(OSError):
                self.clear()
                (self.folder / "lock").unlink()
        os.close(self._lock)
        with suppress(OSError):
            self.folder.rmdir()


class _NoLocks(Exception):
    pass


def _lock_file(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)


def _lock(folder: Path, path: Path) -> int:
    """Take the folder's lock, which the system frees however this process ends."""
    try:
        import fcntl
    except ImportError:
        raise _NoLocks from None
    while True:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        if folder.is_symlink():
            raise GradscopeError(f"{folder} is a link, where a folder must go. Remove it.")
        try:
            lock = _lock_file(folder)
        except FileNotFoundError:  # the run before has just removed the folder
            continue
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            if not isinstance(error, BlockingIOError):
                raise _NoLocks from error
            raise GradscopeError(
                f"another gradscope run is writing {path}.\n"
                "Wait for it to end, or choose another name with -o."
            ) from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), (folder / "lock").stat()):
                return lock
        os.close(lock)
