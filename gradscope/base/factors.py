"""Expanding a gradient's factors in NumPy. Axis 0 is the row."""

import numpy as np


def outer_rows(left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """(N, I, O): the sum over T positions of left (N, T, I) ⊗ right (N, T, O)."""
    product = np.multiply if left.shape[1] == 1 else np.matmul
    with np.errstate(all="ignore"):  # non-finite gradients are reported elsewhere
        return np.asarray(product(left.swapaxes(1, 2), right, out=out))


def scattered_rows(ids: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """(N, size, D): values (N, T, D) added up at ids (N, T). -1 is no id."""
    dense = np.zeros((len(ids), size, values.shape[2]), values.dtype)
    rows, places = np.nonzero(ids >= 0)
    np.add.at(dense, (rows, ids[rows, places]), values[rows, places])
    return dense
