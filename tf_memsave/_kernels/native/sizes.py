"""The memory that the native ops take."""

import tensorflow as tf

from tf_memsave._schedule import costs
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf.aliases import Index, Real
from tf_memsave._tf.shapes import byte_count, minimum, real


def sizes_of(
    batch: Index,
    *,
    state: Index,
    reserve: Index,
    working: Index,
    one_step: Index,
    fixed_bytes: Real,
) -> Sizes:
    """All but `fixed_bytes` are the floats of one row: an unknown batch size then adds few ops."""
    row = byte_count([batch], tf.float32)
    # The state and its gradient, each before and after the span.
    fixed = real(4 * state + one_step) * row + fixed_bytes
    # No tensor shows what the executor and the allocator take. As measured, half as much.
    fixed += minimum(fixed / 2, costs.MOST_RUNTIME_BYTES)
    return Sizes(real(state) * row, real(reserve) * row, real(working) * row, fixed)


def whole_panels(columns: Index) -> Index:
    return (columns + 31) // 32 * 32


def padded(units: Index) -> Index:
    """No less than `padded_units` in c/layer.h."""
    return (units + 31) // 16 * 16
