"""The rules for convolutions, pooling and resizing, along the batch and along the images' sides."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Axes, Chunk, Dims, Labels, NoRule, Window
from tf_memsave._analysis.extents import ONE, Extent
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.rules.convolutions import has_channels_first, on_chunk
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors


def _rows(tensor: tf.Tensor, known: Inference) -> Labels:
    return ["row", *[None] * (known.rank(tensor) - 1)]


def _by_row(op: tf.Operation, known: Inference, images: Sequence[int], **options: Any) -> Axes:
    inputs = {i: _rows(op.inputs[i], known) for i in images}
    return Axes(inputs, {0: inputs[images[0]]}, **options)


def _sides(op: tf.Operation, count: int) -> range:
    first = 2 if has_channels_first(op) else 1
    return range(first, first + count)


def _sliding(op: tf.Operation, widths: Sequence[int | None]) -> Iterator[tuple[int, int, int]]:
    """Each axis that a kernel of `widths` shortens only by its stride, with stride and reach."""
    padding, strides = op.get_attr("padding"), op.get_attr("strides")
    for axis, width in zip(_sides(op, len(widths)), widths):
        if width and (padding == b"SAME" or (padding == b"VALID" and width <= strides[axis])):
            overhang = max(width - strides[axis], 0)
            yield axis, strides[axis], math.ceil((overhang - overhang // 2) / strides[axis])


def _pooled(op: tf.Operation) -> Iterator[tuple[int, int, int]]:
    widths = op.get_attr("ksize")
    return _sliding(op, [widths[axis] for axis in _sides(op, len(widths) - 2)])


def _pooling(op: tf.Operation, known: Inference) -> Axes:
    windows = {axis: Window({0: stride}, 1, reach) for axis, stride, reach in _pooled(op)}
    return _by_row(op, known, [0], windows=windows)


# The gradient of a pooling reaches twice as far: it spreads what is wrong near a cut edge.
def _maximum_gradient(op: tf.Operation, known: Inference) -> Axes:
    windows = {axis: Window({0: n, 1: 1, 2: 1}, n, 2 * reach) for axis, n, reach in _pooled(op)}
    return _by_row(op, known, [0, 1, 2], windows=windows)


def _average_gradient(op: tf.Operation, known: Inference) -> Axes:
    windows = {axis: Window({1: 1}, stride, 2 * reach) for axis, stride, reach in _pooled(op)}
    return _by_row(op, known, [1], windows=windows, dims=known.value(op.inputs[0]), shape_input=0)


def _depth_and_space(op: tf.Operation, known: Inference) -> Axes:
    block = op.get_attr("block_size")
    window = Window({0: 1}, block) if op.type == "DepthToSpace" else Window({0: block}, 1)
    return _by_row(op, known, [0], windows=dict.fromkeys(_sides(op, 2), window))


def _resizing(op: tf.Operation, known: Inference) -> Axes:
    """It slides where it enlarges a side a whole number of times."""
    is_gradient, reach = op.type.endswith("Grad"), int("Bilinear" in op.type)
    small, large = (x.shape for x in (op.inputs[0], op.outputs[0])[:: -1 if is_gradient else 1])
    images = [0, 1] if op.type == "ResizeBilinearGrad" else [0]
    windows = {}
    for axis in (1, 2) if op.get_attr("half_pixel_centers") and small.rank and large.rank else ():
        if small[axis] and large[axis] and large[axis] % small[axis] == 0:
            factor = large[axis] // small[axis]
            backward = Window(dict(zip(images, (factor, 1))), 1, 2 * reach)
            windows[axis] = backward if is_gradient else Window({0: 1}, factor, reach)
    return _by_row(op, known, images, windows=windows, emit=None if images[1:] else _to_own_size)


def _to_own_size(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    size = tf.convert_to_tensor(chunk.dims[1:3], tf.int32)
    return cloning.clone(op, [inputs[0], size], op.name, same_shapes=False).outputs


def _blocks(op: tf.Operation, known: Inference) -> Axes:
    """A dilated convolution is a plain one between two such ops."""
    rows, *others = known.dims(op.inputs[0])
    count, stacks = math.prod(known.ints(op.inputs[1])), op.type == "SpaceToBatchND"
    rows = rows * Extent(count) if stacks else extents.quotient(rows, Extent(count))
    labels, blocks = [None] * (1 + len(others)), (1, count) if stacks else (count, 1)
    return Axes({0: labels}, {0: labels}, dims=[rows, *labels[1:]], blocks=blocks)


def _convolved(op: tf.Operation, kernel: Dims) -> tuple[Labels, set[int]]:
    """The labels of a convolution's images, and those along which it mixes positions.

    An axis has a label if it keeps its length. A kernel one position wide does not mix along it.
    """
    labels: list[int | None] = [0, *[None] * (len(kernel) - 1)]
    padding, strides, mixed = op.get_attr("padding"), op.get_attr("strides"), set()
    for axis, width in zip(_sides(op, len(kernel) - 2), kernel):
        if strides[axis] == 1 and (padding == b"SAME" or (padding, width) == (b"VALID", ONE)):
            labels[axis] = axis
        if width != ONE:
            mixed.add(axis)
    return labels, mixed


def _filtered(op: tf.Operation, kernel: Dims) -> Iterator[tuple[int, int, int]]:
    dilations = (op.get_attr("dilations")[axis] for axis in _sides(op, len(kernel) - 2))
    return _sliding(op, [n.static and (n.factor - 1) * d + 1 for n, d in zip(kernel, dilations)])


def _convolution(op: tf.Operation, known: Inference) -> Axes:
    labels, mixed = _convolved(op, kernel := known.dims(op.inputs[1]))
    windows = {axis: Window({0: n}, 1, reach) for axis, n, reach in _filtered(op, kernel)}
    return Axes({0: labels}, {0: labels}, fixed=mixed, windows=windows, emit=on_chunk)


def _input_gradient(op: tf.Operation, known: Inference) -> Axes:
    kernel, dims = known.dims(op.inputs[1]), known.value(op.inputs[0])
    labels, mixed = _convolved(op, kernel)
    if len(dims) != len(labels):  # It may be given only the height and the width.
        raise NoRule
    windows = {axis: Window({2: 1}, n, reach) for axis, n, reach in _filtered(op, kernel)}
    return Axes(
        {2: labels}, {0: labels}, mixed, windows=windows, dims=dims, shape_input=0, emit=on_chunk
    )


def _filter_gradient(op: tf.Operation, known: Inference) -> Axes:
    dims = known.value(op.inputs[1])
    labels, mixed = _convolved(op, dims)
    inputs, result = {0: labels, 2: labels}, [None] * len(dims)
    windows = {axis: Window({0: n, 2: 1}, None, reach, 2) for axis, n, reach in _filtered(op, dims)}
    return Axes(inputs, {0: result}, mixed, sums=True, windows=windows, dims=dims, emit=on_chunk)


_TYPES = {
    _pooling: "AvgPool AvgPool3D MaxPool MaxPool3D",
    _maximum_gradient: "MaxPool3DGrad MaxPoolGrad",
    _depth_and_space: "DepthToSpace SpaceToDepth",
    _resizing: "ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad",
    _blocks: "BatchToSpaceND SpaceToBatchND",
    _average_gradient: "AvgPool3DGrad AvgPoolGrad",
    _convolution: "Conv2D Conv3D DepthwiseConv2dNative",
    _input_gradient: """Conv2DBackpropInput Conv3DBackpropInputV2
        DepthwiseConv2dNativeBackpropInput""",
    _filter_gradient: """Conv2DBackpropFilter Conv3DBackpropFilterV2
        DepthwiseConv2dNativeBackpropFilter""",
}
RULES = {name: rule for rule, names in _TYPES.items() for name in names.split()}
