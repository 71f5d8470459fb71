"""Private TensorFlow and Keras symbols that the replay package needs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import backprop, record
from tensorflow.python.framework import func_graph, ops, random_seed
from tensorflow.python.ops import (
    cond_v2,
    control_flow_util,
    handle_data_util,
    resource_variable_ops,
    while_v2,
)

optimization_barrier = gen_xla_ops.xla_optimization_barrier

FuncGraph = func_graph.FuncGraph
copy_handle_data = handle_data_util.copy_handle_data
variable_accessed = resource_variable_ops.variable_accessed
DEFAULT_GRAPH_SEED = random_seed.DEFAULT_GRAPH_SEED

gradient_function_of = ops.get_gradient_function
record_gradient = backprop.record_gradient
record_operation = record.record_operation
stop_recording = record.stop_recording


def gradient_override(op: tf.Operation) -> Callable[..., Any] | None:
    return op._gradient_function


def override_gradient(op: tf.Operation, function: Callable[..., Any]) -> None:
    op._gradient_function = function


def library_function(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name)


def add_library_function(graph: tf.Graph, function: Any) -> None:
    graph._add_function_recursive(function)


def branch_graphs(op: tf.Operation) -> list[tf.Graph]:
    return list(cond_v2.get_func_graphs(op))


def loop_graphs(op: tf.Operation) -> list[tf.Graph]:
    return [while_v2._get_graph(op, part, f"_{part}_graph") for part in ("cond", "body")]


def with_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, converted when called, unless the caller has switched AutoGraph off."""
    return autograph.tf_convert(fn, ag_ctx.control_status_ctx())


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec:
    [content, *_] = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorSpec(tf.TensorShape(content.shape), content.dtype)


def in_xla_context() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())
