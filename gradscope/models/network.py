"""The model under study, and the settings that every pass over it shares."""

from dataclasses import dataclass, field
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from gradscope.base.options import Of
from gradscope.models.loading.origin import origin_of
from gradscope.models.naming import Names

# A row of x: an array for each input that the model declares, or else as the data has them.
Example: TypeAlias = tuple[np.ndarray, ...] | dict[str, np.ndarray]


_LOSS = Of("loss")


@dataclass(frozen=True)
class Settings:
    of: Of = _LOSS
    loss: object = None
    from_logits: bool | None = None
    training: bool = False
    seed: int = 0
    head: str | None = None
    at: object = None
    against: str | int | None = None
    names: tuple[str, ...] = ()  # of the classes
    words: tuple[str, ...] = ()  # the vocabulary that the user gave
    loss_problem: str | None = None  # why the saved loss could not be loaded
    # A row of the labels, where the model does not say what it takes.
    labels: list[np.ndarray] | dict[str, np.ndarray] = field(default_factory=list)


class Network:
    def __init__(self, model: keras.Model, example: Example, settings: Settings) -> None:
        origin_of(model).check_run(settings.of, settings.training, settings.loss is None)
        self.model = model
        self.example = example
        self.settings = settings
        self.names = Names(model)
        double = any(weight.variable.dtype == tf.float64 for weight in self.names.weights.values())
        self.dtype = tf.float64 if double or model.dtype == "float64" else tf.float32
