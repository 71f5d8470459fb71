"""The patches through which a step's trace is followed. They exist only while one is traced.

They are global, so each one steps aside unless its caller is part of such a step, and while this
package traces and differentiates for itself (`own_work`).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_memsave._kernels.function import compiling
from tf_memsave._loops import requests
from tf_memsave._loops.options import LoopOptions
from tf_memsave._schedule.steps.planner import Strategy
from tf_memsave._tf import internals
from tf_memsave._tf.gradients import is_differentiable
from tf_memsave._tf.hooks import Hook, is_own_work
from tf_memsave._trace import grouped_convolutions, row_updates, tracing
from tf_memsave._trace.branches import ReplayedCond
from tf_memsave._trace.loops import loop_pass, recurrent_layers
from tf_memsave.layers._inner_loop import needs_stock_loop

_STOCK_LOOP_OWNERS = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)
_RETURNED_AS_TENSORS = (np.ndarray, np.generic, int, float, str, tf.Variable, keras.Variable)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in _HOOKS:
            stack.enter_context(hook)
        yield


def _hook(owner: Any, name: str, handler: Callable[..., Any]) -> Hook:
    @internals.skip_autograph
    def inside_steps(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trace = tracing.current()
        if trace is None or is_own_work():
            return original(*args, **kwargs)
        return handler(trace, original, *args, **kwargs)

    return Hook(owner, name, inside_steps)


def _enter_tape(trace: tracing.Trace, original: Callable[..., Any], /, tape: Any) -> Any:
    trace.note_tape()
    return original(tape)


def _gradient(
    trace: tracing.Trace,
    original: Callable[..., Any],
    /,
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    own = functools.partial(original, tape)
    return _differentiate(trace, own, target, sources, output_gradients, *args, **kwargs)


def _differentiate(
    trace: tracing.Trace,
    original: Callable[..., Any],
    /,
    target: Any,
    sources: Any,
    grad_ys: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # The first is a custom gradient with a tape of its own, the second that of a loop or a call.
    if trace.is_differentiating or "src_graph" in kwargs:
        return original(target, sources, grad_ys, *args, **kwargs)
    trace.takes_gradient = True
    weights = (x.value if isinstance(x, keras.Variable) else x for x in tf.nest.flatten(sources))
    trace.largest_weight = max([trace.largest_weight, *map(row_updates.bytes_of, weights)])
    with trace.gradient_call(target, grad_ys):
        gradients = original(target, sources, grad_ys, *args, **kwargs)
        # The caller must not hold a sum itself, or that could not be replaced by a running one.
        return tf.nest.map_structure(_through_identity, gradients)


def _through_identity(gradient: Any) -> Any:
    is_sum = tf.is_symbolic_tensor(gradient) and gradient.op.type == "AddN"
    return tf.identity(gradient) if is_sum else gradient


def _call_function(
    trace: tracing.Trace, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Traces the body of a nested `tf.function` into the step, where the planner can see it."""
    if hasattr(function, "concrete_functions"):  # It is loaded, and has no Python body.
        return original(function, *args, **kwargs)
    graph = tf.compat.v1.get_default_graph()
    starts_xla = internals.asks_for_xla(function) and not internals.is_compiled_by_xla(graph)
    if starts_xla or internals.function_attributes(function):
        # It must stay a call. An earlier trace would hide its gradients from us, and ours is not
        # for others to reuse.
        return original(internals.with_body(function, _for_step(trace, function)), *args, **kwargs)
    if function.input_signature is None:
        args, kwargs = _converted((args, kwargs), np.ndarray | np.generic)
    else:
        args, kwargs = _fitted_to_signature(function, args, kwargs)
    args, kwargs = _across_call((args, kwargs))
    with internals.own_op_seeds(graph):
        result = internals.body_of(function)(*args, **kwargs)
    return _across_call(_as_results_of_one_op(_converted(result, _RETURNED_AS_TENSORS)))


def _as_results_of_one_op(results: Any) -> Any:
    """A tape gives the unused results of a call a gradient of zeros, where it would give None.

    It matters to an optimizer, which skips a weight with no gradient and so does not decay it.
    """
    leaves = tf.nest.flatten(results)
    floats = [x for x in leaves if isinstance(x, tf.Tensor) and is_differentiable(x.dtype)]
    if len(floats) < 2:
        return results
    joined = dict(zip(map(id, floats), tf.identity_n(floats)))
    return tf.nest.pack_sequence_as(results, [joined.get(id(x), x) for x in leaves])


