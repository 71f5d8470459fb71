"""Ops that move, repeat or pick values."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Known, Labels, NoRule
from tf_memsave._ops.elementwise import from_the_end, pointwise
from tf_memsave._ops.extents import ONE, ZERO, Extent
from tf_memsave._ops.record import (
    ALL,
    FIRST,
    Record,
    Trait,
    copies_of_all,
    each,
    like_input,
)
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors


def all_but(rank: int, *axes: int) -> Labels:
    return [None if i in [axis % rank for axis in axes] else i for i in range(rank)]


def _reshape(op: tf.Operation, known: Known) -> Axes:
    before, after = known.dims(op.inputs[0]), list(known.value(op.inputs[1]))
    total, rest = extents.product(before), extents.product(n for n in after if n.factor >= 0)
    if Extent(-1) in after:
        after[after.index(Extent(-1))] = left = extents.quotient(total, rest)
        if rest.static:
            extents.assume_equal(left * rest, total)
    elif not extents.assume_equal(total, rest):
        raise NoRule
    if any(n.factor < 0 for n in after):
        raise NoRule
    after = [n + (extents.quotient(total, -rest) + 1) * extents.is_negative(n) for n in after]
    unlabelled: list[Labels] = [[None] * len(dims) for dims in (before, after)]
    return Axes({0: unlabelled[0]}, {0: unlabelled[1]}, dims=after, shape_input=1, reshapes=True)


def _expand_dims(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    axis = known.ints(op.inputs[1])[0] % (len(labels) + 1)
    result = [*labels[:axis], None, *labels[axis:]]
    return Axes({0: labels}, {0: result}, dims=[ONE if i is None else None for i in result])


def _squeeze(op: tf.Operation, known: Known) -> Axes:
    dims, named = known.dims(op.inputs[0]), op.get_attr("squeeze_dims")
    if not named and any(extent.unknowns for extent in dims):
        raise NoRule
    labels = all_but(len(dims), *(named or [i for i, n in enumerate(dims) if n == ONE]))

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        return [tf.reshape(inputs[0], chunk.dims)]  # A chunk of one position must keep its axis.

    return Axes({0: labels}, {0: [i for i in labels if i is not None]}, emit=emit)


def _ensure_shape(op: tf.Operation, known: Known) -> Axes:
    axes = pointwise(op, known)
    axes.emit = lambda op, inputs, chunk: inputs
    return axes


def _bitcast(op: tf.Operation, known: Known) -> Axes:
    if op.inputs[0].dtype.size != op.outputs[0].dtype.size:
        raise NoRule
    return pointwise(op, known)


def _transpose(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    order, source = [labels[axis] for axis in known.ints(op.inputs[1])], op.inputs[0]
    turns_product = source.op.type == "BatchMatMulV2" and order == [*labels[:-2], *labels[:-3:-1]]
    may_swap = turns_product and source.dtype.is_floating and len(source.consumers()) == 1
    return Axes({0: labels}, {0: order}, emit=_swapped_product if may_swap else None)


def _swapped_product(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """`tf.einsum` may transpose attention scores, which takes half as long as computing them."""
    product = inputs[0].op
    if product.type != "BatchMatMulV2":
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs
    (a, b), (a_turned, b_turned) = product.inputs, map(product.get_attr, ("adj_x", "adj_y"))
    return [
        tf.raw_ops.BatchMatMulV2(x=b, y=a, adj_x=not b_turned, adj_y=not a_turned, name=op.name)
    ]


def _fill(op: tf.Operation, known: Known) -> Axes:
    dims = known.value(op.inputs[0])
    return Axes({}, {0: range(len(dims))}, dims=dims, shape_input=0)


def _broadcast_to(op: tf.Operation, known: Known) -> Axes:
    before, after = known.dims(op.inputs[0]), known.value(op.inputs[1])
    for own, extent in zip(before[::-1], after[::-1]):
        if own.assumed != ONE and not extents.assume_equal(own, extent):
            raise NoRule
    labels = [from_the_end(len(dims)) for dims in (before, after)]
    return Axes({0: labels[0]}, {0: labels[1]}, dims=after, shape_input=1)


def _tile(op: tf.Operation, known: Known) -> Axes:
    dims, counts = known.dims(op.inputs[0]), known.value(op.inputs[1])
    labels = [i if ONE in (n.assumed, counts[i]) else None for i, n in enumerate(dims)]

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        own = [
            chunk.dims[i] if n.assumed == ONE else chunk.evaluate(counts[i])
            for i, n in enumerate(dims)
        ]
        return [tf.tile(inputs[0], own)]

    return Axes({0: labels}, {0: labels}, dims=[n * k for n, k in zip(dims, counts)], emit=emit)


def _concat(op: tf.Operation, known: Known) -> Axes:
    parts = [known.dims(x) for x in op.inputs[:-1]]
    labels = all_but(len(parts[0]), *known.ints(op.inputs[-1]))
    dims = [extents.total(*own) if i is None else None for i, own in zip(labels, zip(*parts))]
    return Axes(dict.fromkeys(range(len(parts)), labels), {0: labels}, dims=dims)


def _offsets(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    axis, *shapes = values
    if (index := axis.item().static) is None:
        return None
    offsets = np.full((len(shapes), len(shapes[0])), ZERO)
    offsets[1:, index] = [*itertools.accumulate(shape[index] for shape in shapes[:-1])]
    return list(offsets)


def _split(op: tf.Operation, known: Known) -> Axes:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    dims, count = known.dims(op.inputs[value]), len(op.outputs)
    labels = all_but(len(dims), *known.ints(op.inputs[axis]))
    even = [n // count if i is None and op.type == "Split" else None for i, n in zip(labels, dims)]
    return Axes({value: labels}, dict.fromkeys(range(count), labels), dims=even)


def _pack(op: tf.Operation, known: Known) -> Axes:
    labels = all_but(known.rank(op.inputs[0]) + 1, op.get_attr("axis"))
    each = [label for label in labels if label is not None]
    return Axes(dict.fromkeys(range(len(op.inputs)), each), {0: labels})


def _unpack(op: tf.Operation, known: Known) -> Axes:
    labels = all_but(known.rank(op.inputs[0]), op.get_attr("axis"))
    each = [label for label in labels if label is not None]
    return Axes({0: labels}, dict.fromkeys(range(len(op.outputs)), each))


def _reverse_or_roll(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    moved = [labels[i] for i in known.ints(op.inputs[-1])]
    if op.type == "Roll":
        return Axes({0: labels}, {0: labels}, fixed=moved)
    return Axes({0: labels}, {0: labels}, mirrored=dict.fromkeys(moved, ((), (0,))))


def _gather(op: tf.Operation, known: Known) -> Axes:
    values, rank = range(known.rank(op.inputs[0])), known.rank(op.inputs[1])
    axis, shared = values[known.ints(op.inputs[2])[0]], op.get_attr("batch_dims")
    shared += rank if shared < 0 else 0
    picks = [("pick", i) for i in range(shared, rank)]
    inputs: dict[int, Labels] = {0: all_but(len(values), axis), 1: [*values[:shared], *picks]}
    return Axes(inputs, {0: [*values[:axis], *picks, *values[axis + 1 :]]})


def _gather_nd(op: tf.Operation, known: Known) -> Axes:
    values, (*rows, depth) = range(known.rank(op.inputs[0])), known.dims(op.inputs[1])
    if depth.static is None:
        raise NoRule
    picks, rest = [("pick", i) for i in range(len(rows))], values[depth.static :]
    return Axes({0: [*[None] * depth.static, *rest], 1: [*picks, None]}, {0: [*picks, *rest]})


def _scatter_nd(op: tf.Operation, known: Known) -> Axes:
    (*rows, depth), dims = known.dims(op.inputs[0]), known.value(op.inputs[2])
    if depth.static is None or not op.outputs[0].dtype.is_floating:
        raise NoRule
    picks, rest = [("pick", i) for i in range(len(rows))], range(depth.static, len(dims))
    inputs: dict[int, Labels] = {0: [*picks, None], 1: [*picks, *rest]}
    return Axes(inputs, {0: [*[None] * depth.static, *rest]}, sums=True, dims=dims, shape_input=2)


def _one_hot(op: tf.Operation, known: Known) -> Axes:
    labels = all_but(known.rank(op.inputs[0]) + 1, op.get_attr("axis"))
    [depth] = known.value(op.inputs[1])
    dims = [depth if label is None else None for label in labels]
    return Axes({0: [i for i in labels if i is not None]}, {0: labels}, dims=dims)


def _common_shape(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    result = each(extents.broadcast, *_of_one_rank(values))
    return None if None in result.flat else [result]


def _axes_to_sum(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    if _common_shape(op, values) is None:
        return None
    shapes = _of_one_rank(values)
    summed = ([Extent(i) for i, n in enumerate(own) if n.assumed == ONE] for own in shapes)
    return [np.array(axes, object) for axes in summed]


def _of_one_rank(shapes: list[np.ndarray]) -> list[np.ndarray]:
    rank = max(map(len, shapes))
    return [np.array([ONE] * (rank - len(shape)) + [*shape], object) for shape in shapes]


def _range(op: tf.Operation, known: Known) -> Sequence[Extent]:
    [start], [stop], [step] = *map(known.value, op.inputs[:2]), known.ints(op.inputs[2])
    if not step:
        raise NoRule
    gap = stop - start if step > 0 else start - stop
    return [extents.clamped((gap + (abs(step) - 1)) // abs(step))]


def _measured(op: tf.Operation, shapes: list[np.ndarray]) -> list[np.ndarray]:
    """These ops get the extents of their inputs, not the values."""
    if op.type == "Size":
        return [np.array(extents.product(shapes[0]), object)]
    return [np.array(Extent(len(shapes[0])), object)] if op.type == "Rank" else shapes


def _all_true(op: tf.Operation) -> list[int]:
    return [op.inputs[0].shape.num_elements(), op.inputs[0].shape.rank]


def _one_partition(op: tf.Operation) -> list[int]:
    values, parts = (x.shape for x in op.inputs)
    return [parts.num_elements(), *values[parts.rank :]]


_MOVES = Trait.MOVES_VALUES | Trait.XLA_IF_STATIC
_VIEW, _REPEATS = _MOVES | Trait.VIEW, _MOVES | Trait.VIEW_IF_SAME_SIZE | Trait.BROADCASTS
RECORDS = {
    "Reshape": Record(_VIEW | Trait.SPREADS, _reshape, moves=FIRST, vanishes_with=FIRST),
    "ExpandDims": Record(_VIEW | Trait.SPREADS, _expand_dims, moves=FIRST),
    "Squeeze": Record(_VIEW, _squeeze, moves=FIRST),
    "EnsureShape": Record(_VIEW, _ensure_shape),
    "Bitcast": Record(Trait.VIEW, _bitcast),
    "BroadcastTo": Record(_REPEATS | Trait.SPREADS, _broadcast_to),
    "Tile": Record(_REPEATS, _tile),
    "Fill": Record(_MOVES, _fill),
    "Transpose": Record(_MOVES, _transpose, moves=FIRST, vanishes_with=FIRST),
    "ConcatV2": Record(_MOVES, _concat, moves=slice(-1)),
    "Split SplitV": Record(_MOVES, _split),
    "Pack": Record(_MOVES, _pack, moves=ALL),
    "Unpack": Record(_MOVES, _unpack, moves=FIRST),
    "ReverseV2 Roll": Record(_MOVES, _reverse_or_roll),
    "GatherV2": Record(_MOVES | Trait.SPREADS, _gather, moves=FIRST),
    "GatherNd": Record(Trait.SPREADS, _gather_nd),
    "ScatterNd": Record(axes=_scatter_nd),
    "OneHot": Record(axes=_one_hot),
    "TensorScatterAdd": Record(shape=like_input()),
    "TensorScatterUpdate": Record(shape=like_input(), moves=slice(0, None, 2)),
    "TensorScatterMax TensorScatterMin": Record(Trait.COMPARES_IN_GRADIENT, shape=like_input()),
    "Where": Record(largest=_all_true, scratch=copies_of_all),
    "DynamicPartition": Record(largest=_one_partition, scratch=copies_of_all),
    "Unique UniqueV2 UniqueWithCounts": Record(
        largest=lambda op: op.inputs[0].shape.as_list(), scratch=copies_of_all
    ),
    # These work out shapes.
    "Rank Shape ShapeN Size": Record(Trait.SHAPE, arithmetic=_measured),
    "Range": Record(Trait.XLA_IF_STATIC, shape=_range),
    "BroadcastArgs": Record(Trait.XLA_IF_STATIC, arithmetic=_common_shape),
    "BroadcastGradientArgs": Record(Trait.XLA_IF_STATIC, arithmetic=_axes_to_sum),
    "ConcatOffset": Record(Trait.XLA_IF_STATIC, arithmetic=_offsets),
    "DynamicStitch": Record(Trait.XLA_IF_STATIC, moves=lambda count: slice(count // 2, None)),
    "InvertPermutation": Record(Trait.XLA_IF_STATIC),
}
