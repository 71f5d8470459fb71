"""What tensor lists hold, which TensorFlow's own inference mostly forgets."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Dims, Known, NoRule
from tf_memsave._ops.extents import Extent


class _Contents(NamedTuple):
    length: Extent | None = None
    item: Dims | None = None


class Lists:
    """Is told of the ops of one graph in the order in which they run."""

    def __init__(self) -> None:
        self._contents: dict[int, _Contents] = {}

    def passed_to(self, pairs: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> "Lists":
        """Those of an inner graph. `pairs` has each of its inputs with the tensor that it gets."""
        inner = Lists()
        for own, outer in pairs:
            inner.hand_on(outer, own, self)
        return inner

    def hand_on(self, source: tf.Tensor, result: tf.Tensor, lists: "Lists") -> None:
        if id(source) in lists._contents:
            self._contents[id(result)] = lists._contents[id(source)]

    def read_by(self, op: tf.Operation, known: Known) -> Sequence[Extent | None] | None:
        """Notes what `op` writes. Returns the extents of its last result, if it reads a list."""
        if not op.inputs or not op.outputs:
            return None
        before = self._contents.get(id(op.inputs[0]), _Contents())
        if op.outputs[0].dtype == tf.variant:
            with contextlib.suppress(NoRule):
                self._contents[id(op.outputs[0])] = _after(op, before, known)
        if op.type in ("TensorListGetItem", "TensorListPopBack"):
            return before.item
        if op.type not in ("TensorListStack", "TensorListGather") or not op.outputs[0].shape.rank:
            return None
        count = known.dims(op.inputs[1])[0] if op.type == "TensorListGather" else before.length
        return [count, *(before.item or [None] * (op.outputs[0].shape.rank - 1))]


def _after(op: tf.Operation, before: _Contents, known: Known) -> _Contents:
    match op.type:
        case "TensorListFromTensor" | "TensorListScatterIntoExistingList":
            written = known.dims(op.inputs[op.type != "TensorListFromTensor"])
            return _Contents(extents.longest(written[0], before.length or written[0]), written[1:])
        case "TensorListReserve" | "TensorListResize":
            return before._replace(length=known.value(op.inputs[1])[0])
        case "TensorListSetItem":
            return before._replace(item=known.dims(op.inputs[2]))
        case "TensorListPushBack":
            return _Contents(item=known.dims(op.inputs[1]))
    return before if op.type in ("Identity", "TensorListPopBack") else _Contents()
