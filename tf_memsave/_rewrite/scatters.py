"""Sums a sparse update by row before it is applied, where it has far more rows than its variable.

A table that is looked up for each pair of positions has such a gradient. The update must exist
whole, but its sum can be taken a chunk at a time.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_memsave._analysis.shapes import rough_bytes
from tf_memsave._schedule import costs
from tf_memsave._tf import internals, placement

_ADDITIONS = ("ResourceScatterAdd", "ResourceScatterSub")


def sum_by_row(ops: Sequence[tf.Operation]) -> None:
    shapes = {id(op.inputs[0]): op.outputs[0].shape for op in ops if op.type == "ReadVariableOp"}
    for op in (op for op in ops if op.type in _ADDITIONS):
        handle, indices, updates = op.inputs
        shape = shapes.get(id(handle), tf.TensorShape(None))
        if not (shape.is_fully_defined() and indices.shape.rank == 1 and updates.shape.rank):
            continue
        table = shape.num_elements() * updates.dtype.size
        # An unknown count of rows is taken to be large beside a table that is tiny.
        is_tiny = not updates.shape.is_fully_defined() and table <= costs.LARGEST_TINY_TABLE
        if not is_tiny and rough_bytes(updates) < max(costs.SMALLEST_SCATTER_TO_SUM, 4 * table):
            continue
        with placement.beside(op, f"{op.name}/"):
            sums = tf.math.unsorted_segment_sum(updates, indices, shape[0])
            rows = tf.range(shape[0], dtype=indices.dtype)
            # An input can be swapped only for one whose shape may be the same.
            rows, sums = (
                tf.raw_ops.PlaceholderWithDefault(input=x, shape=[None, *x.shape[1:]])
                for x in (rows, sums)
            )
        internals.update_input(op, 1, rows)
        internals.update_input(op, 2, sums)
