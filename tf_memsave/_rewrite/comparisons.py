"""Keeps a test for equality from comparing a recomputed tensor with a kept one.

The gradient of `y = max(x)` finds the largest elements by `x == y`. A recomputed `x` may differ
from the first in its last bits, as under XLA. Then nothing equals `y`, and the gradient is 0/0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._tf import cloning, internals

# The most ops that a gradient puts between `y` and the test.
_LONGEST_PATH = 4


class Comparison(NamedTuple):
    """An op's input number `x_index` is `x`, and `path` leads from `x` to its input `y_index`.

    Each entry of `path` is an op, and the index of the input through which the path enters it.
    """

    x: tf.Tensor
    x_index: int
    y_index: int
    path: list[tuple[tf.Operation, int]]

    def repair(self, op: tf.Operation) -> None:
        """If `op`, or this copy of it, now reads a copy of `x`, computes `y` from that copy."""
        tensor = op.inputs[self.x_index]
        maker, entry = op.inputs[self.y_index].op, self.path[0][1]
        if tensor is self.x or (
            maker.type == self.path[0][0].type and maker.inputs[entry] is tensor
        ):
            return
        for original, index in self.path:
            inputs = [*original.inputs[:index], tensor, *original.inputs[index + 1 :]]
            tensor = cloning.clone(original, inputs, f"recomputed/{original.name}").outputs[0]
        internals.update_input(op, self.y_index, tensor)


def made_by(op: tf.Operation) -> list[Comparison]:
    """The comparisons of a tensor with its own extremes that `op` makes."""
    if op.type != "Equal" and not (op.type.startswith("MaxPool") and "Grad" in op.type):
        return []
    return [
        Comparison(x, x_index, y_index, [(extreme, entry), *spreading])
        for y_index, y in enumerate(op.inputs[:2])
        for extreme, spreading in _extremes_behind(y, _LONGEST_PATH)
        for x_index, x in enumerate(op.inputs[:2])
        for entry, source in enumerate(extreme.inputs)
        if source is x and x.dtype.is_floating
    ]


def _extremes_behind(
    tensor: tf.Tensor, reach: int
) -> Iterator[tuple[tf.Operation, list[tuple[tf.Operation, int]]]]:
    op = tensor.op
    if traits.has(op, Trait.COMPARES_IN_GRADIENT):
        yield op, []
    elif traits.has(op, Trait.SPREADS) and reach:
        index = int(op.type == "SelectV2")
        for extreme, path in _extremes_behind(op.inputs[index], reach - 1):
            yield extreme, [*path, (op, index)]
