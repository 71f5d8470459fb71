"""Recognises the Keras cells that have a tuned kernel, and reads their weights and masks."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_memsave._kernels.cells import activations, steps
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors


def members(cell: Any) -> list[Any]:
    is_stack = type(cell) is keras.layers.StackedRNNCells and is_unaltered(cell)
    return list(cell.cells) if is_stack else [cell]


def configs_of(cell: Any, training: Any) -> tuple[steps.CellConfig, ...] | None:
    """One for each layer of `cell`, or None unless a tuned kernel computes just what it does."""
    if tf.is_tensor(training):
        return None
    configs = [_config_of(member, bool(training)) for member in members(cell)]
    dtype = tf.as_dtype(getattr(cell, "compute_dtype", "float32"))
    tuned = tuple(c for c in configs if c is not None and c.dtype == dtype)
    return tuned if len(tuned) == len(configs) else None


def constants_of(cell: Any, training: bool) -> Tensors:
    """The weights come uncast, so that under mixed precision their gradients sum in float32."""
    constants = []
    for member in members(cell):
        weights = [member.kernel, member.recurrent_kernel] + [member.bias] * member.use_bias
        with internals.AutocastScope(None):
            constants += [tf.convert_to_tensor(weight) for weight in weights]
        constants += tf.nest.flatten(_masks(member, training))
    return constants


def _config_of(cell: Any, training: bool) -> steps.CellConfig | None:
    kind = _kind_of(cell)
    if kind is None or not is_unaltered(cell):
        return None
    # Any tensor may stand in a weight's place, but the kernel does not broadcast a bias.
    if cell.use_bias and tuple(np.shape(cell.bias))[-1:] != (cell.kernel.shape[-1],):
        return None
    activation = activations.recognise(cell.activation)
    gate_activation = activations.recognise(getattr(cell, "recurrent_activation", tf.sigmoid))
    if activation is None or gate_activation is None:
        return None
    dtype, mask_counts = tf.as_dtype(cell.compute_dtype), map(len, _masks(cell, training))
    return steps.CellConfig(kind, dtype, activation, gate_activation, cell.use_bias, *mask_counts)


def _kind_of(cell: Any) -> type[steps.Cell] | None:
    """A subclass may compute anything, so only the classes themselves count."""
    if type(cell) is keras.layers.GRUCell:
        return steps.GRUCell if cell.reset_after else steps.ResetBeforeGRUCell
    kinds = {keras.layers.LSTMCell: steps.LSTMCell, keras.layers.SimpleRNNCell: steps.SimpleCell}
    return kinds.get(type(cell))


def is_unaltered(cell: Any) -> bool:
    return (
        "call" not in vars(cell)
        and cell.built
        and cell.autocast
        and cell.activity_regularizer is None
    )


def _masks(cell: Any, training: bool) -> tuple[Tensors, Tensors]:
    """The input and recurrent masks drawn for this call, if the cell uses them."""
    if not training:
        return [], []
    # The layer has cached both on the cell, so neither call needs its argument.
    masks = cell.get_dropout_mask(None), cell.get_recurrent_dropout_mask(None)
    # The gated cells ignore a rate of one.
    rates = (cell.dropout, cell.recurrent_dropout) if hasattr(cell, "implementation") else (0, 0)
    used: list[Tensors] = [
        [] if mask is None or rate == 1 else tf.nest.flatten(mask)
        for mask, rate in zip(masks, rates)
    ]
    return used[0], used[1] if getattr(cell, "implementation", 1) == 1 else []
