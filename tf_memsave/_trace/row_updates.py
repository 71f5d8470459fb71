"""Updates a large weight a block of rows at a time, so that the temporaries are small.

The optimizer's own code is traced aside. If each row of what it writes comes from the same row of
what it reads, its ops are copied into a loop over blocks. Any other update stays as it is.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._ops import histories, traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._tf import cloning, internals, placement
from tf_memsave._tf.hooks import own_work

_WRITES: dict[str, Callable[[Callable[[], tf.Tensor], tf.Tensor], tf.Tensor]] = {
    "AssignVariableOp": lambda old, value: value,
    "AssignAddVariableOp": lambda old, value: old() + value,
    "AssignSubVariableOp": lambda old, value: old() - value,
}
_READ, _DENSIFY = "ReadVariableOp", "UnsortedSegmentSum"


def bytes_of(weight: Any) -> int:
    """0 for what is no variable of a definite shape."""
    is_variable = isinstance(weight, tf.Variable) and weight.dtype.is_floating
    return (weight.shape.num_elements() or 0) * weight.dtype.size if is_variable else 0


def is_worthwhile(weight: Any, largest_bytes: int) -> bool:
    """Beside a much larger weight, the temporaries of this one do not set the peak."""
    size, least = bytes_of(weight), costs.SHARE_OF_LARGEST_WEIGHT * largest_bytes
    is_large = size >= max(least, _target.device().smallest_weight_for_rows)
    return is_large and costs.UPDATE_BLOCKS_ALIVE < weight.shape[0] < tf.int32.max // 2


def update(apply: Callable[[tuple], Any], weight: tf.Variable, args: tuple) -> tuple[Any, bool]:
    """Does what `apply(args)` does to `weight`. Returns its result, and whether it runs in rows."""
    with own_work():
        aside = internals.FuncGraph("update")
        with aside.as_default():
            result = apply(tuple(_with_shape_of(weight, arg) for arg in args))
        rows = _Rows(aside, weight)
        if all(leaf is None for leaf in tf.nest.flatten(result)) and rows.are_independent():
            rows.emit()
            return result, True
    return apply(args), False


def _with_shape_of(weight: tf.Variable, gradient: Any) -> Any:
    """A sparse gradient may know its dense shape only when it runs."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.dense_shape is None:
        return gradient
    if not gradient.shape.is_compatible_with(weight.shape):
        return gradient
    shape = tf.constant(weight.shape.as_list(), gradient.dense_shape.dtype)
    return tf.IndexedSlices(gradient.values, gradient.indices, shape)


