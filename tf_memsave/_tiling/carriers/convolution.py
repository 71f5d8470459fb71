"""Causal convolutions, whose state is the last few positions of their input.

TensorFlow spells one as a chain of ops. The ops in brackets are there if it is dilated:

    y  = [BatchToSpaceND] Squeeze Conv2D ExpandDims [SpaceToBatchND] Pad x
    dw = Conv2DBackpropFilter (the same ExpandDims, Reshape [SpaceToBatchND] dy)
    dx = Slice [BatchToSpaceND] Reshape Conv2DBackpropInput Reshape [SpaceToBatchND] dy

The last op of each chain stands for all of it. Each position's window is one row of a matrix.
"""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.lengths import Lengths
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops.axes import Axes, Labels, NoRule
from tf_memsave._ops.extents import Extent
from tf_memsave._schedule import costs
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.ordering import wait_for
from tf_memsave._tf.shapes import dimensions
from tf_memsave._tiling.carriers.carrier import TIME, Carrier, Outputs

_PLAIN = {"padding": b"VALID", "data_format": b"NHWC", "strides": [1] * 4, "dilations": [1] * 4}


def causal_convolutions(ops: Sequence[tf.Operation], shapes: Shapes) -> Iterator[Carrier]:
    live = set(ops)
    for op in ops:
        if op.type == "Conv2D":
            with contextlib.suppress(NoRule):
                yield CausalConvolution(op, live, shapes)


def _require(condition: object) -> None:
    if not condition:
        raise NoRule


