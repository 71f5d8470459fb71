"""Shapes and sizes: Python numbers where they are known, tensors where they are not."""

import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_memsave._loops.kernel import Index
from tf_memsave._schedule.arithmetic import Number


def dimensions(tensor: tf.Tensor) -> list[Index]:
    if tensor.shape.rank is None:
        raise ValueError(
            f"The tensor {tensor.name!r} in a loop has an unknown rank. Give it one with "
            "tf.ensure_shape; its dimensions may stay None."
        )
    return [tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(tensor.shape)]


def real(value: Index) -> Number:
    return tf.cast(value, tf.float64) if tf.is_tensor(value) else float(value)


def byte_count(shape: Sequence[Index], dtype: tf.DType) -> Number:
    return math.prod(map(real, shape)) * float(dtype.size)


def bytes_of(tensors: Iterable[tf.Tensor]) -> Number:
    def elements(tensor: tf.Tensor) -> Index:
        known = tensor.shape.num_elements()
        return tf.size(tensor, tf.int64) if known is None else known

    return sum((byte_count([elements(t)], t.dtype) for t in tensors), 0.0)


def minimum(a: Index, b: Index) -> Index:
    return tf.minimum(a, b) if tf.is_tensor(a) or tf.is_tensor(b) else min(a, b)


def maximum(a: Index, b: Index) -> Index:
    # TensorFlow takes the dtype from the first operand.
    a, b = (a, b) if tf.is_tensor(a) else (b, a)
    return tf.maximum(a, b) if tf.is_tensor(a) else max(a, b)


def is_known_to_be(value: Index, number: int) -> bool:
    return not tf.is_tensor(value) and value == number


def known(value: Index) -> int | None:
    return None if tf.is_tensor(value) else value
