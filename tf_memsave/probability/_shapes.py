"""Shape arithmetic that keeps what is known while tracing, so that `scan` can plan with it."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf


class Shape(NamedTuple):
    """A shape as far as the trace knows it, and in full at run time."""

    static: tf.TensorShape
    sizes: tf.Tensor


def batch_of(distribution: Any) -> Shape:
    return Shape(distribution.batch_shape, distribution.batch_shape_tensor())


def leading(values: tf.Tensor, event_rank: int) -> Shape:
    """The shape of `values` without its last `event_rank` axes."""
    rank = values.shape.rank - event_rank
    return Shape(values.shape[:rank], tf.shape(values)[:rank])


def broadcast(*shapes: Shape) -> Shape:
    return Shape(
        functools.reduce(tf.broadcast_static_shape, [shape.static for shape in shapes]),
        functools.reduce(tf.broadcast_dynamic_shape, [shape.sizes for shape in shapes]),
    )


def spread(values: tf.Tensor, batch: Shape, event_rank: int) -> tf.Tensor:
    """Broadcasts all but the last `event_rank` axes of `values` to `batch`."""
    rank = values.shape.rank - event_rank
    result = tf.broadcast_to(values, tf.concat([batch.sizes, tf.shape(values)[rank:]], axis=0))
    result.set_shape(batch.static.concatenate(values.shape[rank:]))
    return result


def time_first(values: tf.Tensor, event_rank: int) -> tf.Tensor:
    """Moves the axis before the last `event_rank` axes to the front."""
    axes = list(range(values.shape.rank))
    return tf.transpose(values, [axes.pop(-1 - event_rank), *axes])
