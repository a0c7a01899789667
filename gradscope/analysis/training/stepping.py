"""Training steps on a model of our own, which leave the user's random numbers alone."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.models import dialect, ports
from gradscope.models.failures import explained
from gradscope.models.forward import Forward, Hooks
from gradscope.models.loading.compiling import compile_model
from gradscope.models.loading.origin import STEP, origin_of
from gradscope.models.optimizers import held_optimizers
from gradscope.run.loop import one_batch
from gradscope.run.setup import Setup


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Keras seeds each new layer from Python's generator, and a user's code may draw as well."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(int(seed))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def training_step(setup: Setup) -> Callable[[], None]:
    """One `train_on_batch` on the whole slice. It changes the setup's model."""
    engine, model, options = setup.engine, setup.opened.model, setup.options
    origin_of(model).check(*STEP)
    if setup.opened.optimizer_problem and not held_optimizers(model):
        raise GradscopeError(setup.opened.optimizer_problem)

    def as_outputs(flat: list[Any]) -> Any:
        if all(value is None for value in flat):
            return None
        return dialect.tree_of(model).pack_sequence_as(engine.structure.run.nested, flat)

    if engine.network.settings.of == "step":
        if options["loss"] is not None or options["from_logits"] is not None:
            raise GradscopeError.of(
                "{--steps=} trains with the model's own train_step and loss. Leave out {--loss=}."
            )
        # Keras 3's train_on_batch would give the step three parts, where fit gives those there are.
        data = Forward(engine.network, setup.whole(), Hooks()).as_given_to_fit()
        return partial(_stepped, partial(tf.function(model.train_step), data), len(setup.data))

    if options["loss"] is not None or options["from_logits"] is not None:
        # The steps must descend the loss whose gradient is shown.
        losses = engine.objective.losses
        weights = [loss.weight if loss and loss.weight is not None else 1.0 for loss in losses]
        chosen = {"loss": [loss and loss.function for loss in losses], "loss_weights": weights}
        compile_model(model, {k: as_outputs(v) for k, v in chosen.items()}, model.optimizer)

    feed = setup.whole()
    x = ports.pack_inputs(model, engine.network.example, feed.x)
    y, sample_weight = as_outputs(list(feed.y)), as_outputs(list(feed.sample_weight))
    return partial(_stepped, partial(model.train_on_batch, x, y, sample_weight), len(setup.data))


def _stepped(step: Callable[[], object], rows: int) -> None:
    with one_batch("a training step", rows), explained("the training step failed"):
        step()
