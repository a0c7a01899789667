"""What a model's file left open. It travels with the model, and stops the runs that it affects."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from gradscope.base.errors import Doubt
from gradscope.models.loading.user_code import Code

if TYPE_CHECKING:
    import keras


class Use(Enum):
    """A part of a model that a run may depend on."""

    CALL = auto()  # every run does
    TRAINING_MODE = auto()
    PENALTY = auto()  # regularisers and add_loss
    LOSS = auto()  # the compiled one
    COSINE_AXIS = auto()
    CLASS_AXIS = auto()
    COMPUTE_LOSS = auto()
    TRAIN_STEP = auto()
    UPDATE = auto()  # the optimiser's step, and the constraints after it


# What a training step uses, besides the compiled loss.
STEP = (Use.TRAINING_MODE, Use.PENALTY, Use.COMPUTE_LOSS, Use.TRAIN_STEP, Use.UPDATE)


@dataclass
class Origin:
    code: Code | None = None
    doubts: dict[Use, str] = field(default_factory=dict)

    def attach(self, model: "keras.Model") -> None:
        vars(model)["_gradscope_origin"] = self  # past Keras's tracking

    def doubt_on(self, *uses: Use) -> str | None:
        return next((self.doubts[use] for use in uses if use in self.doubts), None)

    def check(self, *uses: Use) -> None:
        if message := self.doubt_on(*uses):
            raise Doubt(message)

    def check_run(self, of: str, training: bool, own_loss: bool) -> None:
        """Refuse for all but the compiled loss, which is checked where it is read."""
        used = {
            Use.CALL: True,
            Use.TRAINING_MODE: training,
            Use.PENALTY: of in ("loss", "step"),
            Use.COMPUTE_LOSS: of == "step" or (of == "loss" and own_loss),
            Use.TRAIN_STEP: of == "step",
        }
        self.check(*(use for use in used if used[use]))


def origin_of(model: "keras.Model") -> Origin:
    """A live model leaves nothing open."""
    return vars(model).get("_gradscope_origin") or Origin()
