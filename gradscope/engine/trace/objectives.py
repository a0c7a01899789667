"""The number that is differentiated, one for each row: the loss, a class score or a sum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import Output, Signature
from gradscope.engine import graphs
from gradscope.engine.trace.encodings import Encodings
from gradscope.engine.trace.endings import ending, is_unbounded
from gradscope.engine.trace.masks import Masks
from gradscope.engine.trace.structure import Structure, numbered
from gradscope.models import dialect, losses
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward
from gradscope.models.patterns import choose_layers
from gradscope.models.step import GradientTask


class Objective:
    """`--of output`, and the base of the others."""

    labels: Literal["required", "optional", "unused"] = "unused"
    layers: tuple[str, ...] = ()  # layers whose outputs it reads
    scores = False  # whether it takes the first output for a classifier's

    is_by_row = True  # whether it is known to need no batch

    def __init__(self, structure: Structure) -> None:
        self.structure, self.network = structure, structure.network
        self.description = self.network.settings.named or self.network.settings.of
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.losses: list[losses.OutputLoss | None] = [None] * len(structure.run.outputs)

    @cached_property
    def encodings(self) -> Encodings:
        return Encodings(self.structure)

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        """Each row's value. There are several, keyed by layer, only for `layer:GLOB`."""
        return {"": self._sum_rows(run, run.outputs, Masks(run))}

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
        return Signature(self.structure.inputs, outputs, self.labels)

    def _output(self, position: int) -> Output:
        tensor, loss = self.structure.run.outputs[position], self.losses[position]
        found = self.structure.endings[position]
        shape = tuple(getattr(tensor, "shape", None) or ())[1:]
        width = shape[found.axis if found else -1] if shape else 1
        kinds = ("sparse", "categorical", "binary")
        classifies = (loss.kind in kinds if loss and loss.kind != "other" else found) or (
            self.scores and not position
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

    def _sum_rows(self, run: Forward, tensors: list[tf.Tensor], masks: Masks) -> tf.Tensor:
        """Over the real positions."""
        rows, sums = tf.shape(run.feed.x[0])[0], []
        for tensor in filter(is_float, tensors):
            values = tf.cast(tensor, self.network.dtype)
            if (real := masks.real(tensor)) is not None:
                values = tf.where(real, values, tf.zeros_like(values))
            total = tf.reduce_sum(tf.reshape(values, (rows, -1)), axis=1)
            whole = all(len(mask.shape) < tensor.shape.rank for mask in masks.of(tensor))
            if whole and graphs.origin(tensor).op.type == "Softmax":
                total = tf.stop_gradient(total) + 0 * total  # it is constant, but for rounding
            sums.append(total)
        if not sums:
            raise GradscopeError(
                Message("{--of {}} holds no floating-point values, ", self.description)
                + Message("so it has no gradient.\nChoose an earlier layer with {--of layer:NAME}.")
            )
        return tf.add_n(sums)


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


class ClassScore(Objective):
    """A class's score in the first output, before a final softmax or sigmoid."""

    scores = True

    def __init__(self, structure: Structure, which: str) -> None:
        super().__init__(structure)
        self.which = which
        self._read_losses()
        output = self._output(0)
        self.axis = found.axis if (found := structure.endings[0]) else -1
        self.width = output.shape[self.axis] if output.shape else 1
        self.two_sided = self.width == 1
        if self.two_sided and output.activation != "sigmoid" and output.loss != "binary":
            raise GradscopeError(
                "the model gives one number a row and is no classifier, so it has no classes.\n"
                + Message("Use {--of output}.")
            )
        classes = 2 if self.two_sided else self.width or 0
        if which not in ("predicted", "true") and not (which.isdecimal() and int(which) < classes):
            raise GradscopeError(
                f"there is no class '{which}'.\n"
                f"Use class:predicted, class:true, or a number from 0 to {classes - 1}."
            )
        self.losses[1:] = [None] * (len(self.losses) - 1)
        self.labels = "required" if which == "true" else "unused"
        if len(self.losses) > 1:
            self.notes.append(f"The class score is that of the first output, '{output.name}'.")

    def _takes_unknown_labels(self, position: int) -> bool:
        return position == 0 and self.which == "true"

    def classes(self, run: Forward) -> tf.Tensor:
        """The class at each position, and -1 at those that do not count."""
        classes = self._classes(run, Masks(run))
        if classes.shape[1:2].as_list() != [None]:
            return classes
        pairs = zip(run.feed.x, run.feed.lengths, strict=False)
        width = max([run.hooks.longest, *(x.shape[1] for x, length in pairs if length is not None)])
        room = [[0, 0], [0, width - tf.shape(classes)[1]], *[[0, 0]] * (classes.shape.rank - 2)]
        padded = tf.pad(classes, room, constant_values=-1) if width else classes
        return tf.ensure_shape(padded, (classes.shape[0], width or None, *classes.shape[2:]))

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        masks = Masks(run)
        scores, classes = self._scores(run), self._classes(run, masks)
        chosen = tf.gather(scores, tf.maximum(classes, 0), batch_dims=classes.shape.rank)
        chosen = tf.where(classes >= 0, chosen, tf.zeros_like(chosen))
        return {"": self._sum_rows(run, [chosen], masks)}

    def _classes(self, run: Forward, masks: Masks) -> tf.Tensor:
        scores = self._scores(run)
        positions = tf.shape(scores)[:-1]
        if run.feed.classes is not None:
            uneven = scores.shape[1:-1][:1].as_list() == [None]
            return run.feed.classes[:, : positions[1]] if uneven else run.feed.classes
        real = masks.real(run.outputs[0])
        if real is not None:  # the classes may be positions themselves, as in finding a span
            real = self._classes_last(real)
            scores = tf.where(real, scores, tf.constant(-math.inf, scores.dtype))
        if self.which == "predicted":
            classes = tf.argmax(scores, axis=-1)
        elif self.which == "true":
            classes = self._labelled(run, positions)
        else:
            classes = tf.fill(positions, tf.constant(int(self.which), tf.int64))
        if real is None:
            return classes
        return tf.where(tf.reduce_any(real, axis=-1), classes, -tf.ones_like(classes))

    def _labelled(self, run: Forward, positions: tf.Tensor) -> tf.Tensor:
        labels: tf.Tensor = run.feed.y[0]
        output = run.outputs[0].shape
        if not self.two_sided and labels.shape[1:].is_compatible_with(output[1:]):
            return tf.argmax(labels, axis=self.axis)
        if labels.dtype.is_floating:
            labels = tf.round(labels)
        classes = tf.reshape(tf.cast(labels, tf.int64), positions)
        ignored = self.losses[0].argument("ignore_class") if self.losses[0] else None
        if ignored is None:
            return classes
        return tf.where(tf.equal(classes, ignored), -tf.ones_like(classes), classes)

    def _scores(self, run: Forward) -> tf.Tensor:
        found = ending(run.outputs[0])
        scores = self._classes_last(found.logits if found else run.outputs[0])
        return tf.concat([-scores, scores], axis=-1) if self.two_sided else scores

    def _classes_last(self, values: tf.Tensor) -> tf.Tensor:
        values = values[:, None] if values.shape.rank == 1 else values
        if self.axis == -1:
            return values
        axes = list(range(values.shape.rank))
        axes.append(axes.pop(self.axis))
        return tf.transpose(values, axes)


class LayerSum(Objective):
    def __init__(self, structure: Structure, pattern: str) -> None:
        super().__init__(structure)
        matched = choose_layers(self.network.names, pattern)
        outputs = {name: self._outputs(structure.run, name) for name in matched}
        self.layers = tuple(name for name in matched if any(map(is_float, outputs[name])))
        if not self.layers:
            raise GradscopeError(
                f"{listing(matched)} gives no floating-point output that can be reached.\n"
                "Choose another layer, or the layer that wraps it."
            )
        if skipped := [name for name in matched if name not in self.layers]:
            self.notes.append(f"No floating-point output can be reached at {listing(skipped)}.")
        for name in self.layers:
            if any(is_float(t) and t.op.type == "Softmax" for t in outputs[name]):
                self.warnings.append(_constant_sum(f"The layer {name}"))

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        masks = Masks(run)
        sums = {name: self._sum_rows(run, self._outputs(run, name), masks) for name in self.layers}
        return sums if len(sums) > 1 else {"": sums[self.layers[0]]}

    @staticmethod
    def _outputs(run: Forward, name: str) -> list[tf.Tensor]:
        return [tensor for call in run.calls.get(name, []) for tensor in call.outputs]


def make_objective(structure: Structure) -> Objective:
    of = structure.network.settings.of
    if of.is_loss:
        return Loss(structure) if of == "loss" else StepLoss(structure)
    if of.name:
        return (ClassScore if of.kind == "class" else LayerSum)(structure, of.name)
    objective = Objective(structure)
    if any(found and found.activation == "softmax" for found in structure.endings):
        objective.warnings.append(_constant_sum("The model"))
    return objective


def _constant_sum(who: str) -> str:
    fix = Message("For a class's score use {--of class:predicted}.")
    seen = f"{who} ends in a softmax, which always sums to 1, so that sum's gradient is zero. "
    return seen + fix
