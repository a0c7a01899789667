"""Where ids, categories and text first become floats, and whose values each such place holds."""

from collections import defaultdict
from dataclasses import dataclass

import tensorflow as tf

from gradscope.engine import graphs
from gradscope.engine.trace.structure import Structure, numbered
from gradscope.models import dialect
from gradscope.models.dialect import is_float
from gradscope.models.forward import Call

_COMPUTING = ("MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise")
_COMPARING = ("Equal", "NotEqual", "Greater", "Less")


@dataclass(frozen=True)
class Encoding:
    """A call whose output stands in for one input, or for a cross of several."""

    layer: str
    number: int
    inputs: tuple[str, ...]


class Encodings:
    """`sites` has each encoding by its name: `ids`, `ids:1` for a second one, `colour+size`."""

    def __init__(self, structure: Structure) -> None:
        run = structure.run
        self._inputs = {port.name: x for port, x in zip(structure.inputs, run.feed.x, strict=True)}
        self._reached = {name: graphs.downstream([x]) for name, x in self._inputs.items()}
        self._ends = [task.loss for task in run.step.tasks] if run.step else run.outputs
        self._numbers = {
            name
            for name, x in self._inputs.items()
            if any(graphs.has_gradient_path(copy, self._ends) for copy in as_floats(x))
        }
        calls = [
            (layer, number, call)
            for layer, calls in run.calls.items()
            for number, call in enumerate(calls)
            if call.outputs and isinstance(call.outputs[0], tf.Tensor)
        ]
        found: dict[tuple[str, ...], list[Encoding]] = defaultdict(list)
        taken = [c for name in self._numbers for c in as_floats(self._inputs[name])]
        # Keras's own layers first, then any other that joins inputs, the innermost first.
        for layer, number, call in sorted(calls, key=lambda c: (not _encodes(c[2]), c[2].ops.stop)):
            inputs = self._encoded(call) if _encodes(call) else self._joined(call, taken)
            if inputs:
                found[inputs].append(Encoding(layer, number, inputs))
                taken.append(call.outputs[0])

        self.sites: dict[str, Encoding] = {}
        for inputs, encodings in found.items():
            name = "+".join(inputs)
            if name in self._numbers or (inputs[1:] and name in self._inputs):  # the name is taken
                self.sites |= {f"{name}:{n}": e for n, e in enumerate(encodings, 1)}
            else:
                self.sites |= numbered(name, encodings)
        encoded = {name for inputs in found for name in inputs}
        # The inputs that have a site of their own, or the reason for none.
        self.plain = [name for name in self._inputs if name in self._numbers or name not in encoded]

    def _sources(self, tensor: tf.Tensor) -> tuple[str, ...]:
        return tuple(name for name, reached in self._reached.items() if tensor.op in reached)

    def _encoded(self, call: Call) -> tuple[str, ...]:
        source = call.outputs[0] if dialect.is_encoder(call.layer) else call.input
        inputs = self._sources(source)
        if self._numbers.isdisjoint(inputs):
            return inputs
        # A code that the network chose is no view of the input.
        given = graphs.upstream(graphs.tensors_in([call.args, call.kwargs]))
        return () if any(op.type.startswith(_COMPUTING) for op in given) else inputs

    def _joined(self, call: Call, taken: list[tf.Tensor]) -> tuple[str, ...]:
        output = call.outputs[0]
        if call.outputs[1:] or not is_float(output) or len(inputs := self._sources(output)) < 2:
            return ()
        before = graphs.upstream([output])
        is_mask = any(op.type.startswith(_COMPARING) for op in before) and not any(
            op.type == "OneHot" for op in before
        )
        is_first = not any(tensor.op in before for tensor in taken)
        counts = is_first and not is_mask and graphs.has_gradient_path(output, self._ends)
        return inputs if counts else ()


def as_floats(x: tf.Tensor) -> list[tf.Tensor]:
    """An input of floats, or else the places where it is cast to them."""
    if is_float(x):
        return [x]
    return [copy for copy in graphs.copies(x) if is_float(copy) and not is_float(copy.op.inputs[0])]


def _encodes(call: Call) -> bool:
    if dialect.is_a(call.layer, "Embedding") and is_float(output := call.outputs[0]):
        return bool(output.shape.rank == call.input.shape.rank + 1)  # not a tied output
    return dialect.is_encoder(call.layer)
