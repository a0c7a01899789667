"""A recurrent layer's loop over time, with a backward loop that skips the weights.

Left to itself, TensorFlow would keep every tensor of every step, and add up the recurrent kernel's
gradient for the whole batch, which no rule needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass
class Recurrence:
    """A step is `step(mixed, states) -> states`, where `mixed` joins the step's projected input
    and `states[0] @ kernel + bias`: by adding them if `bias` is None, else side by side."""

    step: Callable[[Any, list[Any]], list[Any]]
    kernel: Any
    bias: Any = None


def unrolled(
    cell: Recurrence, projected: Any, states: list[Any], mask: Any, sequences: bool
) -> tuple[Any, list[Any]]:
    """The output state before every step, (T, N, units), and all the states after the last.

    `projected` and `mask` have time first. The first result has a gradient only with `sequences`.
    """
    steps, _, width = projected.shape

    def step(t: Any, mixed: Any, states: list[Any]) -> list[Any]:
        new = cell.step(mixed, states)
        if mask is None:
            return new
        real = tf.gather(mask, t)
        return [tf.where(real, after, before) for after, before in zip(new, states, strict=True)]

    def loop(body: Any, *start: Any) -> Any:
        return tf.while_loop(lambda t, *_: t < steps, body, (0, *start), maximum_iterations=steps)[
            1:
        ]

    def array() -> Any:
        return tf.TensorArray(projected.dtype, steps)

    @tf.custom_gradient
    def run(projected: Any, *first: Any) -> Any:
        inputs = array().unstack(projected)

        def forward(t: Any, kept: list[Any], states: list[Any]) -> Any:
            z, inner = inputs.read(t), states[0] @ cell.kernel
            mixed = z + inner if cell.bias is None else tf.concat([z, inner + cell.bias], axis=1)
            kept = [a.write(t, value) for a, value in zip(kept, [mixed, *states], strict=True)]
            return t + 1, kept, step(t, mixed, states)

        kept, last = loop(forward, [array() for _ in range(len(first) + 1)], list(first))

        def gradient(g_before: Any, *g_last: Any) -> list[Any]:
            transposed = tf.transpose(cell.kernel)
            g_before = tf.convert_to_tensor(g_before)

            def backward(done: Any, g_projected: Any, g_states: list[Any]) -> Any:
                t = steps - 1 - done
                mixed, *states = (a.read(t) for a in kept)
                g, *g_states = tf.gradients(
                    step(t, mixed, states), [mixed, *states], g_states, unconnected_gradients="zero"
                )
                g_z, g_inner = (g, g) if cell.bias is None else (g[:, :width], g[:, width:])
                g_states[0] += g_inner @ transposed
                if sequences:
                    g_states[0] += tf.gather(g_before, t)
                return done + 1, g_projected.write(t, g_z), g_states

            start = [tf.ensure_shape(g, s.shape) for g, s in zip(g_last, last, strict=True)]
            g_projected, g_first = loop(backward, array(), start)
            return [tf.ensure_shape(g_projected.stack(), projected.shape), *g_first]

        return [tf.ensure_shape(kept[1].stack(), (steps, *first[0].shape)), *last], gradient

    before, *last = run(projected, *states)
    return before, last
