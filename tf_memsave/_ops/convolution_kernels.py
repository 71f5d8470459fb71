"""Runs a convolution on a chunk, in a form that keeps clear of the slow CPU kernels.

- TensorFlow gives oneDNN the filter of a 2D convolution of one image in its plain layout. On an
  AVX2 processor only the reference kernel takes that, some hundred times as slowly.
- XLA hands Eigen a convolution only if it is a forward one with its channels last. It brings the
  others into that form, except inside a loop, where they then run ten to fifty times as slowly.
"""

import dataclasses
import enum

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._ops.axes import Chunk
from tf_memsave._ops.sliding import has_channels_first
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import dimensions, known, maximum


class Role(enum.Enum):
    FORWARD = enum.auto()
    INPUT_GRADIENT = enum.auto()
    FILTER_GRADIENT = enum.auto()


def on_chunk(role: Role, op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    kernel = op.outputs[0].shape if role is Role.FILTER_GRADIENT else op.inputs[1].shape
    if kernel.is_fully_defined() and not _target.device().is_gpu:
        if internals.in_xla_context():
            return [_Convolution.of(op, kernel).as_forward(role, op, inputs, chunk.dims)]
        if _may_meet_reference_kernel(op, known(chunk.dims[0])):
            return [_Convolution.of(op, kernel).as_volume(op, inputs, chunk.dims)]
    return cloning.clone(op, inputs, op.name, same_shapes=False).outputs


def _may_meet_reference_kernel(op: tf.Operation, images: int | None) -> bool:
    is_plain = op.type == "Conv2D" and op.inputs[0].shape[-1:] == op.inputs[1].shape[-2:-1]
    is_for_onednn = internals.uses_onednn() and op.outputs[0].dtype == tf.float32
    return is_plain and is_for_onednn and images in (1, None) and not has_channels_first(op)


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """A forward convolution with its channels last. Each list has an entry for each side.

    Attributes:
      kernel: The filter's shape, a depthwise one's as that of a grouped convolution.
      pads: The zeros before and after each side, or None where "SAME" decides.
    """

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[list[int]] | None

    @classmethod
    def of(cls, op: tf.Operation, kernel: tf.TensorShape) -> "_Convolution":
        sides = slice(2, None) if has_channels_first(op) else slice(1, -1)
        *taps, depth, filters = kernel
        pads = None if op.get_attr("padding") == b"SAME" else [[0, 0]] * len(taps)
        if op.get_attr("padding") == b"EXPLICIT":
            flat = op.get_attr("explicit_paddings")
            pads = [flat[i : i + 2] for i in range(0, len(flat), 2)][sides]
        channels = [1, depth * filters] if "Depthwise" in op.type else [depth, filters]
        strides, dilations = (op.get_attr(name)[sides] for name in ("strides", "dilations"))
        return cls([*taps, *channels], strides, dilations, pads)

    def as_volume(self, op: tf.Operation, inputs: Tensors, dims: list[Index]) -> tf.Tensor:
        images, kernel = inputs
        if op.get_attr("padding") == b"EXPLICIT":
            images = _padded(images, self.pads)
        strides, dilations = ([1, 1, *steps, 1] for steps in (self.strides, self.dilations))
        padding = "SAME" if self.pads is None else "VALID"
        volumes, kernel = tf.expand_dims(images, 1), tf.expand_dims(kernel, 0)
        # An empty result has the channels of the images.
        return tf.reshape(
            tf.nn.conv3d(volumes, kernel, strides, padding, dilations=dilations), dims
        )

    def as_forward(
        self, role: Role, op: tf.Operation, inputs: Tensors, dims: list[Index]
    ) -> tf.Tensor:
        """The result of `op`, which is this convolution or a gradient of it. `dims` are its own."""
        rank = len(self.kernel)
        order = [0, *range(2, rank), 1] if has_channels_first(op) else [*range(rank)]
        if role is Role.FILTER_GRADIENT:
            images, gradient = (tf.transpose(inputs[i], order) for i in (0, 2))
            return tf.reshape(self._filter_gradient(images, gradient), dims)
        kernel, dims = tf.reshape(inputs[1], self.kernel), [dims[i] for i in order]
        if role is Role.FORWARD:
            images = tf.transpose(inputs[0], order)
            images = _padded(images, self._pads(dimensions(images), dims))
            result = _convolved(images, kernel, self.strides, self.dilations)
        else:
            result = self._input_gradient(kernel, tf.transpose(inputs[2], order), dims)
        return tf.transpose(result, [*map(order.index, range(rank))])

    @property
    def _reaches(self) -> list[int]:
        return [(taps - 1) * step for taps, step in zip(self.kernel, self.dilations)]

    def _pads(self, images: list[Index], features: list[Index]) -> list[list[Index]]:
        if self.pads is not None:
            return self.pads
        sides = zip(images[1:], features[1:], self.strides, self._reaches)
        totals = [maximum((m - 1) * stride + reach + 1 - n, 0) for n, m, stride, reach in sides]
        return [[total // 2, total - total // 2] for total in totals]

    def _input_gradient(
        self, kernel: tf.Tensor, gradient: tf.Tensor, dims: list[Index]
    ) -> tf.Tensor:
        """The gradient, spread out by the strides, is convolved with the mirrored filter."""
        *taps, depth, filters = self.kernel
        sides, groups = len(taps), dims[-1] // depth
        mirrored = tf.reshape(
            tf.reverse(kernel, [*range(sides)]), [-1, depth, groups, filters // groups]
        )
        mirrored = tf.reshape(
            tf.transpose(mirrored, [0, 3, 2, 1]), [*taps, filters // groups, dims[-1]]
        )
        spread = _padded(_spread(gradient, self.strides), [[n, n] for n in self._reaches])
        padded = _convolved(spread, mirrored, [1] * sides, self.dilations)
        starts = [before for before, _ in self._pads(dims, dimensions(gradient))]
        return tf.slice(padded, [0, *starts, 0], dims)

    def _filter_gradient(self, images: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        """Channels and batch swap their roles, and the gradient serves as the filter."""
        *taps, depth, filters = self.kernel
        images = _padded(images, self._pads(dimensions(images), dimensions(gradient)))
        rows, *lengths, channels = dimensions(images)
        sides, groups = [*range(1, len(taps) + 1)], channels // depth
        grouped = tf.reshape(images, [rows, *lengths, groups, depth])
        turned = tf.transpose(grouped, [len(taps) + 2, *sides, len(taps) + 1, 0])
        sums = _convolved(
            tf.reshape(turned, [depth, *lengths, groups * rows]),
            tf.transpose(gradient, [*sides, 0, len(taps) + 1]),
            strides=self.dilations,
            dilations=self.strides,
        )
        sums = tf.slice(sums, [0] * len(self.kernel), [depth, *taps, filters])
        return tf.transpose(sums, [*sides, 0, len(taps) + 1])


def _convolved(
    images: tf.Tensor, kernel: tf.Tensor, strides: list[int], dilations: list[int]
) -> tf.Tensor:
    convolve = tf.raw_ops.Conv2D if len(strides) == 2 else tf.raw_ops.Conv3D
    steps = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1]}
    return convolve(input=images, filter=kernel, padding="VALID", **steps)


def _padded(images: tf.Tensor, pads: list[list[Index]] | None) -> tf.Tensor:
    return tf.pad(images, [[0, 0], *(pads or ()), [0, 0]])


def _spread(images: tf.Tensor, strides: list[int]) -> tf.Tensor:
    """Puts `stride - 1` zeros after each position of each side."""
    rows, *lengths, channels = dimensions(images)
    apart = tf.reshape(images, [rows, *(m for n in lengths for m in (n, 1)), channels])
    apart = _padded(apart, [[0, m] for stride in strides for m in (0, stride - 1)])
    return tf.reshape(apart, [rows, *(n * stride for n, stride in zip(lengths, strides)), channels])
