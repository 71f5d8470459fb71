"""A cell's product with one weight matrix, through its dropout masks."""

import tensorflow as tf

from tf_memsave._kernels.spans import once
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.gradients import sum_dtype

# Older XLA gives a transposed product a layout that its own CPU kernel then refuses.
_TRANSPOSES_PRODUCTS = internals.RELEASE >= (2, 22)


class Projection:
    """`(x * mask) @ matrix`, for one step or a whole span of `x`.

    Keras draws no mask, one mask, or one for each gate's block of columns.
    """

    def __init__(self, matrix: tf.Tensor, masks: Tensors) -> None:
        self._masks = masks or [None]
        self._blocks = self._by_mask(matrix)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._masks, self._blocks)
        return _joined([_product(_masked(x, mask), block) for mask, block in pairs])

    def input_gradient(self, d_result: tf.Tensor) -> tf.Tensor:
        parts = zip(self._by_mask(d_result), self._blocks, self._masks)
        return tf.add_n([_masked(_transposed_product(d, block), mask) for d, block, mask in parts])

    def matrix_gradient(self, x: tf.Tensor, d_result: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._masks, self._by_mask(d_result))
        return _joined(
            [tf.matmul(_rows(_masked(x, mask)), _rows(d), transpose_a=True) for mask, d in pairs]
        )

    def _by_mask(self, columns: tf.Tensor) -> Tensors:
        return [columns] if len(self._masks) == 1 else tf.split(columns, len(self._masks), -1)


def bias_gradient(d_result: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_rows(d_result), axis=0)


def _rows(x: tf.Tensor) -> tf.Tensor:
    """All steps and batch rows as one matrix, in a dtype in which they can be summed."""
    return tf.cast(_matrix(x), sum_dtype(x.dtype))


def _matrix(x: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(x)
    return tf.reshape(x, [shape[0] * shape[1], shape[2]])


def _product(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return tf.matmul(x, matrix)
    shape = tf.shape(x)
    return tf.reshape(tf.matmul(_matrix(x), matrix), [shape[0], shape[1], tf.shape(matrix)[1]])


def _transposed_product(d: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    if d.shape.rank > 2:
        return _product(d, tf.transpose(matrix))
    if not _TRANSPOSES_PRODUCTS:
        return tf.matmul(d, matrix, transpose_b=True)
    # A CPU repacks the right operand at every step, so that should be the small one.
    [transposed] = once(tf.matmul(matrix, d, transpose_b=True))
    return tf.transpose(transposed)


def _masked(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return x if mask is None else x * mask


def _joined(blocks: Tensors) -> tf.Tensor:
    return blocks[0] if len(blocks) == 1 else tf.concat(blocks, axis=-1)
