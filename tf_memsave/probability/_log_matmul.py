"""The product of matrices given as logarithms: fast where that is safe, and exact everywhere."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf


# Autodiff would keep a states x states tensor for each row, and gives NaN for unreachable states.
@tf.custom_gradient
def log_matmul(
    log_left: tf.Tensor, log_right: tf.Tensor, right: tf.Tensor
) -> tuple[tf.Tensor, Callable]:
    """`log(exp(log_left) @ right)`, for factors of at most 1 with the same leading axes.

    `right` is `exp(log_right)`, which a loop need not compute again at each step.
    """
    left = tf.exp(log_left)
    product = tf.matmul(left, right)
    # Terms that underflow do not show in sums this large. A smaller sum cannot be rounded to zero:
    # with impossible transitions, its state may later be the only one that explains the data.
    safe = tf.reduce_min(product) > np.sqrt(np.finfo(right.dtype.as_numpy_dtype).tiny)

    def log_terms() -> tf.Tensor:
        return log_left[..., :, :, None] + log_right[..., None, :, :]

    result = tf.cond(
        safe, lambda: tf.math.log(product), lambda: tf.reduce_logsumexp(log_terms(), axis=-2)
    )

    def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, None]:
        def by_products() -> tuple[tf.Tensor, tf.Tensor]:
            by_product = upstream / product
            return (
                left * tf.matmul(by_product, right, transpose_b=True),
                right * tf.matmul(left, by_product, transpose_a=True),
            )

        def by_terms() -> tuple[tf.Tensor, tf.Tensor]:
            shares = tf.exp(log_terms() - tf.maximum(result, result.dtype.min)[..., None, :])
            by_term = shares * upstream[..., None, :]
            return tf.reduce_sum(by_term, axis=-1), tf.reduce_sum(by_term, axis=-3)

        by_log_left, by_log_right = tf.cond(safe, by_products, by_terms)
        return by_log_left, by_log_right, None

    return result, backward
