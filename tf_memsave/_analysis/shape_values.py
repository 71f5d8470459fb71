"""Works out what the small integer tensors that spell shapes and axes will hold."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import twins
from tf_memsave._ops import traits
from tf_memsave._ops.axes import Dims
from tf_memsave._ops.extents import Extent
from tf_memsave._ops.record import Trait, each
from tf_memsave._ops.table import record_of


def spells_shape(tensor: tf.Tensor) -> bool:
    if tensor.dtype not in (tf.int32, tf.int64):
        return False
    # The graph does not know how many axes a gradient sums over.
    size = tensor.shape.num_elements()
    return size <= twins.MOST_VALUES if size is not None else tensor.shape.rank == 1


class ShapeValues:
    def __init__(self) -> None:
        self._results: dict[tf.Operation, list[np.ndarray] | None] = {}

    def give(self, placeholder: tf.Tensor, value: np.ndarray | None) -> None:
        self._results[placeholder.op] = None if value is None else [value]

    def of(
        self, tensor: tf.Tensor, dims_of: Callable[[tf.Tensor], Dims | None]
    ) -> np.ndarray | None:
        """An array of extents, or None if the value depends on more than shapes."""
        if not spells_shape(tensor):
            return None
        pending = [tensor.op]  # Not recursive: a counter may be deeper than Python's stack.
        while pending:
            op = pending[-1]
            is_shape = traits.has(op, Trait.SHAPE)
            reads = [] if is_shape else filter(spells_shape, op.inputs)
            if missing := [t.op for t in reads if t.op not in self._results]:
                pending += missing
            elif pending.pop() not in self._results:
                given = [dims_of(x) if is_shape else self.of(x, dims_of) for x in op.inputs]
                values = [np.asarray(own, object) for own in given if own is not None]
                self._results[op] = _evaluated(op, values) if len(values) == len(given) else None
        results = self._results[tensor.op]
        return None if results is None else results[tensor.value_index]


def _evaluated(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    if op.type == "Const":
        return [each(lambda n: Extent(int(n)), tf.get_static_value(op.outputs[0]))]
    if not values or traits.has(op, Trait.FORWARDS) or not traits.is_repeatable(op.type):
        return None
    if not all(map(spells_shape, op.outputs)):
        return None
    record = record_of(op)
    unknown = {i for i, value in enumerate(values) if any(x.unknowns for x in value.flat)}
    if record.arithmetic is not None and (unknown or traits.has(op, Trait.SHAPE)):
        return record.arithmetic(op, values)
    moves = record.moves(len(values)) if callable(record.moves) else record.moves
    moved = range(len(values))[moves] if moves and unknown else range(0)
    return _run(op, values, moved) if unknown <= set(moved) else None


def _run(op: tf.Operation, values: list[np.ndarray], moved: range) -> list[np.ndarray] | None:
    """Runs the op itself. In the inputs that it only moves, each extent goes by a number."""
    numbered = list({extent: None for index in moved for extent in values[index].flat})
    inputs = [
        each(numbered.index if i in moved else lambda x: x.factor, value).astype(np.int64)
        for i, value in enumerate(values)
    ]
    decode = numbered.__getitem__ if moved else lambda n: Extent(int(n))
    return [each(decode, result) for result in twins.computed(op, inputs)] or None
