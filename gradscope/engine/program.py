"""A plan, built for many rows and for the forms that a request asks for."""

from dataclasses import replace
from functools import cached_property, partial

import tensorflow as tf

from gradscope.base import device
from gradscope.engine import budget
from gradscope.engine.cpu import microbatches
from gradscope.engine.cpu.assembly import Buffers, expanded
from gradscope.engine.factors.reductions import reduced
from gradscope.engine.graphs import rows_of
from gradscope.engine.request import Request, Results
from gradscope.engine.rows.mapping import FEW_ROWS, Mapped
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.plan import Plan
from gradscope.models.failures import explained
from gradscope.models.forward import Feed


class Program:
    """Takes any number of rows, and reads the model's variables at every call."""

    def __init__(self, objective: Objective, plan: Plan, request: Request) -> None:
        self.objective, self.plan, self.request = objective, plan, request
        self._compiled: microbatches.Compiled | None = None
        self._tried_compiling, self._buffers = False, Buffers()

    def __call__(self, feed: Feed) -> Results:
        mapped = self._mapped
        with explained("the model failed on this data"), self.objective.structure.guarded():
            if not tf.executing_eagerly():
                results = mapped(feed)
                dense = {name: gradient.dense() for name, gradient in results.gradients.items()}
                return replace(results, gradients={}, per_example=results.per_example | dense)
            if self._compiled and self._compiled.suits(len(feed)):
                return self._compiled(feed)
            return expanded(mapped(feed), self._buffers)

    def expect(self, rows: float) -> None:
        """Build the graph for many rows now, if this many repay it."""
        if rows > FEW_ROWS or self.request.project:  # whose buckets only a graph keeps
            self._mapped.build()

    def compile(self, feed: Feed, most: int | None = None) -> None:
        """Get ready for many batches of these rows, or of `most`, where XLA would be faster."""
        self._mapped.build()
        if not self._mapped.is_settled:
            self(rows_of(feed, 0, 2))
        if not self._tried_compiling and not self.why_loop:
            self._tried_compiling, feed = True, rows_of(feed, 0, most or len(feed))
            with explained("the gradient cannot be computed"):
                self._compiled = microbatches.compiled(
                    self.objective, self.plan, self.request, self._mapped, feed
                )

    @property
    def is_built(self) -> bool:
        return self._mapped.is_built

    @property
    def why_loop(self) -> str | None:
        return self._mapped.why_loop

    @property
    def methods(self) -> dict[str, str]:
        """How each weight that has a gradient gets it."""
        names, found = self.objective.network.names, {}
        for name in self.plan.row.outputs.gradients:
            layer = names.layers.get(names.weights[name].layer, self.objective.network.model)
            slower = "vectorized" if name in self.plan.remarks.formed else None
            found[name] = "loop" if self.why_loop else slower or f"rule: {type(layer).__name__}"
        return found

    @property
    def slow(self) -> dict[str, str]:
        """Why, for the weights that take a slower method."""
        if self.why_loop:
            return dict.fromkeys(self.plan.row.outputs.gradients, self.why_loop)
        return dict(self.plan.remarks.formed)

    @cached_property
    def batch_size(self) -> int:
        return budget.batch_size(self.plan, self.request)

    @cached_property
    def _mapped(self) -> Mapped[Results]:
        seed = self.objective.network.settings.seed
        finish = partial(reduced, request=self.request, seed=seed, defer=device.on_cpu())
        return Mapped(self.plan.flat, self.objective.structure, finish, self.plan.run.layer_of)
