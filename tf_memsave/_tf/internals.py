"""Every private TensorFlow, Keras or TFP symbol that the package uses."""

import contextlib
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from keras.src import ops as keras_ops
from keras.src.backend.common import stateless_scope as keras_stateless_scope
from keras.src.backend.common import symbolic_scope
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell as ConvLSTMCell
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import backprop, context, execute, forwardprop_util, record
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import (
    auto_control_deps,
    config,
    convert_to_constants,
    func_graph,
    op_callbacks,
    op_def_registry,
    ops,
    random_seed,
)
from tensorflow.python.ops import (
    array_ops,
    cond_v2,
    control_flow_util,
    control_flow_v2_func_graphs,
    custom_gradient,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    while_v2,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as pfor_ops
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save, save_context
from tensorflow.python.util import _pywrap_util_port, nest

try:
    from keras.src.backend.common.autocast_scope import AutocastScope as AutocastScope
except ImportError:  # Where older Keras has it.
    from keras.src.backend.common.variables import AutocastScope as AutocastScope


RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))

register_vectorized = pfor.RegisterPFor
# `tf.saved_model.save` hands this the finished GraphDef, before it copies it.
SAVED_GRAPH_CHECK = (save, "_verify_ops")
# Freezing hands a function's GraphDef to the first of these, if it keeps its loops, and the second.
FREEZING_STEPS = (
    (convert_to_constants, "disable_lower_using_switch_merge"),
    (convert_to_constants, "export_meta_graph"),
)
# How the names of the modules begin that trace a function in order to convert it.
EXPORTERS = (
    "keras.src.export.",
    "openvino.",
    "tensorflow.lite.",
    convert_to_constants.__name__,
    "tf2onnx.",
)
# Gives a `tf.function` its earlier trace for a call, or None to have it traced.
TRACE_LOOKUP = (function_cache.FunctionCache, "lookup")
# Makes a concrete function, from the arguments that `trace_again` names.
TRACE_MAKER = (tracing_compilation, "_create_concrete_function")
# Every call of a concrete function comes here, with its flat inputs and then its captures.
TRACE_CALL = (concrete_function.ConcreteFunction, "_call_flat")
# `tf.size` comes here, which makes a constant of a known size unless `optimize` is False.
SIZE_MAKER = (array_ops, "size_internal")
# `tf.gradients` comes here. So do the gradients of loops and calls, which give a `src_graph`.
GRAPH_GRADIENTS = (gradients_util, "_GradientsHelper")
# Makes a variable in a function's first trace, and adds it and its value to `add_initializers_to`.
VARIABLE_IN_TRACE = (polymorphic_function.UnliftedInitializerVariable, "__init__")
# Every op of a function is made here, from its type and inputs, and its `attrs` by keyword.
OP_MAKER = (func_graph.FuncGraph, "_create_op_internal")
# Keras' convolution layers call this, with all but the inputs and the kernel by keyword.
KERAS_CONVOLUTION = (keras_ops, "conv")
# It traces a body into the default graph, and then makes a vectorized copy of each new op.
VECTORIZER = pfor_ops, "_pfor_impl"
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
# `tf.custom_gradient` calls `record_operation` through this module.
record_module = record
stop_recording = record.stop_recording
# A function under `tf.custom_gradient` runs through one of these, as `(function, args, kwargs)`.
CUSTOM_GRADIENT_RUNNERS = (
    (custom_gradient, "_eager_mode_decorator"),
    (custom_gradient, "_graph_mode_decorator"),
)
is_any_tape_active = record.could_possibly_record
is_watched = record.should_record_backprop

eager_context = context.context
slow_path = execute
# Unlike `do_not_convert`, this leaves AutoGraph switched on for what the function calls.
skip_autograph = autograph.autograph_artifact

stateless_scope = keras_stateless_scope.get_stateless_scope
in_symbolic_scope = symbolic_scope.in_symbolic_scope

Function = polymorphic_function.Function
# Every function, branch and loop body is traced by `func_graph.func_graph_from_py_func`.
func_graph_module = func_graph
# Where a traced condition and body become a While op.
WHILE_OP_BUILDER = while_v2, "_build_while_op"
# Where two traced branches become an If op.
IF_OP_BUILDER = cond_v2, "_build_cond"
must_run = auto_control_deps.op_is_stateful
is_compiled_by_xla = control_flow_util.GraphOrParentsInXlaContext
is_deterministic = config.is_op_determinism_enabled
uses_onednn = _pywrap_util_port.IsMklEnabled

dynamic_update_slice = gen_xla_ops.xla_dynamic_update_slice
in_save_context = save_context.in_save_context

