"""Reading a weight's factors from TensorFlow's own expression for its gradient, on one row.

Where a weight meets data, that expression has a product of the operation's input a with the
gradient g at its output. The product is left undone, and carried through the reshapes, sums and
products that lead back to the weight. Anything else is computed as TensorFlow wrote it.
"""

import math
import string
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.factors.convolution import FILTER_GRADIENTS, Convolution
from gradscope.engine.factors.terms import Dense, Gradient, Outer, Scattered, Term, Windowed
from gradscope.engine.graphs import constant
from gradscope.engine.rows.batching import subscripts
from gradscope.models.dialect import is_float

_POSITION, _PART = "Z", "Y"  # labels: of a term's axis T, and of the second part of a divided axis
_MATRIX_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")


class Factoring:
    """`at_uses` holds g for each operation in which a weight meets data."""

    def __init__(self, at_uses: Sequence[tf.Tensor], dtype: tf.DType) -> None:
        self._dtype = dtype
        self._between = graphs.downstream(at_uses) - {g.op for g in at_uses}
        self._found: dict[int, list[Term] | None] = {}
        self._formed: dict[int, str] = {}

    def gradient(self, tensor: tf.Tensor, shape: graphs.Shape) -> tuple[Gradient, str | None]:
        """The gradient, and what made us form it where factors would have been cheaper."""
        terms = self._terms(tensor) or [self._dense(tensor, shape)]
        return Gradient(tuple(terms), shape), self._formed.get(id(tensor))

    def _terms(self, tensor: tf.Tensor) -> list[Term] | None:
        """None where the tensor has nothing but its own value."""
        op = tensor.op
        if op not in self._between or not tensor.dtype.is_floating:
            return None
        if id(tensor) not in self._found:
            einsum = _as_einsum(op, self._between)
            inputs = einsum.operands if einsum else list(op.inputs)
            inputs = [inputs[tensor.value_index]] if op.type == "IdentityN" else inputs
            given = [self._terms(x) for x in inputs]
            known = all(x.shape.is_fully_defined() for x in [*inputs, tensor] if is_float(x))
            terms = (
                None if not known else self._einsum(einsum) if einsum else self._match(op, given)
            )
            self._found[id(tensor)] = terms
            causes = [self._formed[id(x)] for x in inputs if id(x) in self._formed]
            if terms is None and any(_is_tiny(term) for part in given for term in part or ()):
                causes.append(f"its gradient passes through the operation {op.type}")
            if op.type in graphs.CALLS and not _convolves(op):
                causes.append("it is used inside a tf.function of its own")
            if causes:
                self._formed[id(tensor)] = causes[0]
        return self._found[id(tensor)]

    def _match(self, op: tf.Operation, given: list[list[Term] | None]) -> list[Term] | None:
        if op.type in graphs.RESHAPING_OPS or op.type in ("Cast", "IdentityN"):
            return given[0]
        if op.type in ("AddN", "AddV2") and any(given):
            if any(x.shape != op.outputs[0].shape for x in op.inputs):
                return None
            pairs = zip(given, op.inputs, strict=True)
            return [term for terms, x in pairs for term in terms or [self._dense(x, x.shape)]]
        if op.type in FILTER_GRADIENTS and (convolution := Convolution.of(op)):
            x, g = (self._cast(op.inputs[n])[None] for n in (0, 2))
            return [Windowed(x, g, convolution)] if convolution.is_plain else None
        if op.type == "UnsortedSegmentSum" and op.inputs[1].shape.is_fully_defined():
            return [self._scattered(op.inputs[1], op.inputs[0], op.outputs[0].shape)]
        if op.type in ("Pad", "StridedSliceGrad"):
            return self._slice(op)
        if op.type == "ConcatV2" and (axis := constant(op.inputs[-1])) is not None:
            starts = np.cumsum([0, *(x.shape[int(axis)] for x in op.inputs[:-2])])
            parts = [
                _padded(terms, x.shape, np.eye(2, dtype=int)[axis % 2] * start, op.outputs[0].shape)
                for terms, x, start in zip(given, op.inputs, starts, strict=False)
            ]
            return [term for part in parts for term in part or ()] if all(parts) else None
        return None

    def _slice(self, op: tf.Operation) -> list[Term] | None:
        """The gradient of a block of the weight: some columns, or a table's first positions."""
        g, shape = op.inputs[0 if op.type == "Pad" else 4], op.outputs[0].shape
        if (starts := constant(op.inputs[1])) is None or shape.rank < 2:
            return None
        if op.type == "Pad":
            starts = starts[:, 0]
        else:
            masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
            if any(map(op.get_attr, masks)) or not np.all(constant(op.inputs[3]) == 1):
                return None
            begins = [0 if op.get_attr("begin_mask") >> n & 1 else s for n, s in enumerate(starts)]
            pairs = zip([*begins, *[0] * shape.rank], shape, strict=False)
            starts = np.array([slice(begin, None).indices(size)[0] for begin, size in pairs])
        if terms := self._terms(g):
            return _padded(terms, g.shape, starts, shape)
        if g.shape[1:] != shape[1:] or g.shape == shape:
            return None
        return [self._scattered(tf.range(starts[0], starts[0] + g.shape[0]), g, shape)]

    def _scattered(self, ids: tf.Tensor, values: tf.Tensor, shape: tf.TensorShape) -> Scattered:
        ids = tf.reshape(tf.cast(ids, tf.int32), (1, -1))
        values = tf.reshape(self._cast(values), (1, ids.shape[1], -1))
        # A GPU ignores an id out of range, where a CPU has raised an error by now.
        inside = tf.clip_by_value(ids, 0, shape[0] - 1)
        return Scattered(inside, tf.where(tf.expand_dims(inside == ids, 2), values, 0), shape[0])

    def _einsum(self, einsum: "_Einsum") -> list[Term] | None:
        """A product, transpose or sum: of a and g, or of terms and one more tensor."""
        operands = list(map(_Axes.of, einsum.operands, einsum.labels))
        target = "".join(n for n in einsum.target if any(n in x.labels for x in operands))
        lazy = [x for x in operands if self._terms(x.tensor)]
        others = [replace(x, tensor=self._cast(x.tensor)) for x in operands if x not in lazy]
        if not lazy and einsum.kind != "Mul" and len(others) == 2:
            return [outer] if (outer := _outer(others[0], others[1], target)) else None
        if len(lazy) != 1:
            return None
        terms = [_carried(t, lazy[0], others, target) for t in self._terms(lazy[0].tensor) or ()]
        return [term for term in terms if term] if all(terms) else None

    def _dense(self, tensor: tf.Tensor, shape: Sequence[int]) -> Dense:
        return Dense(tf.reshape(self._cast(tensor), (1, *shape)))

    def _cast(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, self._dtype)


