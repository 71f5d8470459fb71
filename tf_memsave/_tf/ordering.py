"""The one way to make ops wait. TensorFlow runs an op as soon as its inputs exist.

A control edge holds an op back, but XLA ignores those. There a barrier does it.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_memsave._tf import internals

Nest = TypeVar("Nest")


def wait_for(earlier: Any, later: Nest, is_compiled: bool = False) -> Nest:
    """Returns `later`, with none of its dense tensors ready before those of both nests are.

    Under XLA a result is no longer a compile-time constant, so keep shapes and axes out of `later`.
    `is_compiled` says that XLA will compile the graph, where its context does not show it.
    """
    leaves = tf.nest.flatten(later)
    dense = [leaf for leaf in leaves if _is_dense(leaf)]
    everything = dense + [leaf for leaf in tf.nest.flatten(earlier) if _is_dense(leaf)]
    if not dense or tf.executing_eagerly():
        return later
    if is_compiled or internals.in_xla_context():
        ordered = internals.optimization_barrier(everything)
    else:
        # A control edge on the op itself would keep Grappler from fusing it with its neighbours.
        ready = tf.group([tf.identity(x) for x in everything])
        ordered = [behind(ready, x) for x in dense]
    for before, result in zip(dense, ordered):
        result.set_shape(before.shape)
    results = iter(ordered)
    return tf.nest.pack_sequence_as(later, [next(results) if _is_dense(x) else x for x in leaves])


def behind(gate: tf.Operation, tensor: tf.Tensor, name: str | None = None) -> tf.Tensor:
    """`tensor`, no sooner than `gate` has run."""
    with tf.control_dependencies([gate]):
        return tf.identity(tensor, name)


def hold_back(op: tf.Operation, gate: tf.Operation) -> None:
    """Makes an op that is already in the graph wait for `gate`."""
    internals.add_control_inputs(op, [gate])


def turn_among_effects(earlier: Sequence[tf.Tensor]) -> tf.Operation:
    """An op that does nothing, after `earlier`. `tf.function` keeps it in order with prints."""
    return tf.raw_ops.Assert(condition=True, data=[0, *earlier])


def zeros_after(earlier: Any, shape: Any, dtype: tf.DType) -> tf.Tensor:
    """Zeros that exist no sooner than `earlier`, and only for as long as they are used.

    The runtime makes a constant of up to 10 MiB of whatever follows from constants, across control
    edges too, and keeps two copies of it for good. So the zero is computed from a real value.
    """
    floats = [x for x in tf.nest.flatten(earlier) if _is_dense(x) and x.dtype.is_floating]
    zero = tf.zeros([], dtype)
    if floats and dtype != tf.string and not (tf.executing_eagerly() or internals.in_xla_context()):
        # The largest is the least likely to be a constant itself.
        zero = tf.cast(_false_from(max(floats, key=_extent)), dtype)
    return tf.broadcast_to(wait_for(earlier, zero), shape)


def _extent(tensor: tf.Tensor) -> tuple[float, int]:
    count = tensor.shape.num_elements()
    return math.inf if count is None else count, tensor.shape.rank or 0


def _false_from(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank == 0:
        return tensor < tensor
    first = tf.reshape(tensor, [-1])[:1]
    return tf.reduce_any(first < first)


def after_check(check: tf.Tensor | tf.Operation, value: Any) -> tf.Tensor:
    """`value`, once an assertion has passed, or XLA has compiled a tensor that it may refuse."""
    if not internals.in_xla_context():
        with tf.control_dependencies([check]):
            return tf.identity(value)
    # XLA would not follow a control edge.
    value = tf.convert_to_tensor(value)
    return value + 0 * tf.cast(tf.reduce_sum(check), value.dtype)


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.variant, tf.resource)


def _barrier_gradient(op: tf.Operation, *gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    # With the tape outside a compiled function, its gradient is traced in no XLA context.
    return wait_for([], list(gradients), is_compiled=True)


def _vectorized_barrier(batch: Any) -> list[Any]:
    """For `tape.jacobian`, which maps the backward pass over many gradients."""
    ordered = wait_for([], [wrapped.t for wrapped in batch.inputs], is_compiled=True)
    return [wrapped._replace(t=tensor) for wrapped, tensor in zip(batch.inputs, ordered)]


# TensorFlow has neither rule for the op; if a later release does, that one stands.
with contextlib.suppress(AssertionError):
    internals.register_vectorized("XlaOptimizationBarrier")(_vectorized_barrier)
with contextlib.suppress(KeyError):
    tf.RegisterGradient("XlaOptimizationBarrier")(_barrier_gradient)
