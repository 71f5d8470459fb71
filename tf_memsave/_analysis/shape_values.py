"""Works out what the small integer tensors that spell shapes and axes will hold."""

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Dims
from tf_memsave._analysis.extents import ONE, Extent
from tf_memsave._tf import internals, operations, traits
from tf_memsave._tf.traits import Trait

_MOST_VALUES = 32
# For the ops that only move values about, which inputs hold those values.
_MOVED: dict[str, Callable[[int], range]] = {
    **dict.fromkeys(
        [
            "Cast",
            "ExpandDims",
            "GatherV2",
            "Identity",
            "Reshape",
            "Slice",
            "Squeeze",
            "StridedSlice",
            "Transpose",
            "Unpack",
        ],
        lambda count: range(1),
    ),
    "Pack": range,
    "ConcatV2": lambda count: range(count - 1),
    "DynamicStitch": lambda count: range(count // 2, count),
    "TensorScatterUpdate": lambda count: range(0, count, 2),
}
# Pointwise ops whose result is not always an extent.
_PARTIAL = {"FloorDiv": Extent.over, "Maximum": extents.longer, "Minimum": extents.shorter}


class ShapeValues:
    def __init__(self, dims_of: Callable[[tf.Tensor], Dims | None]) -> None:
        self._dims_of = dims_of
        self._results: dict[tf.Operation, list[np.ndarray] | None] = {}

    def of(self, tensor: tf.Tensor) -> np.ndarray | None:
        """An array of extents, or None if the value depends on more than shapes."""
        if not _spells_shape(tensor):
            return None
        pending = [tensor.op]  # Not recursive: a counter may be deeper than Python's stack.
        while pending:
            op = pending[-1]
            reads = [] if traits.has(op, Trait.SHAPE) else filter(_spells_shape, op.inputs)
            if missing := [t.op for t in reads if t.op not in self._results]:
                pending += missing
            elif pending.pop() not in self._results:
                self._results[op] = self._evaluate(op)
        results = self._results[tensor.op]
        return None if results is None else results[tensor.value_index]

    def _evaluate(self, op: tf.Operation) -> list[np.ndarray] | None:
        if traits.has(op, Trait.SHAPE):
            return _measured(op, [self._dims_of(tensor) for tensor in op.inputs])
        if op.type == "Const":
            return [_each(lambda n: Extent(int(n)), tf.get_static_value(op.outputs[0]))]
        values = [value for tensor in op.inputs if (value := self.of(tensor)) is not None]
        if len(values) < len(op.inputs) or not values or op.type == "IdentityN":
            return None
        if not traits.is_repeatable(op.type) or not all(map(_spells_shape, op.outputs)):
            return None
        unknown = {i for i, value in enumerate(values) if any(x.unknowns for x in value.flat)}
        if op.type in _MOVED and unknown <= set(moved := _MOVED[op.type](len(values))):
            return _run(op, values, moved if unknown else range(0))
        return _arithmetic(op, values) if unknown else _run(op, values, range(0))


def _spells_shape(tensor: tf.Tensor) -> bool:
    if tensor.dtype not in (tf.int32, tf.int64):
        return False
    # The graph does not know how many axes a gradient sums over.
    size = tensor.shape.num_elements()
    return size <= _MOST_VALUES if size is not None else tensor.shape.rank == 1


def _each(function: Callable[..., object], *arrays: object) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _measured(op: tf.Operation, shapes: list[Dims | None]) -> list[np.ndarray] | None:
    known = [dims for dims in shapes if dims is not None]
    if len(known) < len(shapes):
        return None
    if op.type == "Size":
        return [np.array(extents.product(known[0]), object)]
    if op.type == "Rank":
        return [np.array(Extent(len(known[0])), object)]
    return [np.array(dims, object) for dims in known]


def _run(op: tf.Operation, values: list[np.ndarray], moved: range) -> list[np.ndarray] | None:
    """Runs the op itself. In the inputs that it only moves, each extent goes by a number."""
    numbered = list({extent: None for index in moved for extent in values[index].flat})
    with contextlib.suppress(tf.errors.OpError), tf.init_scope(), tf.device("CPU"):
        inputs = [
            tf.constant(
                _each(numbered.index if i in moved else lambda x: x.factor, value).astype(np.int64),
                tensor.dtype,
            )
            for i, (value, tensor) in enumerate(zip(values, op.inputs))
        ]
        results = internals.run_eagerly(op.type, len(op.outputs), inputs, operations.flat_attrs(op))
        decode = numbered.__getitem__ if moved else lambda n: Extent(int(n))
        if all(result.shape.num_elements() <= _MOST_VALUES for result in results):
            return [_each(decode, result.numpy()) for result in results]
    return None


def _arithmetic(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
    if op.type == "Mul":
        return [_each(Extent.__mul__, *values)]
    if (function := _PARTIAL.get(op.type)) is not None:
        result = _each(function, *values)
        return None if None in result.flat else [result]
    if op.type == "Prod" and values[0].ndim == values[1].size == 1:
        total = extents.product(values[0])
        return [np.array([total] if op.get_attr("keep_dims") else total, object)]
    if op.type == "ConcatOffset" and (axis := values[0].item().static) is not None:
        lengths = [shape[axis].static for shape in values[1:]]
        if None in lengths:
            return None
        offsets = np.zeros((len(lengths), len(values[1])), int)
        offsets[1:, axis] = np.cumsum(lengths[:-1])
        return [_each(lambda n: Extent(int(n)), row) for row in offsets]
    if op.type == "BroadcastArgs" and len(values[0]) == len(values[1]):
        result = _each(extents.broadcast, *values)
        return None if None in result.flat else [result]
    if op.type == "BroadcastGradientArgs":
        rank = max(map(len, values))
        a, b = ([ONE] * (rank - len(v)) + [x.assumed for x in v] for v in values)
        if any(x != y and ONE not in (x, y) for x, y in zip(a, b)):
            return None
        summed = ([Extent(i) for i, x in enumerate(own) if x == ONE] for own in (a, b))
        return [np.array(axes, object) for axes in summed]
    return None
