"""Emits the ops of a sweep for one chunk, each on the strip that `margins` gives it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.lengths import Lengths
from tf_memsave._loops.sweeps.chunks import Positions
from tf_memsave._loops.sweeps.stores import set_block
from tf_memsave._ops import traits
from tf_memsave._ops.axes import Chunk, Rows
from tf_memsave._ops.extents import ZERO
from tf_memsave._ops.record import Trait
from tf_memsave._rewrite import fusions
from tf_memsave._rewrite.chunks.keys import Keys
from tf_memsave._rewrite.chunks.places import Place, Places, times
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.ordering import wait_for, zeros_after
from tf_memsave._tf.shapes import known
from tf_memsave._tiling.bands import Band
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.margins import Frame, Margins
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.sweeps import ChunkSweep
from tf_memsave._tiling.views import Cuts, View, view_of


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

    def view(self, tensor: tf.Tensor, cuts: Cuts) -> View:
        view = view_of(self.graph.known.assumed_dims(tensor), cuts)
        assert view is not None
        return view

    def view_dims(self, tensor: tf.Tensor) -> list[Index]:
        """The shape in which the chunks of a result are written."""
        return [*map(self.lengths.assumed, self.view(tensor, self.sweep.cuts(tensor)).dims)]

    def has_excess(self, region: ChunkedRegion) -> bool:
        cuts = (own for op in self.sweep.ops for own in self.graph.cuts(op, region.splits[op]))
        return any(region.excess(self.graph.known.dims(x), cut) != ZERO for x, cut in cuts)


class ChunkBody:
    """The values of a sweep's tensors at some `positions` of each of its axes."""

    def __init__(self, setting: ChunkSetting, *positions: Positions) -> None:
        self._setting = setting
        self._graph, self._sweep, self._margins, self._lengths, self._given, bands = setting
        self._bands = {op: band for band in bands for op in band.splits}
        self._keys: dict[tf.Operation, Keys] = {}
        self._done: set[tf.Operation] = set()
        axes = zip(self._sweep.regions, positions, strict=True)
        self._axes = [Places(region.length, own, self._lengths) for region, own in axes]
        self._strips: dict[tuple[int, Cuts, Frame], tf.Tensor] = {}
        self._latest: Tensors = []

    def gathered(self, whole: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        """`whole` with this chunk's rows of `tensor`, or its term of a sum."""
        cuts, owned = self._sweep.cuts(tensor), self._margins.owned
        value = tf.cast(self._strips[id(tensor), cuts, owned], whole.dtype)
        if not any(cuts):
            return whole + value
        view = self._setting.view(tensor, cuts)
        places = self._places(view, owned)
        dims, starts = self._view_dims(view, places), {at: own.start for at, own in places.items()}
        value = with_dims(value, dims)
        if not all(cuts):
            value += tf.slice(whole, [starts.get(at, 0) for at in range(len(dims))], dims)
        return set_block(whole, starts, value)

    def inputs(self, op: tf.Operation) -> Tensors:
        return [self._input(op, index) for index in range(len(self._graph.inputs[op]))]

    def run(self, op: tf.Operation) -> None:
        if op in self._done:
            return
        self._done.add(op)
        dims = self._dims(op.outputs[0], self._sweep.cuts(op.outputs[0]), self._margins.of_op[op])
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
        axes, region = self._graph.axes[op], self._sweep.region
        takes_turns = region.takes_turns(op)
        if takes_turns and self._latest and not internals.in_xla_context():
            first = min(region.splits[op].inputs)
            inputs[first] = wait_for(self._latest, inputs[first])
        if fusions.may_be_regrouped(self._graph.nodes[op]):
            inputs = [*map(fusions.ungrouped, inputs)]
        if axes.shape_input is not None:
            dtype = op.inputs[axes.shape_input].dtype
            inputs[axes.shape_input] = tf.cast(tf.convert_to_tensor(dims, tf.int32), dtype)
        if axes.emit is None:
            results = cloning.clone(op, inputs, op.name, same_shapes=False).outputs
        else:
            own, *across = (self._rows(op, number) for number in range(len(self._axes)))
            chunk = Chunk(
                own.start, own.size, own.length, own.split, dims, self._lengths.assumed, across
            )
            results = axes.emit(op, inputs, chunk)
        self._latest = list(results[:1]) if takes_turns else self._latest
        return results

    def set(self, op: tf.Operation, results: Mapping[int, tf.Tensor]) -> None:
        frame = self._margins.of_op[op]
        for index, result in results.items():
            tensor = op.outputs[index]
            cuts = self._sweep.cuts(tensor)
            dims = self._dims(tensor, cuts, frame)
            if tensor.shape.rank is None and not result.shape.rank:
                result = tf.reshape(result, dims)
            result.set_shape([*map(known, dims)])  # That fails at once if a rule got it wrong.
            # All at once, so that only what the backward pass reads waits for it.
            for wanted in sorted(self._margins.wanted[id(tensor)] or [frame]):
                cropped = self._cropped(result, tensor, cuts, frame, wanted)
                self._strips[id(tensor), cuts, wanted] = cropped

    def _input(self, op: tf.Operation, index: int) -> tf.Tensor:
        tensor, cuts = self._graph.inputs[op][index], self._sweep.input_cuts(op, index)
        if not any(cuts):
            return self._whole_input(tensor)
        frame, strip = self._margins.of_input(op, index), self._margins.of_op[op]
        if (key := (id(tensor), cuts, frame)) not in self._strips:
            self._strips[key] = self._cropped(self._given[id(tensor)], tensor, cuts, None, frame)
        view = self._setting.view(tensor, cuts)
        own, wide = (self._places(view, each) for each in (frame, strip))
        if not (starts := _offsets(own, wide)):
            return self._strips[key]
        # Only the rows that the chunk owns may add to a sum.
        zeros = zeros_after(
            [self._latest, self._strips[key]], self._view_dims(view, wide), tensor.dtype
        )
        owned = with_dims(self._strips[key], self._view_dims(view, own))
        return with_dims(set_block(zeros, starts, owned), self._dims(tensor, cuts, strip))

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

    def _rows(self, op: tf.Operation, number: int) -> Rows:
        """Those of `op` along the sweep's axis of this `number`."""
        split = self._sweep.regions[number].splits[op]
        if split.outputs:
            cuts = self._sweep.cuts(tensor := op.outputs[max(split.outputs)])
        else:
            index = max(split.inputs)
            tensor, cuts = self._graph.inputs[op][index], self._sweep.input_cuts(op, index)
        side = self._setting.view(tensor, cuts).sides[number]
        place = self._axes[number].of(side, self._margins.of_op[op][number])
        return Rows(*place, self._lengths.assumed(side.rows), split)

    def _places(self, view: View, frame: Frame) -> dict[int, Place]:
        """By the axis of the view."""
        return {side.at: self._axes[n].of(side, frame[n]) for n, side in view.sides.items()}

    def _view_dims(self, view: View, places: Mapping[int, Place]) -> list[Index]:
        evaluate = self._lengths.assumed
        return [places[at].size if at in places else evaluate(n) for at, n in enumerate(view.dims)]

    def _cropped(
        self, value: tf.Tensor, tensor: tf.Tensor, cuts: Cuts, held: Frame | None, frame: Frame
    ) -> tf.Tensor:
        """The strip with `frame`, from a `value` that has the strip `held` of `tensor`, or all."""
        if not any(cuts):
            return value
        view = self._setting.view(tensor, cuts)
        places, before = self._places(view, frame), self._places(view, held) if held else {}
        if not (offsets := _offsets(places, before)):
            return value
        corner = [offsets.get(at, 0) for at in range(len(view.dims))]
        value = with_dims(value, self._view_dims(view, before))
        part = tf.slice(value, corner, self._view_dims(view, places))
        return with_dims(part, self._dims(tensor, cuts, frame))

    def _dims(self, tensor: tf.Tensor, cuts: Cuts, frame: Frame) -> list[Any]:
        dims, rows = self._setting.dims(tensor), dict[int, Index]()
        for number, side in self._setting.view(tensor, cuts).sides.items() if any(cuts) else ():
            axis, outer, *_ = cuts[number]  # type: ignore[misc]
            blocks = rows[axis] if axis in rows else self._lengths.assumed(outer)
            dims[axis] = rows[axis] = times(self._axes[number].of(side, frame[number]).size, blocks)
        return dims


def _offsets(places: Mapping[int, Place], within: Mapping[int, Place]) -> dict[int, Index]:
    """Along the axes where they differ. An axis that `within` lacks is whole there."""
    return {
        at: own.start - within[at].start if at in within else own.start
        for at, own in places.items()
        if own is not within.get(at)
    }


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
