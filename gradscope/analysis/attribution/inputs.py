"""`input`: each row's gradient at the model's inputs, and the attributions built on it."""

import math
from functools import cached_property
from zlib import crc32

import numpy as np

from gradscope.analysis.at_sites import AtSites
from gradscope.analysis.attribution import integrated, smoothgrad
from gradscope.analysis.attribution.baseline import Start, first_rows, start_of, zero_warnings
from gradscope.analysis.attribution.deletion import Deletion
from gradscope.analysis.attribution.moved import REQUEST, Mover, Points, padding_of
from gradscope.analysis.words import mask_inputs, vocabularies
from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message, Option
from gradscope.base.options import Model, Options
from gradscope.data import Batch
from gradscope.engine.request import Place, Results
from gradscope.run.driver import run
from gradscope.run.job import Arrays, BatchResult
from gradscope.run.programs import site_shapes
from gradscope.run.reducers import Extent, RowSet, Totals
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer


def compute(model: Model, data: object, options: Options, method: str, **given: object) -> Stored:
    given = {name: v for name, v in given.items() if v is not None and v is not False}
    for name in given.keys() - ({"check", "baseline"} if "check" in given else set()):
        users = [known for known, kind in _METHODS.items() if name in kind.takes]
        if method not in users:
            others: str = "".join(f" or {other}" for other in users[1:])
            others += Message(" or {--check}") if name == "baseline" else ""
            text = "{} does not apply to {--method {}}.\nLeave it out, or use {--method {}}{}."
            raise GradscopeError.of(text, Option(name), method, users[0], others)
    return run(_METHODS[method], model, data, {"method": method, **given}, options)


class Inputs(AtSites):
    """The plain gradient, and the base of the other methods."""

    command = "input"
    takes: tuple[str, ...] = ()
    adds_up = False  # whether a token's score is the sum over its embedding, or else the norm
    repeats = 1  # about how many gradients a row takes

    def __init__(
        self, setup: Setup, method: str, check: bool = False, baseline: object = None
    ) -> None:
        super().__init__(setup)
        self.program = setup.program(REQUEST, repeats=self.repeats)
        self.sites = {place.label: place.name for place in site_shapes(self.program)}
        self.embedded = self.engine.objective.encodings.sites
        self._vocabularies = vocabularies(setup)
        self.fingerprints["vocabulary"] = str(crc32(ascii(self._vocabularies).encode()))
        self.padding = padding_of(setup, self.program, moves=check or isinstance(self, Moving))
        self._masks, self._baseline = mask_inputs(setup), baseline
        self._deletion = Deletion(self.mover, self.start) if check else None

    @cached_property
    def start(self) -> Start:
        return start_of(self.mover, self._baseline)

    @cached_property
    def mover(self) -> Mover:
        return Mover(self.setup, self.program, self.padding, self.batch_size)

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        return {place.label: gradient for place, gradient in results.sites.items()}

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        stored: Arrays = {}
        real = self._real_steps(batch)
        for name, values in self.attribute(batch, results, out).items():
            stored["input", name], site = values, self.sites[name]
            if site in self.embedded:
                scores = values.sum(-1) if self.adds_up else np.linalg.norm(values, axis=-1)
                stored["tokens", name] = scores
            if site in real:
                out.rows["real", name] = real[site]
            if vocabulary := self._vocabularies.get(site):
                words = vocabulary.words(results.ids[Place("input", site)], batch)
                is_known = site in real and real[site].shape == words.shape
                out.rows["words", name] = np.where(real[site], words, "") if is_known else words
        if deletion := self._deletion:
            by_feature = {
                site: stored.get(("tokens", name), deletion.by_feature(site, stored["input", name]))
                for name, site in self.sites.items()
            }
            deletion.measure(self.mover.movable(batch, results), by_feature, out)
        return stored

    def _real_steps(self, batch: Batch) -> Points:
        """Which steps are no padding. That costs a pass, unless an input or the words show it."""
        found = {site: batch.x[number] != 0 for site, number in self._masks.items()}
        kept = self._vocabularies if self.setup.options["samples"] else {}
        known = {*found, *self.padding.mask_inputs, *(s for s in kept if kept[s].mask_zero)}
        shapes = site_shapes(self.program).items()
        wanted = {place.name for place, shape in shapes if shape.rank == 2} - known
        if wanted and self.padding.exists:
            real = self.padding.real(batch).items()
            found |= {place.name: flags.any(-1) for place, flags in real if place.name in wanted}
        return found

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        self.keep_first_rows(writer)
        for name in self.padding.mask_inputs:
            writer.describe(("input", name), layout="mask")
        if self._deletion:
            self._deletion.finish(writer, totals)
        if self.embedded.keys() & set(self.sites.values()):
            how = "sum" if self.adds_up else "norm"
            writer.note(
                f"tokens/ has a score for each token or category: the {how} over its encoding."
            )


