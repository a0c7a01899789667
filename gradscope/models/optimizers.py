"""A model's optimisers and their learning rates, in Keras 3 and Keras 2."""

from collections.abc import Callable
from types import ModuleType

import keras
import tensorflow as tf

from gradscope.models.dialect import batches_trained, keras_of, tf_variable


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
    """Those that have a rate of their own."""
    return [part for optimizer in whole_optimizers(model) for part in parts_of(optimizer)]


def whole_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    return held_optimizers(model) or list(filter(None, [getattr(model, "optimizer", None)]))


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Without the wrapper that scales a loss."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def parts_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """A MultiOptimizer's parts, or else the optimiser itself."""
    return list(getattr(unscaled(optimizer), "optimizers", None) or [unscaled(optimizer)])


def batches_an_update(optimizer: keras.Optimizer) -> int:
    return getattr(optimizer, "gradient_accumulation_steps", None) or 1


def state_of(optimizer: keras.Optimizer) -> list[tf.Variable]:
    variables = optimizer.variables
    return [tf_variable(v) for v in (variables() if callable(variables) else variables)]


def schedule_of(optimizer: keras.Optimizer) -> Callable[[int], float]:
    """The learning rate after some further updates. A schedule counts their batches."""
    rate, done = _holder(optimizer)[_key(optimizer)], batches_trained(optimizer)
    batches = batches_an_update(optimizer)
    if is_scheduled(optimizer):
        return lambda steps: float(rate(tf.constant(done + steps * batches, tf.int64)))
    fixed = float(tf.convert_to_tensor(rate() if callable(rate) else rate))
    decay = optimizer._initial_decay if _is_legacy(optimizer) else 0
    return lambda steps: float(fixed / (1 + decay * (done + steps)))


def is_scheduled(optimizer: keras.Optimizer) -> bool:
    kind = type(_holder(optimizer)[_key(optimizer)])
    return any(base.__name__ == "LearningRateSchedule" for base in kind.__mro__)


def rate_variable(optimizer: keras.Optimizer) -> tf.Variable | None:
    """What a callback changes. A schedule has none."""
    rate = _holder(optimizer)[_key(optimizer)]
    return tf_variable(rate) if isinstance(rate, tf.Variable | keras.Variable) else None


def own_learning_rate(optimizer: keras.Optimizer) -> tf.Variable:
    """Put a variable in the place of its rate or schedule, for good."""
    del _holder(optimizer)[_key(optimizer)]  # which fails if Keras keeps it elsewhere
    _holder(optimizer)[_key(optimizer)] = rate = tf.Variable(0.0, trainable=False)
    if _is_legacy(optimizer):
        optimizer._initial_decay *= 0  # it is a schedule too
    return rate


def why_unbound(optimizer: keras.Optimizer) -> str | None:
    """Why the curvature sets no limit on its rate, as the predicate of a sentence about it."""
    kind = type(optimizer)
    if kind.__name__ != "SGD" or not kind.__module__.startswith(("keras.", "tf_keras.")):
        return "sizes its steps by a rule of its own"
    for name in ("clipnorm", "clipvalue", "global_clipnorm", "gradient_transformers"):
        if getattr(optimizer, name, None):
            return f"changes its steps by {name}"
    if getattr(optimizer, "use_ema", False) and optimizer.ema_overwrite_frequency:
        return "overwrites the weights with their average"
    return None


def sgd_limit(optimizer: keras.Optimizer, largest: float) -> float:
    """The rate above which its steps grow along a direction of this curvature."""
    momentum = momentum_of(optimizer)
    gain = (1 + 2 * momentum * bool(optimizer.nesterov)) / (1 + momentum)
    return 2 / (gain * largest + float(getattr(optimizer, "weight_decay", None) or 0))


def momentum_of(optimizer: keras.Optimizer) -> float:
    return float(tf.convert_to_tensor(optimizer.momentum))


def _is_legacy(optimizer: keras.Optimizer) -> bool:
    """Whether it is one of Keras 2's older optimisers."""
    return any(base.__name__ == "OptimizerV2" for base in type(optimizer).__mro__)


def _holder(optimizer: keras.Optimizer) -> dict[str, tf.Variable]:
    found: dict[str, tf.Variable] = optimizer._hyper if _is_legacy(optimizer) else vars(optimizer)
    return found


def _key(optimizer: keras.Optimizer) -> str:
    return "learning_rate" if _is_legacy(optimizer) else "_learning_rate"
