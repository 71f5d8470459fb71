"""Substitutes in plain ops for the native ones, which run neither under XLA nor elsewhere."""

from typing import Any

import tensorflow as tf

from tf_memsave._kernels.cells import activations, layer_span
from tf_memsave._kernels.cells.steps import CellConfig
from tf_memsave._kernels.native import ops
from tf_memsave._loops.kernel import Span
from tf_memsave._loops.sweeps.stores import set_slice
from tf_memsave._tf import export, nests
from tf_memsave._tf.aliases import Tensors

_CELLS = {name.encode(): kind for kind, name in ops.CELL_NAMES.items()}


def register_substitutes() -> None:
    export.register(ops.FORWARD, _plain_cell)
    export.register(ops.BACKWARD, _plain_cell)
    export.register(ops.WRITE, _plain_write)


def _plain_write(node: Any) -> Any:
    def memsave_write(
        values: tf.Tensor, start: tf.Tensor, count: tf.Tensor, backwards: tf.Tensor, whole: Any
    ) -> tf.Tensor:
        steps = tf.where(backwards, tf.range(count - 1, -1, -1), tf.range(count))
        return set_slice(whole, 1, start, tf.transpose(tf.gather(values, steps), [1, 0, 2]))

    sequence = tf.TensorSpec([None] * 3, tf.as_dtype(node.attr["T"].type))
    index = tf.TensorSpec([], tf.int32)
    specs = sequence, index, index, tf.TensorSpec([], tf.bool), sequence
    return tf.function(memsave_write, autograph=False).get_concrete_function(*specs)


def _plain_cell(node: Any) -> Any:
    """A concrete function with the inputs and outputs of `node`."""
    attr = node.attr
    config = CellConfig(
        _CELLS[attr["cell"].s],
        tf.bfloat16 if attr["is_bfloat16"].b else tf.float32,
        activations.BY_NAME[attr["activation"].s.decode()],
        activations.BY_NAME[attr["gate_activation"].s.decode()],
        attr["use_bias"].b,
        attr["input_masks"].i,
        attr["recurrent_masks"].i,
    )

    def memsave_cell(
        xs: Tensors, count: tf.Tensor, state: Tensors, constants: Tensors, *for_backward: Tensors
    ) -> Tensors:
        span = Span([*cast(xs[:1], config.dtype), *xs[1:]], count, tf.range(tf.shape(xs[0])[0]))
        state = cast(state, config.dtype)
        if node.op == ops.FORWARD:
            return cast(layer_span.forward(config, constants, state, span, attr["saves"].b))
        reserve, d_hs = (cast(group, config.dtype) for group in for_backward[:2])
        given = reserve, state, d_hs[0] if d_hs else None
        wants = attr["wants_input"].b, attr["wants_weights"].b
        *others, d_weights = layer_span.backward(config, constants, span, *given, *wants)
        return cast([others, [*map(tf.add, for_backward[2], d_weights)] or d_weights])

    def cast(nest: Any, dtype: tf.DType = tf.float32) -> Tensors:
        return [tf.cast(x, dtype) for x in nests.flatten(nest)]

    matrix, sequence = tf.TensorSpec([None] * 2), tf.TensorSpec([None] * 3)
    constants = [matrix] * config.constant_count
    if config.use_bias:
        constants[2] = tf.TensorSpec([None] * config.kind.bias_rank)
    specs = [
        [sequence] + [tf.TensorSpec([None] * 2, tf.bool)] * attr["mask_count"].i,
        tf.TensorSpec([], tf.int32),
        [matrix] * config.kind.states,
        constants,
    ]
    if node.op == ops.BACKWARD:
        specs += [[matrix] + [sequence] * (1 + config.kind.saved)]
        specs += [[sequence] * attr["d_hs_count"].i, constants[: attr["total_count"].i]]
    return tf.function(memsave_cell, autograph=False).get_concrete_function(*specs)
