"""The number that is differentiated, one for each row: the loss, a class score or a sum."""

from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.data.spec import Output, Signature
from gradscope.engine.forward import Forward, is_float
from gradscope.engine.graphs import origin
from gradscope.engine.survey import Survey
from gradscope.errors import GradscopeError, listing
from gradscope.models import dialect, losses
from gradscope.models.patterns import choose_layers


class Objective:
    """`--of output`, and the base of the others."""

    labels: Any = "unused"
    layers: tuple[str, ...] = ()  # layers whose outputs it reads
    separable = True  # one pass over a batch can give each row's value

    def __init__(self, survey: Survey) -> None:
        self.survey, self.subject = survey, survey.subject
        self.description = self.subject.settings.of
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.losses: list[losses.OutputLoss | None] = [None] * len(survey.run.outputs)

    def values(self, run: Forward) -> dict[str, Any]:
        """Each row's value. There are several, keyed by layer, only for `layer:GLOB`."""
        return {"": self._sum_rows(run, run.outputs)}

    def as_one_batch(self, run: Forward) -> Any:
        """The value with all the rows as one batch."""
        return tf.reduce_mean(tf.add_n(list(self.values(run).values())))

    def signature(self) -> Signature:
        outputs = tuple(self._output(position) for position in range(len(self.losses)))
        return Signature(self.survey.inputs, outputs, self.labels)

    def _output(self, position: int) -> Output:
        tensor, loss = self.survey.run.outputs[position], self.losses[position]
        return Output(
            self.survey.output_names[position],
            tuple(getattr(tensor, "shape", None) or ())[1:],
            loss.kind if loss else "other" if self._takes_unknown_labels(position) else None,
            loss.argument("from_logits") if loss else None,
            loss.argument("ignore_class") if loss else None,
            self.survey.activation(position),
        )

    def _takes_unknown_labels(self, position: int) -> bool:
        return False

    def _read_losses(self) -> None:
        settings, model = self.subject.settings, self.subject.model
        self.losses = losses.output_losses(
            model,
            self.survey.run.structure,
            settings.loss,
            settings.from_logits,
            self.subject.dtype,
        )

    def _sum_rows(self, run: Forward, tensors: list[Any]) -> Any:
        rows = tf.shape(run.x[0])[0]
        sums = [
            tf.reduce_sum(tf.reshape(tf.cast(tensor, self.subject.dtype), (rows, -1)), axis=1)
            for tensor in filter(is_float, tensors)
        ]
        if not sums:
            raise GradscopeError(
                f"--of {self.description} holds no floating-point values, so it has no gradient.\n"
                "Choose an earlier layer with --of layer:NAME."
            )
        return tf.add_n(sums)


class Loss(Objective):
    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        settings, model = self.subject.settings, self.subject.model
        if settings.loss is None and settings.loss_problem:
            raise GradscopeError(settings.loss_problem)
        self._read_losses()
        self.own = settings.loss is None and losses.overrides(model, "compute_loss")
        self.separable = not self.own and not survey.has_own_terms
        self.labels = "required" if any(self.losses) else "optional" if self.own else "unused"
        parts = list(dict.fromkeys(loss.name for loss in self.losses if loss))
        parts += ["add_loss"] if survey.has_own_terms else []
        if not parts and not self.own:
            raise NoLoss(self)
        self.description = "the model's compute_loss" if self.own else " + ".join(parts)
        if losses.overrides(model, "train_step"):
            self.warnings.append(
                f"The model has its own train_step. These are gradients of {self.description}, "
                "which may not be what that step minimises."
            )

    def _takes_unknown_labels(self, position: int) -> bool:
        return self.own

    def values(self, run: Forward) -> dict[str, Any]:
        if run.x[0].shape[0] == 1:
            return {"": self.as_one_batch(run)[None]}
        # Keras's reduction, masks and sample weights act on each row as on a batch of one.
        labels, weights = self._labels(run)
        rows = []
        for loss, y, output, weight in zip(self.losses, labels, run.outputs, weights, strict=True):
            if loss is not None:
                extras = dialect.mask_of(output), dialect.logits_of(output)
                rows.append(_each_row(partial(_apply, loss), y, output, weight, *extras))
        for regularizer, output in run.activities:
            rows.append(tf.cast(_each_row(regularizer, output), self.subject.dtype))
        return {"": tf.add_n(rows)}

    def as_one_batch(self, run: Forward) -> Any:
        model = self.subject.model
        labels, weights = self._labels(run)

        def packed(flat: list[Any]) -> Any:
            if all(value is None for value in flat):
                return None
            return dialect.tree_of(model).pack_sequence_as(run.structure, flat)

        value = losses.compute_loss(
            model,
            self.losses,
            self.own,
            self.subject.settings.training,
            x=run.inputs,
            y=packed(labels),
            y_pred=run.structure,
            sample_weight=packed(weights),
        )
        return tf.cast(tf.reduce_sum(value), self.subject.dtype)

    def _labels(self, run: Forward) -> tuple[list[Any], list[Any]]:
        names = self.survey.output_names
        return [run.feed.get(("y", n)) for n in names], [run.feed.get(("w", n)) for n in names]


