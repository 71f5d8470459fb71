"""Sums the gradient of a constant over the spans."""

import contextlib
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Real
from tf_memsave._tf.gradients import sum_dtype
from tf_memsave._tf.ordering import zeros_after
from tf_memsave._tf.shapes import dimensions, real


class SparseTotal(NamedTuple):
    """The slices so far. They are listed, or added up if they would outgrow the constant.

    The choice is made when the loop runs, by which of the two ways gets no rows.
    """

    values: tf.Tensor  # A tensor list, as is `indices`.
    indices: tf.Tensor
    sums: tf.Tensor
    hits: tf.Tensor  # How often each row of `sums` was named.


def start(constant: tf.Tensor, slices: Real | None, after: Any) -> tf.Tensor | SparseTotal:
    """`slices` is about how many rows the steps gather in all, if the gradient is sparse."""
    if slices is None:
        return zeros_after(after, tf.shape(constant), sum_dtype(constant.dtype))
    values, indices = (
        tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=dtype)
        for dtype in (constant.dtype, tf.int64)
    )
    rows, *row_shape = dimensions(constant)
    summed = rows * tf.cast(slices > real(rows), tf.int32)
    sums = zeros_after(after, tf.stack([summed, *row_shape]), sum_dtype(constant.dtype))
    hits = tf.zeros([summed])
    # An empty first element gives the result its shape even if there is no step.
    nothing = tf.IndexedSlices(tf.zeros([0, *row_shape], constant.dtype), tf.zeros([0], tf.int64))
    return add(SparseTotal(values, indices, sums, hits), nothing)


def add(total: tf.Tensor | SparseTotal, gradient: Any) -> tf.Tensor | SparseTotal:
    if gradient is None:
        return total
    if isinstance(total, SparseTotal):
        values, indices = gradient.values, tf.cast(gradient.indices, tf.int64)
        count = tf.size(indices) * tf.minimum(tf.size(total.hits), 1)
        summed = indices[:count]
        return SparseTotal(
            tf.raw_ops.TensorListPushBack(input_handle=total.values, tensor=_after(count, values)),
            tf.raw_ops.TensorListPushBack(
                input_handle=total.indices, tensor=_after(count, indices)
            ),
            add(total.sums, tf.IndexedSlices(values[:count], summed)),
            add(total.hits, tf.IndexedSlices(tf.ones_like(summed, tf.float32), summed)),
        )
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, total.dtype)
        if placement.scatters_on_host():
            rows = tf.shape(total)[0]
            return total + tf.math.unsorted_segment_sum(values, gradient.indices, rows)
        return tf.tensor_scatter_nd_add(total, gradient.indices[:, tf.newaxis], values)
    return total + tf.cast(gradient, total.dtype)


def _after(count: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`rows[count:]` as a copy. Even an empty slice would keep all of `rows` alive."""
    return tf.gather(rows, tf.range(count, tf.shape(rows)[0]))


def finish(total: tf.Tensor | SparseTotal, constant: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
    if not isinstance(total, SparseTotal):
        return tf.cast(total, constant.dtype)
    named = tf.where(total.hits > 0)[:, 0]
    summed = tf.cast(tf.gather(total.sums, named), constant.dtype), named
    values, indices = (
        tf.raw_ops.TensorListConcat(
            input_handle=tf.raw_ops.TensorListPushBack(input_handle=items, tensor=last),
            element_dtype=last.dtype,
        ).tensor
        for items, last in zip(total, summed)
    )
    values.set_shape([None, *constant.shape[1:]])
    indices.set_shape([None])
    return tf.IndexedSlices(values, indices, tf.shape(constant))


def _vectorized_concat(batch: Any) -> list[Any]:
    """`TensorListConcat` for `tape.jacobian`, which gives each element a new first axis."""
    items, dtype = batch.stacked_input(0), batch.get_attr("element_dtype")
    count = tf.raw_ops.TensorListLength(input_handle=items)

    def swap_first_axes(x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(x, tf.concat([[1, 0], tf.range(2, tf.rank(x))], 0))

    def move(i: tf.Tensor, rows: tf.TensorArray) -> Any:
        item = tf.raw_ops.TensorListGetItem(
            input_handle=items, index=i, element_shape=-1, element_dtype=dtype
        )
        return i + 1, rows.write(i, swap_first_axes(item))

    empty = tf.TensorArray(dtype, count, infer_shape=False)
    _, rows = tf.while_loop(lambda i, _: i < count, move, (0, empty))
    joined, lengths = tf.raw_ops.TensorListConcat(input_handle=rows.flow, element_dtype=dtype)
    wrap = batch.inputs[0]._replace
    return [wrap(t=swap_first_axes(joined)), wrap(t=lengths, is_stacked=False)]


# TensorFlow has no such rule; if a later release does, that one stands.
with contextlib.suppress(AssertionError):
    internals.register_vectorized("TensorListConcat")(_vectorized_concat)
