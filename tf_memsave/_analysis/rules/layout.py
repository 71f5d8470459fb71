"""The rules for ops that move, repeat or pick values."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Axes, Chunk, Dims, Labels, NoRule
from tf_memsave._analysis.extents import ONE, Extent
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.rules.arithmetic import from_the_end, pointwise
from tf_memsave._schedule import costs
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors


def _except(rank: int, *axes: int) -> Labels:
    return [None if i in [axis % rank for axis in axes] else i for i in range(rank)]


def _reshape(op: tf.Operation, known: Inference) -> Axes:
    before, after = known.dims(op.inputs[0]), list(known.value(op.inputs[1]))
    total, rest = extents.product(before), extents.product(n for n in after if n.factor >= 0)
    if Extent(-1) in after:
        after[after.index(Extent(-1))] = extents.quotient(total, rest)
    elif not extents.assume_equal(total, rest):
        raise NoRule
    if any(n.factor < 0 for n in after):
        raise NoRule
    unlabelled: list[Labels] = [[None] * len(dims) for dims in (before, after)]
    return Axes({0: unlabelled[0]}, {0: unlabelled[1]}, dims=after, shape_input=1, reshapes=True)


def _expand_dims(op: tf.Operation, known: Inference) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    axis = known.ints(op.inputs[1])[0] % (len(labels) + 1)
    result = [*labels[:axis], None, *labels[axis:]]
    return Axes({0: labels}, {0: result}, dims=[ONE if i is None else None for i in result])


def _squeeze(op: tf.Operation, known: Inference) -> Axes:
    dims, named = known.dims(op.inputs[0]), op.get_attr("squeeze_dims")
    if not named and any(extent.unknowns for extent in dims):
        raise NoRule
    labels = _except(len(dims), *(named or [i for i, n in enumerate(dims) if n == ONE]))

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        return [tf.reshape(inputs[0], chunk.dims)]  # A chunk of one position must keep its axis.

    return Axes({0: labels}, {0: [i for i in labels if i is not None]}, emit=emit)


def _ensure_shape(op: tf.Operation, known: Inference) -> Axes:
    axes = pointwise(op, known)
    axes.emit = lambda op, inputs, chunk: inputs
    return axes


def _bitcast(op: tf.Operation, known: Inference) -> Axes:
    if op.inputs[0].dtype.size != op.outputs[0].dtype.size:
        raise NoRule
    return pointwise(op, known)


def _transpose(op: tf.Operation, known: Inference) -> Axes:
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


def _fill(op: tf.Operation, known: Inference) -> Axes:
    dims = known.value(op.inputs[0])
    return Axes({}, {0: range(len(dims))}, dims=dims, shape_input=0)


def _broadcast_to(op: tf.Operation, known: Inference) -> Axes:
    before, after = known.dims(op.inputs[0]), known.value(op.inputs[1])
    for own, extent in zip(before[::-1], after[::-1]):
        if own.assumed != ONE and not extents.assume_equal(own, extent):
            raise NoRule
    labels = [from_the_end(len(dims)) for dims in (before, after)]
    return Axes({0: labels[0]}, {0: labels[1]}, dims=after, shape_input=1)


def _tile(op: tf.Operation, known: Inference) -> Axes:
    dims, counts = known.dims(op.inputs[0]), known.value(op.inputs[1])
    labels = [i if ONE in (n.assumed, counts[i]) else None for i, n in enumerate(dims)]

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        own = [
            chunk.dims[i] if n.assumed == ONE else chunk.evaluate(counts[i])
            for i, n in enumerate(dims)
        ]
        return [tf.tile(inputs[0], own)]

    return Axes({0: labels}, {0: labels}, dims=[n * k for n, k in zip(dims, counts)], emit=emit)


def _concat(op: tf.Operation, known: Inference) -> Axes:
    labels = _except(known.rank(op.inputs[0]), *known.ints(op.inputs[-1]))
    return Axes(dict.fromkeys(range(len(op.inputs) - 1), labels), {0: labels})


def _split(op: tf.Operation, known: Inference) -> Axes:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    labels = _except(known.rank(op.inputs[value]), *known.ints(op.inputs[axis]))
    return Axes({value: labels}, dict.fromkeys(range(len(op.outputs)), labels))


def _pack(op: tf.Operation, known: Inference) -> Axes:
    labels = _except(known.rank(op.inputs[0]) + 1, op.get_attr("axis"))
    each = [label for label in labels if label is not None]
    return Axes(dict.fromkeys(range(len(op.inputs)), each), {0: labels})


def _unpack(op: tf.Operation, known: Inference) -> Axes:
    labels = _except(known.rank(op.inputs[0]), op.get_attr("axis"))
    each = [label for label in labels if label is not None]
    return Axes({0: labels}, dict.fromkeys(range(len(op.outputs)), each))


def _reverse_or_roll(op: tf.Operation, known: Inference) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    return Axes({0: labels}, {0: labels}, fixed={labels[i] for i in known.ints(op.inputs[-1])})


def _pad(op: tf.Operation, known: Inference) -> Axes:
    padded = [i // 2 for i, amount in enumerate(known.ints(op.inputs[1])) if amount]
    labels = _except(known.rank(op.inputs[0]), *padded)
    return Axes({0: labels}, {0: labels})


def _slice(op: tf.Operation, known: Inference) -> Axes:
    dims, starts, sizes = (
        known.dims(op.inputs[0]),
        known.ints(op.inputs[1]),
        known.value(op.inputs[2]),
    )
    labels = [
        i if start == 0 and size.assumed in (Extent(-1), extent.assumed) else None
        for i, (extent, start, size) in enumerate(zip(dims, starts, sizes))
    ]

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        return [tf.slice(inputs[0], starts, chunk.dims)]

    return Axes(
        {0: labels}, {0: labels}, dims=[n if n.factor >= 0 else None for n in sizes], emit=emit
    )


class _Sliced(NamedTuple):
    """The labels of a tensor and of its strided slice, on axes that are taken whole or nearly so.

    Attributes:
      lengths: The slice's extents on axes that are not taken whole, where its bounds are constants.
      shortened: The labels of axes that lose a few positions at their ends, each with its bounds'
        index and how many it loses at the start.
    """

    whole: Labels
    part: Labels
    lengths: list[Extent | None]
    shortened: dict[Hashable, tuple[int, int]]

    def axes(self, inputs: dict[int, Labels], output: Labels, **options: Any) -> Axes:
        own = {label: skipped for label, (_, skipped) in self.shortened.items()}
        return Axes(inputs, {0: output}, positional=own, shortened=own, emit=self._emit, **options)

    def _emit(self, op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        if chunk.split.label in self.shortened:
            (index, _), bounds = self.shortened[chunk.split.label], [*map(tf.unstack, inputs[1:3])]
            for own, value in zip(bounds, (chunk.skipped, chunk.skipped + chunk.size)):
                own[index] = tf.cast(value, own[index].dtype)
            inputs = [inputs[0], *map(tf.stack, bounds), *inputs[3:]]
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs


def _drops_few(extent: Extent, part: slice) -> bool:
    head, stop = part.start or 0, part.stop
    tail = 0 if stop is None else -stop if stop < 0 else (extent.static or -1) - stop
    are_few = all(0 <= count <= costs.MOST_POSITIONS_DROPPED for count in (head, tail))
    return part.step == 1 and are_few and head + tail > 0


def _sliced(op: tf.Operation, known: Inference, dims: Dims) -> _Sliced:
    rank, strides = len(dims), known.ints(op.inputs[3])
    bounds = []
    with contextlib.suppress(NoRule):
        bounds = [known.ints(tensor) for tensor in op.inputs[1:3]]
    lengths: dict[int, Extent] = {}
    shortened: dict[Hashable, tuple[int, int]] = {}
    from_start, to_end, dots, new, shrunk = (
        [bool(op.get_attr(f"{name}_mask") >> i & 1) for i in range(len(strides))]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    unnamed = rank - sum(not (a or b) for a, b in zip(dots, new))
    whole: list[int | None] = []
    part: list[int | None] = []
    for i, stride in enumerate(strides):
        if dots[i]:
            passed = range(len(whole), len(whole) + unnamed)
            whole, part = [*whole, *passed], [*part, *passed]
        elif new[i]:
            part.append(None)
        else:
            is_whole = from_start[i] and to_end[i] and stride == 1 and not shrunk[i]
            if not (is_whole or shrunk[i]) and bounds:
                start, end = (
                    None if from_start[i] else bounds[0][i],
                    None if to_end[i] else bounds[1][i],
                )
                extent, taken = dims[len(whole)], slice(start, end, stride)
                lengths[len(part)] = extents.sliced(extent, taken)
                shortened |= {len(whole): (i, start or 0)} if _drops_few(extent, taken) else {}
            whole.append(len(whole) if is_whole or len(whole) in shortened else None)
            part += [] if shrunk[i] else whole[-1:]
    rest = range(len(whole), rank)
    every_length = [*map(lengths.get, range(len(part) + len(rest)))]
    return _Sliced([*whole, *rest], [*part, *rest], every_length, shortened)


def _strided_slice(op: tf.Operation, known: Inference) -> Axes:
    sliced = _sliced(op, known, known.dims(op.inputs[0]))
    return sliced.axes({0: sliced.whole}, sliced.part, dims=sliced.lengths)


def _strided_slice_gradient(op: tf.Operation, known: Inference) -> Axes:
    dims = known.value(op.inputs[0])
    sliced = _sliced(op, known, dims)
    return sliced.axes({4: sliced.part}, sliced.whole, dims=dims, shape_input=0)


def _gather(op: tf.Operation, known: Inference) -> Axes:
    values, rank = range(known.rank(op.inputs[0])), known.rank(op.inputs[1])
    axis, shared = values[known.ints(op.inputs[2])[0]], op.get_attr("batch_dims")
    shared += rank if shared < 0 else 0
    picks = [("pick", i) for i in range(shared, rank)]
    inputs: dict[int, Labels] = {0: _except(len(values), axis), 1: [*values[:shared], *picks]}
    return Axes(inputs, {0: [*values[:axis], *picks, *values[axis + 1 :]]})


def _gather_nd(op: tf.Operation, known: Inference) -> Axes:
    values, (*rows, depth) = range(known.rank(op.inputs[0])), known.dims(op.inputs[1])
    if depth.static is None:
        raise NoRule
    picks, rest = [("pick", i) for i in range(len(rows))], values[depth.static :]
    return Axes({0: [*[None] * depth.static, *rest], 1: [*picks, None]}, {0: [*picks, *rest]})


def _scatter_nd(op: tf.Operation, known: Inference) -> Axes:
    (*rows, depth), dims = known.dims(op.inputs[0]), known.value(op.inputs[2])
    if depth.static is None or not op.outputs[0].dtype.is_floating:
        raise NoRule
    picks, rest = [("pick", i) for i in range(len(rows))], range(depth.static, len(dims))
    inputs: dict[int, Labels] = {0: [*picks, None], 1: [*picks, *rest]}
    return Axes(inputs, {0: [*[None] * depth.static, *rest]}, sums=True, dims=dims, shape_input=2)


def _one_hot(op: tf.Operation, known: Inference) -> Axes:
    labels = _except(known.rank(op.inputs[0]) + 1, op.get_attr("axis"))
    [depth] = known.value(op.inputs[1])
    dims = [depth if label is None else None for label in labels]
    return Axes({0: [i for i in labels if i is not None]}, {0: labels}, dims=dims)


RULES = {
    "Bitcast": _bitcast,
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand_dims,
    "Fill": _fill,
    "GatherNd": _gather_nd,
    "GatherV2": _gather,
    "MirrorPad": _pad,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Pad": _pad,
    "PadV2": _pad,
    "Reshape": _reshape,
    "ReverseV2": _reverse_or_roll,
    "Roll": _reverse_or_roll,
    "ScatterNd": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
}
