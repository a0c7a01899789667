"""`initialization`: weights that start too large, too small or all alike.

The weights raise a suspicion, and a trial on the copy settles it.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.trials import Trials
from gradscope.base.errors import listing
from gradscope.engine.request import Request
from gradscope.models.dialect import is_a
from gradscope.run.programs import run_whole

LARGE_GAIN, SMALL_GAIN, ABOVE_CHANCE, FAINT = 3.0, 0.35, 3.0, 1e-2
_HEAVY_TAILS = 3.5  # a kurtosis above any initialiser's, as training leaves
_ADVICE = "Use Keras's default initialiser, glorot_uniform, or he_normal before a ReLU."


def check(
    evidence: Evidence,
    trials: Callable[[], Trials],
    loss: float,
    chance: float | None,
    trained: bool,
) -> Iterator[Finding]:
    kernels = _kernels(evidence)
    if same := [name for name, values in kernels.items() if _alike(values)]:
        trials().run(3)
        after = trials().values()
        if same := [name for name in same if _alike(after[name].reshape(kernels[name].shape))]:
            message = (
                "The initial weights are symmetric: all units of a layer start alike and are still "
                "alike after trial steps, so it acts as one unit."
            )
            yield Finding("initialization", "warning", evidence.layers(same), message, _ADVICE)
            return
    # By how much each multiplies the size of its input. The usual initialisers give about 1.
    gains = {
        n: math.sqrt(np.mean(v**2) * len(v)) for n, v in kernels.items() if v.any() and _drawn(v)
    }
    large = [name for name, gain in gains.items() if gain > LARGE_GAIN and not trained]
    small = [name for name, gain in gains.items() if gain < SMALL_GAIN]
    names = large if chance and large and loss > ABOVE_CHANCE * chance else small
    if not chance or (names is small and len(small) < 2):
        return
    shapes = {name: evidence.engine.names.weights[name].shape for name in names}
    mended = {name: (kernels[name] / gains[name]).reshape(shapes[name]) for name in names}
    own, other = _signal(trials(), kernels, {}), _signal(trials(), kernels, mended)
    each = listing((f"{name} {gains[name]:.2g}" for name in names), 3)
    seen = (
        f"Kernels scale their inputs by far from 1 ({each}), so activations go from {own[0]:.2g} "
        f"in the first layer to {own[-1]:.2g} in the last."
    )
    if names is large:
        if (then := trials().loss()) < loss / 2:
            message = (
                f"The initial weights are too large: the loss is {loss:,.3g} where chance is "
                f"{chance:.3g}, and {then:.3g} with them scaled down. {seen}"
            )
            yield Finding("initialization", "warning", evidence.layers(names), message, _ADVICE)
    elif own[-1] < FAINT * other[-1]:
        steps = 3 * trials().long  # many a model leaves its plateau late, and then learns well
        slow, quick = trials().run(steps), trials().run(steps, 1, mended)
        message = (
            f"The initial weights are too small. {seen} In {steps} trial steps the loss falls by "
            f"{max(slow.gain, 0):.2g}, and by {max(quick.gain, 0):.2g} with them scaled up."
        )
        stalls = slow.gain < quick.gain / 2 or own[-1] < FAINT / 1000 * other[-1]
        severity: Severity = "warning" if stalls else "note"
        yield Finding("initialization", severity, evidence.layers(names), message, _ADVICE)


def fresh_weights(trials: Trials) -> dict[str, np.ndarray]:
    """Drawn again by the layers' own initialisers, where those are known."""
    found = {}
    for name, weight in trials.weights.items():
        kind = name.rpartition(".")[2].replace("recurrent_kernel", "recurrent")
        layer = trials.engine.names.layers.get(weight.layer)
        if draw := getattr(layer, f"{kind}_initializer", None):
            found[name] = np.asarray(draw(weight.shape))
    return found


def _kernels(evidence: Evidence) -> dict[str, np.ndarray]:
    """Of the dense and convolutional layers that train, as (inputs, units)."""
    names, found = evidence.engine.names, {}
    for name in evidence.weights:
        weight, kinds = names.weights[name], ("Dense", "Conv1D", "Conv2D", "Conv3D")
        if (
            weight.trainable
            and name.endswith(".kernel")
            and is_a(names.layers.get(weight.layer), *kinds)
        ):
            found[name] = np.asarray(weight.variable, float).reshape(-1, weight.shape[-1])
    return {name: values for name, values in found.items() if np.isfinite(values).all()}


def _alike(kernel: np.ndarray) -> bool:
    return kernel.shape[1] > 1 and bool(np.ptp(kernel, axis=1).max() <= 1e-4 * np.abs(kernel).max())


def _drawn(kernel: np.ndarray) -> bool:
    """Whether it looks as an initialiser leaves it. Few values can look like anything."""
    kurtosis = np.mean(kernel**4) / np.mean(kernel**2) ** 2
    return bool(kurtosis < _HEAVY_TAILS + 15 / math.sqrt(kernel.size))


def _signal(
    trials: Trials, kernels: dict[str, np.ndarray], values: dict[str, np.ndarray]
) -> list[float]:
    """How much each layer's output varies from row to row, in the order of the calls."""
    trials.begin(values)
    engine = trials.engine
    owners = {engine.names.weights[name].layer for name, kernel in kernels.items() if kernel.any()}
    layers = tuple(name for name in engine.names.called if name in owners)
    request = Request(layers=layers, pre_activation=True, values=True)
    found = run_whole(engine, request, trials.feeds[0]).values.values()
    return [math.sqrt(np.asarray(v, float).var(axis=0).mean()) for v in found] or [math.nan]
