"""An engine for an opened model and its data."""

from dataclasses import replace

import numpy as np

from gradscope.data import Input, Output, Signature, Source, synthetic
from gradscope.engine.engine import Engine
from gradscope.engine.objectives import NoLoss
from gradscope.errors import GradscopeError
from gradscope.models import ports
from gradscope.models.loading import Opened
from gradscope.models.network import Settings


def engine_for(opened: Opened, source: Source | None, settings: Settings) -> Engine:
    """Finish loading the model on the source's first rows, and study it on their shapes."""
    declared = ports.declared_inputs(opened.model)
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
    try:
        return Engine(opened.model, example, replace(settings, loss_problem=opened.loss_problem))
    except NoLoss as error:
        error.args = (f"{error}\n{_advice(error.output, _labels(source, error))}",)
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
    logits = "" if output.activation else " --from-logits"
    evidence = "Its last layer" + ("" if labels is None else " and the labels")
    if output.activation == "sigmoid" or (width == 1 and binary):
        guess = f"binary_crossentropy{logits}"
    elif width != 1 and (output.activation or (binary if per_class else whole)):
        guess = f"{'' if per_class else 'sparse_'}categorical_crossentropy{logits}"
    else:
        guess = "mean_squared_error"
    return (
        f"{evidence} would fit: --loss {guess}\n"
        "Or use --of class:predicted or --of output, which need no loss."
    )
