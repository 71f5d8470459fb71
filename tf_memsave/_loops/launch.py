"""Runs a sweep through a trace that serves every sequence length, where that is possible."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._loops.kernel import Tensors
from tf_memsave._loops.shapes import is_known_to_be
from tf_memsave._loops.sweep import Loop
from tf_memsave._loops.traces import call_traced, rank_only
from tf_memsave._schedule.plan import Plan


def shares_traces(loop: Loop) -> bool:
    """Unrolling and XLA need the counts at trace time, and swapping needs its ops in plain view."""
    control = loop.control
    return tf.executing_eagerly() or not (control.unrolled or control.in_xla or control.swap)


def launch(loop: Loop, fn: Callable[..., Any], *args: Any, sequences: Tensors) -> Any:
    """Returns `fn(loop, *args)`. `sequences` are the arguments that have a time axis."""
    if not shares_traces(loop):
        return fn(loop, *args)
    timed = {id(sequence) for sequence in sequences}

    def shape_of(tensor: tf.Tensor) -> tf.TensorShape:
        if loop.kernel.is_polymorphic:
            return rank_only(tensor)
        if id(tensor) not in timed:
            return tensor.shape
        step_shape = loop.order.without_time(tensor.shape.as_list())
        return tf.TensorShape(loop.order.with_time(step_shape, None))

    def bound(*args: Any) -> Any:
        return fn(loop, *args)

    bound.__name__ = fn.__name__
    return call_traced((fn, loop.key), bound, *args, shape_of=shape_of)


def as_arguments(loop: Loop, plan: Plan) -> Plan:
    """Makes tensors of the counts, but for the few values that make a trace simpler."""
    if not shares_traces(loop):
        return plan
    simple: dict[str, Any] = {"lanes": plan.lanes}
    for case in (
        {"kept": 0},
        {"kept": 1},
        {"slots": 0},
        {"segment": 1} if loop.kernel.longest_segment == 1 else {},
        {"block": 1, "stride": 1, "longer": 0},
        {"intervals": 0},
    ):
        if all(is_known_to_be(getattr(plan, name), value) for name, value in case.items()):
            simple |= case
    counts = {name: tf.convert_to_tensor(value, tf.int32) for name, value in plan._asdict().items()}
    return Plan(**(counts | simple))
