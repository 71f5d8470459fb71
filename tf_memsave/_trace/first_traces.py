"""Tells a trace that will never run, which is not worth planning.

A `tf.function` whose first trace makes variables, as that of `fit` makes the optimizer's, gives
them their values and traces again. It runs the first trace only if a value needs its arguments.
"""

from collections.abc import Iterable

import tensorflow as tf

from tf_memsave._tf import operations


def is_traced_again(graph: tf.Graph, initial_values: Iterable[tf.Tensor]) -> bool:
    """`initial_values` are those of the variables that the function of `graph` has made so far."""
    pending = [value for value in initial_values if tf.is_symbolic_tensor(value)]
    if not pending or any(value.graph is not graph for value in pending):
        return False
    captured = {tensor.op for outer, tensor in graph.captures if not tf.is_symbolic_tensor(outer)}
    ops = operations.ancestors(pending)
    return not any(op.type == "Placeholder" and op not in captured for op in ops)
