"""A pass that measures activations and the gradient at each layer, reducing them in the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.anatomy import RELUS, SQUASHES, Anatomy, maker
from gradscope.engine import graphs
from gradscope.engine.graphs import Traced
from gradscope.engine.program import Program
from gradscope.engine.rows.mapping import Mapped
from gradscope.engine.trace.backward import backward
from gradscope.models.dialect import is_float
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, forward
from gradscope.run.reducers import Extent, Sum, Totals, merged
from gradscope.store import Key

# Beyond these inputs, the slope is under 1% of its greatest.
_FLAT_FROM = {"Sigmoid": 6.0, "Tanh": 3.0}


@dataclass(frozen=True)
class Gate:
    """An activation function at one place in the model."""

    place: str
    trains: bool  # some weight before it is differentiated
    final: bool  # no layer with weights comes after it
    earlier: set[Key]  # the sites and gates before it


class Activations:
    """A site is ("site", layer, call number); a gate is (operation, place, number of units)."""

    def __init__(self, program: Program, like: Feed) -> None:
        self._objective, self._weights = program.objective, program.request.weights
        self.sites: dict[Key, set[Key]] = {}  # each with the sites before it
        self.gates: dict[Key, Gate] = {}
        self.ends: list[int] = []  # positions of the sites that no other follows
        with explained("the gradient cannot be computed"):
            row = Traced(self._trace, like, rows=1)
            self._objective.structure.protect(row)
        structure = self._objective.structure
        self._mapped = Mapped(row, structure, lambda results: results) if row.outputs else None

    def __call__(self, feed: Feed) -> tuple[np.ndarray, Totals]:
        """The gradient's norm at each site, (rows, sites), and the totals of gates and outputs."""
        with explained("the model failed on this data"), self._objective.structure.guarded():
            results = graphs.map_tensors(np.asarray, self._mapped(feed)) if self._mapped else {}
        norms = results.pop(("norms",), np.zeros((len(feed), 0)))
        totals: Totals = {}
        for (kind, _, *key), value in results.items():
            tally = (
                Sum(value.sum(0))
                if kind == "counts"
                else Extent(value[:, 0].min(0), value[:, 1].max(0))
            )
            totals = merged(totals, {tuple(key): tally})
        return norms, totals

    def _trace(self, feed: Feed) -> dict[Key, tf.Tensor]:
        objective, structure = self._objective, self._objective.structure
        with forward(objective.network, feed, structure.hooks) as run:
            anatomy = Anatomy(run)
            value = tf.add_n(list(objective.values(run).values()))
        weights = objective.network.names.weights
        training = graphs.downstream(graphs.handle_of(weights[n].variable) for n in self._weights)
        live = graphs.upstream([value]) | graphs.upstream(filter(is_float, run.outputs))
        ops = [op for op in anatomy.positions if op in live and _is_gate(anatomy, op)]
        gates = {op: (op.type, anatomy.place(op), str(_units(anatomy, op).shape[-1])) for op in ops}
        layers = self._sites(run)
        before = anatomy.ancestors(layers | {op: op.outputs[0] for op in ops})
        inner = set().union(*(before[site] for site in layers))

        results: dict[Key, tf.Tensor] = {}
        for op, key in gates.items():
            earlier = {gates.get(other, other) for other in before[op]}
            self.gates.setdefault(key, Gate(key[1], op in training, op not in inner, earlier))
            if op.type in RELUS:
                results["extent", op.name, *key] = _extent(_units(anatomy, op), axis=0)
            elif (flat := self._flat(run, op, op not in inner)) is not None:
                counts = [flat, tf.math.is_finite(op.inputs[0])]
                results["counts", op.name, *key] = tf.stack([*map(tf.math.count_nonzero, counts)])
        for name, output in zip(structure.output_names, run.outputs, strict=True):
            if is_float(output):
                results["extent", "", "output", name] = _extent(output, axis=None)

        wanted = {site: tensor for site, tensor in layers.items() if tensor.op in training}
        gradients = backward(run, value, list(wanted.values()))
        found = {site: g for site, g in zip(wanted, gradients, strict=True) if g is not None}
        self.sites = {site: before[site] & found.keys() for site in found}
        followed = set().union(*self.sites.values())
        self.ends = [number for number, site in enumerate(found) if site not in followed]
        if found:
            results["norms",] = tf.stack([_norm(gradient) for gradient in found.values()])
        return {key: value[None] for key, value in results.items()}

    def _sites(self, run: Forward) -> dict[Any, Any]:
        """The result of each layer with weights, before its own activation."""
        owners = {weight.layer for weight in run.network.names.weights.values()}
        sites, from_data = {}, graphs.downstream(run.feed.x)
        for name, calls in run.calls.items():
            for number, call in enumerate(calls if name in owners else []):
                tensor = call.outputs[0] if call.pre_activation is None else call.pre_activation
                if is_float(tensor) and tensor.shape.rank and tensor.op in from_data:
                    sites["site", name, str(number)] = tensor
        return sites

    def _flat(self, run: Forward, op: tf.Operation, final: bool) -> Any:
        """Which values are saturated. At an output, only those at the wrong end are a fault."""
        flat = tf.abs(op.inputs[0]) > _FLAT_FROM[op.type]
        if not final:
            return flat
        specs = self._objective.signature().outputs
        for spec, output, labels in zip(specs, run.outputs, run.feed.y, strict=True):
            if labels is not None and spec.loss == "elementwise" and maker(output) is op:
                wrong = tf.abs(tf.cast(output, labels.dtype) - labels) > 0.5
                return flat & tf.reshape(wrong, tf.shape(flat))
        return None


