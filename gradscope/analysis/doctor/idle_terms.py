"""`idle-term`: a part of the loss that depends on the weights, and gives them no gradient."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.evidence import Evidence
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.missing import ADVICE
from gradscope.engine import graphs
from gradscope.engine.graphs import Traced
from gradscope.engine.trace import reasons
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, forward

ROWS, LARGE, SMALL = 32, 0.25, 0.01  # shares of the loss
_ADDING = {"AddV2", "AddN", "Sub", "Pack"}
_SCALING = {"Mul", "RealDiv", "DivNoNan", "Neg", "Mean", "Sum", "Cast", "StridedSlice"}


def check(evidence: Evidence) -> Iterator[Finding]:
    plan, objective = evidence.program.plan, evidence.engine.objective
    if not (evidence.of_loss and evidence.weights and _idle(plan.run, plan.row.outputs.loss)):
        return

    def trace(feed: Feed) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        hooks = replace(objective.structure.hooks, tokenise=None)
        with forward(objective.network, feed, hooks) as run:
            loss = objective.as_one_batch(run)
        shares: dict[str, tf.Tensor] = {}
        for term, cut in _idle(run, loss):
            # The loss is linear in the term, so its slope times its value is its part.
            part = tf.cast(tf.reduce_sum(tf.gradients(loss, term)[0] * term), loss.dtype)
            cause = reasons.described_cut(run, cut)
            shares[cause] = shares.get(cause, 0) + part
        return loss, shares

    feed = evidence.engine.feed(evidence.setup.first(ROWS))
    with explained("the model failed with the rows as one batch"), objective.structure.guarded():
        traced = Traced(trace, feed, rows=len(feed))
        objective.structure.protect(traced)
        loss, parts = graphs.map_tensors(np.asarray, traced.unoptimised(feed))
    for cause, part in parts.items():
        if (share := abs(part) / (abs(part) + abs(loss - part) or 1)) > SMALL:
            yield Finding(
                "idle-term",
                "warning" if share > LARGE else "note",
                ["the loss"],
                f"A term that makes {part:.3g} of the loss of {loss:.3g} has no gradient: it is "
                f"cut by {cause}. Training follows only the rest.",
                ADVICE["step"] + " If it is only to be watched, make it a metric.",
            )


def _idle(run: Forward, loss: tf.Tensor) -> list[tuple[tf.Tensor, tf.Operation]]:
    """Follow the loss back through its sums. Each idle term comes with what cuts it."""
    known = {id(weight.variable.handle) for weight in run.network.names.weights.values()}
    handles = [inner for outer, inner in run.graph.captures if id(outer) in known]
    weights = [op.outputs[0] for handle in handles for op in handle.consumers() if op.outputs]
    depends, blocked = graphs.downstream(weights), graphs.upstream([loss])
    blocked, sources = set(filter(graphs.blocks_gradient, blocked)), {w.op for w in weights}

    def is_live(tensor: tf.Tensor) -> bool:
        return bool(sources & graphs.upstream([tensor], without=blocked))

    found, waiting = [], [loss] if is_live(loss) else []
    seen = {id(output) for output in run.outputs}
    for tensor in waiting:
        op = tensor.op
        terms = [x for x in op.inputs if is_float(x) and x.op in depends]
        if op.type in _ADDING or (op.type in _SCALING | graphs.RESHAPING_OPS and len(terms) == 1):
            for term in (term for term in terms if id(term) not in seen):
                seen.add(id(term))
                if is_live(term):
                    waiting.append(term)
                elif (cut := reasons.cutting(weights, term)) and cut.type != "StopGradient":
                    found.append((term, cut))  # a stop_gradient is meant, as in logsumexp
    return found
