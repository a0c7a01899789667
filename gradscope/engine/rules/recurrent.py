"""LSTM, GRU and SimpleRNN: a Dense over time, with the gradient taken at the gates.

Keras runs the cell inside a loop, where no gradient can be read. So the rule runs the layer
itself, and projects the whole input before the loop: the gradient there is the gates'.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from gradscope.engine.factors import Dense, Outer, summed_to
from gradscope.engine.forward import Call
from gradscope.engine.rules.base import Rule, Shares
from gradscope.engine.rules.unrolling import Recurrence, unrolled


def _simple_cell(cell: Any, kernel: Any, bias: Any) -> Recurrence:
    return Recurrence(lambda mixed, _: [cell.activation(mixed)], kernel)


def _lstm_cell(cell: Any, kernel: Any, bias: Any) -> Recurrence:
    def step(mixed: Any, states: list[Any]) -> list[Any]:
        enter, forget, candidate, leave = tf.split(mixed, 4, axis=1)
        gate = cell.recurrent_activation
        c = gate(forget) * states[1] + gate(enter) * cell.activation(candidate)
        return [gate(leave) * cell.activation(c), c]

    return Recurrence(step, kernel)


def _gru_cell(cell: Any, kernel: Any, bias: Any) -> Recurrence:
    gates, candidates = tf.split(kernel, [2 * cell.units, cell.units], axis=1)

    def step(mixed: Any, states: list[Any]) -> list[Any]:
        update, reset, candidate, *inner = tf.split(mixed, 5 + cell.reset_after, axis=1)
        keep, reset = map(cell.recurrent_activation, (update + inner[0], reset + inner[1]))
        candidate += reset * inner[2] if cell.reset_after else (reset * states[0]) @ candidates
        return [keep * states[0] + (1 - keep) * cell.activation(candidate)]

    return Recurrence(step, kernel if cell.reset_after else gates, bias)


def run(make: Callable[..., Recurrence], call: Call) -> Any:
    layer, cell = call.layer, call.layer.cell
    arguments = inspect.signature(type(layer).call).bind(layer, *call.args, **call.kwargs).arguments
    x, *states = tf.nest.flatten(call.input)  # Keras 2 may pass the states beside the input
    states = states or [s for s in tf.nest.flatten(arguments.get("initial_state")) if s is not None]
    zeros = tf.zeros((tf.shape(x)[0], cell.units), x.dtype)
    states = [tf.cast(s, x.dtype) for s in states] or [zeros] * len(
        tf.nest.flatten(cell.state_size)
    )
    mask = tf.nest.flatten(arguments.get("mask"))[0]
    if layer.go_backwards:
        x, mask = tf.reverse(x, [1]), None if mask is None else tf.reverse(mask, [1])
    if mask is not None:
        mask = tf.transpose(tf.reshape(tf.cast(mask, tf.bool), tf.shape(x)[:2]))[..., None]

    input_bias, inner_bias = _biases(cell, x.dtype)
    # As one matrix product, which is several times faster than a batch of them.
    flat = tf.reshape(_time_major(x), (-1, x.shape[2])) @ tf.cast(cell.kernel, x.dtype)
    projected = tf.reshape(flat + input_bias, (x.shape[1], -1, flat.shape[1]))
    recurrence = make(
        cell, tf.convert_to_tensor(tf.cast(cell.recurrent_kernel, x.dtype)), inner_bias
    )
    before, last = unrolled(recurrence, projected, states, mask, layer.return_sequences)
    call.kept.update(x=x, projected=projected, before=before)

    outputs = last[0][None]
    if layer.return_sequences:
        outputs = tf.concat([before[1:], outputs], axis=0)
    if mask is not None:
        # A masked step repeats the output before it, which at the start is zero.
        shown = mask if layer.zero_output_for_mask else tf.cumsum(tf.cast(mask, tf.int32)) > 0
        outputs = tf.where(shown if layer.return_sequences else shown[-1:], outputs, zeros)
    outputs = _time_major(outputs) if layer.return_sequences else outputs[0]
    return [outputs, *last] if layer.return_state else outputs


def recurrent(call: Call, _: Any, g: Any) -> Shares:
    cell = call.layer.cell
    x, h, g = *_inputs(call, g.dtype), _time_major(g)
    yield cell.kernel, Outer(x, g, tuple(cell.kernel.shape))
    yield cell.recurrent_kernel, Outer(h, g, tuple(cell.recurrent_kernel.shape))
    if cell.use_bias:
        yield cell.bias, summed_to(cell.bias.shape, g)


def gru(call: Call, _: Any, g: Any) -> Shares:
    cell, units = call.layer.cell, call.layer.cell.units
    x, h, g = *_inputs(call, g.dtype), _time_major(g)
    yield cell.kernel, Outer(x, g, tuple(cell.kernel.shape))

    # The reset gate stands between the candidate and its share of the recurrent kernel.
    inner = h @ tf.cast(cell.recurrent_kernel, g.dtype)[:, units : 2 * units]
    if cell.reset_after and cell.use_bias:
        inner += _biases(cell, g.dtype)[1][units : 2 * units]
    projected = tf.cast(_time_major(call.kept["projected"]), g.dtype)
    reset = cell.recurrent_activation(projected[..., units : 2 * units] + inner)
    gates, candidate = g[..., : 2 * units], g[..., 2 * units :]
    if cell.reset_after:
        g_inner = tf.concat([gates, candidate * reset], axis=2)
        yield cell.recurrent_kernel, Outer(h, g_inner, tuple(cell.recurrent_kernel.shape))
        biases = tf.stack([tf.reduce_sum(g, 1), tf.reduce_sum(g_inner, 1)], axis=1)
    else:
        pairs = (h, gates), (h * reset, candidate)
        parts = [tf.matmul(left, right, transpose_a=True) for left, right in pairs]
        yield cell.recurrent_kernel, Dense(tf.concat(parts, axis=2))
        biases = tf.reduce_sum(g, 1)
    if cell.use_bias:
        yield cell.bias, Dense(biases)


def _inputs(call: Call, dtype: tf.DType) -> tuple[Any, Any]:
    """What the two kernels multiplied at each step: the input, and the state before the step."""
    return tf.cast(call.kept["x"], dtype), tf.cast(_time_major(call.kept["before"]), dtype)


def _biases(cell: Any, dtype: tf.DType) -> tuple[Any, Any]:
    if not cell.use_bias:
        return 0.0, 0.0
    bias = tf.cast(cell.bias, dtype)
    return (bias[0], bias[1]) if bias.shape.rank == 2 else (bias, 0.0)


def _time_major(tensor: Any) -> Any:
    """Swap the row and time axes, in either direction."""
    return tf.transpose(tensor, (1, 0, 2))


def _rule(shares: Callable[[Call, Any, Any], Shares], make: Callable[..., Recurrence]) -> Rule:
    return Rule(
        shares,
        site=lambda call: call.kept["projected"],
        forward=partial(run, make),
        applies=lambda layer: not getattr(layer, "time_major", False),
    )


RULES = {
    "GRU": _rule(gru, _gru_cell),
    "LSTM": _rule(recurrent, _lstm_cell),
    "SimpleRNN": _rule(recurrent, _simple_cell),
}
