"""What convolutions and poolings have in common: a kernel slides along the sides of an image."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Dims, Window, reach_of
from tf_memsave._ops.extents import ONE, ZERO, Extent
from tf_memsave._ops.record import (
    Scratch,
    ShapeOf,
    bytes_of,
)
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import internals


def has_channels_first(op: tf.Operation) -> bool:
    return op.get_attr("data_format").startswith(b"NC")


def sides_of(op: tf.Operation, rank: int) -> range:
    return range(2, rank) if has_channels_first(op) else range(1, rank - 1)


class Slide(NamedTuple):
    """A kernel of `width` rows takes `steps` on a side of `length`, with zeros `before` it."""

    length: Extent
    width: Extent
    stride: int
    before: Extent
    steps: Extent

    @classmethod
    def of(cls, op: tf.Operation, axis: int, length: Extent, width: Extent) -> "Slide":
        padding, stride = op.get_attr("padding"), op.get_attr("strides")[axis]
        if padding == b"SAME":
            steps = (length + (stride - 1)) // stride
            zeros = extents.longest((steps - 1) * stride + width - length, ZERO)
            return cls(length, width, stride, zeros // 2, steps)
        pads = op.get_attr("explicit_paddings") if padding == b"EXPLICIT" else [0] * (2 * axis + 2)
        before, after = pads[2 * axis : 2 * axis + 2]
        steps = extents.clamped((length - width + (before + after + stride)) // stride)
        return cls(length, width, stride, Extent(before), steps)

    @property
    def mixes(self) -> bool:
        return (self.width, self.stride, self.steps) != (ONE, 1, self.length)

    @property
    def padded_rows(self) -> list[Extent]:
        """The zeros that the kernel reads at each end."""
        after = (self.steps - 1) * self.stride + self.width - self.before - self.length
        return [extents.longest(n, ZERO) for n in (self.before, after)]

    @property
    def shared_rows(self) -> list[Extent]:
        """The rows at each end that a further step would read too."""
        first = self.width - self.stride - self.before
        last = self.length + self.before - self.steps * self.stride
        return [extents.longest(n, ZERO) for n in (first, last)]


def sliding_axes(
    op: tf.Operation,
    images: Dims,
    widths: Sequence[Extent],
    inputs: dict[int, bool],
    output: bool | None,
    wrong_rows: Callable[[Slide], list[Extent]],
    **options: Any,
) -> Axes:
    """The axes of the forward op on `images`, or of one of its gradients.

    `inputs` and `output` say whether a tensor is shaped as the images, and not as their features.
    With no `output`, the op sums over its last input.
    """
    labels: list[int | None] = [0, *[None] * (len(images) - 1)]
    dims: list[Extent | None] = [None] * len(images)
    windows: dict[Hashable, Window] = {}
    for axis, width in zip(sides_of(op, len(images)), widths):
        slide = Slide.of(op, axis, images[axis], width)
        dims[axis], rows = slide.steps, {True: slide.stride, False: 1}
        if not slide.mixes:
            labels[axis] = axis
        elif reach := reach_of(wrong_rows(slide), slide.stride):
            labels[axis], summed = axis, max(inputs) if output is None else None
            for_a_step = {index: rows[is_image] for index, is_image in inputs.items()}
            windows[axis] = Window(for_a_step, rows[bool(output)], reach, summed)
    options.setdefault("dims", images if output else dims)
    result = [None] * len(images) if output is None else labels
    sums = output is None
    return Axes(dict.fromkeys(inputs, labels), {0: result}, sums=sums, windows=windows, **options)


def on_cudnn(on_a_cpu: Scratch | None = None, has_workspace: bool = False) -> Scratch:
    """Grappler's layout pass, or else a GPU's kernel, copies images to put their channels first.

    cuDNN's workspace depends on the algorithm that it picks, so the room for it is an estimate.
    XLA chooses both for itself, and its trial counts them.
    """

    def scratch(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
        if not device.is_gpu:
            return on_a_cpu(op, shape_of, device) if on_a_cpu else 0
        if internals.is_compiled_by_xla(op.graph):
            return 0
        sizes = image_sizes(op, shape_of)
        workspace = min(max(sizes, default=0), costs.MOST_CUDNN_WORKSPACE_BYTES)
        return sum(sizes) + workspace * has_workspace

    return scratch


def image_sizes(op: tf.Operation, shape_of: ShapeOf) -> list[int]:
    return [bytes_of(x, shape_of) for x in (*op.inputs, *op.outputs) if len(shape_of(x)) > 3]
