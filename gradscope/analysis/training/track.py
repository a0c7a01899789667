"""`track`: the gradient over a few training steps, or over a run's checkpoints."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gradscope.analysis.training.history import History
from gradscope.analysis.training.probe import Probe
from gradscope.analysis.training.stepping import own_random_state, training_step
from gradscope.base.messages import Message
from gradscope.base.options import Keys, Model, Options, Patterns, Reduction
from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a
from gradscope.models.loading import copy_model, load_weights_into, open_model
from gradscope.models.optimizers import optimizers_of, own_learning_rate
from gradscope.run.checkpoints import find_checkpoints
from gradscope.run.result_file import writer_for
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer

_CHEAPER = Message("Leave out {--keep-gradients}, or choose fewer {--weights=}.")


def compute(
    model: Model,
    data: object,
    options: Options,
    steps: int | None,
    checkpoints: Keys | None,
    learning_rate: float | None,
    keep_gradients: bool,
    weights: Patterns,
    reduction: Reduction,
) -> Stored:
    paths = [] if checkpoints is None else find_checkpoints(checkpoints)
    labels = _labels(paths) if steps is None else [f"step {n}" for n in range(steps + 1)]
    arguments = {
        "steps": steps,
        "checkpoints": paths or None,
        "learning_rate": learning_rate,
        "keep_gradients": keep_gradients,
        "weights": weights,
        "reduction": reduction,
    }
    with own_random_state(options["seed"]):
        if not isinstance(model, str | os.PathLike):
            model = copy_model(open_model(model).model)
        with (
            Setup(model, data, options, optimizer=bool(steps), about_training=True) as setup,
            writer_for(setup, "track", arguments, rows=len(labels)) as writer,
        ):
            if steps is None:
                probes = _at_checkpoints(setup, paths, weights, reduction)
            else:
                probes = _at_steps(setup, steps, learning_rate, weights, reduction)
            _write(writer, probes, labels, keep_gradients, bool(steps))
            return writer.commit()


def _labels(paths: list[Path]) -> list[str]:
    """File names, with the folders where those differ."""
    return [path.name if len({p.parent for p in paths}) == 1 else str(path) for path in paths]


def _at_steps(
    setup: Setup, steps: int, rate: float | None, weights: Patterns, reduction: str
) -> Iterator[Probe]:
    step = training_step(setup) if steps else lambda: None
    for optimizer in optimizers_of(setup.opened.model) if rate else ():
        own_learning_rate(optimizer).assign(rate)
    probe = Probe(setup, weights, reduction)
    yield probe
    with setup.engine.structure.undone():  # a copy shares the variables that a function holds
        for _ in range(steps):
            step()
            yield probe


def _at_checkpoints(
    setup: Setup, paths: list[Path], weights: Patterns, reduction: str
) -> Iterator[Probe]:
    probe, traced = None, _constants(setup)
    for path in paths:
        load_weights_into(setup.opened.model, path)
        if (constants := _constants(setup)) != traced:
            network = setup.engine.network
            setup.engine = Engine(network.model, network.example, network.settings)
            probe, traced = None, constants
        if path == paths[-1]:  # MODEL's own weights may be untrained ones
            setup.check_classes(setup.data)
        probe = probe or Probe(setup, weights, reduction)
        yield probe


def _constants(setup: Setup) -> list[bytes]:
    """Normalization computes from copies of its weights, which a trace holds as constants."""
    layers = [x for x in setup.engine.names.layers.values() if is_a(x, "Normalization")]
    return [np.asarray(weight).tobytes() for layer in layers for weight in layer.weights]


def _write(
    writer: Writer, probes: Iterator[Probe], labels: list[str], keep: bool, stepped: bool
) -> None:
    history = History(keep_gradients=keep)
    for position, (probe, label) in enumerate(zip(probes, labels, strict=True)):
        if not position:
            _announce(writer, probe, len(labels), keep)
        row = history.row(probe.read(), position, label)
        writer.write_rows(position, {key: values[None] for key, values in row.items()})
    if stepped and (stall := history.alarms.stall(probe.chance)):
        writer.warn(stall)
    history.describe(writer, probe, list(row))
    writer.record("labels", labels)


def _announce(writer: Writer, probe: Probe, count: int, keep: bool) -> None:
    nbytes = count * probe.weight_bytes() if keep else None
    writer.check_space(nbytes or 0, _CHEAPER)
    progress = probe.setup.progress
    if count > 1:
        progress.note(f"Taking the gradient {count:,} times, on the same rows.")
    progress.start(count * len(probe.setup.data), nbytes)
