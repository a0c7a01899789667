"""Checking a fast program against true batches of one."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.engine.factors import Dense, Factors
from gradscope.engine.graphs import Tensors, take
from gradscope.engine.request import Request, weight_results
from gradscope.engine.rowwise import OneRow
from gradscope.store import Key

LOSS = ("examples", "loss")
_ROWS = 3

# Relative errors allowed, by the size in bytes of the model's coarsest floats: against batches of
# one over all rows, the same for the best row, and when only the other rows change. The first two
# are loose because a batch of one takes other kernels, whose rounding can flip a ReLU in a deep
# network. The last repeats the same kernels, so it can catch the faintest mixing of rows.
_TOLERANCES = {2: (1e-1, 5e-2, 1e-3), 4: (5e-2, 5e-3, 1e-5), 8: (1e-6, 1e-6, 1e-10)}


def pick_rows(feed: Tensors) -> list[int]:
    """A few rows that can show a fault: unlike each other, finite, and not weighted by zero."""
    count = len(feed["index",])
    ends_first = dict.fromkeys([0, count - 1, count // 2, *range(min(count, 64))])
    distinct: dict[str | bytes, int] = {}
    for row in ends_first:
        values = {key: np.asarray(value[row]) for key, value in feed.items()}
        weights = [value for key, value in values.items() if key[0] == "w"]
        floats = [value for value in values.values() if value.dtype.kind == "f"]
        if all(map(np.any, weights)) and all(np.isfinite(value).all() for value in floats):
            x = [value for key, value in values.items() if key[0] == "x"]
            distinct.setdefault(b"".join(map(_content, x)), row)
        if len(distinct) == _ROWS:
            break
    return list(distinct.values()) or [0]


def compare(
    run: Callable[[Tensors], Tensors], row: OneRow, request: Request, sample: Tensors
) -> tuple[set[Key], bool]:
    """The results that fail, and whether the sample could have shown a failure."""
    count = len(sample["index",])
    gross, loose, tight = _TOLERANCES[row.objective.survey.precision]
    got = run(sample)
    want = _reference(row, request, sample)
    layer_of = _layer_of(row)

    def one(results: Tensors, number: int) -> Tensors:
        return {key: np.asarray(results[key])[number] for key in want if key[0] != "sum"}

    # A flipped ReLU spoils a row here and there, and a wrong method every row.
    by_row = [_differing(one(got, n), one(want, n), loose, layer_of) for n in range(count)]
    failed = set.intersection(*by_row) | (set.union(*by_row) & {LOSS})
    failed |= _differing(got, want, gross, layer_of)
    if count > 1:
        # Each row again, among copies of itself. A sum has no rows, so the copies' sums add up.
        sums = {key: 0 for key in want if key[0] == "sum"}
        for n in range(count):
            again = run(take(sample, [n] * count))
            failed |= _differing(one(got, n), one(again, n), tight, layer_of)
            sums = {key: total + again[key] / count for key, total in sums.items()}
        failed |= _differing(got, sums, loose / 10, layer_of)
    gradients = [value for key, value in want.items() if key != LOSS] or [want[LOSS]]
    return failed, count > 1 and any(np.nan_to_num(value).any() for value in gradients)


def agree(got: Tensors, want: Tensors, row: OneRow) -> bool:
    _, loose, _ = _TOLERANCES[row.objective.survey.precision]
    return not _differing(got, want, loose, _layer_of(row))


def _layer_of(row: OneRow) -> dict[str, str]:
    return {name: weight.layer for name, weight in row.objective.subject.names.weights.items()}


def _reference(row: OneRow, request: Request, sample: Tensors) -> Tensors:
    # Compact parts, projections and spreads come from the same factors as the norms and sums.
    checked = replace(request, forms=request.forms & {"sum", "full", "norms"}, project=None)
    parts = defaultdict(list)
    for number in range(len(sample["index",])):
        results = row.traced(take(sample, [number]))
        weights = [key for key in results if key[0] == "weight"]
        factors: dict[str, Factors] = {key[1]: Dense(results.pop(key)) for key in weights}
        for key, value in (results | weight_results(checked, factors, seed=0)).items():
            parts[key].append(value)
    return {k: tf.add_n(v) if k[0] == "sum" else tf.concat(v, 0) for k, v in parts.items()}


def _differing(got: Tensors, want: Tensors, tolerance: float, layer_of: dict[str, str]) -> set[Key]:
    errors, sizes, family_sizes = {}, {}, defaultdict[Key, float](float)
    for key, expected in want.items():
        expected, found = np.asarray(expected), np.asarray(got[key])
        if found.shape != expected.shape:
            errors[key], sizes[key] = np.inf, 0.0
            continue
        finite = np.isfinite(expected)
        with np.errstate(invalid="ignore", over="ignore"):
            errors[key] = _length(np.where(finite, found - expected, 0))
        sizes[key] = _length(np.where(finite, expected, 0))
        family = _family(key, layer_of)
        family_sizes[family] = max(family_sizes[family], sizes[key])
    # A gradient that is zero on paper, such as that of attention's key bias, is all rounding
    # noise: judge it by its layer's other weights. A loss near zero has absolute noise too.
    family_sizes[LOSS] += 1
    return {
        key
        for key, error in errors.items()
        if not error <= tolerance * (sizes[key] + 1e-2 * family_sizes[_family(key, layer_of)])
    }


def _family(key: Key, layer_of: dict[str, str]) -> Key:
    return (key[0], layer_of[key[1]]) if key[0] in ("sum", "per_example", "norms") else key


def _length(values: np.ndarray) -> float:
    flat = values.ravel()
    return float(np.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64)))


def _content(value: np.ndarray) -> bytes:
    return repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes()
