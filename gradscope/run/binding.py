"""An engine for an opened model and its data."""

import warnings
from contextlib import suppress
from dataclasses import replace

import keras
import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Of, is_class_name
from gradscope.data import Input, Output, Signature, Source, synthetic
from gradscope.data.preprocessed import Preprocessor
from gradscope.engine.engine import Engine
from gradscope.engine.trace.objectives import NoLoss
from gradscope.models import losses, ports
from gradscope.models.failures import ModelFailed, explained
from gradscope.models.loading import Opened
from gradscope.models.network import Example, Settings


def engine_for(opened: Opened, source: Source | None, settings: Settings) -> Engine:
    """Finish loading the model on the source's first rows, and study it on their shapes."""
    declared = ports.declared_inputs(opened.model)
    if (
        source
        and (preprocessor := preprocessor_of(opened.model, settings))
        and not source.preprocess(preprocessor)
    ):
        opened.notes.append("The data is not text, so the model's preprocessor is not applied.")
    example = None if source is None else source.example(declared)
    packed = (
        example if not (declared and example) else ports.pack_inputs(opened.model, None, example)
    )
    opened.finish(packed)
    now = ports.declared_inputs(opened.model)
    if source is None or example is None:
        example = _stand_in(now or ports.built_inputs(opened.model))
    elif now != declared:
        example = source.example(now)
    model, settings = opened.model, replace(settings, loss_problem=opened.loss_problem)
    words = settings.of.name, str(settings.against or 0)
    if source and settings.of.kind == "class" and any(map(is_class_name, words)):
        outputs = ports.declared_outputs(model)
        head = outputs.index(settings.head) if settings.head in outputs else 0
        settings = replace(settings, names=settings.names or source.class_names(now, outputs, head))
    loss = losses.saved_loss(model) if settings.loss is None else settings.loss
    has_step = losses.overrides(model, "train_step")
    only_step = has_step and not (
        loss or opened.loss_problem or losses.overrides(model, "compute_loss")
    )
    if source and (settings.of == "step" or only_step or losses.depends_on_labels(loss)):
        with suppress(GradscopeError):  # it is raised again if the labels are needed
            settings = replace(settings, labels=source.labels(now))
    if settings.of == "step":
        if not has_step:
            raise GradscopeError.of(
                "the model has no train_step of its own.\nLeave out {--of step}."
            )
        return _for_step(opened, example, settings)
    try:
        return Engine(model, example, settings)
    except (NoLoss, ModelFailed) as error:
        if only_step and settings.of == "loss":
            return _for_step(opened, example, settings)
        if has_step and isinstance(error, ModelFailed):
            advice = Message("\nFor the loss in its own train_step, use {--of step}.")
            error.args = (error.message + advice,)
        if isinstance(error, NoLoss):
            error.args = (error.message + "\n" + _advice(error.output, _labels(source, error)),)
        raise


def preprocessor_of(model: keras.Model, settings: Settings | None = None) -> Preprocessor | None:
    """What keras-hub's `fit` passes raw text through, before the model's own inputs."""
    preprocessor, declared = getattr(model, "preprocessor", None), ports.declared_inputs(model)
    if not (callable(preprocessor) and declared) or any(p.dtype == "string" for p in declared):
        return None

    # Or a language model's next token would be the one after the end of the text.
    is_prompt = (
        settings and not settings.of.is_loss and getattr(preprocessor, "add_end_token", False)
    )

    def run(texts: list[str]) -> tuple[object, ...]:
        with explained("the model's preprocessor failed"):
            x, y, followed = keras.utils.unpack_x_y_sample_weight(preprocessor(texts))
        if is_prompt and followed is not None and "padding_mask" in x:
            x = x | {"padding_mask": followed}
        return tuple(part for part in (x, y, followed) if part is not None)

    return run


def _for_step(opened: Opened, example: Example, settings: Settings) -> Engine:
    settings = replace(settings, of=Of("step"), training=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The structure of `inputs`")  # see the retry below
            return Engine(opened.model, example, settings)
    except ModelFailed as error:
        if settings.labels:  # an autoencoder's step takes none, whatever the file holds
            with suppress(ModelFailed):
                engine = Engine(opened.model, example, replace(settings, labels=[]))
                engine.objective.notes.append(
                    "The train_step takes no labels, so they are left out."
                )
                return engine
        lacking = isinstance(error.__cause__, AttributeError)
        if lacking and opened.files and losses.overrides(opened.model, "compile"):
            advice = Message(
                "\nA file does not keep what the model's own compile() sets. Name a function that "
                "returns it compiled: {--code FILE.py:Name}"
            )
            error.args = (error.seen + advice,)
        raise


def _stand_in(inputs: tuple[Input, ...] | None) -> tuple[np.ndarray, ...]:
    if inputs is None:
        raise GradscopeError(
            "this model does not declare the shape of its input.\nGive it some data to run on."
        )
    return synthetic(Signature(inputs, (), "unused"), 1).read(0, 1).x


def _labels(source: Source | None, error: NoLoss) -> np.ndarray | None:
    """Some labels, if there are any, to tell which loss would fit."""
    if source is None:
        return None
    try:
        output = replace(error.output, loss="other")
        labels = source.bind(Signature(error.inputs, (output,), "optional")).read(0, 256).y[0]
    except GradscopeError:
        return None
    return None if labels is None or labels.dtype.kind not in "biuf" else labels.astype(float)


def _advice(output: Output, labels: np.ndarray | None) -> str:
    width = output.shape[-1] if output.shape else 1
    whole = labels is not None and bool((labels == labels.round()).all())
    binary = labels is not None and bool(np.isin(labels, (0, 1)).all())
    per_class = labels is not None and labels.shape[1:] == output.shape and width != 1
    logits = Message(" {--from-logits}") if output.unbounded else ""
    evidence = "Its last layer" + ("" if labels is None else " and the labels")
    if output.activation == "sigmoid" or (width == 1 and binary):
        guess = "binary_crossentropy"
    elif width != 1 and (output.activation or (binary if per_class else whole)):
        guess = f"{'' if per_class else 'sparse_'}categorical_crossentropy"
    else:
        guess, logits = "mean_squared_error", ""
    return Message(
        "{} would fit: {--loss {}}{}\n"
        "Or use {--of class:predicted} or {--of output}, which need no loss.",
        evidence,
        guess,
        logits,
    )
