"""The number that is differentiated, one for each row. Here are its base, and the losses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import Output, Signature
from gradscope.engine.trace.encodings import Encodings
from gradscope.engine.trace.endings import is_unbounded
from gradscope.engine.trace.structure import Structure, numbered
from gradscope.models import dialect, losses
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward
from gradscope.models.step import GradientTask


class Objective:
    labels: Literal["required", "optional", "unused"] = "unused"
    layers: tuple[str, ...] = ()  # layers whose outputs it reads
    head: int | None = None  # the output that the user chose
    scored: int | None = None  # the output that it takes for a classifier's
    class_axis = -1  # of that output
    by_name = False  # whether it rests on the order of the classes' names
    words: Sequence[str] = ()  # of its classes, where those are tokens
    summed: str | None = None  # says that it adds up several values
    region: np.ndarray | None = None  # the weights of the positions that the user chose
    chooses = False  # whether it may leave some of the output's positions unread
    is_by_row = True  # whether it is known to need no batch

    def __init__(self, structure: Structure) -> None:
        self.structure, self.network = structure, structure.network
        self.description: str = (of := self.network.settings.of)
        # The options that it has no use for, each with the reason.
        self.ignores = dict.fromkeys(
            ("head", "at", "against"),
            Message("{--of {}} has no such part: use it with {--of class:predicted}", of),
        )
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.losses: list[losses.OutputLoss | None] = [None] * len(structure.run.outputs)

    @cached_property
    def encodings(self) -> Encodings:
        return Encodings(self.structure)

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        """Each row's value. There are several, keyed by layer, only for `layer:GLOB`."""
        raise NotImplementedError

    def classes(self, run: Forward) -> dict[str, tf.Tensor]:
        """Those whose scores it takes, if any."""
        return {}

    def as_one_batch(self, run: Forward) -> tf.Tensor:
        """The value with all the rows as one batch."""
        return tf.reduce_mean(tf.add_n(list(self.values(run).values())))

    def tasks(self, run: Forward, value: tf.Tensor, weights: Sequence[str]) -> list[GradientTask]:
        """What each of these weights is differentiated for, where `value` is the total."""
        return [GradientTask(value, tuple(weights))]

    def of_output(self, run: Forward, position: int) -> tf.Tensor:
        """One output's loss, with its loss weight."""
        loss = self.losses[position]
        assert loss
        return loss(run.feed.y[position], run.outputs[position], run.feed.sample_weight[position])

    def signature(self) -> Signature:
        outputs = tuple(self._output(position) for position in range(len(self.losses)))
        return Signature(self.structure.inputs, outputs, self.labels, self.head)

    def _output(self, position: int) -> Output:
        tensor, loss = self.structure.run.outputs[position], self.losses[position]
        found = self.structure.endings[position]
        shape = tuple(getattr(tensor, "shape", None) or ())[1:]
        axis = self.class_axis if position == self.scored else found.axis if found else -1
        width = shape[axis] if shape else 1
        kinds = ("sparse", "categorical", "binary")
        classifies = (loss.kind in kinds if loss and loss.kind != "other" else found) or (
            position == self.scored
        )
        return Output(
            self.structure.output_names[position],
            shape,
            loss.kind if loss else "other" if self._takes_unknown_labels(position) else None,
            loss.argument("from_logits") if loss else None,
            loss.argument("ignore_class") if loss else None,
            found.activation if found else None,
            is_float(tensor) and is_unbounded(tensor),
            bool(loss and loss.name == "ctc"),
            max(2, width) if classifies and width else None,
        )

    def _takes_unknown_labels(self, position: int) -> bool:
        return False

    def _read_losses(self) -> None:
        settings, model = self.network.settings, self.network.model
        self.losses = losses.output_losses(
            model, self.structure.run.nested, settings, self.network.dtype
        )


class Loss(Objective):
    is_by_row = False

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        settings, model = self.network.settings, self.network.model
        if settings.loss is None and settings.loss_problem:
            raise GradscopeError(settings.loss_problem)
        self._read_losses()
        self.own = settings.loss is None and losses.overrides(model, "compute_loss")
        self.labels = "required" if any(self.losses) else "optional" if self.own else "unused"
        parts = list(dict.fromkeys(loss.name for loss in self.losses if loss))
        parts += ["add_loss"] if structure.has_own_terms else []
        if not parts and not self.own:
            raise NoLoss(self)
        self.description = "the model's compute_loss" if self.own else " + ".join(parts)
        if losses.overrides(model, "train_step"):
            self.warnings.append(
                f"The model has its own train_step. These are gradients of {self.description}, "
                + Message("which may not be what that step minimises. For that, use {--of step}.")
            )
        known = all(loss is None or loss.kind != "other" for loss in self.losses)
        self.is_by_row = known and not (self.own or structure.has_own_terms)

    def _takes_unknown_labels(self, position: int) -> bool:
        return self.own

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        return {"": self.as_one_batch(run)[None]}

    def as_one_batch(self, run: Forward) -> tf.Tensor:
        model = self.network.model

        def packed(flat: Sequence[tf.Tensor | None]) -> object:
            if all(value is None for value in flat):
                return None
            return dialect.tree_of(model).pack_sequence_as(run.nested, list(flat))

        value = losses.compute_loss(
            model,
            self.losses,
            self.own,
            self.network.settings.training,
            x=run.inputs,
            y=packed(run.feed.y),
            y_pred=run.nested,
            sample_weight=packed(run.feed.sample_weight),
        )
        return tf.cast(tf.reduce_sum(value), self.network.dtype)


class StepLoss(Loss):
    """The losses that the model's own `train_step` differentiates."""

    def __init__(self, structure: Structure) -> None:
        Objective.__init__(self, structure)
        taped = structure.run.step
        assert taped
        self.own = bool(self.network.settings.labels)
        self.labels = "required" if self.own else "unused"
        self.description = "the model's train_step"
        self.warnings += taped.warnings()
        # Each goes by the part of the model that it trains, such as a GAN's generator.
        self._names = [task.weights[0].partition(".")[0] for task in taped.tasks]
        if len(set(self._names)) < len(self._names):
            self._names = list(numbered("loss", self._names))
        if len(self._names) > 1:
            self.notes.append(
                f"The train_step has a loss for each of {listing(self._names)}. Each weight's "
                "gradient is that of its own, and an example's loss is their sum."
            )

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        assert run.step
        found = [tf.cast(task.loss, self.network.dtype)[None] for task in run.step.tasks]
        return dict(zip(self._names if found[1:] else [""], found, strict=True))

    def as_one_batch(self, run: Forward) -> tf.Tensor:
        return tf.add_n(list(self.values(run).values()))[0]

    def tasks(self, run: Forward, value: tf.Tensor, weights: Sequence[str]) -> list[GradientTask]:
        assert run.step
        return [
            replace(task, weights=tuple(name for name in task.weights if name in weights))
            for task in run.step.tasks
        ]


class NoLoss(GradscopeError):
    """Carries the outputs, so that a caller who has the labels can suggest a better loss."""

    def __init__(self, objective: Objective) -> None:
        self.inputs, self.output = objective.structure.inputs, objective._output(0)
        super().__init__("the model has no loss: it was not compiled with one.")
