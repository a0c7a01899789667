"""Changes of scale. They are layers of the model, so the data stays as it is."""

import keras
import numpy as np

from gradscope.analysis.doctor.experiments.draft import Change, Draft, Ground
from gradscope.analysis.doctor.tasks import DISTANCES, Task
from gradscope.data import pixel_warning
from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a

# By how many times a deviation may miss 1, or a mean pass the deviation.
_USUAL, _ODD = 2, 20


def label_change(engine: Engine, position: int, task: Task, y: np.ndarray) -> Change | None:
    """The model learns standardised labels, and a last layer turns them back."""
    spec, loss = engine.signature.outputs[position], engine.objective.losses[position]
    if (
        not task.measured
        or task.kind != "numbers"
        or not loss
        or (loss.kind == "elementwise") != (loss.name in DISTANCES)
    ):
        return None
    mean, deviation = _moments(y.reshape(-1, task.units))
    if (off := _how_far(mean, deviation)) < _USUAL:
        return None
    power = 1 if loss.name in DISTANCES and loss.name != "mean_squared_error" else 2
    weight = float(f"{1 / np.mean(deviation**power):.3g}")

    def edit(draft: Draft) -> None:
        layer = _normalization(draft, mean, deviation, "label_scale", invert=True)
        draft.after.setdefault(position, []).append(layer)
        draft.loss_weights[position] *= weight

    return Change(
        "unscaled-labels",
        [spec.name],
        f"The labels have {_described(mean, deviation)}, where a new model's outputs are about 1.",
        "learn standardised labels, and scale the output back",
        _lines("back", "y", f"after the output {spec.name!r}", mean, deviation, "invert=True"),
        edit,
        Ground.ODD if off > _ODD else Ground.MILD,
    )


def input_change(
    engine: Engine, position: int, readers: list[keras.Layer], x: np.ndarray
) -> Change | None:
    spec = engine.signature.inputs[position]
    # Padding is known by its value, which a shift would change.
    if x.dtype.kind != "f" or any(is_a(layer, "Masking") for layer in readers):
        return None
    if pixel_warning(spec, x):
        return _factor(position, spec.name, "1 / 255", 1 / 255, "The input holds pixels in 0-255.")
    if any(is_a(layer, "Rescaling") and np.max(layer.scale) < 0.01 for layer in readers):
        seen = "The input is scaled twice: by the data, and by the model's Rescaling."
        return _factor(position, spec.name, "255", 255, seen) if np.nanmax(x) <= 1.1 else None
    if any(is_a(layer, "Normalization", "Rescaling") for layer in readers):
        return None
    # Pixels in a flat row share a scale: one that is nearly always 0 must not be blown up.
    pooled = x.ndim == 1 or np.mean(x == np.nanmin(x)) > 0.6
    mean, deviation = _moments(x.reshape(-1, 1 if pooled else x.shape[-1]))
    if (off := _how_far(mean, deviation)) < _USUAL:
        return None

    def edit(draft: Draft) -> None:
        draft.before[position] = _normalization(draft, mean, deviation, "input_scale")

    return Change(
        "unscaled-input",
        [spec.name],
        f"The input has {_described(mean, deviation)}. Initialisers and rates assume about 1.",
        "standardise the input",
        _lines("front", "x", f"after the input {spec.name!r}", mean, deviation),
        edit,
        Ground.ODD if off > _ODD else Ground.MILD,
    )


def _factor(position: int, name: str, written: str, factor: float, seen: str) -> Change:
    def edit(draft: Draft) -> None:
        layers = draft.library.layers
        draft.before[position] = layers.Rescaling(factor, name=draft.free_name("input_scale"))

    lines = f"keras.layers.Rescaling({written})  # the new first layer"
    return Change("unscaled-input", [name], seen, f"multiply the input by {written}", lines, edit)


def _moments(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A column that is constant, or varies only by rounding, is shifted and not stretched."""
    values = np.ma.masked_invalid(columns.astype(float))
    mean, deviation = values.mean(axis=0).filled(0), values.std(axis=0).filled(0)
    return mean, np.where(deviation > 1e-7 * np.abs(mean), deviation, np.maximum(np.abs(mean), 1))


def _how_far(mean: np.ndarray, deviation: np.ndarray) -> float:
    """One large column drowns the others, and one small column does no harm."""
    return float(max(deviation.max(), np.abs(mean).max(), 1 / deviation.max()))


def _described(mean: np.ndarray, deviation: np.ndarray) -> str:
    if len(mean) == 1:
        return f"a mean of {mean[0]:.3g} and a deviation of {deviation[0]:.3g}"
    return f"means of up to {np.abs(mean).max():.3g} and deviations of up to {deviation.max():.3g}"


def _lines(
    name: str, array: str, where: str, mean: np.ndarray, deviation: np.ndarray, *more: str
) -> str:
    if len(mean) == 1:
        given = ["axis=None", f"mean={mean[0]:.6g}", f"variance={deviation[0] ** 2:.4g}", *more]
        return f"keras.layers.Normalization({', '.join(given)})  # {where}"
    layer = f"{name} = keras.layers.Normalization({', '.join(more)})  # {where}"
    return f"{layer}\n{name}.adapt({array})  # with that one's array"


def _normalization(
    draft: Draft, mean: np.ndarray, deviation: np.ndarray, name: str, invert: bool = False
) -> keras.Layer:
    return draft.library.layers.Normalization(
        axis=None if len(mean) == 1 else -1,
        mean=mean.squeeze().tolist(),
        variance=(deviation**2).squeeze().tolist(),
        invert=invert,
        name=draft.free_name(name),
        dtype="float32" if draft.model.dtype != "float64" else "float64",
    )
