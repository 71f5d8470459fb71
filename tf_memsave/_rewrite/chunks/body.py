"""Emits the ops of a sweep for one chunk, each on the strip that `margins` gives it.

At a border of the axis a strip is moved inwards, which keeps its size and puts the op's own padding
where it belongs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.lengths import Lengths
from tf_memsave._loops.sweeps.chunks import Positions
from tf_memsave._loops.sweeps.stores import set_slice
from tf_memsave._ops import extents, traits
from tf_memsave._ops.axes import Chunk, Cut
from tf_memsave._ops.extents import ZERO, Extent
from tf_memsave._ops.record import Trait
from tf_memsave._rewrite import fusions
from tf_memsave._rewrite.chunks.keys import Keys
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.ordering import wait_for, zeros_after
from tf_memsave._tf.shapes import is_known_to_be, known, maximum, minimum
from tf_memsave._tiling.bands import Band
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.margins import OWNED, Margin, Margins
from tf_memsave._tiling.sweeps import ChunkSweep


class ChunkSetting(NamedTuple):
    """`given` has what stands for each input of the sweep, by the `id` of the traced one."""

    graph: StepGraph
    sweep: ChunkSweep
    margins: Margins
    lengths: Lengths
    given: Mapping[int, tf.Tensor]
    bands: Sequence[Band] = ()

    def dims(self, tensor: tf.Tensor) -> list[Index]:
        return [*map(self.lengths.assumed, self.graph.known.dims(tensor))]

    def rows(self, tensor: tf.Tensor, cut: Cut) -> Index:
        return self.lengths.assumed(cut.rows(self.graph.known.dims(tensor)))

    def has_excess(self, tensor: tf.Tensor, cut: Cut) -> bool:
        return self.sweep.region.excess(self.graph.known.dims(tensor), cut) != ZERO

    def around(self, tensor: tf.Tensor, cut: Cut, rows: Index) -> list[Index]:
        """A shape for the same values in which the `rows` are the last axis but one.

        With no axis before them, TensorFlow can take some rows without copying them.
        """
        dims = self.graph.known.assumed_dims(tensor)
        before, after = extents.product([*dims[: cut.axis], cut.outer]), dims[cut.axis + 1 :]
        blocks = [] if before.static == 1 else [self.lengths.assumed(before)]
        return [*blocks, rows, self.lengths.assumed(extents.product(after))]


class _Rows(NamedTuple):
    start: Index
    size: Index


class ChunkBody:
    """The values of a sweep's tensors at some `positions`."""

    def __init__(self, setting: ChunkSetting, positions: Positions) -> None:
        self._setting, self._positions = setting, positions
        self._graph, self._sweep, self._margins, self._lengths, self._given, bands = setting
        self._bands = {op: band for band in bands for op in band.splits}
        self._keys: dict[tf.Operation, Keys] = {}
        self._done: set[tf.Operation] = set()
        self._region = self._sweep.region
        self._length = self._lengths.assumed(self._region.length)
        self._strips: dict[tuple[int, Cut | None, Margin], tf.Tensor] = {}
        self._known_rows: dict[tuple[Extent, Extent, bool, Margin], _Rows] = {}
        self._latest: Tensors = []

    def value(self, tensor: tf.Tensor) -> tf.Tensor:
        """The rows that this chunk owns, or its term of a sum."""
        return self._strips[id(tensor), self._region.cut_of(tensor), OWNED]

    def inputs(self, op: tf.Operation) -> Tensors:
        return [self._input(op, index) for index in range(len(self._graph.inputs[op]))]

    def run(self, op: tf.Operation) -> None:
        if op in self._done:
            return
        self._done.add(op)
        cut, margin = self._region.cut_of(op.outputs[0]), self._margins.of_op[op]
        dims = self._dims(op.outputs[0], cut, margin)
        if op in self._bands:
            self._run_on_band(op, self._bands[op], dims)
        else:
            self.set(op, dict(enumerate(self._emitted(op, self.inputs(op), dims))))

    def _run_on_band(self, op: tf.Operation, band: Band, dims: list[Index]) -> None:
        if band.select not in self._keys:  # The mask may have been traced after the scores.
            mask = self._graph.inputs[band.select][0]
            for earlier in self._sweep.needed_by([mask.op], self._graph):
                self.run(earlier)
            self._keys[band.select] = Keys(self._input(band.select, 0), band)
        keys, split, output = self._keys[band.select], band.splits[op], op.outputs[0]
        inputs = []
        for index, tensor in enumerate(self._graph.inputs[op]):
            own = keys.made.get(id(tensor)) if (op, index) in self._sweep.inner else None
            if own is None:
                own, cut = self._input(op, index), split.inputs.get(index)
                own = keys.sliced(own, cut.axis) if cut else own
            inputs.append(own)
        if not split.outputs:
            return self.set(op, dict(enumerate(self._emitted(op, inputs, dims))))
        axis = split.outputs[0].axis
        dims[axis] = keys.size
        [keys.made[id(output)]] = [result] = self._emitted(op, inputs, dims)
        result.set_shape([*map(known, dims)])
        if id(output) in band.padded:
            self.set(op, {0: keys.padded(result, axis)})

    def _emitted(self, op: tf.Operation, inputs: Tensors, dims: list[Index]) -> Tensors:
        axes, split, margin = self._graph.axes[op], self._region.splits[op], self._margins.of_op[op]
        takes_turns = self._region.takes_turns(op)
        if takes_turns and self._latest and not internals.in_xla_context():
            first = min(split.inputs)
            inputs[first] = wait_for(self._latest, inputs[first])
        if fusions.may_be_regrouped(self._graph.nodes[op]):
            inputs = [*map(fusions.ungrouped, inputs)]
        if axes.shape_input is not None:
            dtype = op.inputs[axes.shape_input].dtype
            inputs[axes.shape_input] = tf.cast(tf.convert_to_tensor(dims, tf.int32), dtype)
        if axes.emit is None:
            results = cloning.clone(op, inputs, op.name, same_shapes=False).outputs
        else:
            tensor, cut = self._graph.cuts(op, split)[-1]
            place = *self._rows(tensor, cut, margin), self._setting.rows(tensor, cut)
            results = axes.emit(op, inputs, Chunk(*place, split, dims, self._lengths.assumed))
        self._latest = list(results[:1]) if takes_turns else self._latest
        return results

    def set(self, op: tf.Operation, results: Mapping[int, tf.Tensor]) -> None:
        margin = self._margins.of_op[op]
        for index, result in results.items():
            tensor = op.outputs[index]
            cut = self._region.cut_of(tensor)
            dims = self._dims(tensor, cut, margin)
            if tensor.shape.rank is None and not result.shape.rank:
                result = tf.reshape(result, dims)
            result.set_shape([*map(known, dims)])  # That fails at once if a rule got it wrong.
            # All at once, so that only what the backward pass reads waits for it.
            for wanted in sorted(self._margins.wanted[id(tensor)] or [margin]):
                self._strips[id(tensor), cut, wanted] = (
                    self._cropped(result, tensor, cut, self._rows(tensor, cut, margin), wanted)
                    if cut
                    else result
                )

    def written(self, whole: tf.Tensor, tensor: tf.Tensor, cut: Cut) -> tf.Tensor:
        """`whole`, which has the shape from `around`, with the chunk of `tensor` in its place."""
        start, size = self._rows(tensor, cut, OWNED)
        dims = self._setting.around(tensor, cut, size)
        return set_slice(whole, len(dims) - 2, start, with_dims(self.value(tensor), dims))

    def _input(self, op: tf.Operation, index: int) -> tf.Tensor:
        tensor = self._graph.inputs[op][index]
        if (cut := self._region.splits[op].inputs.get(index)) is None:
            return self._whole_input(tensor)
        margin, strip = self._margins.of_input(op, index), self._margins.of_op[op]
        if (key := (id(tensor), cut, margin)) not in self._strips:
            whole = _Rows(0, self._setting.rows(tensor, cut))
            self._strips[key] = self._cropped(self._given[id(tensor)], tensor, cut, whole, margin)
        own, wide = (self._rows(tensor, cut, m) for m in (margin, strip))
        if own is wide:
            return self._strips[key]
        # Only the rows that the chunk owns may add to a sum.
        dims = self._dims(tensor, cut, strip)
        zeros = zeros_after([self._latest, self._strips[key]], dims, tensor.dtype)
        return with_dims(
            set_slice(zeros, cut.axis, own.start - wide.start, self._strips[key]), dims
        )

    def _whole_input(self, tensor: tf.Tensor) -> tf.Tensor:
        # Axes and shapes must be constants here, for XLA and for shape inference.
        if (value := self._graph.known.known_value(tensor)) is not None:
            numbers = [self._lengths.assumed(extent) for extent in value.flat]
            if any(map(tf.is_tensor, numbers)):
                return tf.cast(tf.reshape(numbers, value.shape), tensor.dtype)
            return tf.constant(np.reshape(numbers, value.shape), tensor.dtype)
        # Grappler drops a product with one or a sum with zero only if it sees the constant.
        if _is_constant_scalar(tensor):
            return _copied(tensor)
        return self._given.get(id(tensor))  # The blanks of a stand-in have nothing.

    def _rows(self, tensor: tf.Tensor, cut: Cut, margin: Margin) -> _Rows:
        """Where a strip lies in `tensor`. Equal strips get the very same answer."""
        excess = self._region.excess(self._graph.known.dims(tensor), cut)
        margin = margin._replace(has_excess=margin.has_excess and excess != ZERO)
        if (key := (excess, cut.inner, cut.is_mirrored, margin)) not in self._known_rows:
            inner, positions = self._lengths.assumed(cut.inner), self._positions
            start, size, total = (_times(n, inner) for n in (*positions[1:3], self._length))
            if cut.is_mirrored:
                start = total - start - size
            if margin.before or margin.after:
                before, after = (inner // n.denominator * n.numerator for n in margin[:2])
                size = minimum(size + (before + after), total)
                start = minimum(maximum(start - before, 0), total - size)
            if excess != ZERO:
                size += _times(
                    self._setting.rows(tensor, cut) - total, margin.has_excess or self._is_last()
                )
            self._known_rows[key] = _Rows(start, size)
        return self._known_rows[key]

    def _is_last(self) -> Index:
        positions = self._positions
        if internals.in_xla_context():
            return int(positions.is_apart)
        return (positions.start + positions.size) // self._length

    def _cropped(
        self, value: tf.Tensor, tensor: tf.Tensor, cut: Cut, held: _Rows, margin: Margin
    ) -> tf.Tensor:
        """The strip with `margin`, from a `value` that has the rows `held` of `tensor`."""
        if (rows := self._rows(tensor, cut, margin)) is held:
            return value
        dims = self._setting.around(tensor, cut, held.size)
        offset = rows.start if is_known_to_be(held.start, 0) else rows.start - held.start
        corner = [*[0] * (len(dims) - 2), offset, 0]
        part = tf.slice(with_dims(value, dims), corner, [*dims[:-2], rows.size, dims[-1]])
        return with_dims(part, self._dims(tensor, cut, margin))

    def _dims(self, tensor: tf.Tensor, cut: Cut | None, margin: Margin) -> list[Any]:
        dims = self._setting.dims(tensor)
        if cut is not None:
            rows = self._rows(tensor, cut, margin).size
            dims[cut.axis] = _times(rows, self._lengths.assumed(cut.outer))
        return dims


def _times(number: Index, factor: Index) -> Index:
    return (
        number if is_known_to_be(factor, 1) else 0 if is_known_to_be(factor, 0) else number * factor
    )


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
