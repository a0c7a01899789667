"""The loop of an LSTM, GRU or SimpleRNN, written so that it can take many rows and give factors.

TensorFlow's own gradient of a loop can be neither vectorised nor read. So the input is multiplied
by its kernel before the loop, and a backward loop of ours gives the gradient at the gates. From
that, the recurrent kernel's gradient is one product over time, like a Dense layer's.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import tensorflow as tf

from gradscope.engine.rows.vectorize import rowwise
from gradscope.models.recurrence import Cell, Sequences

Tensors = list[tf.Tensor]
Arrays = list[tf.TensorArray]
Function: TypeAlias = tf.types.experimental.ConcreteFunction


def run(cell: Cell, given: Sequences) -> tuple[tf.Tensor, Tensors]:
    """The output at every step, or at the last alone, and the states after the last."""
    x, mask = given.x, given.mask
    if given.backwards:
        x, mask = tf.reverse(x, [1]), None if mask is None else tf.reverse(mask, [1])
    projected = _times(x, given.kernel, given.dropout)
    if given.bias is not None:
        projected += given.bias
    before, *last = _scan(cell, projected, mask, given)

    outputs = last[0][:, None]
    if given.all_steps:
        outputs = tf.concat([before[:, 1:], outputs], axis=1)
    if mask is not None:
        # A masked step repeats the output before it, which at the start is zero.
        shown = mask if given.zero_masked else tf.cumsum(tf.cast(mask, tf.int32), axis=1) > 0
        shown = shown if given.all_steps else shown[:, -1:]
        outputs = tf.where(shown[..., None], outputs, tf.zeros((), x.dtype))
    return outputs, last


def _times(x: tf.Tensor, kernel: tf.Tensor, dropout: Sequence[tf.Tensor]) -> tf.Tensor:
    """x @ kernel, with no dropout mask, one, or one for each gate. x may have a time axis."""
    masks = [mask[:, None] if x.shape.rank == 3 else mask for mask in dropout]
    if len(masks) < 2:
        return (x * masks[0] if masks else x) @ kernel
    parts = zip(masks, tf.split(kernel, len(masks), axis=1), strict=True)
    return tf.concat([(x * mask) @ part for mask, part in parts], axis=-1)


def _scan(cell: Cell, projected: tf.Tensor, mask: tf.Tensor | None, given: Sequences) -> Tensors:
    """The output state before every step, (N, T, units), and all the states after the last."""
    dropout, steps = given.recurrent_dropout, projected.shape[1]
    fixed = [*dropout, *([] if mask is None else [mask])]
    layout = cell, projected.dtype, steps, len(dropout), mask is not None, given.all_steps
    forward, backward = _loops(*layout)

    @tf.custom_gradient
    def scan(
        projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *states: tf.Tensor
    ) -> tuple[Tensors, Callable[..., Tensors]]:
        results = rowwise(forward, projected, kernel, bias, *states, *fixed)
        outputs, kept = results[: len(states) + 1], results[len(states) + 1 :]

        def gradient(*g: tf.Tensor) -> Tensors:
            g_given = [tf.convert_to_tensor(part) for part in g]
            g_mixed, *g_states = rowwise(backward, *g_given, kernel, *kept, *fixed)
            width = projected.shape[2]
            g_projected = g_mixed[..., :width] if cell.kind == "GRU" else g_mixed
            g_inner = g_mixed[..., width:] if cell.kind == "GRU" else g_mixed
            before = tf.stop_gradient(outputs[0])
            inner = _inner(cell, before, kernel, bias, dropout)
            targets, g_targets = [inner], [g_inner]
            if cell.kind == "GRU" and not cell.reset_after:
                at = slice(cell.units, 2 * cell.units)
                reset = tf.stop_gradient(cell.gate(projected[..., at] + inner[..., at]))
                targets.append(_candidate(cell, reset * before, kernel, dropout))
                g_targets.append(g_projected[..., 2 * cell.units :])
            g_weights = tf.gradients(targets, [kernel, bias], g_targets)
            return [g_projected, *g_weights, *g_states]

        return outputs, gradient

    bias = given.recurrent_bias
    bias = tf.zeros(projected.shape[2], projected.dtype) if bias is None else bias
    return list(scan(projected, given.recurrent_kernel, bias, *given.states))


def _inner(
    cell: Cell, h: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, dropout: Sequence[tf.Tensor]
) -> tf.Tensor:
    """The state's share of the gates."""
    if cell.kind != "GRU":
        return _times(h, kernel, dropout)
    if cell.reset_after:
        return _times(h, kernel, dropout) + bias
    return _times(h, kernel[:, : 2 * cell.units], dropout[:2])


def _candidate(
    cell: Cell, h: tf.Tensor, kernel: tf.Tensor, dropout: Sequence[tf.Tensor]
) -> tf.Tensor:
    return _times(h, kernel[:, 2 * cell.units :], dropout[-1:])


