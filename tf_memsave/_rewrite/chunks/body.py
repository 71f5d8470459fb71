"""Emits the ops of a sweep, for one chunk or for the whole axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Chunk, Cut, Dims
from tf_memsave._analysis.extents import Extent, Lengths
from tf_memsave._loops.sweeps.chunks import Positions
from tf_memsave._loops.sweeps.stores import set_slice
from tf_memsave._tf import cloning, traits
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import known
from tf_memsave._tf.traits import Trait
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.sweeps import ChunkSweep


class ChunkBody:
    """The values of a sweep's tensors at some `positions`."""

    def __init__(
        self,
        graph: StepGraph,
        sweep: ChunkSweep,
        lengths: Lengths,
        given: Mapping[int, tf.Tensor],
        positions: Positions,
    ) -> None:
        """`given` has what stands for each input of the sweep, by the `id` of the traced one."""
        self._graph, self._sweep, self._lengths, self._given = graph, sweep, lengths, given
        self._positions = positions
        self._length = lengths.assumed(sweep.region.length)
        self._values: dict[int, tf.Tensor] = {}
        self._slices: dict[tuple[int, Cut], tf.Tensor] = {}

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._values[id(tensor)]

    def inputs(self, op: tf.Operation) -> Tensors:
        return [self._input(op, index) for index in range(len(self._graph.inputs[op]))]

    def run(self, op: tf.Operation) -> None:
        axes, split = self._graph.known.axes[op], self._sweep.region.splits[op]
        inputs = self.inputs(op)
        dims = self._dims(op.outputs[0], split.outputs.get(0))
        if axes.shape_input is not None:
            dtype = op.inputs[axes.shape_input].dtype
            inputs[axes.shape_input] = tf.cast(tf.convert_to_tensor(dims, tf.int32), dtype)
        if axes.emit is None:
            results = cloning.clone(op, inputs, op.name, same_shapes=False).outputs
        else:
            cut = split.shortened or Cut(0)
            place = self._start_of(cut), self._size_of(cut), self._length_of(cut)
            chunk = Chunk(*place, split, dims, self._lengths.assumed, self._skipped(cut))
            results = axes.emit(op, inputs, chunk)
        self.set(op, dict(enumerate(results)))

    def set(self, op: tf.Operation, results: Mapping[int, tf.Tensor]) -> None:
        for index, result in results.items():
            tensor = op.outputs[index]
            cut = self._sweep.region.cut_of(tensor)
            if tensor.shape.rank is None and not result.shape.rank:
                result = tf.reshape(result, self._dims(tensor, cut))
            self._values[id(tensor)] = self._shaped(result, tensor, cut)

    def written(self, whole: tf.Tensor, tensor: tf.Tensor, cut: Cut) -> tf.Tensor:
        """`whole`, which has the shape from `around`, with the chunk of `tensor` in its place."""
        dims = around(self._assumed(tensor), cut, self._size_of(cut), self._lengths)
        return set_slice(whole, 1, self._start_of(cut), with_dims(self.value(tensor), dims))

    def _input(self, op: tf.Operation, index: int) -> tf.Tensor:
        tensor, known_ = self._graph.inputs[op][index], self._graph.known
        if (op, index) in self._sweep.inner:
            return self.value(tensor)
        if (cut := self._sweep.region.splits[op].inputs.get(index)) is not None:
            if (id(tensor), cut) not in self._slices:
                self._slices[id(tensor), cut] = self._slice(tensor, cut)
            return self._slices[id(tensor), cut]
        # Axes and shapes must be constants here, for XLA and for shape inference.
        if (value := known_.known_value(tensor)) is not None:
            numbers = [self._lengths.assumed(extent) for extent in value.flat]
            if any(map(tf.is_tensor, numbers)):
                return tf.cast(tf.reshape(numbers, value.shape), tensor.dtype)
            return tf.constant(np.reshape(numbers, value.shape), tensor.dtype)
        # Grappler drops a product with one or a sum with zero only if it sees the constant.
        if _is_constant_scalar(tensor):
            return _copied(tensor)
        return self._given.get(id(tensor))  # The blanks of a stand-in have nothing.

    def _slice(self, tensor: tf.Tensor, cut: Cut) -> tf.Tensor:
        dims = around(self._assumed(tensor), cut, self._length_of(cut), self._lengths)
        whole = with_dims(self._given[id(tensor)], dims)
        part = tf.slice(whole, [0, self._start_of(cut), 0], [dims[0], self._size_of(cut), dims[2]])
        return with_dims(part, self._dims(tensor, cut))

    def _length_of(self, cut: Cut) -> Index:
        return self._length if cut.kept is None else self._lengths.assumed(cut.kept)

    def _skipped(self, cut: Cut) -> int:
        return cut.skipped * self._positions.has_head

    def _start_of(self, cut: Cut) -> Index:
        start = self._positions.start
        return start - cut.skipped if cut.skipped and not self._positions.has_head else start

    def _size_of(self, cut: Cut) -> Index:
        """How many of this chunk's positions a tensor with `cut` has."""
        size = self._positions.size
        if cut.kept is not None and self._positions.has_tail:
            return size - (self._length - self._length_of(cut) - cut.skipped)
        return size - self._skipped(cut) if self._skipped(cut) else size

    def _assumed(self, tensor: tf.Tensor) -> Dims:
        return self._graph.known.assumed_dims(tensor)

    def _dims(self, tensor: tf.Tensor, cut: Cut | None) -> list[Index]:
        evaluate = self._lengths.assumed
        return [
            self._size_of(cut) * evaluate(cut.outer * cut.inner)
            if cut and i == cut.axis
            else evaluate(n)
            for i, n in enumerate(self._assumed(tensor))
        ]

    def _shaped(self, result: tf.Tensor, tensor: tf.Tensor, cut: Cut | None) -> tf.Tensor:
        """Tells `result` its static shape. That fails at once if a rule got it wrong."""
        shape: list[Any] = [extent.static for extent in self._assumed(tensor)]
        if cut is not None:
            shape[cut.axis] = self._static_length(cut)
        result.set_shape(shape)
        return result

    def _static_length(self, cut: Cut) -> int | None:
        size = known(self._size_of(cut))
        return None if size is None else (Extent(size) * cut.outer * cut.inner).static


def around(dims: Dims, cut: Cut, positions: Index, lengths: Lengths) -> list[Index]:
    """A shape of three axes for the same values, with the positions in the middle."""
    before = extents.product(dims[: cut.axis]) * cut.outer
    after = cut.inner * extents.product(dims[cut.axis + 1 :])
    return [lengths.assumed(before), positions, lengths.assumed(after)]


def _is_constant_scalar(tensor: tf.Tensor, depth: int = 2) -> bool:
    op = tensor.op
    if tensor.shape.rank != 0 or op.control_inputs:
        return False
    is_derived = depth > 0 and traits.has(op, Trait.POINTWISE)
    return op.type == "Const" or (
        is_derived and all(_is_constant_scalar(x, depth - 1) for x in op.inputs)
    )


def _copied(tensor: tf.Tensor) -> tf.Tensor:
    return cloning.clone(tensor.op, [*map(_copied, tensor.op.inputs)]).outputs[tensor.value_index]


def with_dims(tensor: tf.Tensor, dims: list[Index]) -> tf.Tensor:
    result = tf.reshape(tensor, dims)
    result.set_shape([*map(known, dims)])
    return result
