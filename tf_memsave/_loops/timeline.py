"""Reads and writes segments of whole sequences, without ever copying a whole sequence."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._loops.control import Control, zeros_after
from tf_memsave._loops.kernel import Index, Tensors
from tf_memsave._loops.shapes import dimensions, minimum


@dataclasses.dataclass(frozen=True)
class Order:
    """Where time is in the sequences, and which way the loop goes through them."""

    axis: int = 0  # 0, or 1 behind a batch axis.
    reads_backwards: bool = False
    writes_backwards: bool = False

    def with_time(self, shape: list[Any], steps: Any) -> list[Any]:
        return [*shape[: self.axis], steps, *shape[self.axis :]]

    def without_time(self, shape: list[Any]) -> list[Any]:
        return [*shape[: self.axis], *shape[self.axis + 1 :]]


class Window(NamedTuple):
    """The steps of one segment. A short last segment repeats its last step to fill its shape."""

    steps: tf.Tensor
    count: Index
    offsets: tf.Tensor


class Timeline:
    def __init__(self, order: Order, control: Control, steps: Index, segment: Index) -> None:
        self._order, self._control, self._steps, self._segment = order, control, steps, segment
        self._offsets = tf.range(segment)

    def window(self, index: Index, after: Any = ()) -> Window:
        start = index * self._segment
        count = minimum(self._segment, self._steps - start)
        if not self._control.unrolled:
            steps = start + tf.minimum(self._offsets, count - 1)
            return Window(steps, tf.convert_to_tensor(count), self._offsets)
        offsets = tf.range(count)
        # Otherwise every segment would be read at once, before the first one runs.
        return Window(self._control.after(after, start + offsets), count, offsets)

    def read(self, sequence: tf.Tensor, window: Window, backwards: bool) -> tf.Tensor:
        """The window of `sequence`, time-major."""
        return tf.gather_nd(sequence, self._indices(sequence, window, backwards))

    def write(
        self, sequence: tf.Tensor, window: Window, values: tf.Tensor, backwards: bool
    ) -> tf.Tensor:
        """TensorFlow updates `sequence` in place, since nothing else refers to it."""
        if values.shape[0] != 1 and not self._control.unrolled:
            values = tf.gather(values, tf.minimum(window.offsets, window.count - 1))
        indices = self._indices(sequence, window, backwards)
        return tf.tensor_scatter_nd_update(sequence, indices, values)

    def blank(self, step_shape: list[Index], dtype: tf.DType, after: Any) -> tf.Tensor:
        shape = self._order.with_time(step_shape, self._steps)
        return zeros_after(after, shape, dtype)

    def _indices(self, sequence: tf.Tensor, window: Window, backwards: bool) -> tf.Tensor:
        steps = (self._steps - 1 - window.steps if backwards else window.steps)[:, tf.newaxis]
        if self._order.axis == 0:
            return steps
        rows = tf.range(dimensions(sequence)[0])[tf.newaxis]
        return tf.stack([rows + 0 * steps, steps + 0 * rows], axis=-1)


def first_slices(order: Order, xs: Tensors) -> Tensors:
    """The slices that the first step takes, or zeros if there is no step."""
    ends = slice(-1, None) if order.reads_backwards else slice(1)
    slices = []
    for x in xs:
        first = x[(slice(None),) * order.axis + (ends,)]
        if not x.shape[order.axis]:
            zeros = tf.zeros(order.with_time(order.without_time(dimensions(x)), 1), x.dtype)
            first = tf.concat([first, zeros], order.axis)
        slices.append(tf.gather(first, 0, axis=order.axis))
    return slices
