"""Runs a sweep on strips of an image, a volume or a signal, whose ops read beyond their own rows.

The strips that a sweep *owns* partition the axis, and only they are written or summed. Each op runs
on a wider strip, by the margin that its readers need and by its own reach. That is the traced op
with its own padding, so the rows near a cut edge come out wrong, and are cropped. At a border of
the image the strip is moved inwards, which keeps its size and puts the padding where it belongs.
"""

from fractions import Fraction
from typing import Any

import tensorflow as tf

from tf_memsave._analysis.axes import Cut
from tf_memsave._analysis.extents import Extent
from tf_memsave._loops.sweeps.stores import set_slice
from tf_memsave._rewrite.chunks.body import ChunkBody, around, with_dims
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.ordering import wait_for, zeros_after
from tf_memsave._tf.shapes import known, maximum, minimum
from tf_memsave._tiling.margins import OWNED, Margins


class StripBody(ChunkBody):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._margins = Margins(self._graph, self._sweep)
        self._strips: dict[tuple[int, Cut, Fraction], tf.Tensor] = {}
        self._latest: list[tf.Tensor] = []
        self._margin = OWNED  # That of the op that is being emitted.

    def run(self, op: tf.Operation) -> None:
        self._margin = margin = self._margins.of_op[op]
        super().run(op)
        if self._sweep.region.splits[op].window:
            self._latest = [self._values[id(op.outputs[0])]]
        self._margin = OWNED
        for index, cut in self._sweep.region.splits[op].outputs.items():
            tensor = op.outputs[index]
            made = self._values.pop(id(tensor))
            held = self._rows(cut, margin)
            # All at once, so that only what the backward pass reads waits for it.
            for wanted in sorted(self._margins.wanted[id(tensor)]):
                strip = self._cropped(made, tensor, cut, held, wanted)
                self._strips[id(tensor), cut, wanted] = strip
                if wanted == OWNED:
                    self._values[id(tensor)] = strip

    def inputs(self, op: tf.Operation) -> Tensors:
        """Each such op fills the cores. Side by side, they would only add up their memory."""
        inputs, window = super().inputs(op), self._sweep.region.splits[op].window
        if window and self._latest and not internals.in_xla_context():
            first = min(window.inputs)
            inputs[first] = wait_for(self._latest, inputs[first])
        return inputs

    def _input(self, op: tf.Operation, index: int) -> tf.Tensor:
        if (cut := self._sweep.region.splits[op].inputs.get(index)) is None:
            return super()._input(op, index)
        tensor, margin = self._graph.inputs[op][index], self._margins.of_input(op, index)
        if (key := (id(tensor), cut, margin)) not in self._strips:
            whole = 0, self._length * self._lengths.assumed(cut.inner)
            self._strips[key] = self._cropped(self._given[id(tensor)], tensor, cut, whole, margin)
        if margin == self._margin:
            return self._strips[key]
        zeros = zeros_after(
            [self._latest, self._strips[key]], self._dims(tensor, cut), tensor.dtype
        )
        start = self._rows(cut, margin)[0] - self._rows(cut, self._margin)[0]
        return self._shaped(set_slice(zeros, cut.axis, start, self._strips[key]), tensor, cut)

    def _rows(self, cut: Cut, margin: Fraction) -> tuple[Index, Index]:
        """The first row of a strip in a tensor with `cut`, and their number."""
        positions, inner = self._positions, self._lengths.assumed(cut.inner)
        if margin == OWNED:
            return positions.start * inner, positions.size * inner
        beyond, total = inner // margin.denominator * margin.numerator, self._length * inner
        count = minimum(positions.size * inner + 2 * beyond, total)
        return minimum(maximum(positions.start * inner - beyond, 0), total - count), count

    def _cropped(
        self,
        value: tf.Tensor,
        tensor: tf.Tensor,
        cut: Cut,
        held: tuple[Index, Index],
        margin: Fraction,
    ) -> tf.Tensor:
        """The strip with `margin`, from a `value` that has the rows `held` of `tensor`."""
        start, count = self._rows(cut, margin)
        if known(count) is not None and known(count) == known(held[1]):
            return value
        dims = around(self._assumed(tensor), Cut(cut.axis, cut.outer), held[1], self._lengths)
        part = tf.slice(with_dims(value, dims), [0, start - held[0], 0], [dims[0], count, dims[2]])
        return with_dims(part, self._dims_of_rows(tensor, cut, count))

    def _dims_of_rows(self, tensor: tf.Tensor, cut: Cut, count: Index) -> list[Index]:
        dims = [*map(self._lengths.assumed, self._assumed(tensor))]
        dims[cut.axis] = count * self._lengths.assumed(cut.outer)
        return dims

    def _dims(self, tensor: tf.Tensor, cut: Cut | None) -> list[Index]:
        if cut is None:
            return super()._dims(tensor, cut)
        return self._dims_of_rows(tensor, cut, self._rows(cut, self._margin)[1])

    def _static_length(self, cut: Cut) -> int | None:
        count = known(self._rows(cut, self._margin)[1])
        return None if count is None else (Extent(count) * cut.outer).static

    def _start_of(self, cut: Cut) -> Index:
        return self._rows(Cut(0), Fraction(int(self._margin)))[0]

    def _size_of(self, cut: Cut) -> Index:
        return self._rows(Cut(0), Fraction(int(self._margin)))[1]
