"""What stands for an absent feature: a number, an array, a file or the mean."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradscope.analysis.attribution.moved import MovableBatch, Mover, Points
from gradscope.analysis.attribution.padding import Padding
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.data import Batch, Input
from gradscope.data.inputs import adapt_input, fitted
from gradscope.data.log import Excerpt, Log
from gradscope.run.loop import Loop, data_rows
from gradscope.run.setup import Setup

_JUDGED_ROWS, _LEAST_ROWS, _JUDGED_VALUES = 512, 8, 2**20


class Start(NamedTuple):
    points: Points  # one row for each point of a batch
    name: str
    is_default: bool


def start_of(mover: Mover, baseline: object) -> Start:
    setup = mover.setup
    if isinstance(baseline, str) and baseline == "mean":
        return Start(_mean(setup, mover.trial, mover.padding), "the data's mean", False)
    name = "zeros" if baseline is None else "the baseline"
    if baseline is not None and setup.engine.objective.encodings.sites:
        name += ", read as token ids where the input is ids"
    return Start(_given(setup, baseline, mover.trial, mover.padding), name, baseline is None)


def zero_warnings(mover: Mover, start: Start) -> Iterator[str]:
    if start.is_default and (far := _far_from_zero(mover.setup, mover.trial, mover.padding)):
        yield (
            f"The baseline of zeros lies far outside the data in {listing(far, 4)}, so each row is "
            "compared with one that never occurs. " + Message("Use {--baseline mean}.")
        )


def _given(setup: Setup, baseline: object, trial: MovableBatch, padding: Padding) -> Points:
    """An input with no baseline starts from zeros."""
    encodings, ports = setup.engine.objective.encodings.sites, setup.engine.signature.inputs
    points = {name: np.zeros_like(point[:1]) for name, point in trial.points.items()}
    sources = {
        site: set(encodings[site].inputs) if site in encodings else {site} for site in points
    }
    names = [port.name for port in ports if any(port.name in s for s in sources.values())]
    if given := _by_input(_read(baseline), names):
        first = setup.first()
        x = tuple(
            _as_row(given[port.name], port, row) if port.name in given else row
            for port, row in zip(ports, first.x, strict=True)
        )
        whole = zip(first.lengths, (*first.x, *first.y, *first.sample_weight), strict=False)
        lengths = tuple(n if n is None else np.full_like(n, rows.shape[1]) for n, rows in whole)
        found = padding.values(replace(first, x=x, lengths=lengths))  # this looks token ids up
        points |= {site: found[site] for site, inputs in sources.items() if inputs <= set(given)}
    return points


def _mean(setup: Setup, trial: MovableBatch, padding: Padding) -> Points:
    """The mean of the real, finite values at each position over all of DATA; for ids, embedded."""

    def sums(batch: Batch) -> Points:
        (points, real), found = _points(batch, trial, padding), {}
        for site in trial.points:
            counted = real[site] & np.isfinite(points[site])
            total = points[site].sum(axis=0, dtype=float, where=counted)
            found[site] = np.stack([total, counted.sum(axis=0)])
        return found

    with setup.all_data() as data:
        totals = Loop(trial.loop.size, setup.progress).fold(
            sums, data_rows(data), lambda a, b: {s: a[s] + b[s] for s in a}, "Finding the mean"
        )
    return {
        site: (total[:1] / np.maximum(total[1], 1)).astype(trial.points[site].dtype)
        for site, total in totals.items()
    }


def _points(batch: Batch, trial: MovableBatch, padding: Padding) -> tuple[Points, Points]:
    """The values at each site for rows that have no labels, and which of them are real."""
    batch = _labelled(batch, trial.batch)
    return padding.values(batch), {p.name: flags for p, flags in padding.real(batch).items()}


def first_rows(setup: Setup, trial: MovableBatch, padding: Padding) -> dict[str, np.ma.MaskedArray]:
    """Enough of DATA to judge the scale of each input that is used as numbers."""
    plain = set(trial.points) - {*setup.engine.objective.encodings.sites, *padding.mask_inputs}
    if not plain:
        return {}
    size = sum(point[0].size for point in trial.points.values())
    most = np.clip(_JUDGED_VALUES // size, _LEAST_ROWS, _JUDGED_ROWS)
    with setup.all_data(int(most)) as data:
        parts = trial.loop.each(lambda batch: _points(batch, trial, padding), data_rows(data))
    return {
        name: np.ma.masked_invalid(
            np.ma.concatenate([np.ma.array(x[name], mask=~real[name]) for x, real in parts])
        )
        for name in trial.points
        if name in plain
    }


def _far_from_zero(setup: Setup, trial: MovableBatch, padding: Padding) -> list[str]:
    """The features for which zero lies over two standard deviations beyond DATA's first rows."""
    found, inputs = [], first_rows(setup, trial, padding)
    for port, field in zip(setup.engine.signature.inputs, setup.data.fields[0], strict=True):
        if len(x := inputs.get(port.name, np.ma.zeros(0))) < _LEAST_ROWS:
            continue
        rows = x.reshape(len(x), -1).astype(float)
        gap = np.maximum(rows.min(axis=0), -rows.max(axis=0))
        far = ((gap > 2 * rows.std(axis=0)) & (rows.std(axis=0) > 0)).filled(False)
        if field.columns:
            found += [name for name, is_far in zip(field.columns, far, strict=True) if is_far]
        elif far.mean() > (0.5 if x.ndim > 2 else 0):
            found.append(f"'{port.name}'")
    return found


