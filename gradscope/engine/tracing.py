"""How TensorFlow behaves while gradscope traces: without its caches, and with less to do."""

import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import ops

from gradscope.models.shadow import Shadows

_MOST_SHARED = 8  # entries: enough for a shape


@contextmanager
def own_traces() -> Iterator[None]:
    """Have every tf.function traced afresh, under a key that no later call will use.

    Layers run differently while we trace. A trace that was kept for the user would change their
    training, and one of theirs would hide those layers from us.
    """
    usual, key, thread = function_context.make_function_context, object(), get_ident()

    def keyed(*arguments: object) -> object:
        found = usual(*arguments)
        return found._replace(context=(found.context, key)) if get_ident() == thread else found

    with Shadows() as shadows:
        shadows.set(function_context, make_function_context=keyed)
        yield


@contextmanager
def quickly() -> Iterator[None]:
    """Tracing is most of a first answer, and these take a third off it.

    Nothing is garbage until it ends, no message of ours shows an operation's stack, and a third
    of all operations would be constants for the same few shapes and axes.
    """
    usual, shared = ops._create_graph_constant, dict[Hashable, tf.Tensor]()

    def constant(
        value: object, dtype: tf.DType | None, shape: object, *rest: object, **more: object
    ) -> tf.Tensor:
        graph, make = ops.get_default_graph(), partial(usual, value, dtype, shape, *rest, **more)
        if shape is not None or graph._control_dependencies_stack or not _are_sizes(value):
            return make()
        # An array's own repr follows the user's print options, and may leave entries out.
        spelled = (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value
        if (key := (graph, repr(spelled), dtype)) in shared:
            return shared[key]
        tensor = make()
        # A float stays its own, since a gradient may be taken there.
        return shared.setdefault(key, tensor) if tensor.dtype.is_integer else tensor

    with Shadows() as shadows:
        plain = partial(ops._create_c_op, extract_traceback=False)
        shadows.set(ops, _create_c_op=plain, _create_graph_constant=constant)
        if gc.isenabled():
            gc.disable()
            shadows.callback(gc.enable)
        yield


def _are_sizes(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "i" and value.ndim < 2 and value.size <= _MOST_SHARED
    items = value if isinstance(value, list | tuple) else [value]
    return len(items) <= _MOST_SHARED and all(type(item) is int for item in items)
