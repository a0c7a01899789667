"""Reading an HDF5 file that the caller may have open, or may open later."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py


@contextmanager
def read_hdf5(path: Path, cache_bytes: int | None = None) -> Iterator[h5py.File]:
    """Through a Python file: by name, HDF5 refuses a second open in another mode."""
    for opened in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(OSError):
            if opened.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(opened.name, path):
                # Only the caller's own handle sees what is not yet on the disk.
                shared = opened.reopen()
                break
    else:
        with path.open("rb") as raw, h5py.File(raw, "r", rdcc_nbytes=cache_bytes) as file:
            yield file
        return
    with h5py.File(shared) as file:
        yield file
