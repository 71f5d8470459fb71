"""Ops that drop rows from the ends of axes, or add some there."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Dims, Known, NoRule, Window, reach_of
from tf_memsave._ops.extents import ONE, ZERO, Extent
from tf_memsave._ops.record import (
    FIRST,
    Record,
    Trait,
    copy_of_input,
)
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors


def ends_of(op: tf.Operation, known: Known, index: int = 1) -> list[Dims]:
    amounts = known.value(op.inputs[index])
    return [amounts[at : at + 2] for at in range(0, len(amounts), 2)]


def _along_ends(
    changes: Sequence[Sequence[Extent] | None], wholes: Sequence[Extent], only_moves: bool = False
) -> tuple[list[int | None], dict[Hashable, Window]]:
    """Labels and windows for axes that get so many more rows at each end, or fewer if negative.

    Each chunk has all the rows that are added or dropped, so they must be the lesser part.
    """
    labels: list[int | None] = [None] * len(changes)
    windows: dict[Hashable, Window] = {}
    for axis, (change, whole) in enumerate(zip(changes, wholes)):
        if change is None:
            continue
        most = sum(max(map(abs, extents.bounds(n.assumed))) for n in change)
        if most < (whole.assumed.static or math.inf) / 2 and (reach := reach_of(change)):
            labels[axis] = axis
            windows |= {axis: Window({0: 1}, 1, reach, only_moves=only_moves)} if most else {}
    return labels, windows


def _pad(op: tf.Operation, known: Known) -> Axes:
    before, ends = known.dims(op.inputs[0]), ends_of(op, known)
    dims = [extents.total(n, *own) for n, own in zip(before, ends)]
    labels, windows = _along_ends(ends, dims)
    return Axes({0: labels}, {0: labels}, windows=windows, dims=dims)


def _mirror_gradient(op: tf.Operation, known: Known) -> Axes:
    """It folds the padding back, onto one more row than that has."""
    before, ends = known.dims(op.inputs[0]), ends_of(op, known)
    dims = [n - extents.total(*own) for n, own in zip(before, ends)]
    folded = [[n if n == ZERO else n + 1 for n in own] for own in ends]
    labels, windows = _along_ends(folded, before)
    return Axes({0: labels}, {0: labels}, windows=windows, dims=dims)


def _slice(op: tf.Operation, known: Known) -> Axes:
    wholes, starts, sizes = known.dims(op.inputs[0]), *map(known.value, op.inputs[1:])
    rests = (n - start for n, start in zip(wholes, starts))
    dims = [size + (rest + 1) * extents.is_negative(size) for size, rest in zip(sizes, rests)]
    changes = [(-start, start + size - n) for n, start, size in zip(wholes, starts, dims)]
    labels, windows = _along_ends(changes, wholes)
    return Axes({0: labels}, {0: labels}, windows=windows, dims=dims, shape_input=2)


class _Taken(NamedTuple):
    """What a strided slice takes of one axis.

    Attributes:
      entry: Which of the slice's bounds are for this axis.
      dropped: The rows that it leaves out at each end, if it takes all those between.
    """

    entry: int
    length: Extent | None
    dropped: tuple[int, int] | None = None


def _from_start(index: Extent, length: Extent) -> Extent:
    return index + length * extents.is_negative(index)


def _taken(
    entry: int, whole: Extent, start: Extent | None, stop: Extent | None, step: int
) -> _Taken:
    first, last = (ZERO, whole) if step > 0 else (-ONE, whole - 1)
    low, high = (start, stop) if step > 0 else (stop, start)
    low = first if low is None else extents.longest(_from_start(low, whole), first)
    high = last if high is None else extents.shortest(_from_start(high, whole), last)
    length = extents.clamped((high - low + (abs(step) - 1)) // abs(step))
    head, tail = low.assumed.static, (whole - high).assumed.static
    is_run = step == 1 and head is not None and tail is not None
    return _Taken(entry, length, (head, tail) if is_run else None)  # type: ignore[arg-type]


def _strided(op: tf.Operation, known: Known, wholes: Dims) -> tuple[list[_Taken], list[int | None]]:
    """What is taken of each axis, and for each axis of the slice the one that it comes from."""
    strides, bounds = known.ints(op.inputs[3]), []
    with contextlib.suppress(NoRule):
        bounds = [known.value(tensor) for tensor in op.inputs[1:3]]
    from_start, to_end, dots, new, shrunk = (
        [bool(op.get_attr(f"{name}_mask") >> i & 1) for i in range(len(strides))]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    taken: list[_Taken] = []
    sources: list[int | None] = []

    def pass_whole(count: int) -> None:
        sources.extend(range(len(taken), len(taken) + count))
        taken.extend([_Taken(-1, n, (0, 0)) for n in wholes[len(taken) :][:count]])

    for i, stride in enumerate(strides):
        if dots[i]:
            pass_whole(len(wholes) - sum(not (a or b) for a, b in zip(dots, new)))
        elif new[i]:
            sources.append(None)
        elif shrunk[i]:
            taken.append(_Taken(i, None))
        else:
            sources.append(len(taken))
            is_open, whole = (from_start[i], to_end[i]), wholes[len(taken)]
            if stride and (bounds or all(is_open)):
                start, stop = (None if is_open[side] else bounds[side][i] for side in (0, 1))
                taken.append(_taken(i, whole, start, stop, stride))
            else:
                taken.append(_Taken(i, None))
    pass_whole(len(wholes) - len(taken))
    return taken, sources


def _strided_slice(op: tf.Operation, known: Known) -> Axes:
    is_gradient = op.type == "StridedSliceGrad"
    wholes = known.value(op.inputs[0]) if is_gradient else known.dims(op.inputs[0])
    taken, sources = _strided(op, known, wholes)
    sign = 1 if is_gradient else -1
    changes = [own.dropped and [Extent(sign * n) for n in own.dropped] for own in taken]
    whole, windows = _along_ends(changes, wholes, only_moves=True)
    part = [None if axis is None else whole[axis] for axis in sources]

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        """Bounds that count from the start, or from a length, are those of the whole axis."""
        for split in (side.split for side in chunk.sides):
            if (own := taken[whole.index(split.label)]).entry >= 0 and own.dropped:  # type: ignore[arg-type]
                size = chunk.dims[split.outputs[0].axis]
                stop = size - own.dropped[1] if is_gradient else size + own.dropped[0]
                bounds = [*map(tf.unstack, inputs[1:3])]
                for bound, value in zip(bounds, (own.dropped[0], stop)):
                    bound[own.entry] = tf.cast(value, inputs[1].dtype)
                inputs = [inputs[0], *map(tf.stack, bounds), *inputs[3:]]
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs

    if is_gradient:
        windows = {label: own._replace(inputs={4: 1}) for label, own in windows.items()}
        return Axes({4: part}, {0: whole}, windows=windows, dims=wholes, shape_input=0, emit=emit)
    dims = [ONE if axis is None else taken[axis].length for axis in sources]
    return Axes({0: whole}, {0: part}, windows=windows, dims=dims, emit=emit)


def _whole_slice(op: tf.Operation) -> list[int] | None:
    x, begin, _, strides = op.inputs
    steps = tf.get_static_value(strides)
    if steps is None or (steps < 0).any():
        return None
    with op.graph.as_default():
        ends = [tf.constant(n, begin.dtype, begin.shape) for n in (0, tf.int32.max)]
        shape = cloning.clone(op, [x, *ends, strides], "whole", same_shapes=False).outputs[0].shape
    return shape.as_list() if shape.is_fully_defined() else None


_SLICE = Trait.VIEW_IF_SAME_SIZE | Trait.XLA_IF_STATIC | Trait.MOVES_VALUES
RECORDS = {
    "Pad": Record(Trait.VIEW_IF_SAME_SIZE | Trait.XLA_IF_STATIC, _pad),
    "MirrorPad PadV2": Record(axes=_pad),
    "MirrorPadGrad": Record(axes=_mirror_gradient, scratch=copy_of_input),
    "Slice": Record(_SLICE, _slice, moves=FIRST, largest=lambda op: op.inputs[0].shape.as_list()),
    "StridedSlice": Record(_SLICE, _strided_slice, moves=FIRST, largest=_whole_slice),
    "StridedSliceGrad": Record(Trait.XLA_IF_STATIC, _strided_slice),
}
