"""`compare`: the cosines between the mean gradients of classes, outputs or other groups."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradscope.analysis import describe
from gradscope.base.errors import GradscopeError, listing, size_text
from gradscope.base.messages import Message
from gradscope.base.options import Model, Options, Patterns
from gradscope.data import Batch
from gradscope.engine.program import Program
from gradscope.engine.request import Request
from gradscope.engine.trace.objectives import Loss
from gradscope.run.job import BatchResult, Job
from gradscope.run.programs import as_arrays
from gradscope.run.reducers import Sum, Totals
from gradscope.run.setup import Setup
from gradscope.store import Writer

MOST_GROUPS, MOST_BYTES = 1000, 2**32


class Compare(Job):
    command = "compare"

    @classmethod
    def set_up(
        cls, model: Model, data: object, options: Options, arguments: Mapping[str, object]
    ) -> Setup:
        by = str(arguments["by"])
        return Setup(model, data, options, group=None if by in ("class", "output") else by)

    def __init__(self, setup: Setup, by: str, weights: Patterns) -> None:
        super().__init__(setup)
        self.by = by
        chosen = self.chosen_weights(weights)
        self.outputs = self._outputs(chosen) if by == "output" else {}
        self.program = next(iter(self.outputs.values()), None) or setup.program(
            Request(chosen, frozenset(["sum"]))
        )
        self.groups = list(self.outputs) or self._groups()
        if len(self.groups) < 2:
            raise GradscopeError.of(
                "{--by {}} gives one group in these rows, so there is nothing to compare.", by
            )
        if (size := 2 * len(self.groups) * self.weight_bytes()) > MOST_BYTES:
            raise GradscopeError(
                f"the gradients of {len(self.groups):,} groups would take {size_text(size)}.\n"
                + Message("Choose fewer with {--weights=}.")
            )

    def step(self, batch: Batch) -> BatchResult:
        losses, totals = np.zeros(len(batch), self.dtype), Totals()
        for group, rows, program in self._parts(batch):
            results = as_arrays(program(self.engine.feed(batch.take(rows))))
            losses[rows], totals[group,] = results.loss, Sum(np.asarray(len(rows)))
            totals |= {(group, name): Sum(total) for name, total in results.sums.items()}
        return BatchResult(
            {("examples", "index"): batch.index, ("examples", "loss"): losses}, totals
        )

    def finish(self, writer: Writer, totals: Totals) -> None:
        counts = np.array([totals[group,].value for group in self.groups], np.int64)
        whole, reasons = np.zeros((len(counts),) * 2), dict(self._left_out)
        for name in self.program.request.weights:
            found = [totals.get((group, name)) for group in self.groups]
            if not (like := next(filter(None, found), None)):
                reasons[name] = self.missing_weights[name]
                continue
            sums = [(part.value if part else np.zeros_like(like.value)).ravel() for part in found]
            means = np.array(sums, float) / counts[:, None]
            whole += (products := means @ means.T)
            writer.put(("cosine", name), _cosines(products).astype(self.dtype))
            writer.describe(("cosine", name), **describe.weight_attributes(self.engine, name))
        writer.put(("groups", "name"), np.array(self.groups, object))
        writer.put(("groups", "count"), counts)
        writer.put(("groups", "norm"), (norms := np.sqrt(whole.diagonal())).astype(self.dtype))
        writer.put(("groups", "cosine"), _cosines(whole).astype(self.dtype))
        if odd := [g for g, norm in zip(self.groups, norms, strict=True) if not 0 < norm < np.inf]:
            writer.warn(
                f"The mean gradient of {listing(odd, 4)} is zero or not finite, so it has no "
                "cosines."
            )
        describe.list_missing_weights(writer, self.engine, "cosine", reasons)
        describe.note_method(writer, self.setup, self.program)

    def _parts(self, batch: Batch) -> Iterator[tuple[str, np.ndarray, Program]]:
        for name, program in self.outputs.items():
            yield name, np.arange(len(batch)), program
        if not self.outputs:
            members = self._members(batch.index)
            for group in dict.fromkeys(members):
                yield group, np.flatnonzero(members == group), self.program

    def _outputs(self, weights: tuple[str, ...]) -> dict[str, Program]:
        objective = self.engine.objective
        if not isinstance(objective, Loss) or objective.own or sum(map(bool, objective.losses)) < 2:
            raise GradscopeError.of(
                "{--by output} needs a model compiled with losses for several outputs."
            )
        return {
            output.name: self.setup.program(Request(weights, frozenset(["sum"]), output=position))
            for position, output in enumerate(self.engine.signature.outputs)
            if output.loss
        }

    def _members(self, rows: np.ndarray) -> np.ndarray:
        if groups := self.setup.data.groups:
            return groups.take(rows)
        labels = self.setup.predictions.labels(self.setup.data, rows)
        if not all(isinstance(label, int | str) for label in labels):
            raise GradscopeError.of(
                "{--by class} needs a classifier, and labels with one class a row that are "
                "numbered as the model's. {--classes=} gives that order.\n"
                "Or use {--by output}, or name a column or an array of groups."
            )
        return np.array(list(map(str, labels)), object)

    def _groups(self) -> list[str]:
        """Classes in the model's order, and others sorted."""
        index, found = self.setup.data.index, set[str]()
        for start in range(0, len(index), 10 * MOST_GROUPS):
            found.update(self._members(index[start : start + 10 * MOST_GROUPS]))
            if len(found) > MOST_GROUPS:
                raise GradscopeError.of("{--by {}} gives over {:,} groups.", self.by, MOST_GROUPS)
        names = self.setup.data.class_names if self.by == "class" else None
        order = {name: place for place, name in enumerate(names or ())}
        return sorted(found, key=lambda g: (order.get(g, int(g) if g.isdecimal() else np.inf), g))


def _cosines(products: np.ndarray) -> np.ndarray:
    norms = np.sqrt(products.diagonal())
    with np.errstate(all="ignore"):
        return np.asarray(np.clip(products / norms / norms[:, None], -1, 1))
