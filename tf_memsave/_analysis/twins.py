"""Asks TensorFlow what one op gives for definite inputs, and remembers its answers.

A step asks the same for each of its like layers, for each batch and in each trace.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_memsave._ops.table import record_of
from tf_memsave._tf import cloning, internals, operations

Answer = TypeVar("Answer")
# An input is given by its value or by its shape.
Given = np.ndarray | tuple[int | None, ...]

MOST_VALUES = 32
_MOST_ANSWERS = 4096
_answers: dict[Hashable, Any] = {}


class Inferred(NamedTuple):
    """The shapes of an op's outputs, and a bound on those that depend on the data."""

    shapes: list[tf.TensorShape]
    largest: list[int] | None


def inferred(op: tf.Operation, inputs: Sequence[Given]) -> Inferred | None:
    """None if the op cannot take such inputs."""

    def infer() -> Inferred | None:
        with tf.Graph().as_default(), contextlib.suppress(ValueError):
            twins = [
                tf.constant(own, x.dtype)
                if isinstance(own, np.ndarray)
                else tf.raw_ops.Placeholder(dtype=x.dtype, shape=own)
                for own, x in zip(inputs, op.inputs)
            ]
            twin = cloning.clone(op, twins, "twin", same_shapes=False)
            shapes = [output.shape for output in twin.outputs]
            is_settled = all(shape.is_fully_defined() for shape in shapes)
            largest = record_of(op).largest
            return Inferred(shapes, None if is_settled or largest is None else largest(twin))
        return None

    return _remembered("shapes", op, inputs, infer)


def computed(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs, or none if the op fails or one has many values."""

    def compute() -> list[np.ndarray]:
        with contextlib.suppress(tf.errors.OpError), tf.init_scope(), tf.device("CPU"):
            tensors = [tf.constant(value, x.dtype) for value, x in zip(inputs, op.inputs)]
            attrs = operations.flat_attrs(op)
            results = internals.run_eagerly(op.type, len(op.outputs), tensors, attrs)
            if all(result.shape.num_elements() <= MOST_VALUES for result in results):
                return [np.asarray(result.numpy()) for result in results]
        return []

    return _remembered("values", op, inputs, compute)


def _remembered(
    question: str, op: tf.Operation, inputs: Sequence[Given], find: Callable[[], Answer]
) -> Answer:
    attrs = op.node_def.attr.items()
    key = (
        question,
        op.type,
        *sorted((name, value.SerializeToString()) for name, value in attrs if name[0] != "_"),
        *((x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in inputs),
    )
    with contextlib.suppress(KeyError):
        return _answers[key]
    if len(_answers) >= _MOST_ANSWERS:
        _answers.clear()
    answer = _answers[key] = find()
    return answer
