"""Any product, transpose or sum, read as an einsum: operands with a label for each axis."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from gradscope.engine.graphs import constant

POSITION, PART = "Z", "Y"  # labels: of a term's axis T, and of the second part of a divided axis
MATRIX_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")


@dataclass(frozen=True, eq=False)
class Axes:
    """A tensor with a label for each axis. Axes of size 1 are left out, so they broadcast."""

    tensor: tf.Tensor
    sizes: dict[str, int]

    @classmethod
    def of(cls, tensor: tf.Tensor, labels: str) -> "Axes":
        pairs = zip(labels, tensor.shape, strict=True)
        return cls(tensor, {label: size for label, size in pairs if size != 1})

    @property
    def labels(self) -> str:
        return "".join(self.sizes)

    def divided(self, label: str, first: int) -> "Axes":
        """With one axis as two, of which the first has this size."""
        sizes: dict[str, int] = {}
        for own, size in self.sizes.items():
            sizes |= {own: first, PART: size // first} if own == label else {own: size}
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

    def times(self, others: Sequence["Axes"], kept: str) -> "Axes":
        """The product with none or one other, summed over the axes that are not `kept`."""
        if not others:
            return self
        other = others[0]
        sizes = {n: size for n, size in (self.sizes | other.sizes).items() if n in kept}
        if not other.sizes:
            return replace(self, tensor=self.tensor * tf.reshape(other.tensor, ()))
        equation = f"{self.labels},{other.labels}->{''.join(sizes)}"
        return Axes(tf.einsum(equation, self.squeezed(), other.squeezed()), sizes)


@dataclass(frozen=True)
class Einsum:
    kind: str
    operands: list[tf.Tensor]
    labels: list[str]
    target: str

    @classmethod
    def product(cls, *operands: tf.Tensor) -> "Einsum":
        """Entry by entry, with broadcasting."""
        labels = [string.ascii_lowercase[: x.shape.rank][::-1] for x in operands]
        return cls("Mul", list(operands), labels, max(labels, key=len))


def as_einsum(op: tf.Operation, is_open: Callable[[tf.Operation], bool] = bool) -> Einsum | None:
    ranks, operands = [x.shape.rank for x in op.inputs], list(op.inputs)
    if op.type not in (*MATRIX_PRODUCTS, "Mul", "Sum", "Transpose") or None in ranks:
        return None
    axes = string.ascii_lowercase[: max(ranks)][::-1]

    def last(count: int) -> str:
        return axes[len(axes) - count :]

    if op.type == "Einsum":
        *labels, target = subscripts(op)
        plain = all(len({*own, POSITION, PART}) == len(own) + 2 for own in [*labels, target])
        return Einsum(op.type, operands, labels, target) if plain else None
    if op.type in MATRIX_PRODUCTS:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        a, b = "KI" if op.get_attr(flags[0]) else "IK", "OK" if op.get_attr(flags[1]) else "KO"
        labels = [last(ranks[0] - 2) + a, last(ranks[1] - 2) + b]
        return Einsum(op.type, operands, labels, last(max(ranks) - 2) + "IO")
    if op.type == "Mul":
        return Einsum.product(*operands)
    if (given := constant(op.inputs[1])) is None:
        return None
    found = Einsum(op.type, operands[:1], [last(ranks[0])], last(ranks[0]))
    inner = operands[0].op
    if op.type == "Sum" and inner.type in MATRIX_PRODUCTS and is_open(inner):
        # A product that is summed over a batch axis has two factors only as a whole.
        found = as_einsum(inner) or found
    chosen = "".join(found.target[axis] for axis in given.ravel())
    if op.type == "Sum":
        chosen = "".join(label for label in found.target if label not in chosen)
    return replace(found, target=chosen)


def subscripts(op: tf.Operation) -> list[str]:
    """The axes of an Einsum's inputs and of its output, with any ellipsis spelled out."""
    equation = op.get_attr("equation").decode()
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    parts = equation.replace("->", ",").split(",")
    ranks = [
        len(x.shape) - len(p.replace("...", "")) for p, x in zip(parts, op.inputs, strict=False)
    ]
    return [
        part.replace("...", spare[:rank][::-1])
        for part, rank in zip(parts, [*ranks, max(ranks)], strict=True)
    ]
