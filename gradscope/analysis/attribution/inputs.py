"""`input`: each row's gradient at the model's inputs, and the attributions built on it."""

import math
from zlib import crc32

import numpy as np

from gradscope.analysis.at_sites import AtSites
from gradscope.analysis.attribution import integrated, smoothgrad
from gradscope.analysis.attribution.baseline import (
    far_from_zero,
    first_rows,
    mean_points,
    starting_points,
)
from gradscope.analysis.attribution.moved import REQUEST, MovableBatch, Points
from gradscope.analysis.attribution.padding import Padding
from gradscope.analysis.words import vocabularies
from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message, Option
from gradscope.base.options import Model, Options
from gradscope.data import Batch
from gradscope.engine import graphs
from gradscope.engine.request import Place, Results
from gradscope.engine.trace.holding import has_hidden_mask, mask_tests
from gradscope.run.driver import run
from gradscope.run.job import Arrays, BatchResult
from gradscope.run.loop import Loop, data_rows
from gradscope.run.programs import missing_sites, site_shapes
from gradscope.run.reducers import Extent, RowSet, Totals
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer

_TRIAL_ROWS, _JUDGED_ROWS = 4, 64


def compute(model: Model, data: object, options: Options, method: str, **given: object) -> Stored:
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        users = [known for known, kind in _METHODS.items() if name in kind.takes]
        if method not in users:
            others = "".join(f" or {other}" for other in users[1:])
            text = "{} does not apply to {--method {}}.\nLeave it out, or use {--method {}}{}."
            raise GradscopeError.of(text, Option(name), method, users[0], others)
    return run(_METHODS[method], model, data, {"method": method, **given}, options)


class Inputs(AtSites):
    """The plain gradient, and the base of the other methods."""

    command = "input"
    takes: tuple[str, ...] = ()
    adds_up = False  # whether a token's score is the sum over its embedding, or else the norm
    repeats = 1  # about how many gradients a row takes

    def __init__(self, setup: Setup, method: str) -> None:
        super().__init__(setup)
        self.program = setup.program(REQUEST, repeats=self.repeats)
        self.sites = {place.label: place.name for place in site_shapes(self.program)}
        self.embedded = self.engine.objective.encodings.sites
        self._vocabularies = vocabularies(setup)
        self.fingerprints["vocabulary"] = str(crc32(ascii(self._vocabularies).encode()))

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        return {place.label: gradient for place, gradient in results.sites.items()}

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        stored: Arrays = {}
        for name, values in self.attribute(batch, results, out).items():
            stored["input", name] = values
            if self.sites[name] in self.embedded:
                scores = values.sum(-1) if self.adds_up else np.linalg.norm(values, axis=-1)
                stored["tokens", name] = scores
            if vocabulary := self._vocabularies.get(self.sites[name]):
                ids = results.ids[Place("input", self.sites[name])]
                out.rows["words", name] = vocabulary.words(ids, batch)
        return stored

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        self.keep_first_rows(writer)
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

    def __init__(self, setup: Setup, method: str) -> None:
        super().__init__(setup, method)
        if not self.sites:
            missing = missing_sites(self.program)
            reasons = (f"'{place.label}': {why}" for place, why in missing.items())
            raise GradscopeError(
                f"no input has a gradient, so there is nothing to attribute ({listing(reasons)}).\n"
                "For the gradient at a layer's output, use: gradscope intermediate"
            )
        if has_hidden_mask(self.engine.structure.run):
            raise GradscopeError.of(
                "the model masks its input inside a loop or an inner graph, where the mask "
                "cannot be held fixed as the input moves.\n"
                "Use {--method gradient} or times-input."
            )
        self._holds = self._may_change_masks()
        self.padding, self._points_loop = Padding(self.engine, self.program), Loop(self.batch_size)
        trial = data_rows(setup.data, stop=_TRIAL_ROWS)
        if len(self.engine.signature.inputs) > 1:
            with setup.all_data(_JUDGED_ROWS) as data:
                judged = data.read(0, len(data))
            Loop().first(lambda batch: self.padding.find_mask_inputs(batch, judged), trial)
        self.trial = Loop().first(lambda batch: self.movable(batch, self.run(batch)[1]), trial)

    def movable(self, batch: Batch, results: Results) -> MovableBatch:
        return MovableBatch(
            self.engine,
            self.program.request,
            batch,
            {site: results.values[Place("input", site)] for site in self.sites.values()},
            {place.name: real for place, real in self.padding.real(batch).items()},
            results.classes,
            self._points_loop,
            self._holds,
        )

    def _may_change_masks(self) -> bool:
        """Or the ids that are read from an input of floats."""
        structure, run = self.engine.structure, self.engine.structure.run
        calls = [run.calls[e.layer][e.number] for e in self.embedded.values()]
        numbers = graphs.downstream(
            x
            for port, x in zip(structure.inputs, run.feed.x, strict=True)
            if port.name in set(self.sites.values()) - self.embedded.keys()
        )
        moved = numbers | graphs.downstream(call.outputs[0] for call in calls)
        return not moved.isdisjoint(mask_tests(run)) or any(
            c.outputs[0].op in numbers for c in calls
        )

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        for name in self.padding.mask_inputs:
            if name in self.sites.values():
                writer.note(f"'{name}' marks the padding, so it is held fixed and scores zero.")


