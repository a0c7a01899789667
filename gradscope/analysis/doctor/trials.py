"""Trial steps on a copy of the model, with its own optimiser and schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from gradscope.engine.budget import working_bytes
from gradscope.engine.engine import Engine
from gradscope.engine.program import Program
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.forward import Feed
from gradscope.models.loading import copy_model
from gradscope.models.optimizers import is_scheduled, optimizers_of, own_learning_rate, schedule_of
from gradscope.run.loop import one_batch
from gradscope.run.programs import measured_weights
from gradscope.run.setup import Setup

BATCH, BATCHES, JUDGED = 32, 8, 4
SHORT, LONG = 16, 100
_CHEAP_BYTES = 2**28  # of a batch's activations. A larger model takes short trials only.

Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Trial:
    rate: float  # the largest
    steps: int
    start: float
    peak: float
    end: float  # infinite where it is not finite
    update: float  # the first step's largest change of a weight, as a share of it

    @property
    def gain(self) -> float:
        return self.start - self.end


class Trials:
    """Every trial starts from the model's own weights and optimiser state."""

    def __init__(self, setup: Setup, program: Program, has_optimizer: bool) -> None:
        network = setup.engine.network
        model = copy_model(network.model)
        self.engine = Engine(model, network.example, replace(network.settings, training=True))
        known = self.engine.names.weights
        self.weights = {n: known[n] for n in measured_weights(program) if known[n].trainable}
        rows = setup.data.spread(BATCH * BATCHES)
        order = np.random.default_rng(setup.options["seed"]).permutation(len(rows))
        size = min(BATCH, len(rows), program.batch_size)
        starts = range(0, len(rows) - size + 1, size)[:BATCHES]
        self.feeds = [self.engine.feed(rows.take(order[n : n + size])) for n in starts]
        self.long = LONG if size * working_bytes(program.plan) <= _CHEAP_BYTES else SHORT

        optimizer = (
            optimizers_of(model)[0] if has_optimizer else dialect.keras_of(model).optimizers.SGD()
        )
        self.optimizer: keras.Optimizer = optimizer
        self.scheduled, self._schedule = is_scheduled(optimizer), schedule_of(optimizer)
        self._rate = own_learning_rate(optimizer)
        vars(optimizer).update(gradient_accumulation_steps=None, loss_scale_factor=None)
        self._apply = tf.function(self._applied, autograph=False)
        with explained("the optimiser failed"):
            self._apply.get_concrete_function(self._gradients(self.feeds[0])[1])  # builds its state
        state = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        variables = [*(w.variable for w in self.weights.values()), *map(dialect.tf_variable, state)]
        self._saved = [(variable, np.array(variable)) for variable in variables]

    def values(self) -> dict[str, np.ndarray]:
        return {name: np.array(w.variable, float) for name, w in self.weights.items()}

    def begin(self, values: Values | None = None, afresh: bool = False) -> None:
        """Go back to the start, but for these weights. `afresh` forgets the optimiser's past."""
        for number, (variable, value) in enumerate(self._saved):
            variable.assign(
                np.zeros_like(value) if afresh and number >= len(self.weights) else value
            )
        for name, value in (values or {}).items():
            variable = self.weights[name].variable
            variable.assign(tf.cast(value, variable.dtype))

    def loss(self) -> float:
        mean = float(np.mean([self._gradients(feed)[0] for feed in self.feeds[:JUDGED]]))
        return mean if math.isfinite(mean) else math.inf

    def run(
        self, steps: int, factor: float = 1, values: Values | None = None, afresh: bool = False
    ) -> Trial:
        self.begin(values, afresh)
        before, rates = self.values(), [factor * self._schedule(step) for step in range(steps)]
        peak = start = self.loss()
        for step, rate in enumerate(rates):
            loss, gradients = self._gradients(self.feeds[step % len(self.feeds)])
            self._rate.assign(rate)
            with explained("the optimiser failed"):
                self._apply(gradients)
            if not step:
                update = max(_share(now, before[name]) for name, now in self.values().items())
            if not math.isfinite(loss):
                break
            peak = max(peak, loss)
        end = self.loss()
        return Trial(max(rates), steps, start, max(peak, end), end, update)

    def _gradients(self, feed: Feed) -> tuple[float, dict[str, tf.Tensor]]:
        with one_batch("a trial step", len(feed), by_choice=False):
            whole = self.engine.as_one_batch(tuple(self.weights), feed)
        return np.asarray(whole.loss).item(), whole.gradients

    def _applied(self, gradients: Mapping[str, tf.Tensor]) -> None:
        pairs = [(gradients[n], w) for n, w in self.weights.items() if n in gradients]
        self.optimizer.apply_gradients([(tf.cast(g, w.variable.dtype), w.source) for g, w in pairs])


def _share(now: np.ndarray, before: np.ndarray) -> float:
    """Of a matrix, with a floor for those that start from zero."""
    with np.errstate(all="ignore"):
        size = max(math.sqrt(np.mean(before**2)), 0.01)
        return math.sqrt(np.mean((now - before) ** 2)) / size * (now.ndim > 1 or size > 0.01)