def _labelled(batch: Batch, like: Batch) -> Batch:
    """Any labels will do, if they are as long as their rows."""
    like, inputs = like.take(np.zeros(len(batch), int)), len(batch.x)
    own = batch.lengths[:inputs]
    steps = next((n for n in own if n is not None), None)
    others = (n if n is None or steps is None else steps for n in like.lengths[inputs:])
    return replace(like, x=batch.x, lengths=(*(own or like.lengths[:inputs]), *others))


def _read(baseline: object) -> Any:
    if not isinstance(baseline, str | os.PathLike):
        return baseline
    try:
        with open(os.path.expanduser(baseline), "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except OSError as error:
        raise GradscopeError(f"cannot read the baseline {baseline}: {error.strerror}.") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise GradscopeError(
            f"the baseline {baseline} is not a sound .npy or .npz file of numbers.\n"
            "Save one example with numpy.save, or give a number."
        ) from error


def _by_input(baseline: object, names: list[str]) -> dict[str, Any]:
    if not isinstance(baseline, Mapping):
        return {} if baseline is None else dict.fromkeys(names, baseline)
    if len(baseline) == len(names) == 1:
        return dict(zip(names, baseline.values(), strict=True))
    if not set(baseline) <= set(names):
        raise GradscopeError(
            f"the baseline holds {listing(baseline)}, but the inputs that have a gradient are "
            f"{listing(names)}.\nName each array after its input."
        )
    return dict(baseline)


def _as_row(value: Any, port: Input, like: np.ndarray) -> np.ndarray:
    label, shape = f"the baseline for '{port.name}'", like.shape[1:]
    if port.dtype == "string":
        raise GradscopeError.of(
            "'{}' takes text, so it has no {--baseline=}. Leave it out.", port.name
        )
    try:
        values = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise GradscopeError(f"{label} must be a finite number, or an array of them.")
    if fitted(values.shape, shape) or (
        values.shape[:1] == (1,) and fitted(values.shape[1:], shape)
    ):
        values = values.reshape(shape)
    elif values.size > 1 and values.shape != shape[-1:]:
        raise GradscopeError(
            f"{label} has shape {values.shape}, but one example has {shape}.\n"
            "Give one example, one value for each channel, or one number."
        )
    row = np.broadcast_to(values.squeeze() if values.size == 1 else values, like.shape)
    return adapt_input(row, port, Excerpt(label, np.zeros(1, int), Log())).astype(like.dtype)