class SmoothGrad(Moving):
    takes = ("steps", "noise")

    def __init__(self, setup: Setup, method: str, steps: int = 50, noise: float = 0.15) -> None:
        super().__init__(setup, method)
        self._steps, self._noise = steps, noise
        has_columns = any(x.ndim <= 2 or x[0].size == 1 for x in self.trial.points.values())
        first = first_rows(setup, self.trial, self.padding) if has_columns else {}
        self._ranges = {
            name: ranges
            for name, x in first.items()
            if (ranges := smoothgrad.column_ranges(x.data, ~np.ma.getmaskarray(x))) is not None
        }

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        movable, seed = self.movable(batch, results), self.setup.options["seed"]
        return smoothgrad.smoothgrad(movable, self._steps, self._noise, seed, self._ranges)

    def finish(self, writer: Writer, totals: Totals) -> None:
        scale = "that example's range"
        if self._ranges:
            columns = "each column's range in the data"
            some = len(self._ranges) < len(self.trial.points)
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
        self, setup: Setup, method: str, steps: int | None = None, baseline: object = None
    ) -> None:
        if len(layers := setup.engine.objective.layers) > 1:
            seen = Message("integrated gradients explain one objective, but {--of=} matches ")
            raise GradscopeError(seen + f"{listing(layers)}.\nName one layer.")
        super().__init__(setup, method)
        self._steps, self._given = steps, baseline is not None
        self._mean = isinstance(baseline, str) and baseline == "mean"
        self._baseline = (
            mean_points(setup, self.trial, self.padding)
            if self._mean
            else starting_points(setup, baseline, self.trial, self.padding)
        )

    def attribute(self, batch: Batch, results: Results, out: BatchResult) -> Points:
        movable = self.movable(batch, results)
        path = integrated.Path(movable, self._baseline, out.rows["examples", "loss"])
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
        start = "the data's mean" if self._mean else "the baseline" if self._given else "zeros"
        if not self._given and (far := far_from_zero(self.setup, self.trial, self.padding)):
            writer.warn(
                f"The baseline of zeros lies far outside the data in {listing(far, 4)}, so the "
                "scores compare each row with one that never occurs. "
                + Message("Use {--baseline mean}.")
            )
        if self._given and self.embedded and not self._mean:
            start += ", read as token ids where the input is ids"
        writer.note(
            f"Integrated gradients from {start}. An example's values add up to the change in "
            f"its objective, and the largest error is {100 * worst:.3g}%."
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
