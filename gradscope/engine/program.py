"""A request compiled for a model: the fastest method that has passed verification."""

import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from gradscope.engine import budget, cpu, verify
from gradscope.engine.assembly import expanded
from gradscope.engine.batched import Batched, batched
from gradscope.engine.factors import Dense
from gradscope.engine.failures import explained
from gradscope.engine.graphs import Tensors, Traced, take
from gradscope.engine.objectives import Objective
from gradscope.engine.pieces import Pieces, piece_size, worth_compiling
from gradscope.engine.request import Request, weight_results
from gradscope.engine.rowwise import OneRow
from gradscope.store import Key

_WEIGHT_GROUPS = ("sum", "spread", "per_example", "deferred", "compact", "norms")
_LEAST_COMPILED_ROWS = 16


class Program:
    """Each result falls from the batched pass to `tf.vectorized_map` to a loop, until it passes."""

    def __init__(self, objective: Objective, request: Request, like: Tensors) -> None:
        self.objective, self.request, self._like = objective, request, like
        survey = objective.survey
        with explained("the gradient cannot be computed"):
            self.row = OneRow(objective, request, like)
        # What no trial on a few rows could be trusted to show is decided from the graph.
        loop_only = survey.pads_to_batch or survey.unseeded or bool(survey.written)
        self._batch = objective.separable and not survey.seeded and not loop_only
        self._vectorize = not survey.has_loops and not loop_only
        self._stage = "batch"  # the shortcut to blame if tracing or running raises
        self._barred: set[Key] = set()
        self._traced: Traced | None = None
        self._pieces: Pieces | None = None
        self._tried_pieces = False
        self._tuned_rows = 0  # pieces made for small batches would be too small for large ones
        self._shapes = {name: w.shape for name, w in objective.subject.names.weights.items()}
        self._trusted_rows = 0.0  # the largest batch that needs no further check
        self.methods: dict[Key, str] = {}  # by ("weight", name), or by a result's own key
        self.rows_mix = False

    def __call__(self, feed: Tensors) -> Tensors:
        """Run on any number of rows. `prepare` or `verify` must have come first."""
        with explained("the model failed on this data"), self.objective.survey.restored():
            return self._run(feed)

    def speed_up(self, feed: Tensors) -> None:
        """Compile for batches like this one, if that helps and gives the same results."""
        traced, self._tried_pieces = self._traced, True
        assert traced is not None
        slow = {"vectorized", "loop"} & set(self.methods.values())
        if slow or not worth_compiling(self.objective, self.request):
            return
        weight_bytes = 4 * sum(map(math.prod, self._shapes.values()))
        size = piece_size(len(feed["index",]), self.row_bytes, weight_bytes)
        sample = take(feed, verify.pick_rows(feed))
        with _attempt():
            pieces = Pieces(traced, size, self._shapes)
            if verify.agree(pieces(sample), self._run(sample), self.row):
                self._pieces, self._tuned_rows = pieces, len(feed["index",])

    def _run(self, feed: Tensors) -> Tensors:
        assert self._traced is not None
        rows, pieces = len(feed["index",]), self._pieces
        if pieces and rows == pieces.size:
            return expanded(pieces.whole(feed), self._shapes)
        if pieces and pieces.size < 2 * rows <= 8 * self._tuned_rows:
            return pieces(feed)
        return expanded(self._traced(feed), self._shapes)

    def prepare(self, feed: Tensors) -> None:
        """Verify on these rows, unless earlier ones were a real test: then this is a loop."""
        if len(feed["index",]) > self._trusted_rows:
            self.verify(feed)
        elif not self._tried_pieces and len(feed["index",]) >= _LEAST_COMPILED_ROWS:
            self.speed_up(feed)

    @cached_property
    def row_bytes(self) -> int:
        return budget.working_bytes(self.row)

    @cached_property
    def batch_size(self) -> int:
        return budget.batch_size(self.row, self.row_bytes, self.methods)

    def verify(self, feed: Tensors) -> bool:
        """Settle the methods on a few of these rows. Says whether they were a real test."""
        sample = take(feed, verify.pick_rows(feed))
        with explained("the model failed on this data"), self.objective.survey.restored():
            self.row.traced(take(sample, [0]))
        while True:
            if not self._batch and not self._vectorize:  # the reference itself, row by row
                with explained("the gradient cannot be computed"):
                    self._traced = Traced(self._trace, self._like, rows=None)
                conclusive = True
                break
            self._stage = "batch"
            failed = None
            with _attempt():
                self._traced = self._traced or Traced(self._trace, self._like, rows=None)
                failed, conclusive = verify.compare(self._run, self.row, self.request, sample)
            if failed is None:
                self._give_up_stage()
            elif not self._demote(failed):
                break
            self._traced = None
        self._trusted_rows = float("inf") if conclusive else 1
        return conclusive

    def _give_up_stage(self) -> None:
        """A shortcut raised an error where the batch of one did not."""
        if self._stage == "vectorized" or not self._batch:
            self._vectorize = False
        else:
            self._batch = False

    def _demote(self, failed: set[Key]) -> bool:
        """Move failed results to a slower method. Says whether anything moved."""
        keys = {("weight", key[1]) if key[0] in _WEIGHT_GROUPS else key for key in failed}
        methods = {self.methods[key] for key in keys}
        if self._batch and verify.LOSS in keys:
            self._batch, self.rows_mix = False, True
            return True
        self._barred |= keys
        self._vectorize &= "vectorized" not in methods
        return bool(methods - {"loop"})

    def _trace(self, feed: Tensors) -> Tensors:
        request, names = self.request, self.objective.subject.names
        found = Batched()
        if self._batch:
            found = batched(self.objective, request, feed, self.row, self._barred)
        results, factors = found.results, found.factors
        self.methods = {("weight", k[1]) if k[0] == "sum" else k: "batch" for k in results}
        for name in factors:
            layer = names.layers[names.weights[name].layer]
            self.methods["weight", name] = f"rule: {type(layer).__name__}"

        if left := [key for key in self.row.shapes if key not in self.methods]:
            # Vectorising a large model takes long, and gains nothing if few rows fit in memory.
            fitting = budget.batch_size(self.row, self.row_bytes, dict.fromkeys(left, "loop"))
            self._vectorize &= fitting > 2
            self._stage = "vectorized" if self._vectorize else "batch"
            mapped = self._fallback(left).mapped(feed, self._vectorize)
            for key in left:
                self.methods[key] = "vectorized" if self._vectorize else "loop"
                if key[0] == "weight":
                    factors[key[1]] = Dense(mapped[key])
                else:
                    results[key] = mapped[key]
        results |= weight_results(
            request, factors, self.objective.subject.settings.seed, cpu.on_cpu()
        )
        order = {name: position for position, name in enumerate(request.weights)}
        known = {key: position for position, key in enumerate(self.row.shapes)}
        return dict(
            sorted(
                results.items(),
                key=lambda item: (
                    order[item[0][1]] if item[0][0] in _WEIGHT_GROUPS else known.get(item[0], 0)
                ),
            )
        )

    def _fallback(self, keys: list[Key]) -> OneRow:
        """The batch of one, differentiated for these results alone."""
        weights = tuple(key[1] for key in keys if key[0] == "weight")
        if len(weights) == sum(key[0] == "weight" for key in self.row.shapes):
            return self.row
        return OneRow(self.objective, replace(self.request, weights=weights), self._like)


@contextmanager
def _attempt() -> Iterator[None]:
    """Try a shortcut. Whatever stops it, a slower method still gives the answer."""
    try:
        yield
    except Exception:
        if os.environ.get("GRADSCOPE_DEBUG") == "1":
            traceback.print_exc()
