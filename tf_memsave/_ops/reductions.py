"""Ops that reduce an axis or run along one, and losses."""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Known, Labels
from tf_memsave._ops.elementwise import from_the_end
from tf_memsave._ops.extents import ONE
from tf_memsave._ops.record import (
    FIRST,
    Record,
    ShapeOf,
    Trait,
    bytes_of,
    copy_of_input,
    like_input,
)
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.gradients import sum_dtype


def _reduction(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    reduced = {axis % max(len(labels), 1) for axis in known.ints(op.inputs[1])}
    keeps = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    result = [None if i in reduced else i for i in labels if keeps or i not in reduced]
    axes = Axes({0: labels}, {0: result}, dims=[ONE if i is None else None for i in result])
    if op.type == "Mean" and op.outputs[0].dtype.is_floating:
        axes.sums, axes.emit = True, _share_of_mean
    elif op.type == "Sum":
        axes.sums = True
        source = op.inputs[1]
        if source.op.type == "BroadcastGradientArgs" and keeps:
            # Which axes are summed is an assumption. The shape of the operand is exact.
            own = known.value(source.op.inputs[source.value_index])
            axes.dims = [ONE] * (len(labels) - len(own)) + list(own)
    return axes


def _share_of_mean(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    [mean] = cloning.clone(op, inputs, same_shapes=False).outputs
    dtype = sum_dtype(mean.dtype)
    for side in chunk.summed:
        mean = tf.cast(mean, dtype) * (tf.cast(side.size, dtype) / tf.cast(side.length, dtype))
    return [mean]


def _along_last_axis(op: tf.Operation, known: Known) -> Axes:
    labels = from_the_end(known.rank(op.inputs[0]))
    return Axes({0: labels}, {0: labels}, fixed={-1})


def _cross_entropy(op: tf.Operation, known: Known) -> Axes:
    targets = ["row"] if op.type.startswith("Sparse") else ["row", "class"]
    both = ["row", "class"]
    return Axes({0: both, 1: targets}, {0: ["row"], 1: both}, fixed={"class"})


def _in_top_k(op: tf.Operation, known: Known) -> Axes:
    return Axes({0: ["row", None], 1: ["row"]}, {0: ["row"]})


def _top_k(op: tf.Operation, known: Known) -> Axes:
    labels = [*range(known.rank(op.inputs[0]) - 1), None]
    dims = [*[None] * (len(labels) - 1), *known.value(op.inputs[1])]
    return Axes({0: labels}, {0: labels, 1: labels}, dims=dims)


def _segment_sum(op: tf.Operation, known: Known) -> Axes:
    labels, rank = range(known.rank(op.inputs[0])), known.rank(op.inputs[1])
    dims = [*known.value(op.inputs[2]), *[None] * (len(labels) - rank)]
    outputs: dict[int, Labels] = {0: ["segment", *labels[rank:]]}
    inputs: dict[int, Labels] = {0: labels, 1: labels[:rank]}
    return Axes(inputs, outputs, sums=True, has_one_axis=True, dims=dims, emit=_some_segments)


def _some_segments(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """The gradient of a few values picked from each row is such a sum, as large as all the rows."""
    if chunk.split.label != "segment":
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs
    values, ids, _ = inputs
    first, count, period = (tf.cast(n, ids.dtype) for n in (chunk.start, chunk.size, chunk.length))
    offsets = ids % period - first
    # A negative id adds to no segment.
    own = tf.where((offsets >= 0) & (offsets < count), ids // period * count + offsets, -1)
    return [tf.math.unsorted_segment_sum(values, own, chunk.dims[0])]


def _cumulative(op: tf.Operation, known: Known) -> Axes:
    values = op.inputs[0]
    labels = range(known.rank(values))
    axis = labels[known.ints(op.inputs[1])[0]]
    counts = op.type == "Cumsum" and values.op.type == "Fill" and values.dtype.is_integer
    if not counts or op.get_attr("reverse"):
        return Axes({0: labels}, {0: labels}, fixed={axis})

    # Keras' causal mask numbers its rows by summing ones. Earlier chunks hold the same values.
    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        [sums] = cloning.clone(op, inputs, same_shapes=False).outputs
        earlier = tf.cast(chunk.start, sums.dtype)
        return [sums + earlier * inputs[0] if chunk.split.label == axis else sums]

    return Axes({0: labels}, {0: labels}, positional={axis}, emit=emit)


def _transposed_input(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """A reduction merges adjacent axes of one kind, and has kernels for up to three that remain."""
    shape = shape_of(op.inputs[0])
    if len(shape) <= 3 or (axes := tf.get_static_value(op.inputs[1])) is None:
        return 0
    reduced = {axis % len(shape) for axis in axes.flat}
    kinds = (axis in reduced for axis, size in enumerate(shape) if size != 1)
    return bytes_of(op.inputs[0], shape_of) * (len(list(itertools.groupby(kinds))) > 3)


def _alignments(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """Two tables for each row, of its steps by its labels with a blank between each two."""
    steps, rows, _ = shape_of(op.inputs[0])
    places = 2 * math.prod(shape_of(op.inputs[2])) + rows
    tables = 2 * steps * places * op.inputs[0].dtype.size
    return 0 if device.is_gpu else tables + 2 * bytes_of(op.inputs[0], shape_of)


def _product_of_extents(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    if not values[0].ndim == values[1].size == 1:
        return None
    product = extents.product(values[0])
    return [np.array([product] if op.get_attr("keep_dims") else product, object)]


def _reducing(traits: Trait, **more: Any) -> Record:
    traits |= Trait.VIEW_IF_SAME_SIZE | Trait.XLA_IF_STATIC
    return Record(traits, _reduction, scratch=_transposed_input, **more)


RECORDS = {
    "Mean": _reducing(Trait.SUMS),
    "Sum": _reducing(Trait.SUMS, vanishes_with=FIRST),
    "Max Min": _reducing(Trait.COMPARES_IN_GRADIENT),
    "Prod": _reducing(Trait(0), arithmetic=_product_of_extents),
    "All Any": Record(Trait.XLA_IF_STATIC, _reduction),
    "ArgMax ArgMin": Record(axes=_reduction),
    "Cumsum": Record(Trait.XLA_IF_STATIC, _cumulative, scratch=copy_of_input),
    "Cumprod": Record(axes=_cumulative, scratch=copy_of_input),
    "CumulativeLogsumexp": Record(shape=like_input(), scratch=copy_of_input),
    "LogSoftmax Softmax": Record(
        Trait.IN_PLACE | Trait.SLOW | Trait.XLA_IF_STATIC, _along_last_axis, passes=2
    ),
    "SoftmaxCrossEntropyWithLogits": Record(axes=_cross_entropy, scratch=copy_of_input),
    "SparseSoftmaxCrossEntropyWithLogits": Record(axes=_cross_entropy),
    "CTCLoss CTCLossV2": Record(scratch=_alignments),
    "InTopKV2": Record(axes=_in_top_k),
    "TopKV2": Record(axes=_top_k, largest=lambda op: op.inputs[0].shape.as_list()),
    "UnsortedSegmentSum": Record(axes=_segment_sum),
    """NthElement SegmentMax SegmentMaxV2 SegmentMin SegmentMinV2 UnsortedSegmentMax
    UnsortedSegmentMin""": Record(Trait.COMPARES_IN_GRADIENT),
}
