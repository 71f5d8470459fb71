"""Pooling, resizing, normalising, and the ops that fold the sides of images into other axes."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Known, Window, reach_of
from tf_memsave._ops.extents import ZERO, Extent
from tf_memsave._ops.record import (
    HALVES,
    Record,
    ShapeOf,
    Trait,
    bytes_of,
    like_input,
)
from tf_memsave._ops.slices import ends_of
from tf_memsave._ops.sliding import (
    Slide,
    has_channels_first,
    image_sizes,
    on_cudnn,
    sides_of,
    sliding_axes,
)
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Tensors

_INDEX_BYTES = 8


def _kernel(op: tf.Operation) -> list[Extent]:
    widths = op.get_attr("ksize")
    return [Extent(widths[axis]) for axis in sides_of(op, len(widths))]


def _pooling(op: tf.Operation, known: Known) -> Axes:
    images = known.dims(op.inputs[0])
    return sliding_axes(op, images, _kernel(op), {0: True}, False, lambda own: own.padded_rows)


def _spread(slide: Slide) -> list[Extent]:
    """A pooling's gradient also spreads what the pooling gets wrong near a cut edge."""
    steps = ((n + (slide.stride - 1)) // slide.stride for n in slide.padded_rows)
    return [shared + own * slide.stride for shared, own in zip(slide.shared_rows, steps)]


def _maximum_gradient(op: tf.Operation, known: Known) -> Axes:
    inputs = {0: True, 1: False, 2: False}
    return sliding_axes(op, known.dims(op.inputs[0]), _kernel(op), inputs, True, _spread)


def _average_gradient(op: tf.Operation, known: Known) -> Axes:
    images = known.value(op.inputs[0])
    return sliding_axes(op, images, _kernel(op), {1: False}, True, _spread, shape_input=0)


def _by_windows(
    images: Sequence[int], dims: Sequence[Extent | None], windows: dict[Any, Window], **options: Any
) -> Axes:
    labels = [axis if axis == 0 or axis in windows else None for axis in range(len(dims))]
    return Axes(dict.fromkeys(images, labels), {0: labels}, windows=windows, dims=dims, **options)


def _depth_and_space(op: tf.Operation, known: Known) -> Axes:
    block, before, sides = op.get_attr("block_size"), known.dims(op.inputs[0]), sides_of(op, 4)
    small, large = (1, block) if op.type == "DepthToSpace" else (block, 1)
    dims = [n * large // small if axis in sides else None for axis, n in enumerate(before)]
    return _by_windows([0], dims, dict.fromkeys(sides, Window({0: small}, large)))


def _resizing(op: tf.Operation, known: Known) -> Axes:
    """It slides where it enlarges a side a whole number of times."""
    is_gradient, reach = op.type.endswith("Grad"), int("Bilinear" in op.type)
    images, before = [0, 1] if op.type == "ResizeBilinearGrad" else [0], known.dims(op.inputs[0])
    after: Sequence[Extent | None] = [n and Extent(n) for n in op.outputs[0].shape[1:3]]
    if None in after:
        after = known.dims(op.inputs[1])[1:3] if images[1:] else known.value(op.inputs[1])
    windows = {}
    for axis, own in zip((1, 2), after) if op.get_attr("half_pixel_centers") else ():
        assert own is not None
        small, large = (n.assumed for n in (before[axis], own)[:: -1 if is_gradient else 1])
        if factor := (large.over(small) or ZERO).static:
            backward = Window(dict(zip(images, (factor, 1))), 1, (2 * reach, 2 * reach))
            windows[axis] = backward if is_gradient else Window({0: 1}, factor, (reach, reach))
    emit = None if images[1:] else _to_own_size
    return _by_windows(images, [None, *after, None], windows, emit=emit)


def _to_own_size(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    size = tf.convert_to_tensor(chunk.dims[1:3], tf.int32)
    return cloning.clone(op, [inputs[0], size], op.name, same_shapes=False).outputs


def _blocks(op: tf.Operation, known: Known) -> Axes:
    """A dilated convolution is a plain one between two such ops."""
    rows, *others = known.dims(op.inputs[0])
    sizes, stacks = known.ints(op.inputs[1]), op.type == "SpaceToBatchND"
    count, windows = math.prod(sizes), {}
    dims = [rows * count if stacks else rows // count, *others]
    for axis, (size, ends) in enumerate(zip(sizes, ends_of(op, known, 2)), 1):
        if stacks:
            dims[axis] = extents.total(dims[axis], *ends) // size
        else:
            dims[axis], ends = dims[axis] * size - extents.total(*ends), tuple(-n for n in ends)
        if reach := reach_of(ends, size):
            windows[axis] = Window({0: size}, 1, reach) if stacks else Window({0: 1}, size, reach)
    labels = [axis if axis in windows else None for axis in range(len(dims))]
    blocks = (1, count) if stacks else (count, 1)
    return Axes({0: labels}, {0: labels}, windows=windows, dims=dims, blocks=blocks)  # type: ignore[arg-type]


def _places_of_maxima(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """oneDNN takes this gradient only where it finds the pooling right before it."""
    return math.prod(shape_of(op.inputs[1])) * (op.inputs[1].dtype.size + _INDEX_BYTES)


def _in_float32(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    is_widened = op.outputs[0].dtype in HALVES and not device.is_gpu
    return 2 * bytes_of(op.outputs[0], shape_of) * is_widened


def _with_channels_last(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    is_for_onednn = internals.uses_onednn() and op.outputs[0].dtype == tf.float32
    return sum(image_sizes(op, shape_of)) if has_channels_first(op) and not is_for_onednn else 0


RECORDS = {
    "AvgPool AvgPool3D": Record(axes=_pooling, scratch=on_cudnn()),
    "MaxPool MaxPool3D": Record(Trait.COMPARES_IN_GRADIENT, _pooling, scratch=on_cudnn()),
    "MaxPoolV2": Record(Trait.COMPARES_IN_GRADIENT, scratch=on_cudnn()),
    "AvgPool3DGrad AvgPoolGrad": Record(axes=_average_gradient, scratch=on_cudnn()),
    "MaxPoolGrad": Record(axes=_maximum_gradient, scratch=on_cudnn(_places_of_maxima)),
    "MaxPool3DGrad": Record(axes=_maximum_gradient, scratch=on_cudnn()),
    "DepthToSpace SpaceToDepth": Record(axes=_depth_and_space),
    "BatchToSpaceND SpaceToBatchND": Record(axes=_blocks),
    "ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad": Record(axes=_resizing),
    "ResizeBilinearGrad": Record(axes=_resizing, scratch=_in_float32),
    "ResizeBicubic": Record(shape=like_input(3)),
    "FusedBatchNormGradV3 FusedBatchNormV3": Record(
        shape=like_input(), scratch=on_cudnn(_with_channels_last)
    ),
}
