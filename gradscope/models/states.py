"""Reaching a recurrent layer's states, inside Keras's own loop, for any cell.

A zero is added to each state after each step, and the gradient is taken at those zeros.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import keras
import tensorflow as tf

from gradscope.models import dialect
from gradscope.models.loops import loop_counters
from gradscope.models.shadow import Shadows

Added = list[tuple[Callable[[object], None], object]]  # calls of `add_loss`


@dataclass(frozen=True)
class Tap:
    """Two tensors of zeros, (N, T, *the state's shape), in the order of the input's steps."""

    nudge: tf.Tensor  # its gradient is the state's
    mirror: tf.Tensor  # its gradient is the state itself, which has no other way out of the loop


def tap_states(shadows: Shadows, layer: keras.Layer, taps: list[Tap]) -> None:
    """Add to `taps` one for each state in each call of the layer."""
    graph, tree = tf.compat.v1.get_default_graph(), dialect.tree_of(layer)

    def call_layer(call: Callable[..., object], *args: object, **kwargs: object) -> object:
        if tf.compat.v1.get_default_graph() is not graph:
            return call(*args, **kwargs)
        x = tf.nest.flatten(args[0] if args else next(iter(kwargs.values())))[0]
        sizes = tf.shape(x)[:2] if None in tuple(x.shape[:2]) else tuple(x.shape[:2])
        rows, steps = (
            sizes[n] for n in ((1, 0) if getattr(layer, "time_major", False) else (0, 1))
        )
        own: dict[int, Tap] = {}
        by_step: dict[int, list[tf.Tensor]] = {}
        unrolled = itertools.count()

        def call_cell(
            call: Callable[..., tuple[object, object]], *args: object, **kwargs: object
        ) -> object:
            inner = tf.compat.v1.get_default_graph()
            start = len(inner.get_operations())
            with _held_back(layer.cell) as added:
                output, states = call(*args, **kwargs)
            made, counters = inner.get_operations()[start:], loop_counters(graph)
            if not counters and not layer.unroll:  # Keras's trial step, whose values it discards
                return through({}, added, output, states)
            step = counters[0] if counters else next(unrolled)
            step = steps - 1 - step if layer.go_backwards else step
            zeros_at = {}
            for number, state in enumerate(filter(dialect.is_float, tree.flatten(states))):
                if number not in own:
                    with graph.as_default():
                        zeros = tf.zeros((rows, steps, *state.shape[1:]), state.dtype)
                        own[number] = Tap(tf.identity(zeros), tf.identity(zeros))
                        order = [1, 0, *range(2, zeros.shape.rank)]
                        by_step[number] = [
                            tf.transpose(z, order) for z in vars(own[number]).values()
                        ]
                zeros_at[id(state)] = state, *(tf.gather(part, step) for part in by_step[number])
            return through(_through_taps(made, zeros_at), added, output, states)

        def through(tapped: Mapping[int, tf.Tensor], added: Added, *results: object) -> object:
            def renewed(part: object) -> object:
                return tree.map_structure(lambda t: tapped.get(id(t), t), part)

            for add_loss, terms in added:
                add_loss(renewed(terms))
            return tuple(map(renewed, results))

        with Shadows() as during:
            during.wrap_call(layer.cell, call_cell)
            result = call(*args, **kwargs)
        taps.extend(own.values())
        return result

    shadows.wrap_call(layer, call_layer)


@contextmanager
def _held_back(cell: keras.Layer) -> Iterator[Added]:
    """A loss that a step adds may be computed from its new states, which are not tapped yet."""
    added: Added = []
    with Shadows() as shadows:
        for layer in cell._flatten_layers():
            shadows.set(layer, add_loss=lambda x, add=layer.add_loss, **_: added.append((add, x)))
        yield added


def _through_taps(
    ops: Sequence[tf.Operation], taps: Mapping[int, tuple[tf.Tensor, ...]]
) -> dict[int, tf.Tensor]:
    """Make again what a step computes from its new states, as h from c, so that it counts."""
    new = {key: _tapped(*tap) for key, tap in taps.items() if tap[0].op not in ops}
    for op in ops:
        outputs = op.outputs
        if any(id(tensor) in new for tensor in op.inputs):
            given = [new.get(id(tensor), tensor) for tensor in op.inputs]
            attrs = dict(op.node_def.attr)
            outputs = op.graph.create_op(
                op.type, given, [tensor.dtype for tensor in outputs], attrs=attrs
            ).outputs
            flat = [item for name in attrs for item in (name, op.get_attr(name))]
            tf.__internal__.record_gradient(op.type, given, flat, outputs)
        for old, tensor in zip(op.outputs, outputs, strict=True):
            if id(old) in taps:
                new[id(old)] = _tapped(tensor, *taps[id(old)][1:])
            elif tensor is not old:
                new[id(old)] = tensor
    return new


@tf.custom_gradient
def _tapped(
    state: tf.Tensor, nudge: tf.Tensor, mirror: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, ...]]]:
    return tf.identity(state), lambda g: (g, g, state)
