"""Where integrated gradients start: a number, an array, a file or the mean."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradscope.analysis.attribution.moved import Mover, Points
from gradscope.data import Input
from gradscope.data.inputs import adapt_input, fitted
from gradscope.data.log import Log, Place
from gradscope.errors import GradscopeError, listing
from gradscope.run.setup import Setup

_JUDGED_ROWS, _LEAST_ROWS = 512, 8


def starting_points(setup: Setup, baseline: object, trial: Mover) -> Points:
    """One row for each point of the trial's. An input with no baseline starts from zeros."""
    engine, first, like = setup.engine, setup.first(), trial.points
    sites = {
        port.name: [
            site for site in engine.structure.stand_ins(port.name) or [port.name] if site in like
        ]
        for port in engine.signature.inputs
    }
    given = _by_input(_read(baseline), [name for name in sites if sites[name]])
    points = {name: np.zeros_like(point[:1]) for name, point in like.items()}
    if given:
        x = tuple(
            _as_row(given[port.name], port, row) if port.name in given else row
            for port, row in zip(engine.signature.inputs, first.x, strict=True)
        )
        results = engine.run(
            trial.request, engine.feed(replace(first, x=x))
        )  # this looks token ids up
        found = {place.name: np.asarray(point) for place, point in results.values.items()}
        points |= {site: found[site] for name in given for site in sites[name]}
    return points


def mean_points(setup: Setup, trial: Mover) -> Points:
    """The mean of each input's finite values over all of DATA; for ids, of their embeddings."""
    engine, like = setup.engine, trial.points
    direct = {
        port.name: n for n, port in enumerate(engine.signature.inputs) if _is_plain(setup, port)
    }
    if trial.request.sizes or trial.batch.lengths:
        raise GradscopeError("--baseline mean needs rows of one length.\nLeave it out, for zeros.")
    totals = {site: np.zeros((2, *point.shape[1:])) for site, point in like.items()}
    with setup.all_data() as data:
        for start in range(0, len(data), trial.size):
            batch = data.read(start, start + trial.size)
            points = {name: batch.x[n] for name, n in direct.items()}
            if like.keys() - direct.keys():  # any labels will do
                labelled = replace(trial.batch.take(np.zeros(len(batch), int)), x=batch.x)
                values = engine.run(trial.request, engine.feed(labelled)).values
                points = {place.name: np.asarray(point) for place, point in values.items()}
            for site, total in totals.items():
                finite = np.isfinite(points[site])
                total += points[site].sum(axis=0, dtype=float, where=finite), finite.sum(axis=0)
    return {
        site: (t[:1] / np.maximum(t[1], 1)).astype(like[site].dtype) for site, t in totals.items()
    }


def far_from_zero(setup: Setup, trial: Mover) -> list[str]:
    """The features for which zero lies over two standard deviations beyond DATA's first rows."""
    found = []
    with setup.all_data(_JUDGED_ROWS) as data:
        batch = data.read(0, min(_JUDGED_ROWS, max(trial.size, _LEAST_ROWS)))
        for port, field, x in zip(
            setup.engine.signature.inputs, data.fields[0], batch.x, strict=True
        ):
            if port.name not in trial.points or not _is_plain(setup, port) or len(x) < _LEAST_ROWS:
                continue
            rows = np.ma.masked_invalid(x.reshape(len(x), -1).astype(float))
            gap = np.maximum(rows.min(axis=0), -rows.max(axis=0))
            far = ((gap > 2 * rows.std(axis=0)) & (rows.std(axis=0) > 0)).filled(False)
            if field.columns:
                found += [name for name, is_far in zip(field.columns, far, strict=True) if is_far]
            elif far.mean() > (0.5 if x.ndim > 2 else 0):
                found.append(f"'{port.name}'")
    return found


def _is_plain(setup: Setup, port: Input) -> bool:
    return not setup.engine.structure.stand_ins(port.name)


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
        raise GradscopeError(f"'{port.name}' takes text, so it has no --baseline. Leave it out.")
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
    return adapt_input(row, port, Place(label, np.zeros(1, int), Log())).astype(like.dtype)