@dataclass(frozen=True, eq=False)
class _Axes:
    """A tensor with a label for each axis. Axes of size 1 are left out, so they broadcast."""

    tensor: tf.Tensor
    sizes: dict[str, int]

    @classmethod
    def of(cls, tensor: tf.Tensor, labels: str) -> "_Axes":
        pairs = zip(labels, tensor.shape, strict=True)
        return cls(tensor, {label: size for label, size in pairs if size != 1})

    @property
    def labels(self) -> str:
        return "".join(self.sizes)

    def divided(self, label: str, first: int) -> "_Axes":
        """With one axis as two, of which the first has this size."""
        sizes: dict[str, int] = {}
        for own, size in self.sizes.items():
            sizes |= {own: first, _PART: size // first} if own == label else {own: size}
        return replace(self, sizes=sizes)

    def squeezed(self) -> tf.Tensor:
        return tf.reshape(self.tensor, list(self.sizes.values()))

    def matrix(self, rows: str, columns: str) -> tf.Tensor:
        """(1, rows, columns), summed over any other axis."""
        order = rows + columns + "".join(n for n in self.labels if n not in rows + columns)
        sizes = [math.prod(self.sizes[label] for label in part) for part in (rows, columns)]
        moved = self.tensor
        if order != self.labels:
            moved = tf.transpose(self.squeezed(), [self.labels.index(label) for label in order])
        if len(order) > len(rows + columns):
            moved = tf.reduce_sum(tf.reshape(moved, (*sizes, -1)), axis=2)
        return tf.reshape(moved, (1, *sizes))

    def times(self, others: Sequence["_Axes"], kept: str) -> "_Axes":
        """The product with none or one other, summed over the axes that are not `kept`."""
        if not others:
            return self
        other = others[0]
        sizes = {n: size for n, size in (self.sizes | other.sizes).items() if n in kept}
        if not other.sizes:
            return replace(self, tensor=self.tensor * tf.reshape(other.tensor, ()))
        equation = f"{self.labels},{other.labels}->{''.join(sizes)}"
        return _Axes(tf.einsum(equation, self.squeezed(), other.squeezed()), sizes)


def _split(first: str, second: str, target: str) -> tuple[str, str] | None:
    """The target's labels as those of one operand followed by those of the other, if they are."""
    own = ["".join(label for label in target if label in labels) for labels in (first, second)]
    return (own[0], own[1]) if target in (own[0] + own[1], own[1] + own[0]) else None


def _outer(a: _Axes, b: _Axes, target: str) -> Outer | None:
    if (split := _split(a.labels, b.labels, target)) is None:
        return None
    positions = "".join(label for label in a.labels if label in b.labels)
    left, right = a.matrix(positions, split[0]), b.matrix(positions, split[1])
    return Outer(left, right) if target == "".join(split) else Outer(right, left)


def _carried(term: Term, whole: _Axes, others: list[_Axes], target: str) -> Term | None:
    """The term of an einsum's result, from a term of its operand `whole`."""
    if isinstance(term, Dense):
        value = replace(whole, tensor=term.value).times(others, target)
        return Dense(value.matrix("", target))
    if isinstance(term, Scattered):
        return _carried_table(term, whole, others, target)
    term = term.outer() if isinstance(term, Windowed) else term
    positions, inputs, _ = term.sizes
    before = 1
    for label, size in whole.sizes.items():
        if before < inputs < before * size and not (inputs % before or before * size % inputs):
            # A reshape has joined an axis of the left factor to one of the right.
            whole, *others = (x.divided(label, inputs // before) for x in (whole, *others))
            target = target.replace(label, label + _PART)
        before *= size
    items = list(whole.sizes.items())
    cuts = [n for n in range(len(items) + 1) if math.prod(dict(items[:n]).values()) == inputs]
    if not cuts:
        return None
    first = {_POSITION: positions} if positions > 1 else {}
    left = _Axes(term.left, first | dict(items[: cuts[0]]))
    right = _Axes(term.right, first | dict(items[cuts[0] :]))
    extra = others[0].sizes if others else {}

    def grown(side: _Axes, rest: _Axes) -> dict[str, int]:
        return {n: s for n, s in (side.sizes | extra).items() if n in target or n in rest.sizes}

    # The other operand joins one side: whichever ends smaller, of those that leave two factors.
    choices = [(left, right), (right, left)]
    choices = [pair for pair in choices if _split("".join(grown(*pair)), pair[1].labels, target)]
    if not choices:
        return None
    side, rest = min(choices, key=lambda pair: math.prod(grown(*pair).values()))
    return _outer(side.times(others, target + rest.labels), rest, target)


def _carried_table(term: Scattered, whole: _Axes, others: list[_Axes], target: str) -> Term | None:
    (word, size), *rest = list(whole.sizes.items()) or [("", 0)]
    if size != term.size:
        return None
    first = {_POSITION: term.ids.shape[1]} if term.ids.shape[1] > 1 else {}
    values = _Axes(term.values, first | dict(rest))
    if others and word in others[0].sizes:
        remaining = {label: size for label, size in others[0].sizes.items() if label != word}
        table = others[0].matrix(word, "".join(remaining))[0]
        others = [_Axes(tf.gather(table, term.ids), first | remaining)]
        if word not in target:
            return _outer(others[0], values, target)
    if target[:1] != word:
        return None
    product = values.times(others, _POSITION + target)
    return replace(term, values=product.matrix("".join(first), target[1:]))


@dataclass(frozen=True)
class _Einsum:
    kind: str
    operands: list[tf.Tensor]
    labels: list[str]
    target: str


def _as_einsum(op: tf.Operation, open_to: Container[tf.Operation]) -> _Einsum | None:
    ranks, operands = [x.shape.rank for x in op.inputs], list(op.inputs)
    if op.type not in (*_MATRIX_PRODUCTS, "Mul", "Sum", "Transpose") or None in ranks:
        return None
    axes = string.ascii_lowercase[: max(ranks)][::-1]

    def last(count: int) -> str:
        return axes[len(axes) - count :]

    if op.type == "Einsum":
        *labels, target = subscripts(op)
        plain = all(len({*own, _POSITION, _PART}) == len(own) + 2 for own in [*labels, target])
        return _Einsum(op.type, operands, labels, target) if plain else None
    if op.type in _MATRIX_PRODUCTS:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        a, b = "KI" if op.get_attr(flags[0]) else "IK", "OK" if op.get_attr(flags[1]) else "KO"
        labels = [last(ranks[0] - 2) + a, last(ranks[1] - 2) + b]
        return _Einsum(op.type, operands, labels, last(max(ranks) - 2) + "IO")
    if op.type == "Mul":
        return _Einsum(op.type, operands, [last(rank) for rank in ranks], axes)
    if (given := constant(op.inputs[1])) is None:
        return None
    found = _Einsum(op.type, operands[:1], [last(ranks[0])], last(ranks[0]))
    inner = operands[0].op
    if op.type == "Sum" and inner.type in _MATRIX_PRODUCTS and inner in open_to:
        # A product that is summed over a batch axis has two factors only as a whole.
        found = _as_einsum(inner, open_to) or found
    chosen = "".join(found.target[axis] for axis in given.ravel())
    if op.type == "Sum":
        chosen = "".join(label for label in found.target if label not in chosen)
    return replace(found, target=chosen)


def _padded(
    terms: list[Term] | None, block: tf.TensorShape, starts: np.ndarray, shape: tf.TensorShape
) -> list[Term] | None:
    """The terms of a block of a matrix, as terms of the matrix."""
    found: list[Term] = []
    for term in terms or ():
        if not (isinstance(term, Outer) and block == term.sizes[1:] and _is_tiny(term)):
            return None
        axes = zip((term.left, term.right), starts.tolist(), shape, strict=True)
        parts = (tf.pad(x, [(0, 0), (0, 0), (at, size - at - x.shape[2])]) for x, at, size in axes)
        found.append(Outer(*parts))
    return found or None


def _is_tiny(term: Term) -> bool:
    """Whether forming the term would cost several times what its factors do."""
    if not isinstance(term, Outer | Windowed):
        return isinstance(term, Scattered) and 4 * term.ids.shape[1] < term.size
    positions, inputs, outputs = term.sizes
    return 4 * positions * (inputs + outputs) < inputs * outputs


def _convolves(op: tf.Operation) -> bool:
    """Keras puts a grouped convolution in a tf.function, where it meets its rule all the same."""
    return any(inner.type in FILTER_GRADIENTS for inner in graphs.called(op).get_operations())