def _for_step(trace: tracing.Trace, function: Any) -> Callable[..., Any]:
    """The body of `function`, which tells the loop pass that its graph is the step's own."""

    @internals.skip_autograph
    @functools.wraps(function.python_function, updated=())
    def body(*args: Any, **kwargs: Any) -> Any:
        trace.loop_pass.own_graphs.add(tf.compat.v1.get_default_graph())
        return internals.body_of(function)(*args, **kwargs)

    return body


def _across_call(structure: Any) -> Any:
    """A call passes on new tensors: they carry no Keras mask, and a tape tells them apart."""

    def renewed(leaf: Any) -> Any:
        # The uses of a variable are ordered by its handle, which must therefore stay the same.
        is_data = isinstance(leaf, tf.Tensor) and leaf.dtype != tf.resource
        return tf.identity(leaf) if is_data else leaf

    return tf.nest.map_structure(renewed, structure)


def _converted(structure: Any, types: Any) -> Any:
    """A copy with tensors for the leaves of `types`, as a `tf.function` would pass on."""
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, types) else leaf, structure
    )


def _fitted_to_signature(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def fitted(spec: Any, value: Any) -> Any:
        if isinstance(spec, dict):
            return {key: fitted(spec[key], item) for key, item in value.items()}
        if isinstance(spec, list | tuple):
            items = [fitted(*pair) for pair in zip(spec, value, strict=True)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not isinstance(spec, tf.TensorSpec):
            return value
        tensor = tf.convert_to_tensor(value, spec.dtype)
        spec.shape.assert_is_compatible_with(tensor.shape)
        return tensor

    bound = function.function_type.bind(*args, **kwargs)
    specs = function.input_signature
    return (*map(fitted, specs, bound.args), *bound.args[len(specs) :]), bound.kwargs


def _trace_inner_graph(
    trace: tracing.Trace,
    original: Callable[..., Any],
    /,
    name: str,
    python_func: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def body(*args: Any, **kwargs: Any) -> Any:
        return trace.run_inner(lambda: python_func(*args, **kwargs))

    return original(name, body, *args, **kwargs)


def _make_variable(
    trace: tracing.Trace, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    original(*args, **kwargs)
    trace.note_initializers(kwargs.get("add_initializers_to") or [])


def _vectorize(_: tracing.Trace, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # `pfor` copies the ops that are made meanwhile, and a copy has no custom gradient.
    with requests.built_at_once(), loop_pass.objecting("it is part of a vectorized map"):
        return original(*args, **kwargs)


def _inner_loop(
    trace: tracing.Trace,
    original: Callable[..., Any],
    layer: keras.layers.RNN,
    /,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> Any:
    as_stock = functools.partial(original, layer, sequences, initial_state, mask, training)
    is_stock = any(type(layer).inner_loop is owner.inner_loop for owner in _STOCK_LOOP_OWNERS)
    if not (trace.routes_layers and is_stock) or loop_pass.is_objecting():
        return as_stock()
    is_idle = trace.options.is_implied and recurrent_layers.gains_nothing_forward(
        layer, sequences, initial_state, trace.batch
    )
    if is_idle or needs_stock_loop(sequences, initial_state, LoopOptions()):
        with loop_pass.objecting("Keras' own loop suits this layer better"):
            return as_stock()
    with compiling.unasked(trace.batch):
        results, reason = recurrent_layers.inner_loop(
            layer, sequences, initial_state, mask, training, as_stock
        )
    if reason is None:
        trace.routed_layers.append(layer.name)
    else:
        trace.loop_pass.note_keras_loop(layer.name, reason)
    return results


def _build_while(
    trace: tracing.Trace,
    original: Callable[..., Any],
    starts: list[tf.Tensor],
    cond: tf.Graph,
    body: tf.Graph,
    /,
    **options: Any,
) -> Any:
    def as_while(starts: Any) -> Any:
        return original(starts, cond, body, **options)

    results = None
    if trace.routes_layers and not trace.is_differentiating:
        name, objection = options["name"].rstrip("/"), None
        if trace.options.strategy is not Strategy.MEMORY:
            objection = f"checkpoints={trace.options.checkpoints!r} does not recompute loops"
        with compiling.unasked(trace.batch):
            results = trace.loop_pass.run(name, starts, cond, body, as_while, objection)
    if results is None:
        return as_while(starts)
    trace.routed_layers.append(name)
    return results


def _build_if(
    trace: tracing.Trace,
    original: Callable[..., Any],
    /,
    predicate: tf.Tensor,
    *parts: Any,
    **options: Any,
) -> Any:
    """`parts` are the graphs of the two branches, and then what each of them captures."""
    build = functools.partial(original, predicate, *parts, **options)
    if trace.may_replay_branches and not options.get("building_gradient", True):
        cond = ReplayedCond(parts[:2], parts[2:])
        if cond.is_worthwhile:
            return cond.run(build, predicate, trace.planning_branches)
    return build()


def _time_distributed(
    trace: tracing.Trace,
    original: Callable[..., Any],
    layer: keras.layers.TimeDistributed,
    /,
    inputs: Any,
    training: Any = None,
    mask: Any = None,
) -> Any:
    """Keras calls a `Dense` once for each step, which leaves no time axis to chunk."""
    inner = layer.layer
    is_plain = type(inner) is keras.layers.Dense and "call" not in vars(inner)
    is_plain = is_plain and inner.activation in vars(keras.activations).values()
    fits = mask is None or inputs.shape[:2].is_compatible_with(mask.shape[:2])
    if not (trace.options.may_chunk and is_plain and fits):
        return original(layer, inputs, training=training, mask=mask)
    # A loss must not find the logits behind a softmax, since it would not without us.
    return tf.identity(inner.call(inputs))


def _size(
    _: tracing.Trace, original: Callable[..., Any], /, tensor: Any, *args: Any, **options: Any
) -> Any:
    """As a constant the size would wrap around at once. `counts` can widen the op."""
    if tf.is_symbolic_tensor(tensor) and (tensor.shape.num_elements() or 0) > tf.int32.max:
        options["optimize"] = False
    return original(tensor, *args, **options)


def _convolve(
    trace: tracing.Trace, original: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    if len(args) != 2 or not (trace.routes_layers and trace.options.may_chunk):
        return original(*args, **options)
    return grouped_convolutions.convolve(original, *args, **options)


def _update(
    trace: tracing.Trace,
    original: Callable[..., Any],
    extended: Any,
    /,
    var: Any,
    fn: Callable[..., Any],
    args: Any = (),
    *more: Any,
    **options: Any,
) -> Any:
    """An optimizer updates each weight through here. XLA needs no help: it fuses the update."""

    def apply(args: tuple) -> Any:
        return original(extended, var, fn, args, *more, **options)

    is_large = row_updates.is_worthwhile(var, trace.largest_weight)
    is_plain = not (tf.distribute.has_strategy() or internals.in_xla_context())
    if not (is_large and is_plain and trace.routes_layers and trace.options.may_chunk):
        return apply(args)
    result, is_in_rows = row_updates.update(apply, var, args)
    if is_in_rows:
        trace.routed_layers.append(var.name)
    return result


def _call_operation(
    trace: tracing.Trace, original: Callable[..., Any], operation: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A layer comes here once it has opened its name scope."""
    if isinstance(operation, keras.Layer):
        trace.note_layer(operation)
    return original(operation, *args, **kwargs)


_HOOKS = (
    _hook(keras.Operation, "__call__", _call_operation),
    _hook(keras.layers.TimeDistributed, "call", _time_distributed),
    _hook(*internals.SIZE_MAKER, _size),
    _hook(*internals.KERAS_CONVOLUTION, _convolve),
    _hook(tf.distribute.StrategyExtended, "update", _update),
    _hook(tf.GradientTape, "__enter__", _enter_tape),
    _hook(tf.GradientTape, "gradient", _gradient),
    _hook(*internals.GRAPH_GRADIENTS, _differentiate),
    _hook(internals.Function, "__call__", _call_function),
    _hook(internals.func_graph_module, "func_graph_from_py_func", _trace_inner_graph),
    _hook(*internals.VARIABLE_IN_TRACE, _make_variable),
    _hook(*internals.WHILE_OP_BUILDER, _build_while),
    _hook(*internals.IF_OP_BUILDER, _build_if),
    _hook(*internals.VECTORIZER, _vectorize),
    *(_hook(owner, "inner_loop", _inner_loop) for owner in _STOCK_LOOP_OWNERS),
)
