"""The largest result of an op that selects from its input, by how much the data decides."""

import math

import tensorflow as tf

from tf_memsave._tf import cloning

_NO_LARGER_THAN_THE_INPUT = ("Slice", "TopKV2", "Unique", "UniqueV2", "UniqueWithCounts")


def largest_shape(op: tf.Operation) -> list[int] | None:
    """The bound on every output of an op whose inputs have definite shapes, if it has one."""
    first = op.inputs[0].shape.as_list() if op.inputs else []
    if op.type in _NO_LARGER_THAN_THE_INPUT:
        return first
    if op.type == "Where":
        return [math.prod(first), len(first)]
    if op.type == "DynamicPartition":
        parts = op.inputs[1].shape
        return [parts.num_elements(), *first[parts.rank :]]
    if op.type == "StridedSlice":
        return _whole_slice(op)
    return None


def _whole_slice(op: tf.Operation) -> list[int] | None:
    x, begin, _, strides = op.inputs
    steps = tf.get_static_value(strides)
    if steps is None or (steps < 0).any():
        return None
    with op.graph.as_default():
        ends = [tf.constant(n, begin.dtype, begin.shape) for n in (0, tf.int32.max)]
        shape = cloning.clone(op, [x, *ends, strides], "whole", same_shapes=False).outputs[0].shape
    return shape.as_list() if shape.is_fully_defined() else None
