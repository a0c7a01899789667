"""A model's optimisers and their learning rates, in Keras 3 and Keras 2."""

from collections.abc import Callable
from types import ModuleType

import keras
import tensorflow as tf

from gradscope.models.dialect import keras_of


def optimizer_classes(library: ModuleType) -> set[type]:
    roots = [library.optimizers.Optimizer]
    roots += [library.optimizers.legacy.Optimizer] if library.__name__ == "tf_keras" else []
    found = [kind for root in roots for kind in root.__mro__ if "ptimizer" in kind.__name__]
    for kind in found:
        found += kind.__subclasses__()
    return set(found)


def held_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """A model with its own step may keep some under other names."""
    kinds = tuple(optimizer_classes(keras_of(model)))
    return [v for name, v in vars(model).items() if name != "optimizer" and isinstance(v, kinds)]


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Without the wrappers that scale a loss."""
    found = held_optimizers(model) or filter(None, [getattr(model, "optimizer", None)])
    return [getattr(optimizer, "inner_optimizer", optimizer) for optimizer in found]


def schedule_of(optimizer: keras.Optimizer) -> Callable[[int], float]:
    """The learning rate after some further steps."""
    rate, done = (
        _holder(optimizer)[_key(optimizer)],
        int(tf.convert_to_tensor(optimizer.iterations)),
    )
    if is_scheduled(optimizer):
        return lambda steps: float(rate(tf.constant(done + steps, tf.int64)))
    fixed = float(tf.convert_to_tensor(rate() if callable(rate) else rate))
    return lambda _: fixed


def is_scheduled(optimizer: keras.Optimizer) -> bool:
    kind = type(_holder(optimizer)[_key(optimizer)])
    return any(base.__name__ == "LearningRateSchedule" for base in kind.__mro__)


def own_learning_rate(optimizer: keras.Optimizer) -> tf.Variable:
    """Put a variable in the place of its rate or schedule, for good."""
    _holder(optimizer)[_key(optimizer)] = rate = tf.Variable(0.0, trainable=False)
    return rate


def _holder(optimizer: keras.Optimizer) -> dict[str, tf.Variable]:
    return vars(optimizer).get("_hyper") or vars(optimizer)  # the first in Keras 2's legacy ones


def _key(optimizer: keras.Optimizer) -> str:
    return "learning_rate" if "_hyper" in vars(optimizer) else "_learning_rate"