# The methods through which TensorFlow Probability's sequence models compute their density.
TFP_DENSITY_METHODS = {"log_prob", "_log_prob", "_forward_filter", "_observation_log_probs"}

# Removing one thread's last op callback would hide some ops from those of other threads.
_op_callback_lock = threading.RLock()


def gradient_override(op: tf.Operation) -> Callable[..., Any] | None:
    return op._gradient_function


def override_gradient(op: tf.Operation, function: Callable[..., Any]) -> None:
    op._gradient_function = function


def has_mapped_gradient(op: tf.Operation) -> bool:
    """Whether `op` was made under a `gradient_override_map`, as by `tf.custom_gradient`."""
    return _attribute(op, "_gradient_op_type") is not None


def is_compiled_call(op: tf.Operation) -> bool:
    return bool(_attribute(op, "_XlaMustCompile"))


def is_made_by_while_loop(op: tf.Operation) -> bool:
    return _attribute(op, "_num_original_outputs") is not None


def _attribute(op: tf.Operation, name: str) -> Any:
    try:
        return op.get_attr(name)
    except ValueError:
        return None


def eager_id(tensor: tf.Tensor) -> int:
    """Unlike `id`, never given to a later tensor."""
    return tensor._id


def erase_from_tapes(tensor: tf.Tensor) -> None:
    """Has the active tapes drop the op that made an eager tensor which no op has used yet."""
    pywrap_tfe.TFE_Py_TapeSetDeleteTrace(tensor._id)


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Lets new tapes record. They would not under `stop_recording`, or while forward mode works."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        with forwardprop_util.push_forwardprop_state():
            yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def watching_ops(note: Callable[[tuple[Any, ...]], None]) -> Iterator[None]:
    """Passes `note` the type, inputs, attributes and outputs of each op that this thread runs."""

    def callback(*op: Any, **_: Any) -> None:
        note(op[:4])

    with _op_callback_lock:
        op_callbacks.add_op_callback(callback)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(callback)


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


def forget_last_call(layer: Any) -> None:
    """Drops the node that a symbolic call has just added to a Keras layer."""
    layer._inbound_nodes.pop()


def function_options(function: Any) -> dict[str, Any]:
    """The arguments that a `tf.function` was made with."""
    names = ("autograph", "jit_compile", "reduce_retracing")
    return {name: getattr(function, f"_{name}") for name in names}


def is_variable(handle: tf.Tensor) -> bool:
    return len(variable_specs(handle)) == 1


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


def create_op(
    graph: tf.Graph,
    op_type: str,
    inputs: list[tf.Tensor],
    dtypes: list[tf.DType],
    name: str,
    attrs: dict[str, Any],
) -> tf.Operation:
    """`graph.create_op`, without the time that its deprecation check takes."""
    return graph._create_op_internal(op_type, inputs, dtypes, name=name, attrs=attrs)


def trace_again(
    make: Callable[..., Any], function_type: Any, type_context: Any, graph: tf.Graph, options: Any
) -> Any:
    """What `TRACE_MAKER` made of these arguments, anew."""
    status = ag_ctx.Status.ENABLED if options.autograph else ag_ctx.Status.DISABLED
    with ag_ctx.ControlStatusCtx(status, options.autograph_options):
        trace = make(function_type, type_context, FuncGraph(graph.name), options)
    trace._garbage_collector.release()  # A gradient may need the graph when the trace is gone.
    return trace


def creation_context(graph: tf.Graph) -> tuple[Any, ...]:
    """What gives a new op its control inputs and its device. It is hashable."""
    devices = [spec.display_name for spec in graph._device_function_stack.peek_objs()]
    awaited = [op for own in graph._control_dependencies_stack for op in own.control_inputs]
    return *awaited, *graph._colocation_stack.peek_objs(), *devices


