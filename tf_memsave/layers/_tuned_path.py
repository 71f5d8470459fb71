"""Runs the built-in cells on their tuned kernels, or on cuDNN where Keras would."""

import keras
import tensorflow as tf

from tf_memsave._kernels.cells import cudnn, keras_cells
from tf_memsave._kernels.cells.rounded import RoundedBatchKernel, needs_rounding
from tf_memsave._kernels.cells.stack import StackKernel
from tf_memsave._kernels.cells.steps import CellConfig
from tf_memsave._kernels.native.kernel import NativeKernel, can_run_natively
from tf_memsave._loops.engine import make_loop, run_loop
from tf_memsave._loops.kernel import Inputs
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Tensors
from tf_memsave.layers._call import RecurrentCall, Results, where_rows, with_rows_of
from tf_memsave.layers._cudnn_path import run_on_cudnn


def uses_cudnn(call: RecurrentCall, configs: tuple[CellConfig, ...] | None) -> bool:
    """Raises if `use_cudnn=True` cannot be honoured."""
    layer = call.layer
    asked = isinstance(layer, keras.layers.LSTM | keras.layers.GRU) and layer.use_cudnn
    if not asked:
        return False
    if not (configs and cudnn.supports(configs[0])) or layer.unroll or layer.recurrent_dropout:
        obstacle = (
            "it needs tanh and sigmoid, a bias, reset_after=True for a GRU, and neither "
            "recurrent_dropout nor unroll"
        )
    elif placement.accelerator() is None:
        obstacle = "the layer is not on a GPU"
    elif internals.in_xla_context():
        obstacle = "XLA cannot call it"
        placement.warn_once(
            "A recurrent layer cannot use cuDNN under XLA. Pass jit_compile=False to use it."
        )
    else:
        layer.supports_jit = False
        return True
    if asked is True:
        raise ValueError(
            f"use_cudnn=True was given for {call.name}, but cuDNN is not supported here: "
            f'{obstacle}. Pass use_cudnn="auto" to use it only where it can be.'
        )
    return False


def run_tuned(call: RecurrentCall, configs: tuple[CellConfig, ...], on_cudnn: bool) -> Results:
    """`call` has passed `check_shapes`."""
    constants = keras_cells.constants_of(call.layer.cell, bool(call.training))
    call.state = [with_rows_of(call.sequences, state) for state in call.state]
    if on_cudnn:
        return run_on_cudnn(call, configs[0], constants)
    return _run(call, _kind_without_cudnn(call, configs, constants), configs, constants)


def _kind_without_cudnn(
    call: RecurrentCall, configs: tuple[CellConfig, ...], constants: Tensors
) -> type[StackKernel]:
    if can_run_natively(configs, constants):
        return NativeKernel
    return RoundedBatchKernel if needs_rounding(call.sequences.shape[0]) else StackKernel


def _run(
    call: RecurrentCall,
    kind: type[StackKernel],
    configs: tuple[CellConfig, ...],
    constants: Tensors,
) -> Results:
    layer, mask, dtype = call.layer, call.mask, configs[0].dtype
    xs, last_is_shown = [tf.cast(call.sequences, dtype)], None
    if mask is not None:
        # A masked step repeats the last output, which is the state once there has been a real step.
        has_begun = tf.cumsum(tf.cast(mask, tf.int64), axis=1, reverse=layer.go_backwards) > 0
        shown = mask if layer.zero_output_for_mask else has_begun
        xs, last_is_shown = [*xs, mask, shown], shown[:, 0 if layer.go_backwards else -1]
    kernel = kind(configs, bool(layer.return_sequences), mask is not None)
    loop = make_loop(kernel, call.order, call.options, layer.unroll, is_layer=True)
    state, sequences = run_loop(
        loop, Inputs(constants, call.state, xs), call.steps, call.options, call.name
    )
    h = state[-configs[-1].kind.states]
    last_output = h if last_is_shown is None else where_rows(last_is_shown, h, tf.zeros_like(h))
    return Results(last_output, sequences, state)


def check_shapes(call: RecurrentCall) -> None:
    """The kernels are traced for unknown shapes, so their own errors would name no argument."""
    cells = keras_cells.members(call.layer.cell)
    features, shape = cells[0].kernel.shape[0], call.sequences.shape
    if not shape.is_compatible_with([None, None, features]):
        raise ValueError(
            f"{call.name} got sequences of the shape {shape}, but it was built for "
            f"(batch, steps, {features}). Reshape them to that."
        )
    widths = [width for cell in cells for width in keras.tree.flatten(cell.state_size)]
    shapes = [state.shape for state in call.state]
    if len(shapes) != len(widths) or not all(
        shape.is_compatible_with([None, width]) for shape, width in zip(shapes, widths)
    ):
        raise ValueError(
            f"{call.name} got an initial_state of the shapes {[tuple(s) for s in shapes]}. "
            f"Give {len(widths)} of the shape (batch, units), with units {widths}."
        )
    for state in call.state:
        rows = state.shape[0]
        if rows not in (1, None) and shape[0] not in (rows, None):
            raise ValueError(
                f"The initial_state of {call.name} has the shape {state.shape}, but the batch size "
                f"is {shape[0]}. Give it one row for each sequence."
            )
