"""The model's loss, output by output, on copies that leave the compiled one untouched."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.spec import CROSSENTROPY, LossKind
from gradscope.models import dialect, ports
from gradscope.models.loading.origin import Origin, Use, origin_of
from gradscope.models.named_loss import named_loss
from gradscope.models.network import Settings
from gradscope.models.shadow import Shadows, as_in_fit, autograph_on

_KINDS: dict[str, LossKind] = {
    "sparse_categorical_crossentropy": "sparse",
    "categorical_crossentropy": "categorical",
    "categorical_focal_crossentropy": "categorical",
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
    **dict.fromkeys(
        [
            "categorical_hinge",
            "cosine_similarity",
            "dice",
            "hinge",
            "huber",
            "kl_divergence",
            "log_cosh",
            "mean_absolute_error",
            "mean_absolute_percentage_error",
            "mean_squared_error",
            "mean_squared_logarithmic_error",
            "poisson",
            "squared_hinge",
            "tversky",
        ],
        "elementwise",
    ),
}


@dataclass(frozen=True)
class OutputLoss:
    """One output's loss, with its loss weight."""

    function: Any  # a Keras Loss
    weight: Any
    dtype: tf.DType
    bare_activation: str | None

    @property
    def name(self) -> str:
        return str(getattr(getattr(self.function, "fn", None), "__name__", self.function.name))

    @property
    def kind(self) -> LossKind:
        module = getattr(getattr(self.function, "fn", None), "__module__", "")
        overridden = not type(self.function).call.__module__.startswith(("keras.", "tf_keras."))
        if overridden or not module.startswith(("keras.", "tf_keras.")):
            return "other"
        return _KINDS.get(self.name, "other") if self.argument("axis", -1) == -1 else "other"

    def argument(self, name: str, default: Any = None) -> Any:
        return self.function._fn_kwargs.get(name, default) if self._wraps else default

    @property
    def _wraps(self) -> bool:
        return any(kind.__name__ == "LossFunctionWrapper" for kind in type(self.function).__mro__)

    def __call__(self, labels: Any, output: Any, sample_weight: Any) -> Any:
        mask, logits = dialect.mask_of(output), dialect.logits_of(output)
        if self.bare_activation and logits is not None and self.kind != "elementwise":
            activation = tf.nn.softmax if self.bare_activation == "Softmax" else tf.sigmoid
            output = dialect.annotated(activation(tf.cast(logits, self.dtype)), mask, None)
        elif output.dtype != self.dtype and output.dtype.is_floating:
            # Keras's own cast would drop the logits, and clip a confident mistake's gradient to 0.
            logits = None if logits is None else tf.cast(logits, self.dtype)
            output = dialect.annotated(tf.cast(output, self.dtype), mask, logits)
        if dialect.is_keras2(self.function):
            from tf_keras.src.engine.compile_utils import losses_utils, match_dtype_and_rank

            labels, output, sample_weight = match_dtype_and_rank(labels, output, sample_weight)
            sample_weight = losses_utils.apply_mask(output, sample_weight, mask)
        # Keras 2 converts a loss's Python control flow wherever AutoGraph is on, as it is in fit.
        with autograph_on() if dialect.is_keras2(self.function) else nullcontext():
            value = tf.cast(tf.reduce_sum(self.function(labels, output, sample_weight)), self.dtype)
        return value if self.weight is None else value * tf.cast(self.weight, self.dtype)


def saved_loss(model: Any) -> object:
    """What was given to `compile`."""
    return _compiled(model)[0]


def _compiled(model: Any) -> tuple[Any, Any]:
    """The loss and the loss weights that were given to `compile`."""
    keras2 = dialect.is_keras2(model)
    if not (keras2 or model.compiled):
        return None, None
    compiled = model.compiled_loss if keras2 else model._compile_loss
    compiled = getattr(compiled, "original", compiled)
    if compiled is None:
        return None, None
    return compiled._user_losses if keras2 else compiled._user_loss, compiled._user_loss_weights


