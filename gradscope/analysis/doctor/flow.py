"""`vanishing` and `exploding`: the gradient's size at each layer, against that at the last."""

from collections.abc import Iterator

import numpy as np

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding, Severity
from gradscope.analysis.doctor.tallies import quantile

# Powers of ten.
LAYER_FACTOR, WEIGHT_FACTOR, BEYOND_DEPTH, HOPELESS = 4, 5, 5, 8
LARGE_NORM = 1e6


def check(evidence: Evidence) -> Iterator[Finding]:
    sites, known = evidence.activations.sites, evidence.engine.names.weights
    sums, counts = evidence.totals["flow",].value
    logs = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).tolist()
    at_site = dict(zip(sites, logs, strict=False))
    at_weight = dict(zip(evidence.weights, logs[len(sites) :], strict=True))
    trained = {known[name].layer for name in evidence.weights}
    layers = [site for site in sites if site[1] in trained]

    # A faint side branch, as under LayerScale, is no fault while earlier layers are well served.
    faint = {
        site[1]: at_site[site]
        for site in layers
        if at_site[site] < -LAYER_FACTOR
        and not any(at_site[other] >= -LAYER_FACTOR for other in sites[site])
    }
    if faint:
        worst = min(faint, key=faint.__getitem__)
        # Twenty narrow ReLU layers with the default initialiser come close by depth alone.
        sigmoids = any(
            k[0] == "Sigmoid" and not g.final for k, g in evidence.activations.gates.items()
        )
        yield _finding(
            evidence,
            "vanishing",
            list(faint),
            _severity(-faint[worst], LAYER_FACTOR if sigmoids else BEYOND_DEPTH),
            f"The gradient shrinks on its way back: at {worst} it is {10 ** faint[worst]:.0e} "
            "times that at the last layer, so these layers learn far more slowly.",
            "Use relu or gelu with he_normal in place of sigmoid or small weights, or add "
            "normalisation or residual connections.",
        )

    large = {site[1]: at_site[site] for site in layers if at_site[site] > LAYER_FACTOR}
    large |= {name: log for name, log in at_weight.items() if log > WEIGHT_FACTOR}
    median = quantile(evidence.totals["norms",], 0.5)
    if large:
        worst = max(large, key=large.__getitem__)
        yield _finding(
            evidence,
            "exploding",
            [known[name].layer or name if name in known else name for name in large],
            _severity(large[worst], LAYER_FACTOR),
            f"The gradient of {worst} is {10 ** large[worst]:.0e} times that at the last layer's "
            "output, so a step that suits one wrecks the other.",
            "Scale the inputs, start from smaller weights, add normalisation, or set the "
            "optimizer's clipnorm.",
        )
    elif median > LARGE_NORM:
        yield Finding(
            "exploding",
            "note",
            ["the loss"],
            f"The median gradient norm is {median:.0e}. It is large from the loss on, and does "
            "not grow much through the layers.",
            "Standardise the labels, or plain SGD will need a very small learning rate.",
        )


def _severity(decades: float, harmless: float) -> Severity:
    return "error" if decades > HOPELESS else "warning" if decades > harmless else "note"


def _finding(
    evidence: Evidence, code: str, names: list[str], severity: Severity, message: str, advice: str
) -> Finding:
    if evidence.batch_norms:
        severity = "note"
        message += " BatchNormalization rescales by each batch in training, which may undo this."
        advice = "Nothing, if the model learns."
    return Finding(code, severity, names, message, advice)
