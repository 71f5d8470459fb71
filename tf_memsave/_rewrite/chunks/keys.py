"""Reads a chunk's band of keys off its mask, as the step runs."""

import tensorflow as tf

from tf_memsave._schedule import costs
from tf_memsave._tf.shapes import dimensions
from tf_memsave._tiling.bands import Band


class Keys:
    """`size` keys from `start`. `made` has the tensors on them, by the `id` of the traced ones."""

    def __init__(self, mask: tf.Tensor, band: Band) -> None:
        self.made: dict[int, tf.Tensor] = {}
        self._slices: dict[tuple[int, int], tuple[tf.Tensor, tf.Tensor]] = {}
        self._length = length = dimensions(mask)[-1]
        allowed = mask if band.allows else ~mask
        is_used = tf.reduce_any(allowed, list(range(mask.shape.rank - 1)))
        if band.needs_a_key:
            is_used |= ~tf.reduce_all(tf.reduce_any(allowed, -1))
        step = tf.maximum(-(-length // costs.BAND_STEPS), 1)
        starts = tf.range(length) // step * step
        # If no key is used, the band is the first step.
        last = tf.maximum(tf.reduce_max(tf.where(is_used, starts, 0)), 0)
        self.start = tf.minimum(tf.reduce_min(tf.where(is_used, starts, last)), last)
        self.size = tf.minimum(last + step, length) - self.start

    def sliced(self, value: tf.Tensor, axis: int) -> tf.Tensor:
        if (key := (id(value), axis)) not in self._slices:
            corner, dims = [0] * value.shape.rank, list(dimensions(value))
            corner[axis], dims[axis] = self.start, self.size
            self._slices[key] = value, tf.slice(value, corner, dims)
        return self._slices[key][1]

    def padded(self, value: tf.Tensor, axis: int) -> tf.Tensor:
        zeros = [[0, 0]] * value.shape.rank
        zeros[axis] = [self.start, self._length - self.start - self.size]
        return tf.pad(value, zeros)