def depends_on_labels(loss: object) -> bool:
    return any(isinstance(name, str) and name in CROSSENTROPY for name in tf.nest.flatten(loss))


def output_losses(
    model: Any, outputs: Any, settings: Settings, dtype: tf.DType
) -> list[OutputLoss | None]:
    """Pair each flat output with its loss, as Keras pairs them. `outputs` gives the structure."""
    keras2 = dialect.is_keras2(model)
    override, from_logits = settings.loss, settings.from_logits
    wanted, weights = _compiled(model)
    if override is not None:
        wanted = tf.nest.map_structure(lambda loss: _known(model, loss), override)
    if not any(loss is not None for loss in tf.nest.flatten(wanted)):
        return [None] * len(dialect.tree_of(model).flatten(outputs))
    try:
        labels = _labels_like(model, outputs, settings) if depends_on_labels(wanted) else outputs
        pair = _pair_keras2 if keras2 else partial(_pair_keras3, labels=labels)
        pairs = pair(model, outputs, wanted, weights)
    except (ValueError, TypeError, KeyError) as error:
        raise GradscopeError(
            f"the loss does not fit the model's outputs: {str(error).strip()}\n"
            + Message("Give one loss for each output, or a single one for all with {--loss=}.")
        ) from error
    bare = map(dialect.bare_activation, dialect.tree_of(model).flatten(outputs))
    losses = [
        loss and OutputLoss(_adjusted(loss, from_logits, dtype), weight, dtype, activation)
        for (loss, weight), activation in zip(pairs, bare, strict=True)
    ]
    if override is None and settings.of.is_loss:
        _check_saved(origin_of(model), losses, dialect.tree_of(model).flatten(outputs))
    if from_logits and not any(loss and loss.argument("from_logits") for loss in losses):
        name = next(loss.name for loss in losses if loss)
        raise GradscopeError(
            Message("{--from-logits} applies to a cross-entropy loss, and this is {}. ", name)
            + Message("Leave it out, or give {--loss=}.")
        )
    return losses


def total(losses: Sequence[OutputLoss | None], labels: Any, outputs: Any, weights: Any) -> Any:
    """The sum over flat outputs, or None where no output has a loss."""
    values = [
        loss(*arguments)
        for loss, *arguments in zip(losses, labels, outputs, weights, strict=True)
        if loss is not None
    ]
    return tf.add_n(values) if values else None


def overrides(model: Any, method: str) -> bool:
    """Whether the user's class replaces `compute_loss` or `train_step`."""
    base = getattr(dialect.keras_of(model).Model, method)
    return getattr(type(model), method) is not base or method in vars(model)


def compile_with(
    shadows: Shadows, model: Any, losses_for: Callable[[object], Sequence[OutputLoss | None]]
) -> None:
    """Stand in for the compiled loss, which would build itself and update its metrics."""
    tree = dialect.tree_of(model)

    def compiled(y: Any, y_pred: Any, sample_weight: Any = None, **extra: Any) -> Any:
        losses, flat = losses_for(y_pred), [tree.flatten(v) for v in (y, y_pred, sample_weight)]
        value = total(losses, *(part * len(losses) if len(part) == 1 else part for part in flat))
        terms = [tf.reduce_sum(term) for term in extra.get("regularization_losses") or []]
        return sum(terms, 0 if value is None else value) if terms else value

    name = "compiled_loss" if dialect.is_keras2(model) else "_compile_loss"
    vars(compiled).update(metrics=[], original=getattr(model, name, None))
    shadows.set(model, **{name: compiled})