def before_first_read(
    graph: tf.Graph, watched: Collection[tf.Operation], action: Callable[[], None]
) -> None:
    """Calls `action` once, just before `graph` gets an op that reads one of `watched`."""
    create, pending = graph._create_op_internal, [action]

    def create_op(op_type: str, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        if pending and any(tf.is_symbolic_tensor(x) and x.op in watched for x in inputs):
            pending.pop()()
        return create(op_type, inputs, *args, **kwargs)

    graph._create_op_internal = create_op


def update_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def add_control_inputs(op: tf.Operation, others: Iterable[tf.Operation]) -> None:
    op._add_control_inputs(list(others))


def set_control_inputs(op: tf.Operation, others: Iterable[tf.Operation]) -> None:
    others = list(others)
    op._remove_all_control_inputs()
    op._add_control_inputs(others)


@contextlib.contextmanager
def without_control_dependencies(graph: tf.Graph) -> Iterator[None]:
    """`graph.control_dependencies(None)` alone would also forget that XLA compiles the graph."""
    context = graph._get_control_flow_context()
    with graph.control_dependencies(None):
        graph._set_control_flow_context(context)
        yield


def variable_specs(handle: tf.Tensor) -> list[tf.TensorSpec]:
    contents = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return [tf.TensorSpec(tf.TensorShape(part.shape), part.dtype) for part in contents]


def is_static_table(handle: tf.Tensor) -> bool:
    """For an eager handle. All tables have one type, so only its name tells a `StaticHashTable`.

    That is a number, or starts with "hash_table_". A mutable table's starts with "table_".
    """
    return re.search(r'ResourceHandle\(name="(\d|hash_table_)', str(handle)) is not None


def in_xla_context() -> bool:
    return not tf.executing_eagerly() and is_compiled_by_xla(tf.compat.v1.get_default_graph())


def compiles_dead_ops(graph: tf.Graph) -> bool:
    """Whether XLA will compile even the ops of `graph` that nothing reads, as older releases do."""
    return RELEASE < (2, 22) and is_compiled_by_xla(graph)


def eager_device() -> str:
    return eager_context().device_name


def takes_training(layer: Any) -> bool:
    return layer._call_has_training_arg


def with_paths(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return nest.flatten_with_tuple_paths(structure)


def reset_dropout_masks(layer: Any) -> None:
    layer._maybe_reset_dropout_masks(layer.cell)


def get_keras_mask(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def seconds_spent_tracing() -> float:
    """The time that all `tf.function`s of this process have taken to build their graphs."""
    return tracing_compilation._graph_building_time_counter.get_cell().value() / 1e6


def run_independently(op: tf.Operation) -> None:
    """Keeps `tf.function` from making a stateful op wait for those that were made before it."""
    if (manager := getattr(op.graph, "experimental_acd_manager", None)) is not None:
        manager.run_independently(op)


def is_forward_control_flow(graph: tf.Graph) -> bool:
    """Whether `graph` is a loop's body or a branch, and not the gradient of one."""
    kinds = control_flow_v2_func_graphs
    return type(graph) in (kinds.WhileBodyFuncGraph, kinds.CondBranchFuncGraph)


def have_same_tapes(source: tf.Tensor, result: tf.Tensor) -> bool:
    """Whether each tape that watches `source` is sure to watch `result`, which is made from it."""
    # Each count is 0, 1, or 2 for "several tapes, or a persistent one".
    counts = [pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes([x]) for x in (source, result)]
    return counts[0] == counts[1] < 2


def place_further_ops(graph: tf.Graph, device_of: Callable[[tf.Operation], str]) -> None:
    """`graph.device(device_of)`, for the rest of the graph's trace."""
    graph._add_device_to_stack(device_of)


def colocate(op: tf.Operation, other: tf.Operation) -> None:
    groups = tf.compat.v1.AttrValue.ListValue(s=other.colocation_groups())
    op._set_attr("_class", tf.compat.v1.AttrValue(list=groups))


def variables_used(graph: tf.Graph) -> list[tf.Variable]:
    """Those of a function that is still being traced, and of the functions inside it."""
    return list(getattr(graph, "_watched_variables", ()))


def allocator_limit(device: str) -> int:
    """The most bytes that TensorFlow may allocate on an accelerator; 0 if it does not say."""
    # `device_lib.list_local_devices` would create the devices anew, and claim their memory.
    context.ensure_initialized()
    devices = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        names = [
            pywrap_tfe.TF_DeviceListName(devices, index)
            for index in range(pywrap_tfe.TF_DeviceListCount(devices))
        ]
        wanted = tf.DeviceSpec.from_string(device)
        ending = f"/device:{wanted.device_type}:{wanted.device_index or 0}"
        own = [index for index, name in enumerate(names) if name.endswith(ending)]
        return pywrap_tf_session.TF_DeviceListMemoryBytes(devices, own[0]) if own else 0
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def is_autograph_on() -> bool:
    return ag_ctx.control_status_ctx().status is not ag_ctx.Status.DISABLED


def xla_program(
    function: Any,
    specs: Sequence[tf.TensorSpec],
    values: Sequence[tf.Tensor],
    device: str,
    compiler: Callable[[bytes], bytes] | None = None,
) -> Any:
    """The `HloProto` of a concrete function whose inputs are `specs`, then `values`.

    `experimental_get_compiler_ir` takes no other shapes than those of the trace, and draws a random
    number, which would shift every seed after it.
    """
    stage = "hlo_serialized" if compiler else "optimized_hlo_proto_serialized"
    program = eager_context().get_compiler_ir(device, None, function.name, specs, values, stage)
    return hlo_pb2.HloProto.FromString(compiler(program) if compiler else program)
