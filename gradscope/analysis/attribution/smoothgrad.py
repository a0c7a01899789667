"""SmoothGrad (Smilkov et al., 2017): the mean gradient over noisy copies of each row."""

import numpy as np

from gradscope.analysis.attribution.moved import Mover, Points, by_row

SAMPLES = 50
NOISE = 0.15


def smoothgrad(mover: Mover, samples: int, noise: float, seed: int) -> Points:
    """The noise's deviation is `noise` times the range of the row's own values."""
    # A generator for each row, so that its noise does not depend on its batch.
    randoms = [np.random.default_rng([seed, row]) for row in mover.batch.index]
    deviations = {
        name: noise * by_row(np.ptp(x.reshape(len(x), -1), axis=1), x)
        for name, x in mover.points.items()
    }
    totals: Points = {}
    for _ in range(samples):
        noisy = {
            name: x + deviations[name] * np.array([r.standard_normal(x.shape[1:]) for r in randoms])
            for name, x in mover.points.items()
        }
        for name, gradient in mover.at(np.arange(len(randoms)), noisy)[1].items():
            totals[name] = np.add(totals.get(name, 0), gradient, dtype=np.float64)
    return {name: total / samples for name, total in totals.items()}
