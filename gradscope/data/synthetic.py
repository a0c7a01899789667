"""Seeded stand-in rows, for questions about shapes that need no real data."""

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.spec import Input, Output, Signature
from gradscope.data.batches import Data
from gradscope.data.options import DataOptions
from gradscope.data.source import open_source

STEPS = 8
SIDE = 32  # of an image, which must outlast several poolings


def _sized(shape: tuple[int | None, ...], rows: int, free: int) -> tuple[int, ...]:
    return (rows, *(free if size is None else size for size in shape))


def _inputs(spec: Input, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if spec.dtype == "string":
        return random.choice(["a", "b", "c"], shape).astype(object)
    dtype = spec.dtype or ("int32" if spec.vocabulary else "float32")
    if spec.vocabulary:  # 0 is often padding, which would mask the row
        return random.integers(min(1, spec.vocabulary - 1), spec.vocabulary, shape).astype(dtype)
    return random.random(shape).astype(dtype) if "float" in dtype else np.ones(shape, dtype)


def _labels(spec: Output, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if spec.loss == "sparse":
        return random.integers(0, shape[-1], shape[:-1])
    if spec.loss == "categorical":
        hot = random.integers(0, shape[-1], (*shape[:-1], 1))
        return (hot == np.arange(shape[-1])).astype(np.float32)
    values = random.integers(0, 2, shape) if spec.loss == "binary" else random.random(shape)
    return values.astype(np.float32)


def synthetic(signature: Signature, rows: int) -> Data:
    """Rows that the model and its loss accept."""
    random, shapes = np.random.default_rng(0), []
    for spec in signature.inputs:
        if spec.shape is None:
            raise GradscopeError(
                f"the model does not declare the shape of its input '{spec.name}'.\n"
                "Give DATA: a few rows are enough."
            )
        shapes.append(spec.shape)
    free = SIDE if any(len(shape) >= 3 and None in shape for shape in shapes) else STEPS
    x = [
        _inputs(spec, _sized(shape, rows, free), random)
        for spec, shape in zip(signature.inputs, shapes, strict=True)
    ]
    y = [_labels(s, _sized(s.shape, rows, free), random) for s in signature.outputs if s.loss]
    data = open_source((x, y or None), DataOptions()).bind(signature)
    # Notes on how made-up rows were adapted would only confuse.
    data.notes[:] = [f"no data given: using {rows} random rows"]
    if any(None in shape for shape in shapes):
        data.notes.append(f"sizes that the model leaves open are taken as {free}")
    return data