def _step(
    cell: Cell, mixed: tf.Tensor, states: Tensors, kernel: tf.Tensor, dropout: Tensors
) -> Tensors:
    """`mixed` joins the input's share of the gates and the state's: side by side in a GRU."""
    if cell.kind == "SimpleRNN":
        return [cell.activation(mixed)]
    if cell.kind == "LSTM":
        enter, forget, candidate, leave = tf.split(mixed, 4, axis=1)
        c = cell.gate(forget) * states[1] + cell.gate(enter) * cell.activation(candidate)
        return [cell.gate(leave) * cell.activation(c), c]
    update, reset, candidate, *inner = tf.split(mixed, 5 + cell.reset_after, axis=1)
    keep, reset = cell.gate(update + inner[0]), cell.gate(reset + inner[1])
    if cell.reset_after:
        candidate += reset * inner[2]
    else:
        candidate += _candidate(cell, reset * states[0], kernel, dropout)
    return [keep * states[0] + (1 - keep) * cell.activation(candidate)]


@cache
def _loops(
    cell: Cell, dtype: tf.DType, steps: int, masks: int, masked: bool, all_steps: bool
) -> tuple[Function, Function]:
    """The forward and the backward loop, traced for any number of rows."""
    count, width = 1 + (cell.kind == "LSTM"), cell.gates * cell.units

    def step(
        t: tf.Tensor, mixed: tf.Tensor, states: Tensors, kernel: tf.Tensor, fixed: Tensors
    ) -> Tensors:
        new = _step(cell, mixed, states, kernel, fixed[:masks])
        if not masked:
            return new
        real = tf.gather(fixed[-1], t, axis=1)[:, None]
        return [tf.where(real, after, before) for after, before in zip(new, states, strict=True)]

    def loop(
        body: Callable[..., tuple[object, ...]], arrays: int, states: Tensors
    ) -> tuple[Tensors, Tensors]:
        start = (0, [tf.TensorArray(dtype, steps) for _ in range(arrays)], states)
        _, kept, last = tf.while_loop(
            lambda t, *_: t < steps, body, start, maximum_iterations=steps
        )
        stacked = [array.stack() for array in kept]
        return [tf.ensure_shape(x, (steps, None, x.shape[2])) for x in stacked], last

    def forward(
        projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *rest: tf.Tensor
    ) -> Tensors:
        fixed = list(rest[count:])

        def body(t: tf.Tensor, kept: Arrays, states: Tensors) -> tuple[object, ...]:
            z = tf.gather(projected, t, axis=1)
            inner = _inner(cell, states[0], kernel, bias, fixed[:masks])
            mixed = tf.concat([z, inner], axis=1) if cell.kind == "GRU" else z + inner
            kept = [a.write(t, value) for a, value in zip(kept, [mixed, *states], strict=True)]
            return t + 1, kept, step(t, mixed, states, kernel, fixed)

        kept, last = loop(body, count + 1, list(rest[:count]))
        return [tf.transpose(kept[1], (1, 0, 2)), *last, *kept]

    def backward(g_before: tf.Tensor, *rest: tf.Tensor) -> Tensors:
        kernel, *kept = rest[count : 2 * count + 2]
        fixed = list(rest[2 * count + 2 :])

        def body(done: tf.Tensor, found: Arrays, g_states: Tensors) -> tuple[object, ...]:
            t = steps - 1 - done
            mixed, *states = (tf.gather(values, t) for values in kept)
            new = step(t, mixed, states, kernel, fixed)
            g, *g_states = tf.gradients(
                new, [mixed, *states], g_states, unconnected_gradients="zero"
            )
            inner = _inner(cell, states[0], kernel, tf.zeros(width, dtype), fixed[:masks])
            g_inner = g[:, width:] if cell.kind == "GRU" else g
            g_states[0] += tf.gradients(inner, states[0], g_inner)[0]
            if all_steps:
                g_states[0] += tf.gather(g_before, t, axis=1)
            return done + 1, [found[0].write(t, g)], g_states

        (g_mixed,), g_first = loop(body, 1, list(rest[:count]))
        return [tf.transpose(g_mixed, (1, 0, 2)), *g_first]

    def spec(*shape: int | None) -> tf.TensorSpec:
        return tf.TensorSpec(shape, dtype)

    state, kernel = spec(None, cell.units), spec(cell.units, width)
    fixed = [state] * masks + [tf.TensorSpec((None, steps), tf.bool)] * masked
    with tf.init_scope():
        there = tf.function(forward, autograph=False).get_concrete_function(
            spec(None, steps, width), kernel, spec(width), *[state] * count, *fixed
        )
        results = [spec(*result.shape) for result in there.structured_outputs]
        back = tf.function(backward, autograph=False).get_concrete_function(
            *results[: count + 1], kernel, *results[count + 1 :], *fixed
        )
    return there, back
