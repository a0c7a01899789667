"""The objectives that are a part of what the model gives: a sum, or a function of it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing, nearest
from gradscope.base.messages import Message
from gradscope.engine import graphs
from gradscope.engine.trace import tokens
from gradscope.engine.trace.masks import MASK_NAMES, Mask, Masks
from gradscope.engine.trace.objectives import Objective
from gradscope.engine.trace.positions import LAST, At, Sizes
from gradscope.engine.trace.structure import Structure
from gradscope.models.dialect import is_float
from gradscope.models.forward import Forward
from gradscope.models.patterns import choose_layers

_LARGEST_REGION = 2**22


class _NoLoss(Objective):
    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        of = self.network.settings.of
        self.ignores |= dict.fromkeys(
            ("loss", "from_logits"),
            Message("{--of {}} has no loss. For a loss, use {--of loss}", of),
        )


class OwnFunction(_NoLoss):
    is_by_row, chooses = False, True

    def __init__(self, structure: Structure, function: Callable[..., object]) -> None:
        super().__init__(structure)
        self._function = function
        self.description = f"the function {self.network.settings.of.name}"

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        found, rows = self._function(run.nested), run.feed.index.shape
        shape = getattr(found, "shape", None)
        if not (is_float(found) and shape in (rows, rows.concatenate(1))):
            seen = f"the shape {shape}" if is_float(found) else "no tensor of floats"
            raise GradscopeError(
                f"{self.description} must give a float for each row, but for {rows[0]} row(s) it "
                f"gives {seen}.\nKeep the first axis, as in: lambda out: out[:, 3] - out[:, 5]"
            )
        return {"": tf.reshape(tf.cast(found, self.network.dtype), [-1])}


class Part(_NoLoss):
    """A sum over the real positions, or over those of them that --at chooses."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        given = self.network.settings.at
        self.at = None if given is None else At(given)
        del self.ignores["at"]

    def _choose_head(self) -> None:
        name, names = self.network.settings.head, self.structure.output_names
        del self.ignores["head"]
        if name is None:
            return
        if name not in names:
            raise GradscopeError(
                f"the model has no output '{name}'.\nNearest names: {nearest(str(name), names)}."
            )
        self.head = names.index(name)
        self.description += f" of {name}"

    def _default_to_last(self, position: int) -> None:
        if self.at is None and tokens.is_causal(self.structure, position):
            self.at = At(LAST)
            self.notes.append(
                Message(
                    "This is a causal language model, so the objective is its next token: "
                    "{--at last}. For the sum over all positions, use {--at :}."
                )
            )

    def _place(self, tensor: tf.Tensor, sizes: Sizes, what: str, unit: str) -> None:
        """Check --at against these positions of the tensor, and say what is summed."""
        self.at = None if self.at and self.at.is_whole else self.at
        weights, run = None, self.structure.run
        count = None if None in sizes else math.prod(size or 0 for size in sizes)
        masked = bool(self._masks_for(run, Masks(run), tensor)) if sizes else False
        if self.at:
            self.at.check(sizes, what)
            self.chooses, weights = True, self.at.fixed(sizes)
            count = int(np.count_nonzero(self.at.fixed(tuple(n or 2**10 for n in sizes)) != 0))
            count = count if weights is not None or count == 1 else None
            if self.at.has_last and not masked and None not in sizes:
                self.notes.append("No position is masked, so the last one may be padding.")
            elif not self.at.has_last and len(sizes) > 1 and weights is not None:
                self.region = weights if weights.size <= _LARGEST_REGION else None
        if count != 1:
            self.summed = f"summed over {f'{count:,}' if count and not masked else 'its'} {unit}"

    def _name_place(self) -> None:
        self.description += f" at {self.at.text}" if self.at else ""

    def _masks_for(self, run: Forward, masks: Masks, tensor: tf.Tensor) -> list[Mask]:
        """Its own. To find the last position, an input that is named as a mask will do too."""
        if masks.of(tensor) or not (self.at and self.at.has_last):
            return masks.of(tensor)
        inputs = zip(self.structure.inputs, run.feed.x, strict=True)
        named = (Mask.of(x) for port, x in inputs if port.name in MASK_NAMES)
        return [mask for mask in named if mask.fits(tensor)]

    def _real(self, run: Forward, masks: Masks, tensor: tf.Tensor) -> tf.Tensor | None:
        if (real := masks.real(tensor)) is not None:
            return real
        return next((mask.over(tensor) for mask in self._masks_for(run, masks, tensor)), None)

    def _total(self, run: Forward, values: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
        values = tf.cast(values, self.network.dtype)
        if self.at:
            weights = self.at.over(values, real)
            values = tf.where(weights != 0, values, tf.zeros_like(values)) * weights
        if real is not None:
            values = tf.where(real, values, tf.zeros_like(values))
        return tf.reduce_sum(tf.reshape(values, (tf.shape(run.feed.x[0])[0], -1)), axis=1)


class _Sum(Part):
    """Of whole tensors, or of a part of one."""

    _splits_classes = False  # whether --at weighs the entries of the last axis unequally

    def _place_in(self, tensors: Sequence[tf.Tensor], name: str, advice: str) -> None:
        if not (floats := list(filter(is_float, tensors))):
            raise GradscopeError(
                Message("{--of {}} holds no floating-point values, ", self.description)
                + Message("so it has no gradient.\nChoose an earlier layer with {--of layer:NAME}.")
            )
        if floats[1:] and self.at and not self.at.is_whole:
            raise GradscopeError(
                Message("{--at=} indexes one tensor, and {} has {}.\n", name, len(floats)) + advice
            )
        sizes = tuple(floats[0].shape[1:]) if floats[0].shape.rank and not floats[1:] else (None,)
        self._place(floats[0], sizes, f"one row of {name} has the shape {sizes}", "values")
        if self.at and sizes:
            weights = self.at.fixed(tuple(n or 2**10 for n in sizes))
            self._splits_classes = weights is not None and bool(np.ptp(weights, axis=-1).any())
        self._name_place()

    def _sum_rows(self, run: Forward, tensors: Sequence[tf.Tensor], masks: Masks) -> tf.Tensor:
        sums = []
        for tensor in filter(is_float, tensors):
            total = self._total(run, tensor, self._real(run, masks, tensor))
            whole = all(len(mask.shape) < tensor.shape.rank for mask in masks.of(tensor))
            if whole and not self._splits_classes and graphs.origin(tensor).op.type == "Softmax":
                total = tf.stop_gradient(total) + 0 * total  # it is constant, but for rounding
            sums.append(total)
        return tf.add_n(sums)

    def _warn_of_softmax(self, who: str) -> None:
        if not self._splits_classes:
            self.warnings.append(
                f"{who} ends in a softmax, which always sums to 1, so that sum's gradient is zero. "
                + Message("For a class's score use {--of class:predicted}.")
            )


class OutputSum(_Sum):
    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        self._choose_head()
        names = structure.output_names
        self._chosen = range(len(names)) if self.head is None else [self.head]
        if len(self._chosen) == 1:
            self._default_to_last(self._chosen[0])
        advice = Message("Choose among {} with {--head=}.", listing(names))
        self._place_in(self._outputs(structure.run), "the output", advice)
        if any((e := structure.endings[n]) and e.activation == "softmax" for n in self._chosen):
            self._warn_of_softmax("The model")

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        return {"": self._sum_rows(run, self._outputs(run), Masks(run))}

    def _outputs(self, run: Forward) -> list[tf.Tensor]:
        return [run.outputs[position] for position in self._chosen]


class LayerSum(_Sum):
    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        matched = choose_layers(self.network.names, self.network.settings.of.name)
        outputs = {name: self._outputs(structure.run, name) for name in matched}
        self.layers = tuple(name for name in matched if any(map(is_float, outputs[name])))
        if not self.layers:
            raise GradscopeError(
                f"{listing(matched)} gives no floating-point output that can be reached.\n"
                "Choose another layer, or the layer that wraps it."
            )
        if skipped := [name for name in matched if name not in self.layers]:
            self.notes.append(f"No floating-point output can be reached at {listing(skipped)}.")
        tensors = [tensor for name in self.layers for tensor in outputs[name]]
        self._place_in(tensors, listing(self.layers), "Name one layer that is called once.")
        for name in self.layers:
            if any(is_float(t) and t.op.type == "Softmax" for t in outputs[name]):
                self._warn_of_softmax(f"The layer {name}")

    def values(self, run: Forward) -> dict[str, tf.Tensor]:
        masks = Masks(run)
        sums = {name: self._sum_rows(run, self._outputs(run, name), masks) for name in self.layers}
        return sums if len(sums) > 1 else {"": sums[self.layers[0]]}

    @staticmethod
    def _outputs(run: Forward, name: str) -> list[tf.Tensor]:
        return [tensor for call in run.calls.get(name, []) for tensor in call.outputs]
