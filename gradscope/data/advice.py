"""Warnings about data and losses that are legal but probably a mistake."""

import numpy as np

from gradscope.base.messages import Message
from gradscope.base.spec import Input, Output
from gradscope.data.arrays import is_float, is_text
from gradscope.data.log import Excerpt


def pixel_warning(spec: Input, values: np.ndarray) -> str | None:
    """Warn when rows, as the model gets them, look like images with pixels in 0-255."""
    values = np.asarray(values)
    if spec.rescales or spec.vocabulary is not None or is_text(values.dtype) or not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and 32 < high <= 255):
        return None
    # Counts and measurements can lie in this range too, so a flat row must look the part.
    whole = bool((values == np.round(values)).all())
    picture = values.ndim >= 4 or (whole and values[0].size >= 64 and high >= 250)
    if not picture:
        return None
    seen = f"input '{spec.name}' looks like unscaled pixels ({low:g} to {high:g})"
    advice = Message("If it was trained on values in 0-1, add {--scale 1/255}.", code="pixels")
    return f"{seen}, and the model does not rescale it. " + advice


def logits_warning(output: Output) -> str | None:
    """Warn when the loss's `from_logits` contradicts the output's last activation."""
    seen = f"the loss has from_logits={bool(output.from_logits)}, but output '{output.name}'"
    if output.from_logits and output.activation:
        advice = Message("Use from_logits=False, or remove the activation.", code="logits")
        return f"{seen} ends in {output.activation}, so it holds probabilities. " + advice
    if output.from_logits is False and output.unbounded:
        advice = Message("If it holds logits, add {--from-logits}.", code="logits")
        return f"{seen} does not end in softmax or sigmoid. " + advice
    return None


def warn_non_finite(values: np.ndarray, excerpt: Excerpt) -> None:
    if is_float(values.dtype) and not (finite := np.isfinite(values)).all():
        seen = Message(
            "{} holds non-finite values (NaN or infinity), first seen in row {}. Unless the model "
            "or its loss skips them, those rows' gradients are not finite.",
            excerpt.label,
            excerpt.first(~finite),
            code="non-finite",
        )
        excerpt.log.warn(seen, topic=f"non-finite {excerpt.label}")


def too_long_for_ctc(labels: np.ndarray, output: Output) -> np.ndarray:
    """The rows whose label has no alignment: a repeated symbol needs a blank in between."""
    if not (output.ctc and labels.ndim == 2 and output.shape and output.shape[0]):
        return np.zeros(len(labels), bool)
    repeats = (labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] != 0)
    return np.asarray((labels != 0).sum(axis=1) + repeats.sum(axis=1) > output.shape[0])
