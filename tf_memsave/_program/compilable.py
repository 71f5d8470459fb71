"""Decides whether XLA can compile a step function and give the same results.

XLA drops assertions, clamps bad indices, draws other random numbers, and is slow at convolutions
on a CPU. So only ops with the trait `XLA` or `XLA_IF_STATIC` are trusted.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import xla_lowering

_DTYPES = frozenset({tf.bool, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64})


def is_safe(ops: Sequence[tf.Operation]) -> bool:
    """Whether XLA may run all `ops`, which come in the order in which they were made."""
    from_data: set[tf.Operation] = set()
    for op in ops:
        if any(tensor.dtype not in _DTYPES for tensor in op.outputs):
            return False
        if traits.has(op, Trait.SHAPE):
            continue
        data = [tensor for tensor in op.inputs if tensor.op in from_data]
        if xla_lowering.differs(op):
            return False
        is_structural = traits.has(op, Trait.XLA_IF_STATIC) and not any(
            x.dtype.is_integer for x in data
        )
        if not (is_structural or traits.has(op, Trait.XLA) or _divides_by_constant(op)):
            return False
        # Floating values are hidden from XLA, so even their constants can give no shape or axis.
        if data or op.type == "Placeholder" or any(y.dtype.is_floating for y in op.outputs):
            from_data.add(op)
    return True


def _divides_by_constant(op: tf.Operation) -> bool:
    """TensorFlow refuses an integer division by zero, where XLA makes up a result."""
    if op.type not in ("FloorDiv", "FloorMod"):
        return False
    divisor = tf.get_static_value(op.inputs[1])
    return divisor is not None and bool(np.all(divisor != 0))
