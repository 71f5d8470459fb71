"""The step of Keras' ConvLSTM cell, with the convolutions of its four gates as one."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.cells.keras_cells import is_unaltered
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors

_GATES = 4


def applies_to(cell: Any, training: Any) -> bool:
    """A subclass may compute anything, and older Keras drops out in another way."""
    if type(cell) is not internals.ConvLSTMCell or tf.is_tensor(training) or not is_unaltered(cell):
        return False
    if vars(cell).keys() & {"input_conv", "recurrent_conv"}:
        return False
    counts = [*map(len, _masks(cell, training))]
    # With a mask for each gate on both sides, no two convolutions share an input.
    return sorted(counts) in ([0, 0], [0, _GATES])


def step(cell: Any, x: tf.Tensor, state: Tensors, training: Any) -> tuple[tf.Tensor, Tensors]:
    x, h, c = (tf.cast(value, cell.compute_dtype) for value in (x, *state))
    with internals.AutocastScope(cell.compute_dtype):
        weights = [cell.kernel, cell.recurrent_kernel] + [cell.bias] * bool(cell.use_bias)
        kernel, recurrent_kernel, *bias = map(tf.convert_to_tensor, weights)
    axis = 1 if cell.data_format == "channels_first" else -1
    input_masks, recurrent_masks = _masks(cell, training)
    input_conv = functools.partial(cell.input_conv, padding=cell.padding)
    gates = _convolved(input_conv, x, kernel, input_masks, axis)
    if bias:
        gates += tf.reshape(bias[0], [-1] + [1] * cell.rank) if axis == 1 else bias[0]
    gates += _convolved(cell.recurrent_conv, h, recurrent_kernel, recurrent_masks, axis)
    i, f, candidate, o = tf.split(gates, _GATES, axis)
    i, f, o = map(cell.recurrent_activation, (i, f, o))
    c = f * c + i * cell.activation(candidate)
    h = o * cell.activation(c)
    return h, [h, c]


def _convolved(
    convolve: Callable[..., tf.Tensor], x: tf.Tensor, kernel: tf.Tensor, masks: Tensors, axis: int
) -> tf.Tensor:
    if not masks:
        return convolve(x, kernel)
    parts = zip(masks, tf.split(kernel, _GATES, -1))
    return tf.concat([convolve(x * mask, part) for mask, part in parts], axis)


def _masks(cell: Any, training: Any) -> list[Tensors]:
    """The layer has cached them on the cell, so neither call needs its argument."""
    getters = cell.get_dropout_mask, cell.get_recurrent_dropout_mask
    return [
        tf.nest.flatten(get(None)) if training and 0 < rate < 1 else []
        for get, rate in zip(getters, (cell.dropout, cell.recurrent_dropout))
    ]
