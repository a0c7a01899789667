"""What a caller wants from the backward pass, and the results that give it for the weights."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from gradscope.engine.factors import Dense, Factors
from gradscope.engine.graphs import Tensors
from gradscope.engine.projection import project
from gradscope.errors import check_choice

Form = Literal["sum", "spread", "full", "compact", "norms"]


@dataclass(frozen=True)
class Request:
    """Results come back under the keys named here, with ("examples", "loss") always."""

    weights: tuple[str, ...] = ()
    # sum: ("sum", weight), over the batch. spread: ("spread", weight), the summed squared
    # distances from the batch's mean. full: ("per_example", weight). norms: ("norms", weight).
    # compact: ("compact", weight, part), or as full where nothing is smaller.
    forms: frozenset[Form] = frozenset()
    project: int | None = None  # ("projected",)
    layers: tuple[str, ...] = ()  # ("intermediate", layer)
    pre_activation: bool = False
    activations: bool = False  # ("activation", layer)
    inputs: bool = False  # ("input", input)
    # ("point", input): where each input gradient was taken, and ("classes",) for a class score.
    # Either can be fed back, changed, to `Program.__call__`.
    points: bool = False
    outputs: bool = False  # ("output", output)

    @property
    def sum_only(self) -> bool:
        return self.forms == {"sum"} and not self.project


def weight_results(
    request: Request, factors: dict[str, Factors], seed: int, defer: bool = False
) -> Tensors:
    results: Tensors = {}
    forms = request.forms
    projections = []
    for name, gradient in factors.items():
        parts = gradient.compact() if "compact" in forms else None
        full = "full" in forms or ("compact" in forms and not parts)
        needed = request.project or forms & {"sum", "spread"}
        later = gradient.deferred() if full and defer and not needed else None
        dense = gradient.dense() if needed or (full and not later) else None
        results.update({("deferred", name, part): value for part, value in (later or {}).items()})
        results.update({("compact", name, part): value for part, value in (parts or {}).items()})
        if full and not later:
            results["per_example", name] = dense
        if "norms" in forms:
            reuse = dense is not None and not gradient.compact()
            results["norms", name] = tf.sqrt((Dense(dense) if reuse else gradient).squared_norms())
        if "sum" in forms:
            results["sum", name] = tf.reduce_sum(dense, axis=0)
        if "spread" in forms:
            distances = tf.math.squared_difference(dense, tf.reduce_mean(dense, axis=0))
            results["spread", name] = tf.reduce_sum(distances, axis=0)
        if request.project:
            projections.append(project(dense, request.project, seed, name))
    if projections:
        results["projected",] = tf.add_n(projections)
    return results


def check_reduction(reduction: str) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "batch"))