def _is_gate(anatomy: Anatomy, op: tf.Operation) -> bool:
    """Whether this is an activation, rather than a part of one such as PReLU, swish or GELU."""
    if op.type not in RELUS + SQUASHES or (op.inputs[0].shape.rank or 0) < 2:
        return False
    if op.type in RELUS:
        x = op.inputs[0]
        return not any(other.type == "Neg" for other in (x.op, *x.consumers()))
    return not any(
        user.type in ("Mul", "AddV2") and anatomy.layer(user) == anatomy.layer(op)
        for user in op.outputs[0].consumers()
    )


def _units(anatomy: Anatomy, op: tf.Operation) -> Any:
    """A gate's input as (everything else, units)."""
    x = op.inputs[0]
    layers = anatomy.run.network.names.layers.values()
    if x.shape.rank > 2 and any(getattr(n, "data_format", "") == "channels_first" for n in layers):
        x = tf.transpose(x, [0, *range(2, x.shape.rank), 1])
    return tf.reshape(x, (-1, x.shape[-1] or 1))


def _extent(values: Any, axis: int | None) -> Any:
    values = tf.cast(values, tf.float32)
    unknown = tf.math.is_nan(values)
    low = tf.reduce_min(tf.where(unknown, np.inf, values), axis)
    return tf.stack([low, tf.reduce_max(tf.where(unknown, -np.inf, values), axis)])


def _norm(gradient: tf.Tensor) -> Any:
    """In float64, where squares do not underflow."""
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(tf.convert_to_tensor(gradient), tf.float64))))


def relative_logs(norms: np.ndarray, ends: Sequence[int]) -> Sum:
    """For each column, the sum and count of log10(norm / that at the model's end) over rows.

    Dividing within a row cancels how well the row is fitted, and logs keep outliers in check.
    """
    reference = norms[:, ends].max(axis=1, keepdims=True, initial=0)
    with np.errstate(all="ignore"):
        logs = np.log10(norms / reference)
    usable = np.isfinite(logs)
    return Sum(np.stack([np.where(usable, logs, 0).sum(axis=0), usable.sum(axis=0)]))
