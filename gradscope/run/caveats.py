"""What a user should know about how the engine treats their model."""

from gradscope.base.messages import Message
from gradscope.engine.engine import Engine
from gradscope.engine.trace.objectives import Loss
from gradscope.models.dialect import is_a
from gradscope.models.forward import takes_training
from gradscope.models.isolation import is_stateful


def notes(engine: Engine) -> list[str]:
    found = list(engine.objective.notes)
    if engine.structure.has_penalty and not isinstance(engine.objective, Loss):
        found.append("The weight penalty belongs to the loss, so it is left out.")
    layers = engine.names.layers.values()
    if engine.network.settings.training and any(is_a(x, "BatchNormalization") for x in layers):
        found.append(
            "BatchNormalization uses its moving statistics, because a batch's would mix rows. "
            "Only `aggregate --reduction batch` uses a batch's."
        )
    return found


def warnings(engine: Engine) -> list[str]:
    found = []
    if any(map(is_stateful, engine.names.layers.values())):
        found.append("A stateful RNN starts from a zero state for each row, to keep rows apart.")
    settings = engine.network.settings
    if settings.training and settings.of != "step" and not takes_training(engine.network.model):
        found.append(
            Message(
                "The model's call has no `training` argument, so fit runs it in inference mode, "
                "with no dropout and no batch statistics. {--training} does the same."
            )
        )
    if engine.structure.unseeded:
        found.append(
            Message(
                "The model draws inside a tf.function or a saved graph of its own, which {--seed=} "
                "does not reach, so results differ from run to run."
            )
        )
    return found + engine.objective.warnings