class CausalConvolution(Carrier):
    def __init__(self, convolution: tf.Operation, live: set[tf.Operation], shapes: Shapes) -> None:
        self._live, self._shapes = live, shapes
        image, kernel = convolution.inputs
        self._require_plain(convolution)
        _require(kernel.shape.is_fully_defined() and kernel.shape[0] == 1)
        _, self._taps, self._channels, _ = kernel.shape
        _require(1 < self._taps <= costs.MOST_CHUNKED_TAPS and image.op.type == "ExpandDims")
        _require(self._ints(image.op.inputs[1]) in ([1], [-3]))
        padded = image.op.inputs[0]
        self._dilation = 1
        if padded.op.type == "SpaceToBatchND":
            self._dilation = self._ints(padded.op.inputs[1])[0]
        padded = self._before_dilation(padded)
        self._reach = (self._taps - 1) * self._dilation
        _require(padded.op.type == "Pad" and padded.shape[2] == self._channels)
        _require(self._ints(padded.op.inputs[1]) == [0, 0, self._reach, 0, 0, 0])
        self._x = x = padded.op.inputs[0]
        y = self._after_dilation(self._only_reader(convolution.outputs[0], "Squeeze"))
        _require(shapes.of(y)[:-1] == shapes.of(x)[:-1])
        reads = {y.op: [x, kernel]}
        for op in self._readers(image, "Conv2DBackpropFilter"):
            self._require_plain(op)
            _require(tuple(self._ints(op.inputs[1])) == kernel.shape)
            reads[op] = [x, self._gradient_behind(op.inputs[2], y)]
        for op in self._readers(kernel, "Conv2DBackpropInput"):
            self._require_plain(op)
            d_padded = self._after_dilation(self._only_reader(op.outputs[0], "Reshape"))
            d_x = self._only_reader(d_padded, "Slice")
            _require(self._ints(d_x.op.inputs[1]) == [0, self._reach, 0])
            _require(shapes.of(d_padded) == shapes.of(padded) and shapes.of(d_x) == shapes.of(x))
            reads[d_x.op] = [kernel, self._gradient_behind(op.inputs[2], y)]
        self.ops, self.reads = list(reads), reads
        self.state_key = id(x), self._reach

    def rule(self, op: tf.Operation, known: Inference) -> Axes:
        x: Labels = ["row", TIME, "in"]
        y: Labels = ["row", TIME, "out"]
        kernel: Labels = [None, None, "in", "out"]
        self._batch = known.dims(self._x)[0]
        if op is self.ops[0]:
            return self._axes(op, {0: x, 1: kernel}, {0: y})
        if op.type == "Slice":
            return self._axes(op, {0: kernel, 1: y}, {0: x})
        axes = self._axes(op, {0: x, 1: y}, {0: kernel})
        axes.dims = [Extent(1), Extent(self._taps), None, None]
        return axes

    def sizes(self, shapes: Shapes) -> Sizes:
        row = shapes.size(self._x) / shapes.of(self._x)[1]
        # Each gradient holds its windows twice at its fullest, and the two may overlap.
        return Sizes(self._reach * row, row, 3 * self._taps * row, 2 * self._reach * row)

    def first_state(self, op: tf.Operation, inputs: Tensors, lengths: Lengths) -> Gradients:
        if op.type == "Conv2DBackpropFilter":
            return []
        # Where the sweep runs whole, the batch may not be the one assumed.
        sequence = inputs[op is not self.ops[0]]
        batch = lengths.assumed(self._batch) if sequence is None else dimensions(sequence)[0]
        return [tf.zeros([batch, self._reach, self._channels], self._x.dtype)]

    def run_forward(
        self, inputs: Tensors, state: Tensors, span: Index | None, saves: bool
    ) -> tuple[Outputs, Tensors, Tensors]:
        x, kernel = inputs
        padded = tf.concat([state[0], x], 1)
        y = tf.einsum("btw,wo->bto", self._windows(padded), self._matrix(kernel))
        return {0: y}, [padded[:, -self._reach :]], [padded]

    def run_backward(
        self,
        op: tf.Operation,
        inputs: Tensors,
        reserve: Tensors,
        d_state: Gradients,
        span: Index | None,
        is_replay: bool = False,
    ) -> tuple[Outputs, Gradients]:
        operand, d_y = inputs
        if op.type == "Conv2DBackpropFilter":
            # The executor would otherwise copy every layer's windows during the forward pass.
            windows = self._windows(wait_for(d_y, reserve[0]))
            d_matrix = tf.einsum("btw,bto->wo", windows, d_y)
            return {0: tf.reshape(d_matrix, [1, self._taps, self._channels, -1])}, []
        d_windows = tf.einsum("bto,wo->btw", d_y, self._matrix(operand))
        terms = [
            tf.pad(d_tap, [[0, 0], [start, self._reach - start], [0, 0]])
            for start, d_tap in zip(self._starts, tf.split(d_windows, self._taps, -1))
        ]
        later = tf.pad(wait_for(d_y, d_state[0]), [[0, 0], [dimensions(d_y)[1], 0], [0, 0]])
        d_padded = tf.add_n([*terms, later])
        return {0: d_padded[:, self._reach :]}, [d_padded[:, : self._reach]]

    @property
    def _starts(self) -> range:
        return range(0, self._reach + 1, self._dilation)

    def _windows(self, padded: tf.Tensor) -> tf.Tensor:
        return tf.concat([padded[:, at : (at - self._reach) or None] for at in self._starts], -1)

    def _matrix(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(kernel, [self._taps * self._channels, -1])

    def _ints(self, tensor: tf.Tensor) -> list[int]:
        value = self._shapes.value(tensor)
        return [] if value is None else value.ravel().tolist()

    def _require_plain(self, op: tf.Operation) -> None:
        _require(all(op.get_attr(name) == value for name, value in _PLAIN.items()))

    def _readers(self, tensor: tf.Tensor, op_type: str) -> list[tf.Operation]:
        return [op for op in tensor.consumers() if op.type == op_type and op in self._live]

    def _only_reader(self, tensor: tf.Tensor, op_type: str) -> tf.Tensor:
        readers = self._readers(tensor, op_type)
        _require(len(readers) == 1 and readers[0].inputs[0] is tensor)
        return readers[0].outputs[0]

    def _require_dilation(self, op: tf.Operation) -> None:
        """It pads or crops only the end, to a multiple of the dilation."""
        _require(self._ints(op.inputs[1]) == [self._dilation])
        _require(self._ints(op.inputs[2])[:1] == [0])

    def _before_dilation(self, tensor: tf.Tensor) -> tf.Tensor:
        if self._dilation == 1:
            return tensor
        _require(tensor.op.type == "SpaceToBatchND")
        self._require_dilation(tensor.op)
        return tensor.op.inputs[0]

    def _after_dilation(self, tensor: tf.Tensor) -> tf.Tensor:
        if self._dilation != 1:
            tensor = self._only_reader(tensor, "BatchToSpaceND")
            self._require_dilation(tensor.op)
        return tensor

    def _gradient_behind(self, d_image: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        _require(d_image.op.type == "Reshape")
        d_y = self._before_dilation(d_image.op.inputs[0])
        _require(self._shapes.of(d_y) == self._shapes.of(y))
        return d_y
