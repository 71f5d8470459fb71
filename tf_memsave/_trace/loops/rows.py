"""Finds where a loop takes one row of a tensor from outside: `x[:, t]`, a gather, or a list's item.

Left as it is, each of these would make a gradient as large as the whole tensor at every step.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.shapes import dimensions, is_known_to_be
from tf_memsave._trace.loops import lists
from tf_memsave._trace.loops.counters import Counters
from tf_memsave._trace.loops.traced_while import TracedWhile

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@dataclasses.dataclass(frozen=True)
class RowRead:
    """`op` computes `finish(row)`, for the row at `index` along `axis` of the input at `position`.

    Attributes:
        wraps: whether a negative index counts from the end.
    """

    op: tf.Operation
    position: int
    axis: int
    index: tf.Tensor
    wraps: bool = False
    finish: Callable[[tf.Tensor], tf.Tensor] = lambda row: row

    def take(self, rows: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        """Gathers from a tensor whose `axis` has been moved to the front."""
        if self.wraps:
            index = tf.where(index < 0, index + tf.shape(rows, index.dtype)[0], index)
        if internals.in_xla_context() and self.op.type != "GatherV2":
            # XLA reads the last row for any later one, but a gather gives it no gradient.
            index = tf.clip_by_value(index, 0, tf.shape(rows, index.dtype)[0] - 1)
        return tf.gather(rows, index)

    def take_all(self, rows: tf.Tensor, counters: Counters, steps: Index) -> tf.Tensor:
        """The row of each step, for an index that has a stride."""
        stride = counters.stride(self.index)
        is_from_start = stride == 1 and counters.known_first(self.index) == 0
        if is_from_start and rows.shape[0] is not None and is_known_to_be(steps, rows.shape[0]):
            return rows
        # Under XLA a loop may read past the end, which a slice would refuse.
        if is_from_start and not internals.in_xla_context():
            rest = rows.shape.rank - 1
            taken = tf.slice(rows, [0] + [0] * rest, [steps] + [-1] * rest)  # This copies nothing.
        else:
            first = tf.cast(counters.first(self.index), tf.int32)
            taken = self.take(rows, first + stride * tf.range(steps))
        taken.set_shape([None, *rows.shape[1:]])
        return taken


def find(
    loop: TracedWhile, counters: Counters, sources: Mapping[int, tf.Tensor], steps: int | None
) -> Iterator[RowRead]:
    """`sources` are the invariants, with lists stacked. `steps` is the trip count, if known."""
    for op in loop.ops:
        position = loop.position(op.inputs[0]) if op.inputs else None
        if position is None or position not in sources or not sources[position].shape.rank:
            continue
        source = sources[position]
        if op.type == lists.GET:
            yield RowRead(op, position, 0, op.inputs[1])
        elif op.type == "GatherV2" and not op.get_attr("batch_dims"):
            index, axis = op.inputs[1], counters.constant(op.inputs[2])
            if index.shape.rank == 0 and axis is not None and not counters.is_fixed(index):
                yield RowRead(op, position, axis % source.shape.rank, index)
        elif op.type == "StridedSlice" and (read := _slice(op, position, source, counters, steps)):
            yield read


def axis_first(source: tf.Tensor, axis: int) -> tf.Tensor:
    others = [i for i in range(len(dimensions(source))) if i != axis]
    return tf.transpose(source, [axis, *others]) if axis else source


def _slice(
    op: tf.Operation, position: int, source: tf.Tensor, counters: Counters, steps: int | None
) -> RowRead | None:
    """For `x[..., t, ...]` and `x[..., t : t + 1, ...]`, with constants in all other places."""
    begin, end, strides = (_entries(bound, counters) for bound in op.inputs[1:])
    if begin is None or end is None or strides is None:
        return None
    varying = [i for i, entry in enumerate(begin) if tf.is_tensor(entry)]
    if len(varying) != 1:
        return None
    [place] = varying
    index, stop = begin[place], end[place]
    begin[place], end[place] = 0, 1
    if any(map(tf.is_tensor, [*end, *strides])) or strides[place] != 1 or counters.is_fixed(index):
        return None
    masks = {name: op.get_attr(name) for name in _MASKS}
    takes_axis = [not masks["new_axis_mask"] >> i & 1 for i in range(len(begin))]
    follows_ellipsis = masks["ellipsis_mask"] % (1 << place)
    axis = (
        source.shape.rank - sum(takes_axis[place:]) if follows_ellipsis else sum(takes_axis[:place])
    )
    if not masks["shrink_axis_mask"] >> place & 1:
        # A range is cut short at the end of the tensor, so it must be known to stay inside.
        first, stride, size = (
            counters.known_first(index),
            counters.stride(index),
            source.shape[axis],
        )
        if first is None or stride is None or size is None or steps is None:
            return None
        is_inside = all(0 <= row < size for row in (first, first + stride * (steps - 1)))
        has_stop = tf.is_tensor(stop) and counters.stride(stop) == stride
        if not (is_inside and has_stop and counters.offset(stop, index) == 1):
            return None

    def finish(row: tf.Tensor) -> tf.Tensor:
        return tf.strided_slice(tf.expand_dims(row, axis), begin, end, strides, **masks)

    return RowRead(op, position, axis, index, True, finish)


def _entries(bound: tf.Tensor, counters: Counters) -> list[Index] | None:
    """Each entry of a slice's begin, end or strides: an int where it is a constant."""
    if bound.op.type == "Pack":
        constants = map(counters.constant, bound.op.inputs)
        return [
            x if constant is None else constant for x, constant in zip(bound.op.inputs, constants)
        ]
    value = tf.get_static_value(bound)
    return None if value is None else value.tolist()