class _Rows:
    """The ops of a traced update, parted into those that run for each block and those before."""

    def __init__(self, graph: tf.Graph, weight: tf.Variable) -> None:
        self._count, self._rank = weight.shape[0], weight.shape.rank
        self._row_bytes = bytes_of(weight) // self._count
        self._outside = {id(inner): outer for outer, inner in graph.captures}
        self._ops = [op for op in graph.get_operations() if op.type != "Placeholder"]
        self._looped: set[tf.Operation] = set()
        for op in self._ops:
            if any(x.op in self._looped or self._is_tall_variable(x) for x in op.inputs):
                self._looped.add(op)
        for op in reversed(self._ops):
            readers = [reader for y in op.outputs for reader in y.consumers()]
            only_blocks_are_read = all(r in self._looped and r.type != _DENSIFY for r in readers)
            if only_blocks_are_read and self._keeps_rows_apart(op):
                self._looped.add(op)
        pointwise = (op for op in self._looped if traits.has(op, Trait.POINTWISE))
        self._results = sum(not traits.has(op, Trait.VIEW) for op in pointwise)

    def are_independent(self) -> bool:
        # A single op writes over the gradient, and so has no temporary to save.
        return self._results > 1 and all(
            self._keeps_rows_apart(op) if op in self._looped else _may_run_first(op)
            for op in self._ops
        )

    def _is_tall(self, shape: tf.TensorShape) -> bool:
        return shape.rank == self._rank and shape[0] == self._count

    def _is_tall_variable(self, x: tf.Tensor) -> bool:
        specs = internals.variable_specs(x) if x.dtype == tf.resource else []
        return any(self._is_tall(spec.shape) for spec in specs)

    def _is_spread_over_rows(self, shape: tf.TensorShape) -> bool:
        return shape.rank is not None and (shape.rank < self._rank or shape[0] == 1)

    def _keeps_rows_apart(self, op: tf.Operation) -> bool:
        if op.type == _READ or op.type in _WRITES:
            handle, *values = op.inputs
            is_plain = id(handle) in self._outside and self._is_tall_variable(handle)
            return is_plain and all(
                x.shape.is_fully_defined() and x.shape == internals.variable_specs(handle)[0].shape
                for x in values
            )
        if len(op.outputs) != 1 or not self._is_tall(op.outputs[0].shape):
            return False
        if op.type == _DENSIFY:
            return self._looped.isdisjoint(x.op for x in op.inputs)
        return traits.has(op, Trait.POINTWISE) and all(
            x.dtype != tf.resource
            and (self._is_tall(x.shape) or self._is_spread_over_rows(x.shape))
            for x in op.inputs
        )

    def emit(self) -> None:
        wanted = max(_target.device().update_block_bytes // self._row_bytes, 1)
        size = max(wanted, -(-self._count // costs.MOST_UPDATE_BLOCKS))
        graph = tf.compat.v1.get_default_graph()
        with internals.stop_recording(), tf.name_scope("update_in_rows"):
            for op in self._ops:
                if op not in self._looped:
                    copy = cloning.clone(op, [self._outside[id(x)] for x in op.inputs])
                    self._outside.update(zip(map(id, op.outputs), copy.outputs))
            start = graph.num_operations()
            tf.while_loop(
                lambda first: first < self._count,
                lambda first: [self._block(first, tf.minimum(first + size, self._count))],
                [0],
                parallel_iterations=1,
            )
        [loop] = (op for op in graph.get_operations()[start:] if op.type == "While")
        whole = min(self._results - 1, costs.WHOLE_UPDATE_TEMPORARIES) * self._count
        in_rows = costs.UPDATE_BLOCKS_ALIVE * size
        histories.updates_in_rows[loop] = histories.Temporaries(
            in_rows * self._row_bytes, whole * self._row_bytes
        )

    def _block(self, first: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        # Until the gradient exists the weight may still be in use, and would have to be copied.
        given = {id(x): x for op in self._ops if op in self._looped for x in op.inputs}
        data = [x for key, x in given.items() if key in self._outside and x.dtype != tf.resource]
        with tf.control_dependencies([tf.identity(self._outside[id(x)]) for x in data]):
            rows = tf.range(first, end)
        blocks: dict[int, tf.Tensor] = {}
        handles: dict[int, tf.Tensor] = {}
        written: set[int] = set()

        def block_of(x: tf.Tensor) -> tf.Tensor:
            """For a variable, the rows as they are after the writes so far."""
            if id(x) not in blocks:
                whole = self._outside[id(x)]
                if x.dtype == tf.resource:
                    dtype = internals.variable_specs(x)[0].dtype
                    blocks[id(x)] = tf.raw_ops.ResourceGather(
                        resource=whole, indices=rows, dtype=dtype
                    )
                else:
                    blocks[id(x)] = whole[first:end] if self._is_tall(x.shape) else whole
            return blocks[id(x)]

        for op in (op for op in self._ops if op in self._looped):
            source, *others = op.inputs
            if source.dtype == tf.resource:
                handles[id(source)] = self._outside[id(source)]
            if op.type in _WRITES:
                written.add(id(source))
                blocks[id(source)] = _WRITES[op.type](lambda: block_of(source), block_of(others[0]))  # noqa: B023
            elif op.type == _READ:
                blocks[id(op.outputs[0])] = block_of(source)
            elif op.type == _DENSIFY:
                values, indices = (self._outside[id(x)] for x in op.inputs[:2])
                blocks[id(op.outputs[0])] = _sums(values, indices, first, end)
            else:
                copy = cloning.clone(op, [*map(block_of, op.inputs)], same_shapes=False)
                blocks[id(op.outputs[0])] = copy.outputs[0]
        for key, handle in handles.items():
            if key in written:
                _write(handle, blocks[key], rows, first, end)
            # A variable that was used by rows would otherwise be copied at every later read.
            tf.raw_ops.DisableCopyOnRead(resource=handle)
        return end


def _may_run_first(op: tf.Operation) -> bool:
    return op.type == _READ or op.type in _WRITES or traits.is_repeatable(op.type)


def _write(
    handle: tf.Tensor, block: tf.Tensor, rows: tf.Tensor, first: tf.Tensor, end: tf.Tensor
) -> None:
    """A CPU scatters ten times as fast. Under op determinism a GPU would scatter on the host."""
    if placement.accelerator():
        bounds = {"begin": [first], "end": [end], "strides": [1]}
        tf.raw_ops.ResourceStridedSliceAssign(ref=handle, value=block, **bounds)
    else:
        tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=rows, updates=block)


def _sums(values: tf.Tensor, indices: tf.Tensor, first: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
    """Some rows of a sparse gradient. The op skips negative indices."""
    indices, low, high = (tf.cast(x, tf.int64) for x in (indices, first, end))
    own = tf.where(indices < high, indices - low, tf.constant(-1, tf.int64))
    return tf.math.unsorted_segment_sum(values, own, end - first)
