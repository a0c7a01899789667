"""`input`: each row's gradient at the model's inputs, and the attributions built on it."""

import math
import numbers
import os
from pathlib import Path
from typing import Any, Unpack
from zlib import crc32

import numpy as np

from gradscope.analysis.at_sites import Arrays, AtSites
from gradscope.analysis.attribution import integrated, smoothgrad
from gradscope.analysis.attribution.baseline import far_from_zero, mean_points, starting_points
from gradscope.analysis.attribution.moved import REQUEST, Mover, Points
from gradscope.analysis.words import vocabularies
from gradscope.data import Batch
from gradscope.engine.request import Place, Results
from gradscope.errors import GradscopeError, check_choice, check_count, listing
from gradscope.options import (
    Attribution,
    Model,
    Options,
)
from gradscope.public import public
from gradscope.run.job import Step
from gradscope.run.loop import run
from gradscope.run.reducers import Totals
from gradscope.run.setup import Setup
from gradscope.store import Result, Writer

_TRIAL_ROWS = 4


@public
def input_gradients(
    model: Model,
    data: object,
    *,
    method: Attribution = "gradient",
    baseline: object = None,
    steps: int | None = None,
    noise: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Row i is the gradient of example i's loss at its input, or an attribution of that loss.

    Args:
        method: The plain gradient, times the input, its mean over noisy copies, or integrated.
        baseline: Where "integrated" starts: a number, "mean", an example, a dict, or a file.
        steps: The noisy copies of "smoothgrad" (50), or the steps of "integrated" (as needed).
        noise: The noise of "smoothgrad", as a share of each example's range. Default: 0.15.
    """
    check_choice("method", method, tuple(_METHODS))
    check_count("steps", steps)
    if noise is not None and not (isinstance(noise, numbers.Real) and 0 <= float(noise) < math.inf):
        raise GradscopeError(f"--noise must be a number from 0 up, such as 0.15, not {noise!r}.")
    given = {"baseline": baseline, "steps": steps, "noise": noise}
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        users = [known for known, kind in _METHODS.items() if name in kind.takes]
        if method not in users:
            raise GradscopeError(
                f"--{name} does not apply to --method {method}.\n"
                f"Leave it out, or use --method {' or '.join(users)}."
            )
    return run(_METHODS[method], model, data, {"method": method, **given}, options)


class Inputs(AtSites):
    """The plain gradient, and the base of the other methods."""

    command = "input"
    takes: tuple[str, ...] = ()
    adds_up = False  # whether a token's score is the sum over its embedding, or else the norm

    def __init__(self, setup: Setup, method: str) -> None:
        super().__init__(setup)
        self.program = setup.program(REQUEST)
        self.sites = {place.label: place.name for place in self.program.plan.row.outputs.sites}
        structure = self.engine.structure
        self.embedded = {
            site for port in structure.inputs for site in structure.stand_ins(port.name)
        }
        self._vocabularies = vocabularies(setup)
        self.fingerprints["vocabulary"] = str(crc32(ascii(self._vocabularies).encode()))

    def attribute(self, mover: Mover, gradients: Points, step: Step) -> Points:
        return gradients

    def tensors(self, batch: Batch, step: Step, results: Results) -> Arrays:
        gradients = {place.label: gradient for place, gradient in results.sites.items()}
        stored: Arrays = {}
        for name, values in self.attribute(self.mover(batch, results), gradients, step).items():
            stored["input", name] = values
            if self.sites[name] in self.embedded:
                scores = values.sum(-1) if self.adds_up else np.linalg.norm(values, axis=-1)
                stored["tokens", name] = scores
            if vocabulary := self._vocabularies.get(self.sites[name]):
                ids = results.ids[Place("input", self.sites[name])]
                step.rows["words", name] = vocabulary.words(ids, batch)
        return stored

    def mover(self, batch: Batch, results: Results) -> Mover:
        points = {site: results.values[Place("input", site)] for site in self.sites.values()}
        return Mover(
            self.engine, self.program.request, batch, points, results.classes, self.batch_size
        )

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        self.keep_first_rows(writer)
        if self.embedded & set(self.sites.values()):
            how = "sum" if self.adds_up else "norm"
            writer.note(
                f"tokens/ has a score for each token or category: the {how} over its encoding."
            )


class TimesInput(Inputs):
    adds_up = True

    def attribute(self, mover: Mover, gradients: Points, step: Step) -> Points:
        return {name: gradients[name] * mover.points[site] for name, site in self.sites.items()}

    def finish(self, writer: Writer, totals: Totals) -> None:
        writer.note("Each value is the gradient times the input.")
        super().finish(writer, totals)


class Moving(Inputs):
    """The base of the methods that evaluate the model away from the data."""

    def __init__(self, setup: Setup, method: str) -> None:
        super().__init__(setup, method)
        if not self.sites:
            missing = self.program.plan.remarks.missing
            reasons = (f"'{place.label}': {why}" for place, why in missing.items())
            raise GradscopeError(
                f"no input has a gradient, so there is nothing to attribute ({listing(reasons)}).\n"
                "For the gradient at a layer's output, use: gradscope intermediate"
            )
        batch = setup.first(_TRIAL_ROWS)
        self.trial = self.mover(batch, self.run(batch)[1])

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        for port, x in zip(self.engine.signature.inputs, self.trial.batch.x, strict=True):
            if x.dtype.kind in "iu" and port.name in set(self.sites.values()) - self.embedded:
                writer.note(f"'{port.name}' takes integers, so the model saw the nearest ones.")


class SmoothGrad(Moving):
    takes = ("steps", "noise")

    def __init__(
        self,
        setup: Setup,
        method: str,
        steps: int = smoothgrad.SAMPLES,
        noise: float = smoothgrad.NOISE,
    ) -> None:
        super().__init__(setup, method)
        self._steps, self._noise = steps, noise

    def attribute(self, mover: Mover, gradients: Points, step: Step) -> Points:
        return smoothgrad.smoothgrad(mover, self._steps, self._noise, self.setup.options["seed"])

    def finish(self, writer: Writer, totals: Totals) -> None:
        writer.note(
            f"SmoothGrad: the mean gradient over {self._steps:,} noisy copies of each example, "
            f"with a standard deviation of {self._noise:g} times that example's range."
        )
        super().finish(writer, totals)
        for site, point in self.trial.points.items():
            if point[0].size == 1:
                writer.warn(f"'{site}' is one number a row, so it has no range and got no noise.")


class Integrated(Moving):
    takes = ("steps", "baseline")
    adds_up = True

    def __init__(
        self, setup: Setup, method: str, steps: int | None = None, baseline: object = None
    ) -> None:
        if len(layers := setup.engine.objective.layers) > 1:
            raise GradscopeError(
                f"integrated gradients explain one objective, but --of matches {listing(layers)}.\n"
                "Name one layer."
            )
        super().__init__(setup, method)
        self._steps, self._given = steps, baseline is not None
        self._mean = isinstance(baseline, str) and baseline == "mean"
        self._baseline = (
            mean_points(setup, self.trial)
            if self._mean
            else starting_points(setup, baseline, self.trial)
        )

    @classmethod
    def inputs(cls, arguments: dict[str, Any]) -> list[Path]:
        baseline = arguments.get("baseline")
        return [Path(baseline).expanduser()] if isinstance(baseline, str | os.PathLike) else []

    def attribute(self, mover: Mover, gradients: Points, step: Step) -> Points:
        path = integrated.Path(mover, self._baseline, step.rows["examples", "loss"])
        path.integrate(self._steps)
        errors = path.errors()
        step.rows["examples", "baseline_loss"] = path.start.astype(self.dtype)
        step.rows["examples", "completeness_error"] = errors.astype(self.dtype)
        step.totals["completeness",] = integrated.Completeness.of(errors, mover.batch.index)
        return path.attributions

    def finish(self, writer: Writer, totals: Totals) -> None:
        found = totals["completeness",]
        writer.record("completeness", {"max_error": found.worst, "rows_missed": found.missed})
        start = "the data's mean" if self._mean else "the baseline" if self._given else "zeros"
        if not self._given and (far := far_from_zero(self.setup, self.trial)):
            writer.warn(
                f"The baseline of zeros lies far outside the data in {listing(far, 4)}, so the "
                "scores compare each row with one that never occurs. Use --baseline mean."
            )
        if self._given and self.embedded and not self._mean:
            start += ", read as token ids where the input is ids"
        writer.note(
            f"Integrated gradients from {start}. An example's values add up to the change in "
            f"its objective, and the largest error is {100 * found.worst:.3g}%."
        )
        super().finish(writer, totals)
        if found.missed:
            advice = (
                "Leave out --steps, and each row gets as many as it needs."
                if self._steps
                else "More steps did not help. That is so where the objective hardly changes, is "
                "not finite, or has a jump or a cut gradient on the way from the --baseline."
            )
            rows = listing(found.first_missed) + (" and more" if found.missed > 5 else "")
            writer.warn(
                f"The error is over {integrated.TOLERANCE:.0%} for {found.missed:,} of "
                f"{len(self.setup.data):,} examples (rows {rows}). {advice}"
            )


_METHODS: dict[str, type[Inputs]] = {
    "gradient": Inputs,
    "times-input": TimesInput,
    "smoothgrad": SmoothGrad,
    "integrated": Integrated,
}
