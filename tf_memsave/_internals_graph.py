"""Private TensorFlow symbols that the rewriting of a traced step needs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import auto_control_deps, func_graph, random_seed
from tensorflow.python.ops import control_flow_util, handle_data_util, while_v2
from tensorflow.python.util import _pywrap_util_port

Function = polymorphic_function.Function
# Every function, branch and loop body is traced by `func_graph.func_graph_from_py_func`.
func_graph_module = func_graph
must_run = auto_control_deps.op_is_stateful
is_compiled_by_xla = control_flow_util.GraphOrParentsInXlaContext
uses_onednn = _pywrap_util_port.IsMklEnabled
# Unlike `do_not_convert`, this leaves AutoGraph switched on for what the function calls.
hidden_from_autograph = autograph.autograph_artifact


def with_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, converted when called, unless the caller has switched AutoGraph off."""
    return autograph.tf_convert(fn, ag_ctx.control_status_ctx())


def body_of(function: Any) -> Callable[..., Any]:
    """The Python body of a `tf.function`, under that function's own AutoGraph setting."""
    status = ag_ctx.Status.ENABLED if function._autograph else ag_ctx.Status.DISABLED
    return autograph.tf_convert(function.python_function, ag_ctx.ControlStatusCtx(status))


def with_body(function: Any, body: Callable[..., Any]) -> Any:
    """A `tf.function` with the options of `function` and no traces yet."""
    return function._clone(body)


def asks_for_xla(function: Any) -> bool:
    return bool(function._jit_compile)


def function_attributes(function: Any) -> dict[str, Any]:
    return function._attributes or {}


@contextlib.contextmanager
def own_op_seeds(graph: tf.Graph) -> Iterator[None]:
    """Numbers unseeded random ops from zero, as the graph of a `tf.function` does."""
    counters = random_seed._graph_to_seed_dict
    outer = counters.pop(graph, 0)
    try:
        yield
    finally:
        counters[graph] = outer


def create_op(graph: tf.Graph, like: tf.Operation, inputs: Sequence[tf.Tensor], name: str) -> Any:
    """An op of the type and attributes of `like`. An `AddN` may get another number of inputs."""
    attrs = {key: value for key, value in like.node_def.attr.items() if key != "_output_shapes"}
    if like.type == "AddN":
        attrs["N"] = tf.compat.v1.AttrValue(i=len(inputs))
    dtypes = [output.dtype for output in like.outputs]
    return tf.Graph._create_op_internal(graph, like.type, inputs, dtypes, name=name, attrs=attrs)


def update_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def add_control_inputs(op: tf.Operation, others: Iterable[tf.Operation]) -> None:
    op._add_control_inputs(list(others))


def variable_specs(handle: tf.Tensor) -> list[tf.TensorSpec]:
    contents = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return [tf.TensorSpec(tf.TensorShape(part.shape), part.dtype) for part in contents]


def loop_graphs(op: tf.Operation) -> list[tf.Graph]:
    return [while_v2._get_graph(op, part, f"_{part}_graph") for part in ("cond", "body")]
