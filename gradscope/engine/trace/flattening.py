"""The graph of one row again, with factors for the weights in its loops, branches and functions."""

from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from gradscope.engine.factors.terms import Gradient
from gradscope.engine.graphs import Traced, map_tensors, rows_of, tensors_in
from gradscope.engine.request import Results
from gradscope.engine.rows.batching import NotVectorizable
from gradscope.engine.rows.mapping import agree, made_up
from gradscope.engine.rows.vectorize import flattened, is_nested
from gradscope.engine.trace.factoring import Factoring
from gradscope.engine.trace.structure import Structure
from gradscope.models.forward import Feed


@dataclass(frozen=True)
class Expressions:
    """TensorFlow's own, for the gradients at the weights and at the outputs of their uses."""

    at_weights: dict[str, tf.Tensor] = field(default_factory=dict)
    at_uses: list[tf.Tensor] = field(default_factory=list)


def flatten(
    row: Traced[Feed, Results], expressions: Expressions, structure: Structure, like: Feed
) -> tuple[Traced[Feed, Results], dict[str, str]] | None:
    """With the reasons why weights have no factors. None, where `row` itself has to serve."""
    if not row.outputs.gradients or structure.written or like.lengths or not is_nested(row.graph):
        return None
    rest, formed = replace(row.outputs, gradients={}), {}
    at_weights = {name: expressions.at_weights[name] for name in row.outputs.gradients}

    def flat(feed: Feed) -> Results:
        values = flattened(row.graph, tensors_in(feed), tensors_in([rest, at_weights]))
        at_uses = [values.get(id(g)) for g in expressions.at_uses]
        at_uses = list(filter(tf.is_symbolic_tensor, at_uses))
        factoring, gradients = Factoring(tensors_in(feed), at_uses, structure.network.dtype), {}
        for name, tensor in at_weights.items():
            value, shape = (
                tf.convert_to_tensor(values[id(tensor)]),
                row.outputs.gradients[name].shape,
            )
            gradients[name], cause = factoring.gradient(value, shape)
            formed.update({name: cause} if cause else {})
        results = map_tensors(lambda tensor: tf.convert_to_tensor(values[id(tensor)]), rest)
        return replace(results, gradients=gradients)

    try:
        found = Traced(flat, like, rows=1, ours=True)
    except NotVectorizable:
        return None
    return (found, formed) if structure.unseeded or _is_same(row, found, structure, like) else None


def _is_same(
    row: Traced[Feed, Results], flat: Traced[Feed, Results], structure: Structure, like: Feed
) -> bool:
    is_real = tf.executing_eagerly() and len(like)
    with tf.init_scope(), structure.guarded():
        feed = rows_of(like if is_real else made_up(like), 0, 1)
        try:
            want, got = row.unoptimised(feed), flat.unoptimised(feed)
            pairs = [_alike(got.gradients[name], g) for name, g in want.gradients.items()]
            pairs.append((replace(got, gradients={}), replace(want, gradients={})))
        except tf.errors.OpError:
            return False
    a, b = (tensors_in(side) for side in zip(*pairs, strict=True))
    return agree([np.asarray(tensor)[0] for tensor in a], b, halves=structure.precision == 2)


def _alike(a: Gradient, b: Gradient) -> tuple[object, object]:
    """A weight outside the nesting has the same factors in both, and may be too large to form."""
    layouts = [[(type(t), [x.shape for x in tensors_in(t)]) for t in g.terms] for g in (a, b)]
    return (a, b) if layouts[0] == layouts[1] else (a.dense(), b.dense())
