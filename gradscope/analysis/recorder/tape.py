"""What is kept of a run: two snapshots, the batches since the older, and the recent losses."""

from collections import deque
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from gradscope.analysis.recorder.levels import MOST_STEPS
from gradscope.models import dialect
from gradscope.models.isolation import is_stateful
from gradscope.models.optimizers import optimizers_of, rate_variable, state_of, whole_optimizers

WINDOW = 32  # steps from one snapshot to the next
MOST_BYTES = 256 * 2**20  # of batches, which span three windows at most
_LEAST_SCALE = 2.0**-16
Rates = tuple[tf.Tensor | None, ...]  # one for each optimiser; None for a schedule


def variables_of(model: keras.Model) -> list[tf.Variable]:
    """All that a step reads and changes: weights, seeds, states, and the optimisers'."""
    found = list(model.variables)
    for layer in model._flatten_layers():
        found += [v.state for v in vars(layer).values() if isinstance(v, tf.random.Generator)]
        if is_stateful(layer) and dialect.is_a(layer, "RNN"):
            found += [state for state in tf.nest.flatten(layer.states) if state is not None]
    found = list(map(dialect.tf_variable, found))
    return found + [v for optimizer in whole_optimizers(model) for v in state_of(optimizer)]


def read(variable: tf.Variable) -> tf.Tensor:
    """One operation, where `read_value` takes two and much Python: this runs at every step."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def is_finite(values: tf.Tensor) -> bool:
    return not values.dtype.is_floating or bool(np.isfinite(np.asarray(values)).all())


def is_scaled_away(model: keras.Model) -> bool:
    """Whether the loss scaler has skipped so many steps that overflow cannot be the reason."""
    scale = getattr(model.optimizer, "dynamic_scale", None)
    return scale is not None and float(read(dialect.tf_variable(scale))) < _LEAST_SCALE


@dataclass(frozen=True)
class Snapshot:
    step: int
    values: dict[int, tf.Tensor]  # by the variable's id. Each shares its memory until an update.

    @classmethod
    def of(cls, variables: list[tf.Variable], step: int) -> "Snapshot":
        return cls(step, {id(variable): read(variable) for variable in variables})


@dataclass(frozen=True)
class Taken:
    batch: object
    rates: Rates
    epoch: int


@dataclass
class Logged:
    """One call of the step, which takes several batches under steps_per_execution."""

    step: int  # its first
    count: int
    rates: Rates
    loss: float | None = None


class Tape:
    def __init__(self, model: keras.Model, step: int) -> None:
        self.model, self.step, self.window = model, step, WINDOW
        self.snapshots: list[Snapshot] = []
        self.taken: dict[int, Taken] = {}
        self.logged: deque[Logged] = deque(maxlen=MOST_STEPS)
        # The lowest and highest value of each weight, when it was first seen.
        self.first: dict[int, tuple[int, float, float]] = {}
        self._rates: list[tf.Variable | None] = []

    def add(self, batches: list[object], epoch: int) -> Logged:
        """Just before they are trained on."""
        if not self.snapshots:
            self.keep(self.now())
            self.window = min(WINDOW, max(1, MOST_BYTES // (3 * _bytes(batches[0]))))
        rates = tuple(rate if rate is None else read(rate) for rate in self._rates)
        self.logged.append(Logged(self.step, len(batches), rates))
        for batch in batches:
            self.taken[self.step] = Taken(batch, rates, epoch)
            self.step += 1
        return self.logged[-1]

    def now(self) -> Snapshot:
        return Snapshot.of(variables_of(self.model), self.step)

    def keep(self, snapshot: Snapshot) -> None:
        self.snapshots = [*self.snapshots[-1:], snapshot]
        self.taken = {n: taken for n, taken in self.taken.items() if n >= self.snapshots[0].step}
        self._rates = list(map(rate_variable, optimizers_of(self.model)))
        for weight in map(dialect.tf_variable, self.model.trainable_weights):
            if (
                id(weight) not in self.first
                and (values := np.asarray(snapshot.values[id(weight)])).size
            ):
                self.first[id(weight)] = self.step, float(values.min()), float(values.max())

    def losses(self, start: int = 0, stop: float = np.inf) -> list[float]:
        return [x.loss for x in self.logged if x.loss is not None and start <= x.step < stop]


def _bytes(batch: object) -> int:
    leaves = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
    texts = (x.numpy() for x in leaves if x.dtype == tf.string)
    size = sum(x.shape.num_elements() * x.dtype.size for x in leaves)
    return max(1, size + sum(len(text) for array in texts for text in np.ravel(array)))
