"""Does what the `inner_loop` of a Keras recurrent layer does, on the loop engine."""

from typing import Any

import keras
import tensorflow as tf

from tf_memsave._kernels import keras_cells
from tf_memsave._loops.options import LoopOptions
from tf_memsave.layers._call import RecurrentCall
from tf_memsave.layers._general_path import run_general
from tf_memsave.layers._tuned_path import run_tuned, uses_cudnn


@tf.autograph.experimental.do_not_convert
def checkpointed_inner_loop(
    layer: keras.layers.RNN,
    sequences: tf.Tensor,
    initial_state: Any,
    mask: Any,
    training: Any,
    options: LoopOptions,
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Returns the last output, the output sequence and the last state."""
    call = RecurrentCall(layer, sequences, initial_state, mask, training, options)
    configs = keras_cells.configs_of(layer.cell, training)
    on_cudnn = uses_cudnn(call, configs)
    results = run_general(call) if configs is None else run_tuned(call, configs, on_cudnn)
    [outputs] = results.sequences or [results.last_output[:, tf.newaxis]]
    return results.last_output, outputs, call.nested(results.state)
