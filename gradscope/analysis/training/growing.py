"""A history file that grows, and is a complete result at every moment.

HDF5 cannot append safely: a crash in the middle spoils the file, and readers are locked out. So
the file grows in memory, and each time its bytes replace the one on disk in one atomic step.
"""

from collections.abc import Mapping, Sequence

import h5py
import numpy as np

from gradscope.analysis.training.place import Destination
from gradscope.store import Key
from gradscope.store.layout import to_path
from gradscope.store.target import replacing, writing

_CHUNK_ROWS = 64


class GrowingFile:
    def __init__(self, place: Destination, keys: Sequence[Key]) -> None:
        """Take over a finished result, whose datasets under `keys` will get more rows."""
        self._place, path = place, place.path
        with writing(path):
            image = h5py.h5f.open_file_image(path.read_bytes(), h5py.h5f.FILE_IMAGE_OPEN_RW)
        self._file = h5py.File(image)
        self._datasets = {key: self._resizable(to_path(key)) for key in keys}

    def save(self, position: int, row: Mapping[Key, np.ndarray]) -> None:
        """Add the row that follows `position` others. It has a value for every key."""
        memory = {}
        for key, values in row.items():
            # The low-level calls, since h5py's indexing would take five times as long.
            dataset, shape = self._datasets[key], values.shape
            if shape not in memory:
                place = h5py.h5s.create_simple((position + 1, *shape))
                place.select_hyperslab((position, *[0] * len(shape)), (1, *shape))
                memory[shape] = h5py.h5s.create_simple((1, *shape)), place
            dataset.set_extent((position + 1, *shape))
            dataset.write(*memory[shape], values)
        self._file.flush()
        # A name of its own instead of a lock, which an interrupted `fit` would never release.
        path = self._place.path
        with writing(path), replacing(path, sync=False, move=self._place.replace_with) as file:
            file.write(self._file.id.get_file_image())

    def _resizable(self, path: str) -> h5py.h5d.DatasetID:
        values, attrs = self._file[path][()], dict(self._file[path].attrs)
        del self._file[path]
        tail = values.shape[1:]
        dataset = self._file.create_dataset(
            path, data=values, maxshape=(None, *tail), chunks=(_CHUNK_ROWS, *tail)
        )
        dataset.attrs.update(attrs)
        return dataset.id
