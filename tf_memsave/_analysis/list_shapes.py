"""The shape of what is read from a tensor list, which TensorFlow's inference mostly forgets."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tf_memsave._tf import operations


class KnownShapes(Protocol):
    batch: int | None

    @property
    def has_unknown_length(self) -> bool: ...

    def of(self, tensor: tf.Tensor) -> tuple[int, ...]: ...

    def value(self, tensor: tf.Tensor) -> np.ndarray | None: ...


def shape_read_by(op: tf.Operation, shapes: KnownShapes) -> list[int | None] | None:
    """The result of `op` as far as it is known, if `op` reads a list."""
    if op.type == "TensorListGetItem":
        item = _contents(op.inputs[0], shapes)[1]
        return None if item is None else list(item)
    if op.type not in ("TensorListStack", "TensorListGather") or not op.outputs[0].shape.rank:
        return None
    count, item = _contents(op.inputs[0], shapes)
    if op.type == "TensorListGather":
        count = shapes.of(op.inputs[1])[0]
    return [count, *(_written_by_a_plain_loop(op, shapes) if item is None else item)]


def _written_by_a_plain_loop(op: tf.Operation, shapes: KnownShapes) -> Sequence[int | None]:
    """An item is like what the loop carries, if that looks the same, or lacks only the batch."""
    item, source = op.outputs[0].shape[1:].as_list(), op.inputs[0].op
    while source.type == "Identity":
        source = source.inputs[0].op
    carried = source.inputs if source.type in operations.LOOPS else ()
    alike = [shapes.of(x) for x in carried if x.shape.rank and x.shape.as_list() == item]
    if alike:
        return max(alike, key=math.prod)
    return [shapes.batch if n is None and not shapes.has_unknown_length else n for n in item]


def _contents(items: tf.Tensor, shapes: KnownShapes) -> tuple[int | None, tuple | None]:
    """The number of items, and the shape of one."""
    op = items.op
    if op.type == "TensorListFromTensor":
        count, *item = shapes.of(op.inputs[0])
        return count, tuple(item)
    if op.type == "TensorListReserve":
        size = shapes.value(op.inputs[1])
        return None if size is None else int(size), None
    if op.type == "TensorListScatterIntoExistingList":
        written, *item = shapes.of(op.inputs[1])
        return max(written, _contents(op.inputs[0], shapes)[0] or 0), tuple(item)
    if op.type == "TensorListSetItem":
        return _contents(op.inputs[0], shapes)[0], shapes.of(op.inputs[2])
    if op.type in ("Identity", "IdentityN") or op.type in operations.LOOPS:
        return _contents(op.inputs[items.value_index], shapes)
    return None, None
