"""Private TensorFlow and Keras symbols that the replay package needs."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras.src.backend.common import stateless_scope as keras_stateless_scope
from keras.src.backend.common import symbolic_scope
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import backprop, context, execute, forwardprop_util, record
from tensorflow.python.framework import func_graph, op_def_registry, ops, random_seed
from tensorflow.python.ops import (
    cond_v2,
    control_flow_util,
    handle_data_util,
    resource_variable_ops,
    while_v2,
)
from tensorflow.python.ops.parallel_for import pfor

register_vectorized = pfor.RegisterPFor
optimization_barrier = gen_xla_ops.xla_optimization_barrier

FuncGraph = func_graph.FuncGraph
copy_handle_data = handle_data_util.copy_handle_data
variable_accessed = resource_variable_ops.variable_accessed
op_def_of = op_def_registry.get
DEFAULT_GRAPH_SEED = random_seed.DEFAULT_GRAPH_SEED

gradient_function_of = ops.get_gradient_function
run_gradient_function = backprop._gradient_function
record_gradient = backprop.record_gradient
record_operation = record.record_operation
stop_recording = record.stop_recording
is_any_tape_active = record.could_possibly_record
is_watched = record.should_record_backprop

eager_context = context.context
slow_path = execute
skip_autograph = autograph.autograph_artifact

stateless_scope = keras_stateless_scope.get_stateless_scope
in_symbolic_scope = symbolic_scope.in_symbolic_scope


def gradient_override(op: tf.Operation) -> Callable[..., Any] | None:
    return op._gradient_function


def override_gradient(op: tf.Operation, function: Callable[..., Any]) -> None:
    op._gradient_function = function


def eager_id(tensor: tf.Tensor) -> int:
    """Unlike `id`, never given to a later tensor."""
    return tensor._id


def erase_from_tapes(tensor: tf.Tensor) -> None:
    """Has the active tapes drop the op that made an eager tensor which no op has used yet."""
    pywrap_tfe.TFE_Py_TapeSetDeleteTrace(tensor._id)


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    return bool(forwardprop_util.pack_tangents(tensors).tangents)


def run_eagerly(
    op_type: str, output_count: int, inputs: Sequence[tf.Tensor], attrs: tuple[Any, ...]
) -> list[tf.Tensor]:
    return execute.quick_execute(op_type, output_count, inputs, attrs, context.context())


def library_function(graph: tf.Graph, name: str) -> Any:
    """The function of this name, which for a loaded branch or loop is in an enclosing graph."""
    return graph._get_function(name) or library_function(graph.outer_graph, name)


def add_library_function(graph: tf.Graph, function: Any) -> None:
    graph._add_function_recursive(function)


def branch_graphs(op: tf.Operation) -> list[tf.Graph]:
    return list(cond_v2.get_func_graphs(op))


def loop_graphs(op: tf.Operation) -> list[tf.Graph]:
    return [while_v2._get_graph(op, part, f"_{part}_graph") for part in ("cond", "body")]


def with_autograph(fn: Callable[..., Any], always: bool = False) -> Callable[..., Any]:
    """`fn`, converted when called: `always`, or unless the caller has switched AutoGraph off."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.tf_convert(fn, enabled if always else ag_ctx.control_status_ctx())


def function_options(function: Any) -> dict[str, Any]:
    """The arguments that a `tf.function` was made with."""
    names = ("autograph", "jit_compile", "reduce_retracing")
    return {name: getattr(function, f"_{name}") for name in names}


def is_variable(handle: tf.Tensor) -> bool:
    return len(handle_data_util.get_resource_handle_data(handle).shape_and_type) == 1


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec:
    [content, *_] = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorSpec(tf.TensorShape(content.shape), content.dtype)


def in_xla_context() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())
