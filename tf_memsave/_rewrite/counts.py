"""Counts in int64 what a step counts in int32, since chunks let a tensor have over 2**31 values.

TensorFlow's gradient of a mean multiplies the lengths of its axes in int32, that of a batched
gather numbers all values in it, and users divide by `tf.size`. Each would wrap around in silence.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._tf import cloning, internals, placement

_PRODUCTS = ("Mul", "Prod", "Square")
_COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")
# For each op that can be copied in int64: the attribute with its dtype, and the inputs of that.
_WIDENS: dict[str, tuple[str, slice]] = {
    **dict.fromkeys(
        ["AddV2", "FloorDiv", "Maximum", "Minimum", "Mul", "Pack", "Square", "Sub"],
        ("T", slice(None)),
    ),
    **dict.fromkeys(["Identity", "Prod", "Reshape", "StridedSlice", "Unpack"], ("T", slice(1))),
    **dict.fromkeys(["Shape", "ShapeN", "Size"], ("out_type", slice(0))),
    "ConcatV2": ("T", slice(-1)),
    "GatherV2": ("Tparams", slice(1)),
}
# For each op that turns a count into something else: the attribute with the dtype of each input.
_READERS: dict[str, dict[int, str]] = {
    **{comparison: {0: "T", 1: "T"} for comparison in _COMPARISONS},
    "Cast": {0: "SrcT"},
    "UnsortedSegmentSum": {1: "Tindices", 2: "Tnumsegments"},
}


def widen(notes: GraphNotes, ops: Sequence[tf.Operation]) -> None:
    """`ops` are the live ones, in an order in which they can run."""
    shapes = (y.shape for op in ops for y in op.outputs if y.dtype.is_floating)
    if all(shape.is_fully_defined() and shape.num_elements() < 2**31 for shape in shapes):
        return
    counts, widener = _counts(ops), _Widener(notes)
    for op in ops:
        attributes = _READERS.get(op.type, {})
        if any(id(op.inputs[index]) in counts for index in attributes):
            copy = widener.copy(op, attributes)
            for reader in op.outputs[0].consumers():
                for index in [i for i, x in enumerate(reader.inputs) if x is op.outputs[0]]:
                    internals.update_input(reader, index, copy)


def _counts(ops: Sequence[tf.Operation]) -> set[int]:
    """By `id`, the int32 tensors that follow from shapes alone, and may be products of lengths."""
    of_shapes: set[int] = set()
    counts: set[int] = set()
    for op in ops:
        if not op.outputs or op.outputs[0].dtype != tf.int32:
            continue
        operands = [*map(id, op.inputs[_WIDENS[op.type][1]])] if op.type in _WIDENS else None
        if op.type == "Const" or _is_narrowed_shape(op):
            of_shapes.add(id(op.outputs[0]))
        elif operands is not None and of_shapes.issuperset(operands):
            of_shapes.update(map(id, op.outputs))
            is_flat = op.type == "Size" or (op.type == "Shape" and op.inputs[0].shape.rank == 1)
            if is_flat or op.type in _PRODUCTS or not counts.isdisjoint(operands):
                counts.update(map(id, op.outputs))
    return counts


def _is_narrowed_shape(op: tf.Operation) -> bool:
    return op.type == "Cast" and op.inputs[0].op.type in ("Const", "Shape")


class _Widener:
    def __init__(self, notes: GraphNotes) -> None:
        self._in_int64 = functools.cache(self._copy_in_int64)
        self._calls = {op: call for call in notes.calls for op in call.ops}

    def copy(self, op: tf.Operation, attributes: dict[int, str]) -> tf.Tensor:
        """The result of `op` on int64, for the inputs that `attributes` names the dtypes of."""
        inputs = [self._input(op, x) if i in attributes else x for i, x in enumerate(op.inputs)]
        return self._clone(op, inputs, [*attributes.values()], op.outputs[0].dtype).outputs[0]

    def _input(self, reader: tf.Operation, x: tf.Tensor) -> tf.Tensor:
        if x.dtype == tf.int64:
            return x
        if x.op.type in _WIDENS:
            return self._in_int64(x.op).outputs[x.value_index]
        return self._beside(reader, lambda: tf.cast(x, tf.int64).op).outputs[0]

    def _copy_in_int64(self, op: tf.Operation) -> tf.Operation:
        attribute, part = _WIDENS[op.type]
        inputs = list(op.inputs)
        inputs[part] = [self._input(op, x) for x in inputs[part]]
        return self._clone(op, inputs, [attribute], tf.int64)

    def _clone(
        self, op: tf.Operation, inputs: list[tf.Tensor], attributes: list[str], dtype: tf.DType
    ) -> tf.Operation:
        dtypes = dict.fromkeys(attributes, tf.int64)
        return self._beside(op, lambda: cloning.retyped(op, inputs, dtypes, dtype))

    def _beside(self, op: tf.Operation, make: Callable[[], tf.Operation]) -> tf.Operation:
        with placement.beside(op), op.graph.control_dependencies(op.control_inputs):
            made = make()
        if op in self._calls:
            self._calls[op].ops.append(made)
        return made
