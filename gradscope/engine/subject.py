"""The model under study, and the settings that every pass over it shares."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradscope.models.naming import Names


@dataclass(frozen=True)
class Settings:
    of: str = "loss"
    loss: Any = None
    from_logits: bool | None = None
    training: bool = False
    seed: int = 0
    loss_problem: str | None = None  # why the saved loss could not be loaded


class Subject:
    def __init__(self, model: Any, example: Any, settings: Settings) -> None:
        self.model = model
        self.example = example  # a row of x, for the structure in which the model takes it
        self.settings = settings
        self.names = Names(model)
        double = any(weight.variable.dtype == tf.float64 for weight in self.names.weights.values())
        self.dtype = tf.float64 if double or model.dtype == "float64" else tf.float32
