"""Runs a chunk's product with a large weight on a few of the weight's columns at a time.

A CPU kernel copies such an operand whole, however few rows the chunk has.
"""

import dataclasses
import functools
import itertools
import math

import tensorflow as tf

from tf_memsave._ops.axes import Axes, Chunk, Pieces
from tf_memsave._ops.products import untransposed
from tf_memsave._schedule import costs
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.ordering import wait_for


def are_due(op: tf.Operation, has_budget: bool) -> bool:
    """Narrow values are widened. Otherwise Eigen only reserves its copy, which a budget counts."""
    is_widened = any(x.dtype.size < tf.float32.size for x in op.inputs)
    return is_widened or (has_budget and not internals.uses_onednn())


def in_pieces(op: tf.Operation, axes: Axes) -> Axes:
    sizes = [(x.shape.num_elements() or 0) * x.dtype.size for x in op.inputs]
    found = [
        Pieces(operand, axis, list(axes.outputs[0]).index(label), min(count, length), size)
        for operand, size in enumerate(sizes)
        if size >= costs.SMALLEST_OPERAND_FOR_PIECES and len(sizes) == 2
        for count in [min(math.ceil(size / costs.PIECE_BYTES), costs.MOST_PIECES)]
        for axis, (label, length) in enumerate(zip(axes.inputs[operand], op.inputs[operand].shape))
        if label in axes.outputs[0] and label not in axes.inputs[1 - operand] and length > 1
    ]
    if not found:
        return axes
    found.sort(key=lambda pieces: (-pieces.whole_bytes, -pieces.parts))
    return dataclasses.replace(axes, pieces=found, emit=functools.partial(_product, axes, found))


def _product(
    axes: Axes, found: list[Pieces], op: tf.Operation, inputs: Tensors, chunk: Chunk
) -> Tensors:
    def product(operands: Tensors) -> tf.Tensor:
        if axes.emit is None:
            return cloning.clone(op, operands, op.name, same_shapes=False).outputs[0]
        return axes.emit(op, operands, chunk)[0]

    if (pieces := Pieces.for_split(found, chunk.split)) is None:
        return [product(inputs)]
    at, shape = pieces.operand, op.inputs[pieces.operand].shape
    weight = untransposed(inputs[at])
    is_turned = weight is not inputs[at]
    axis = 1 - pieces.axis if is_turned else pieces.axis
    bounds = [shape[pieces.axis] * i // pieces.parts for i in range(pieces.parts + 1)]
    results: Tensors = []
    for first, last in itertools.pairwise(bounds):
        weight = wait_for(results[-1:] or inputs[1 - at], weight)
        part = weight[(*[slice(None)] * axis, slice(first, last))]
        part = tf.transpose(part, [1, 0]) if is_turned else part
        results.append(product([*inputs[:at], part, *inputs[at + 1 :]]))
    return [tf.concat(results, pieces.result_axis)]