def compute_loss(
    model: Any, losses: Sequence[OutputLoss | None], own: bool, training: bool, **data: Any
) -> Any:
    """Call Keras's `compute_loss`, or the model's `own`, with `losses` as the compiled loss."""
    with Shadows() as shadows:
        compile_with(shadows, model, lambda _: losses)
        if not own:
            return dialect.keras_of(model).Model.compute_loss(model, **data)
        takes_mode = "training" in inspect.signature(model.compute_loss).parameters
        mode = {"training": training} if takes_mode else {}
        return as_in_fit(model, model.compute_loss)(*data.values(), **mode)


def _labels_like(model: Any, outputs: object, settings: Settings) -> object:
    """Keras chooses among its cross-entropies by the labels' shape."""
    tree, rows = dialect.tree_of(model), settings.labels
    flat = tree.flatten(outputs)
    if isinstance(rows, dict):
        rows = [rows[name] for name in ports.output_names(model, outputs) if name in rows]
    return tree.pack_sequence_as(outputs, rows if len(rows) == len(flat) else flat)


def _pair_keras3(
    model: Any, outputs: Any, wanted: Any, weights: Any, labels: object
) -> list[tuple[Any, Any]]:
    from keras import tree
    from keras.src.trainers.compile_utils import CompileLoss

    names = getattr(model, "output_names", None)
    private = CompileLoss(wanted, weights, output_names=names)
    private.build(labels, outputs)
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    places = {(name,): position for position, name in enumerate(names or [])}
    places |= {path: position for position, path in enumerate(paths)}
    if len(paths) == 1:
        places[(0,)] = 0
    pairs: list[tuple[Any, Any]] = [(None, None)] * len(paths)
    for path, loss, weight, _ in private._flat_losses:
        if path not in places or pairs[places[path]][0] is not None:
            raise ValueError("a loss spans several outputs, or an output has several losses.")
        pairs[places[path]] = (loss, weight)
    return pairs


def _pair_keras2(model: Any, outputs: Any, wanted: Any, weights: Any) -> list[tuple[Any, Any]]:
    from tf_keras.src.engine.compile_utils import LossesContainer

    # Its metrics would make variables, which a train_step that is being traced may not.
    private = LossesContainer(copy.copy(wanted), weights, model.output_names, total_loss_mean=True)
    private._create_metrics = lambda: None
    private.build(outputs)
    return list(zip(private._losses, private._loss_weights, strict=True))


def _adjusted(original: Any, from_logits: bool | None, dtype: tf.DType) -> Any:
    loss = object.__new__(type(original))  # copy.copy would save the loss and load it again
    vars(loss).update(vars(original))
    loss._dtype = dtype.name  # a float64 model keeps its precision through the loss
    assert dialect.is_keras2(loss) or loss.dtype == dtype.name
    function = getattr(loss, "fn", None)
    if function is not None and "from_logits" in inspect.signature(function).parameters:
        default = inspect.signature(function).parameters["from_logits"].default is True
        saved = loss._fn_kwargs.get("from_logits", default)
        value = saved if from_logits is None else from_logits
        loss._fn_kwargs = {**loss._fn_kwargs, "from_logits": value}
    return loss


def _known(model: Any, loss: Any) -> Any:
    if not isinstance(loss, str) or (loss in CROSSENTROPY and not dialect.is_keras2(model)):
        return loss
    return named_loss(loss, dialect.keras_of(model), origin_of(model).code)


def _check_saved(origin: Origin, losses: Sequence[OutputLoss | None], outputs: list[Any]) -> None:
    """Refuse a loss that its file left open. An unsaved axis matters only if another could be."""
    origin.check(Use.LOSS)
    for loss, output in zip(losses, outputs, strict=True):
        if loss and len(output.shape) > 2:
            if loss.name == "cosine_similarity":
                origin.check(Use.COSINE_AXIS)
            # Labels for any other axis would have another shape, unless these two sizes agree.
            square = output.shape[-1] == output.shape[-2]
            if loss.kind == "sparse" and square and output.op.type != "Softmax":
                origin.check(Use.CLASS_AXIS)
