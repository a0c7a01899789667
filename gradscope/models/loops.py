"""Reaching out of a loop or a branch while its body is being traced."""

import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import (
    ControlFlowFuncGraph,
    WhileBodyFuncGraph,
)
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from gradscope.models.shadow import Shadows


def loop_counters(outermost: tf.Graph) -> list[tf.Tensor]:
    """The step of each tf.while_loop whose body is being traced inside this graph."""
    graph, counters = tf.compat.v1.get_default_graph(), []
    while graph is not outermost and hasattr(graph, "outer_graph"):
        if isinstance(graph, WhileBodyFuncGraph):
            counters.append(tf.cast(graph.get_operations()[0].outputs[0], tf.int32))
        graph = graph.outer_graph
    return counters


def beyond_control_flow() -> tf.Graph | None:
    """The graph of the function being traced, from inside its branches and loops too."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, ControlFlowFuncGraph):
        graph = graph.outer_graph
    return graph


def read_before_loops(shadows: Shadows) -> None:
    """For a second derivative, which would have a weight's gradient at each step's own reading."""
    graph, usual = tf.compat.v1.get_default_graph(), BaseResourceVariable._read_variable_op

    def read(variable: tf.Variable, *args: object, **kwargs: object) -> tf.Tensor:
        if (outer := beyond_control_flow()) is None or outer is not graph:
            return usual(variable, *args, **kwargs)
        with outer.as_default():
            return usual(variable, *args, **kwargs)

    shadows.set_on_class(BaseResourceVariable, _read_variable_op=read)
