"""Convolutions and their two gradients."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_memsave._ops.axes import Axes, Dims, Known, NoRule
from tf_memsave._ops.convolution_kernels import Role, on_chunk
from tf_memsave._ops.extents import Extent
from tf_memsave._ops.record import (
    Record,
    ShapeOf,
    Trait,
    bytes_of,
)
from tf_memsave._ops.sliding import (
    Slide,
    on_cudnn,
    sides_of,
    sliding_axes,
)
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import internals


def _widths(op: tf.Operation, kernel: Dims) -> list[Extent]:
    dilations = (op.get_attr("dilations")[axis] for axis in sides_of(op, len(kernel)))
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations)]


def _convolution(op: tf.Operation, known: Known) -> Axes:
    images, kernel = map(known.dims, op.inputs)
    widths, emit = _widths(op, kernel), functools.partial(on_chunk, Role.FORWARD)
    return sliding_axes(op, images, widths, {0: True}, False, _padded_rows, emit=emit)


def _input_gradient(op: tf.Operation, known: Known) -> Axes:
    images, kernel = known.value(op.inputs[0]), known.dims(op.inputs[1])
    if len(images) != len(kernel):  # It may be given only the height and the width.
        raise NoRule
    widths, emit = _widths(op, kernel), functools.partial(on_chunk, Role.INPUT_GRADIENT)
    return sliding_axes(
        op, images, widths, {2: False}, True, lambda own: own.shared_rows, shape_input=0, emit=emit
    )


def _filter_gradient(op: tf.Operation, known: Known) -> Axes:
    images, kernel = known.dims(op.inputs[0]), known.value(op.inputs[1])
    widths, emit = _widths(op, kernel), functools.partial(on_chunk, Role.FILTER_GRADIENT)
    inputs = {0: True, 2: False}
    return sliding_axes(op, images, widths, inputs, None, _padded_rows, dims=kernel, emit=emit)


def _padded_rows(slide: Slide) -> list[Extent]:
    return slide.padded_rows


def _filter_of(op: tf.Operation) -> tf.Tensor:
    return op.outputs[0] if "Filter" in op.type else op.inputs[1]


def _multiplications(op: tf.Operation, shape_of: ShapeOf) -> float:
    features = shape_of(op.outputs[0] if len(op.inputs) == 2 else op.inputs[2])
    kernel = shape_of(_filter_of(op))
    return math.prod(features) * math.prod(kernel[: -2 if "Depthwise" in op.type else -1])


def _unfolded_images(op: tf.Operation, shape_of: ShapeOf) -> int:
    kernel, gradient = shape_of(_filter_of(op)), shape_of(op.inputs[2])
    if not len(kernel) == len(gradient) > 3 or not math.prod(gradient):
        return 0
    item = op.outputs[0].dtype.size
    unfolded = math.prod(gradient[1:-1]) * math.prod(kernel[:-1]) * item
    per_image = unfolded + (math.prod(gradient[1:]) + math.prod(kernel)) * item
    return unfolded * min(gradient[0], math.ceil(costs.CONVOLUTION_WORKING_SET / per_image))


def _with_each_product(op: tf.Operation, shape_of: ShapeOf) -> int:
    """Each product exists before it is added to the result."""
    return _unfolded_images(op, shape_of) + bytes_of(_filter_of(op), shape_of)


def _unfolded_volumes(op: tf.Operation, shape_of: ShapeOf) -> int:
    tensors = sum(bytes_of(x, shape_of) for x in (*op.inputs[1:], *op.outputs))
    # Beyond this the kernel leaves the work to Eigen, which copies only the gradient.
    most, unfolded = costs.MOST_UNFOLDED_VOLUMES * tensors, _unfolded_images(op, shape_of)
    return unfolded if unfolded <= most else bytes_of(op.inputs[2], shape_of)


def _dense(role: Role, without_onednn: Callable[..., int] = lambda op, shape_of: 0) -> Record:
    def on_a_cpu(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
        """oneDNN copies the filter. It takes half precision only on some processors."""
        if not internals.uses_onednn():
            return without_onednn(op, shape_of)
        plain = without_onednn(op, shape_of) if op.outputs[0].dtype != tf.float32 else 0
        return max(bytes_of(_filter_of(op), shape_of), plain)

    scratch = on_cudnn(on_a_cpu, has_workspace=True)
    return Record(*_ROLES[role], multiplications=_multiplications, scratch=scratch)


def _depthwise(role: Role) -> Record:
    return Record(*_ROLES[role], multiplications=_multiplications, scratch=on_cudnn())


_ROLES = {
    Role.FORWARD: (Trait.CONVOLUTION, _convolution),
    Role.INPUT_GRADIENT: (Trait.CONVOLUTION_INPUT_GRADIENT, _input_gradient),
    Role.FILTER_GRADIENT: (Trait.CONVOLUTION_FILTER_GRADIENT, _filter_gradient),
}
RECORDS = {
    "Conv": Record(Trait.CONVOLUTION, multiplications=_multiplications),
    "Conv2D Conv3D": _dense(Role.FORWARD),
    "Conv2DBackpropInput": _dense(Role.INPUT_GRADIENT, _unfolded_images),
    "Conv3DBackpropInputV2": _dense(Role.INPUT_GRADIENT, _unfolded_volumes),
    "Conv2DBackpropFilter": _dense(Role.FILTER_GRADIENT, _with_each_product),
    "Conv3DBackpropFilterV2": _dense(Role.FILTER_GRADIENT),
    "DepthwiseConv2dNative": _depthwise(Role.FORWARD),
    "DepthwiseConv2dNativeBackpropInput": _depthwise(Role.INPUT_GRADIENT),
    "DepthwiseConv2dNativeBackpropFilter": _depthwise(Role.FILTER_GRADIENT),
}
