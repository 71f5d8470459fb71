"""Keras hides a grouped convolution in a call that XLA compiles, and no plan can look into that.

Without XLA a CPU has no gradient for the op, so here it is made of ordinary convolutions.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_memsave._analysis.shapes import rough_bytes
from tf_memsave._schedule import costs
from tf_memsave._tf import internals


def convolve(conv: Callable[..., Any], inputs: Any, kernel: Any, **options: Any) -> Any:
    """Gives what Keras' `conv` gives."""
    is_large = tf.is_symbolic_tensor(inputs) and (
        rough_bytes(inputs) >= costs.SMALLEST_TENSOR_TO_CHUNK
    )
    is_open = is_large and options.get("data_format") == "channels_last"
    *taps, depth, _ = kernel.shape
    groups, rest = divmod(inputs.shape[-1] or 0, depth) if is_open and depth else (0, 0)
    if groups < 2 or rest or internals.in_xla_context():
        return conv(inputs, kernel, **options)
    kernel = keras.ops.convert_to_tensor(kernel)
    strides = np.ravel(options.get("strides", 1)).tolist()
    if depth == 1 and len(taps) < 3 and len(set(strides)) == 1:
        kernel = tf.reshape(kernel, [*taps, groups, -1])
        return keras.ops.depthwise_conv(inputs, kernel, **options | {"strides": strides[0]})
    if groups > costs.MOST_GROUPS_CONVOLVED_APART:
        return conv(inputs, kernel, **options)
    pairs = zip(tf.split(inputs, groups, -1), tf.split(kernel, groups, -1))
    return tf.concat([conv(*pair, **options) for pair in pairs], -1)
