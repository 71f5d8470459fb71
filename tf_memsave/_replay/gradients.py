"""Custom gradients that die with their graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave import _internals_replay as _internals

Gradient = tf.Tensor | tf.IndexedSlices | None


def is_differentiable(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[[list[Any]], Sequence[Gradient]],
) -> list[tf.Tensor]:
    """Returns `outputs`, whose gradients `backward` alone turns into those of `inputs`.

    `tf.custom_gradient` would do, but at each trace it adds its closure to a global registry.
    """
    count = len(outputs)

    def gradient(*gradients: Gradient) -> list[Gradient]:
        return list(backward(list(gradients[:count])))

    if tf.executing_eagerly():
        with _internals.stop_recording():
            results = [tf.raw_ops.Identity(input=output) for output in outputs]
        _internals.record_operation("CustomGradient", results, list(inputs), gradient)
        return results

    # `tf.gradients` follows edges, so the inputs must be inputs of the op that has the gradient.
    with _internals.stop_recording():
        results = tf.identity_n([*outputs, *inputs])
    op = results[0].op
    for source, result in zip(op.inputs, results):
        _internals.copy_handle_data(source, result)
    _internals.override_gradient(op, lambda _, *gradients: [None] * count + gradient(*gradients))
    _internals.record_operation("CustomGradient", results[:count], list(inputs), gradient)
    return results[:count]
