"""Gives a loop's inputs the kind of gradient that a While op does: dense, and never None.

An optimizer treats None and sparse gradients differently from dense zeros.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.gradients import is_differentiable, with_gradient


class DenseGradients:
    """As soon as any tensor from `leaving` has a gradient, each one given to `entering` has one."""

    def __init__(self) -> None:
        self._tokens: Tensors = []

    def entering(self, tensor: tf.Tensor) -> tf.Tensor:
        if not is_differentiable(tensor.dtype):
            return tensor

        def backward(gradients: list[Any], _: list[bool]) -> Tensors:
            found = gradients[0]
            return [tf.zeros_like(tensor) if found is None else tf.convert_to_tensor(found)]

        # The token's gradient is what makes a tape call `backward` at all.
        result, token = with_gradient([tensor, tf.zeros([])], [tensor], backward)
        self._tokens.append(token)
        return result

    def leaving(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Returns the function that each result of the loop is to pass through."""
        token = tf.add_n(self._tokens) if self._tokens else None

        def tied(result: tf.Tensor) -> tf.Tensor:
            if token is None or not is_differentiable(result.dtype):
                return result
            return with_gradient([result], [result, token], lambda d, _: [d[0], tf.zeros([])])[0]

        return tied
