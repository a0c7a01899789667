"""Training steps on a model of our own, which leave the user's random numbers alone."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from gradscope.base.errors import GradscopeError
from gradscope.engine.engine import Engine
from gradscope.engine.graphs import rows_of
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, Hooks
from gradscope.models.isolation import is_stateful
from gradscope.models.loading.compiling import compile_model
from gradscope.models.loading.origin import STEP, origin_of
from gradscope.models.optimizers import (
    batches_an_update,
    held_optimizers,
    optimizer_classes,
    optimizers_of,
    unscaled,
)
from gradscope.models.shadow import Shadows
from gradscope.run.loop import one_batch
from gradscope.run.setup import Setup


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Keras seeds each new layer from Python's generator, and a user's code may draw as well."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(int(seed))
    try:
        with Shadows() as shadows:
            if context.global_seed() is not None:  # from which TensorFlow seeds each operation
                shadows.set(context.context(), _rng=random.Random(int(seed)))
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def own_optimizers(model: keras.Model) -> Iterator[None]:
    """Around a copy's step. An optimiser that the model does not hold would be the user's."""
    held = [*held_optimizers(model), *filter(None, [model.optimizer])]
    own = {*map(id, [*held, *map(unscaled, held), *optimizers_of(model)])}

    def guarded(apply: Callable[..., object]) -> Callable[..., object]:
        def checked(optimizer: keras.Optimizer, *args: object, **kwargs: object) -> object:
            if id(optimizer) not in own:
                raise GradscopeError(
                    "the train_step uses an optimiser that the model does not hold."
                )
            return apply(optimizer, *args, **kwargs)

        return checked

    with Shadows() as shadows:
        for kind in optimizer_classes(dialect.keras_of(model)):
            if "apply_gradients" in vars(kind):
                shadows.set_on_class(kind, apply_gradients=guarded(vars(kind)["apply_gradients"]))
        yield


def as_outputs(engine: Engine, flat: Sequence[object]) -> object:
    if all(value is None for value in flat):
        return None
    tree = dialect.tree_of(engine.network.model)
    return tree.pack_sequence_as(engine.structure.run.nested, list(flat))


def as_given_to_fit(engine: Engine, feed: Feed) -> object:
    """What `fit` would hand to `train_step` for these rows."""
    run = Forward(engine.network, feed, Hooks(composites=engine.structure.hooks.composites))
    if engine.network.settings.of == "step":
        return run.as_given_to_fit()
    pack = dialect.keras_of(engine.network.model).utils.pack_x_y_sample_weight
    y, weights = (as_outputs(engine, flat) for flat in (run.feed.y, run.feed.sample_weight))
    return pack(run.inputs, y, weights)


def training_step(setup: Setup) -> Callable[[], None]:
    """One update of the weights from the whole slice. It changes the setup's model."""
    engine, model, options = setup.engine, setup.opened.model, setup.options
    origin_of(model).check(*STEP)
    if setup.opened.optimizer_problem and not held_optimizers(model):
        raise GradscopeError(setup.opened.optimizer_problem)
    by_step = engine.network.settings.of == "step"
    if options["loss"] is not None or options["from_logits"] is not None:
        if by_step:
            raise GradscopeError.of(
                "{--steps=} trains with the model's own train_step and loss. Leave out {--loss=}."
            )
        # The steps must descend the loss whose gradient is shown.
        losses = engine.objective.losses
        weights = [loss.weight if loss and loss.weight is not None else 1.0 for loss in losses]
        chosen = {"loss": [loss and loss.function for loss in losses], "loss_weights": weights}
        compile_model(model, {k: as_outputs(engine, v) for k, v in chosen.items()}, model.optimizer)

    # Keras 3's train_on_batch would give a step three parts, where fit gives those there are.
    unpack = dialect.keras_of(model).utils.unpack_x_y_sample_weight
    step = tf.function(model.train_step) if by_step else lambda d: model.train_on_batch(*unpack(d))
    batches = itertools.cycle([as_given_to_fit(engine, feed) for feed in _batches(setup)])
    if (count := max(map(batches_an_update, optimizers_of(model)), default=1)) > 1:
        setup.data.log.note(
            f"The optimiser accumulates {count} batches, so a step here takes as many."
        )
    return partial(_stepped, lambda: [step(next(batches)) for _ in range(count)], len(setup.data))


def _batches(setup: Setup) -> list[Feed]:
    """The whole slice, unless a stateful layer keeps a state for each row of a smaller batch."""
    feed, layers = setup.whole(), setup.engine.names.layers.values()
    states = [x.states for x in layers if is_stateful(x) and dialect.is_a(x, "RNN")]
    size = tf.nest.flatten(states)[0].shape[0] if states else len(feed)
    if size > len(feed):
        raise GradscopeError.of(
            "the stateful model takes batches of {} rows. Choose that many with {--slice=}.", size
        )
    if size < len(feed):
        setup.data.log.note(f"The model is stateful, so each step takes the next {size} rows.")
    return [rows_of(feed, start, start + size) for start in range(0, len(feed) - size + 1, size)]


def _stepped(step: Callable[[], object], rows: int) -> None:
    with one_batch("a training step", rows), explained("the training step failed"):
        step()
