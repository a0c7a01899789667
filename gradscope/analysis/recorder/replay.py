"""The recorded steps again, on a copy of the model."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.experiments.layers import redraw
from gradscope.analysis.recorder.intake import Logs
from gradscope.analysis.recorder.readings import LossReader
from gradscope.analysis.recorder.tape import (
    Snapshot,
    Tape,
    is_finite,
    is_scaled_away,
    read,
    variables_of,
)
from gradscope.analysis.training.stepping import own_optimizers
from gradscope.base.errors import GradscopeError
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.forward import takes_training
from gradscope.models.isolation import without_noise
from gradscope.models.loading import copy_model
from gradscope.models.naming import Names
from gradscope.models.optimizers import (
    optimizers_of,
    own_learning_rate,
    rate_variable,
    state_of,
    whole_optimizers,
)
from gradscope.models.shadow import Shadows

_OF_LABELS, _OF_ITSELF = 1e-3, 1e-4  # an output's spread over the rows, below which it is constant


@dataclass(frozen=True)
class Reading:
    loss: float | None
    finite: bool  # the loss, the weights and the optimiser's state


class Replay:
    """With `rates`, which gives each optimiser's at a step, the run is not as it was."""

    def __init__(self, tape: Tape, rates: Callable[[int], list[float]] | None = None) -> None:
        self.tape, self.model, self._rates = tape, copy_model(tape.model), rates
        self._pairs = list(zip(variables_of(tape.model), variables_of(self.model), strict=True))
        change = own_learning_rate if rates else rate_variable
        self._rate_variables = list(map(change, optimizers_of(self.model)))
        self._loss = LossReader(self.model)
        self._shared: list[tuple[tf.Variable, tf.Tensor]] = []
        self._sought: Snapshot | None = None

    def close(self) -> None:
        """A function's own variables are the user's too."""
        for variable, value in self._shared:
            variable.assign(value)

    def seek(self, step: int) -> None:
        """Go to just before this step."""
        known = [s for s in (*self.tape.snapshots, self._sought) if s and s.step <= step]
        self._restore(start := max(known, key=lambda snapshot: snapshot.step))
        for earlier in range(start.step, step):
            self.take(earlier)
        self._sought = Snapshot(step, {id(live): read(own) for live, own in self._pairs})
        self._set_rates(step)

    def take(self, step: int, batch: object = None) -> Reading:
        """The next step, with another batch if one is given."""
        self._set_rates(step)
        self.model.reset_metrics()
        self._loss.reset()
        with explained("the step failed on a copy"), own_optimizers(self.model):
            loss = self._loss(self._step(self.batch(step) if batch is None else batch))
        finite = all(is_finite(read(own)) for _, own in self._pairs)
        return Reading(loss, finite and math.isfinite(loss or 0) and not is_scaled_away(self.model))

    def batch(self, step: int) -> object:
        """Keras 3 sends a missing input through its dataset as an empty Optional."""
        return tf.nest.map_structure(
            lambda x: None if isinstance(x, tf.experimental.Optional) else x,
            self.tape.taken[step].batch,
        )

    def is_constant(self) -> bool:
        """Whether the output is the same for rows whose labels differ."""
        if not self._probe:
            return False
        (x, spread), model = self._probe, self.model
        state = [(own, read(own)) for _, own in self._pairs]
        # A model that has only a train_step cannot be called.
        with suppress(GradscopeError), explained("the model failed"), Shadows() as shadows:
            shadows.callback(_assign, state)
            without_noise(shadows, Names(model).layers.values())
            outputs = tf.nest.flatten(model(x, training=takes_training(model)))
            return all(
                out.std(axis=0).max() <= min(_OF_LABELS * spread, _OF_ITSELF * np.abs(out).mean())
                for out in (np.asarray(output, float) for output in outputs)
            )
        return False

    @cached_property
    def _probe(self) -> tuple[object, float] | None:
        """The oldest batch whose labels differ, and by how much. A later one may hold the fault."""
        unpack = dialect.keras_of(self.model).utils.unpack_x_y_sample_weight
        for step in self.tape.taken:
            x, y, _ = unpack(self.batch(step))
            arrays = (a for a in tf.nest.flatten(x if y is None else y) if isinstance(a, tf.Tensor))
            spreads = [np.asarray(a, float).std(axis=0).max() for a in arrays if a.dtype.is_numeric]
            if max(spreads, default=0) > 0:
                return x, max(spreads)
        return None

    @cached_property
    def _step(self) -> Callable[[object], Logs]:
        model = self.model
        if model.run_eagerly:
            return model.train_step
        step = tf.function(
            model.train_step,
            autograph=dialect.is_keras2(model),
            jit_compile=bool(model.jit_compile) or None,
            reduce_retracing=True,
        )
        traced = step.get_concrete_function(self.batch(next(iter(self.tape.taken))))
        own = {id(variable) for _, variable in self._pairs}
        self._shared = [(v, read(v)) for v in traced.variables if id(v) not in own]
        return step

    def _set_rates(self, step: int) -> None:
        if step in self.tape.taken:
            rates = self._rates(step) if self._rates else self.tape.taken[step].rates
            pairs = zip(self._rate_variables, rates, strict=False)
            _assign((variable, rate) for variable, rate in pairs if rate is not None)

    def _restore(self, snapshot: Snapshot) -> None:
        """What the first step created is not in the first snapshot, and is made as it was then."""
        if any(id(dialect.tf_variable(w)) not in snapshot.values for w in self.tape.model.weights):
            redraw(Names(self.model), anew=False)
        for optimizer in [*whole_optimizers(self.tape.model), *optimizers_of(self.tape.model)]:
            late = {id(v) for v in state_of(optimizer)} - snapshot.values.keys()
            start = getattr(optimizer, "initial_accumulator_value", 0)
            for live, own in self._pairs:
                # A single float is a setting, such as the loss's scale.
                if id(live) in late and (own.shape.rank or own.dtype.is_integer):
                    own.assign(tf.fill(own.shape, tf.cast(start, own.dtype)))
        known = snapshot.values
        _assign((own, known[id(live)]) for live, own in self._pairs if id(live) in known)


def _assign(pairs: Iterable[tuple[tf.Variable, tf.Tensor | float]]) -> None:
    for variable, value in pairs:
        variable.assign(value)