class NoLoss(GradscopeError):
    """Carries the outputs, so that a caller who has the labels can suggest a better loss."""

    def __init__(self, objective: Objective) -> None:
        self.inputs, self.output = objective.survey.inputs, objective._output(0)
        super().__init__(self.message(None))

    def message(self, labels: Any) -> str:
        width = self.output.shape[-1] if self.output.shape else 1
        whole = labels is not None and bool((labels == labels.round()).all())
        binary = whole and labels.min() >= 0 and labels.max() <= 1
        per_class = labels is not None and labels.shape[1:] == self.output.shape and width != 1
        logits = "" if self.output.activation else " --from-logits"
        evidence = "Its last layer" + ("" if labels is None else " and the labels")
        if self.output.activation == "sigmoid" or (width == 1 and binary):
            guess = f"binary_crossentropy{logits}"
        elif width != 1 and (self.output.activation or (binary if per_class else whole)):
            guess = f"{'' if per_class else 'sparse_'}categorical_crossentropy{logits}"
        else:
            guess = "mean_squared_error"
        return (
            "the model has no loss: it was not compiled with one.\n"
            f"{evidence} would fit: --loss {guess}\n"
            "Or use --of class:predicted or --of output, which need no loss."
        )


class ClassScore(Objective):
    """A class's score in the first output, before a final softmax or sigmoid."""

    def __init__(self, survey: Survey, which: str) -> None:
        super().__init__(survey)
        self.which = which
        self._read_losses()
        output = self._output(0)
        self.width = output.shape[-1] if output.shape else 1
        self.two_sided = self.width == 1
        if self.two_sided and output.activation != "sigmoid" and output.loss != "binary":
            raise GradscopeError(
                "the model gives one number a row and is no classifier, so it has no classes.\n"
                "Use --of output."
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

    def classes(self, run: Forward) -> Any:
        scores = self._scores(run)
        if ("classes",) in run.feed:
            return run.feed["classes",]
        if self.which == "predicted":
            return tf.argmax(scores, axis=-1)
        if self.which != "true":
            return tf.fill(tf.shape(scores)[:-1], tf.constant(int(self.which), tf.int64))
        labels = run.feed["y", self.survey.output_names[0]]
        if not self.two_sided and labels.shape[1:] == scores.shape[1:]:
            return tf.argmax(labels, axis=-1)
        if labels.dtype.is_floating:
            labels = tf.round(labels)
        return tf.reshape(tf.cast(labels, tf.int64), tf.shape(scores)[:-1])

    def values(self, run: Forward) -> dict[str, Any]:
        scores, classes = self._scores(run), self.classes(run)
        return {
            "": self._sum_rows(run, [tf.gather(scores, classes, batch_dims=classes.shape.rank)])
        }

    def _scores(self, run: Forward) -> Any:
        logits = dialect.logits_of(origin(run.outputs[0]))
        scores = run.outputs[0] if logits is None else logits
        scores = scores[:, None] if scores.shape.rank == 1 else scores
        return tf.concat([-scores, scores], axis=-1) if self.two_sided else scores


class LayerSum(Objective):
    def __init__(self, survey: Survey, pattern: str) -> None:
        super().__init__(survey)
        matched = choose_layers(self.subject.names, pattern)
        outputs = {name: self._outputs(survey.run, name) for name in matched}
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

    def values(self, run: Forward) -> dict[str, Any]:
        sums = {name: self._sum_rows(run, self._outputs(run, name)) for name in self.layers}
        return sums if len(sums) > 1 else {"": sums[self.layers[0]]}

    @staticmethod
    def _outputs(run: Forward, name: str) -> list[Any]:
        return [tensor for call in run.calls.get(name, []) for tensor in call.outputs]


def make_objective(survey: Survey) -> Objective:
    of = survey.subject.settings.of
    kind, _, rest = str(of).partition(":")
    if of == "loss":
        return Loss(survey)
    if kind == "class" and rest:
        return ClassScore(survey, rest)
    if kind == "layer" and rest:
        return LayerSum(survey, rest)
    if of != "output":
        raise GradscopeError(
            f"--of cannot be '{of}'.\n"
            "Use loss, output, class:predicted, class:true, class:K or layer:NAME."
        )
    objective = Objective(survey)
    if any(output.activation == "softmax" for output in objective.signature().outputs):
        objective.warnings.append(_constant_sum("The model"))
    return objective


def _constant_sum(who: str) -> str:
    return (
        f"{who} ends in a softmax, which always sums to 1, so that sum's gradient is only "
        "rounding noise. For a class's score use --of class:predicted."
    )


def _apply(loss: Any, labels: Any, output: Any, weight: Any, mask: Any, logits: Any) -> Any:
    return loss(labels, dialect.annotated(output, mask, logits), weight)


def _each_row(function: Any, *arguments: Any) -> Any:
    """Apply a scalar function of a batch to each row alone. Arguments may be None."""

    def one(row: dict[int, Any]) -> Any:
        batch = [row[n][None] if n in row else None for n in range(len(arguments))]
        return tf.reduce_sum(function(*batch))

    given = {n: value for n, value in enumerate(arguments) if value is not None}
    return tf.vectorized_map(one, given, warn=False)