class TimesInput(Inputs):
    adds_up = True

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        return {
            place.label: gradient * results.values[place._replace(of="")]
            for place, gradient in results.sites.items()
        }

    def finish(self, writer: Writer, totals: Totals) -> None:
        writer.note("Each value is the gradient times the input.")
        super().finish(writer, totals)


class Moving(Inputs):
    """The base of the methods that evaluate the model away from the data."""

    repeats = 50

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        for name in self.padding.mask_inputs:
            if name in self.sites.values():
                writer.note(f"'{name}' marks the padding, so it is held fixed and scores zero.")


class SmoothGrad(Moving):
    takes = ("steps", "noise")

    def __init__(
        self,
        setup: Setup,
        method: str,
        steps: int = 50,
        noise: float = 0.15,
        check: bool = False,
        baseline: object = None,
    ) -> None:
        super().__init__(setup, method, check, baseline)
        self._steps, self._noise, trial = steps, noise, self.mover.trial
        has_columns = any(x.ndim <= 2 or x[0].size == 1 for x in trial.points.values())
        first = first_rows(setup, trial, self.padding) if has_columns else {}
        self._ranges = {
            name: ranges
            for name, x in first.items()
            if (ranges := smoothgrad.column_ranges(x.data, ~np.ma.getmaskarray(x))) is not None
        }

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        movable, seed = self.mover.movable(batch, results), self.setup.options["seed"]
        return smoothgrad.smoothgrad(movable, self._steps, self._noise, seed, self._ranges)

    def finish(self, writer: Writer, totals: Totals) -> None:
        scale = "that example's range"
        if self._ranges:
            columns = "each column's range in the data"
            some = len(self._ranges) < len(self.mover.sites)
            scale = f"{scale}, or for {listing(self._ranges)} {columns}" if some else columns
        writer.note(
            f"SmoothGrad: the mean gradient over {self._steps:,} noisy copies of each example, "
            f"with a standard deviation of {self._noise:g} times {scale}."
        )
        super().finish(writer, totals)


class Integrated(Moving):
    takes = ("steps", "baseline")
    adds_up = True

    def __init__(
        self,
        setup: Setup,
        method: str,
        steps: int | None = None,
        check: bool = False,
        baseline: object = None,
    ) -> None:
        if len(layers := setup.engine.objective.layers) > 1:
            seen = Message("integrated gradients explain one objective, but {--of=} matches ")
            raise GradscopeError(seen + f"{listing(layers)}.\nName one layer.")
        super().__init__(setup, method, check, baseline)
        self._steps, self._points = steps, self.start.points

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        movable = self.mover.movable(batch, results)
        path = integrated.Path(movable, self._points, out.rows["examples", "loss"])
        path.integrate(self._steps)
        errors = path.errors()
        if not self._steps and (failed := path.fails()).any():
            raise Doubt(_not_converged(batch.index[failed][0], errors[failed][0]))
        out.rows["examples", "baseline_loss"] = path.start.astype(self.dtype)
        out.rows["examples", "completeness_error"] = errors.astype(self.dtype)
        out.totals["errors",] = Extent(errors.min(), errors.max())
        out.totals["missed",] = RowSet.of(batch.index[~(errors <= integrated.TOLERANCE)])
        return path.attributions

    def finish(self, writer: Writer, totals: Totals) -> None:
        worst, missed = totals["errors",].high, totals["missed",]
        writer.record("completeness", {"max_error": worst, "rows_missed": len(missed)})
        writer.warn(*zero_warnings(self.mover, self.start))
        writer.note(
            f"Integrated gradients from {self.start.name}. An example's values add up to the "
            f"change in its objective, and the largest error is {100 * worst:.3g}%."
        )
        super().finish(writer, totals)
        if missed:
            advice = (
                Message("Leave out {--steps=}, and each row gets as many as it needs.")
                if self._steps
                else "Their input or objective is not finite, or the change is too small to judge."
            )
            rows = listing(missed.rows[:5]) + (" and more" if len(missed) > 5 else "")
            writer.warn(
                f"The error is over {integrated.TOLERANCE:.0%} for {len(missed):,} of "
                f"{len(self.setup.data):,} examples (rows {rows}). " + advice
            )


def _not_converged(row: int, error: float) -> str:
    if not math.isfinite(error):
        seen = "are not finite, or miss an objective that does not change"
    else:
        seen = f"miss its objective's change by {error:.1%}"
    advice = Message(
        "Try another {--baseline=}, or use {--method times-input}. With {--steps K}, the sum "
        "over K steps is given whatever its error."
    )
    return f"the integrated gradients of row {row} {seen}, and more steps did not help.\n" + advice


_METHODS: dict[str, type[Inputs]] = {
    "gradient": Inputs,
    "times-input": TimesInput,
    "smoothgrad": SmoothGrad,
    "integrated": Integrated,
}
