"""The working memory that TensorFlow's kernels take beyond their inputs and outputs.

It is what they touch. Eigen also reserves room to pack a product's operands whole, but then packs
them block by block elsewhere, so the system never has to supply that room.
"""

import itertools
import math
import os

import tensorflow as tf

from tf_memsave._analysis.op_costs import ShapeOf
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import internals, operations, traits
from tf_memsave._tf.traits import Trait

_INDEX_BYTES = 8
_HALVES = (tf.bfloat16, tf.float16)
_CONVOLUTIONS = ("Conv2D", "Conv3D")
_CUDNN_OPS = (*_CONVOLUTIONS, "AvgPool", "DepthwiseConv2d", "FusedBatchNorm", "MaxPool")
_REDUCTIONS = {"Max", "Mean", "Min", "Prod", "Sum"}
_WORK_IN_A_COPY = {
    "Cumprod",
    "Cumsum",
    "CumulativeLogsumexp",
    "MirrorPadGrad",
    "SoftmaxCrossEntropyWithLogits",
}
_COPIES_OF_A_MATRIX = {"Cholesky": 1, "MatrixSolve": 2, "MatrixTriangularSolve": 0, "Svd": 10}


def bytes_of(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    if op.type == "Einsum" and len(op.inputs) == 2:
        return _einsum_transposes(op, shape_of) * op.outputs[0].dtype.size
    if op.type in _WORK_IN_A_COPY or (op.type in _REDUCTIONS and _transposes_input(op, shape_of)):
        return _bytes(op.inputs[0], shape_of)
    if traits.has(op, Trait.FACTORISATION):
        return _COPIES_OF_A_MATRIX.get(op.type, 3) * _matrices_at_once(op.inputs[0], shape_of)
    if op.type not in traits.TABLE:
        return _without_a_record(op, shape_of)
    return _on_a_gpu(op, shape_of) if device.is_gpu else _on_a_cpu(op, shape_of)


def _matrices_at_once(matrices: tf.Tensor, shape_of: ShapeOf) -> int:
    """Each thread takes one. A batch of none stands for a chunk of any size."""
    shape, threads = shape_of(matrices), os.cpu_count() or 1
    at_once = min(math.prod(shape[:-2]) or threads, threads)
    return at_once * math.prod(shape[-2:]) * matrices.dtype.size


def _without_a_record(op: tf.Operation, shape_of: ShapeOf) -> int:
    """A kernel that nobody has measured is taken to copy all that it reads and writes."""
    tensors = [*op.inputs, *op.outputs]
    if operations.subgraphs(op) or not all(x.dtype.is_numeric or x.dtype.is_bool for x in tensors):
        return 0  # Calls, loops and lists are sized by what is in them.
    return sum(_bytes(x, shape_of) for x in tensors)


def _on_a_gpu(op: tf.Operation, shape_of: ShapeOf) -> int:
    """Grappler's layout pass, or else the kernel, copies images to put their channels first.

    cuDNN's workspace depends on the algorithm that it picks, so the room for it is an estimate.
    XLA chooses both for itself, and its trial counts them.
    """
    if not op.type.startswith(_CUDNN_OPS) or internals.is_compiled_by_xla(op.graph):
        return 0
    sizes = [_bytes(x, shape_of) for x in (*op.inputs, *op.outputs) if len(shape_of(x)) > 3]
    workspace = min(max(sizes, default=0), costs.MOST_CUDNN_WORKSPACE_BYTES)
    return sum(sizes) + workspace * op.type.startswith(_CONVOLUTIONS)


def _on_a_cpu(op: tf.Operation, shape_of: ShapeOf) -> int:
    if op.type in ("CTCLoss", "CTCLossV2"):
        return _alignments(op, shape_of)
    if traits.has(op, Trait.MATRIX_PRODUCT) and op.outputs[0].dtype in _HALVES:
        sizes = [_bytes(x, shape_of) for x in (*op.inputs, op.outputs[0])]
        # It works in float32 copies. With oneDNN on, a tensor may be copied once more.
        return 2 * sum(sizes) + max(sizes) * internals.uses_onednn()
    if op.type == "BatchMatMulV3":  # Quantised operands are cast to the result's dtype.
        wide = op.outputs[0].dtype
        return sum(math.prod(shape_of(x)) * wide.size for x in op.inputs if x.dtype != wide)
    if op.type == "ResizeBilinearGrad" and op.outputs[0].dtype in _HALVES:
        return 2 * _bytes(op.outputs[0], shape_of)
    if not op.type.startswith((*_CONVOLUTIONS, "FusedBatchNorm", "MaxPoolGrad")):
        return 0
    # oneDNN takes a pooling's gradient only where it finds the pooling right before it.
    if not internals.uses_onednn() or op.type == "MaxPoolGrad":
        return _without_onednn(op, shape_of)
    # oneDNN takes half precision only on some processors.
    plain = _without_onednn(op, shape_of) if op.outputs[0].dtype != tf.float32 else 0
    return max(_with_onednn(op, shape_of), plain)


def _transposes_input(op: tf.Operation, shape_of: ShapeOf) -> bool:
    """A reduction merges adjacent axes of one kind, and has kernels for up to three that remain."""
    shape = shape_of(op.inputs[0])
    if len(shape) <= 3 or (axes := tf.get_static_value(op.inputs[1])) is None:
        return False
    reduced = {axis % len(shape) for axis in axes.flat}
    kinds = (axis in reduced for axis, size in enumerate(shape) if size != 1)
    return len(list(itertools.groupby(kinds))) > 3


def _with_onednn(op: tf.Operation, shape_of: ShapeOf) -> int:
    """It copies a convolution's filter, or the filter's gradient, into a layout of its own."""
    return _bytes(_filter_of(op), shape_of) if op.type.startswith(_CONVOLUTIONS) else 0


def _without_onednn(op: tf.Operation, shape_of: ShapeOf) -> int:
    if op.type == "MaxPoolGrad":
        return math.prod(shape_of(op.inputs[1])) * (op.inputs[1].dtype.size + _INDEX_BYTES)
    if op.type == "Conv2DBackpropFilter":  # Each product exists before it is added to the result.
        return _unfolded_images(op, shape_of) + _bytes(_filter_of(op), shape_of)
    if op.type == "Conv3DBackpropInputV2":
        tensors = sum(_bytes(x, shape_of) for x in (*op.inputs[1:], *op.outputs))
        # Beyond this the kernel leaves the work to Eigen, which copies only the gradient.
        most = costs.MOST_UNFOLDED_VOLUMES * tensors
        unfolded = _unfolded_images(op, shape_of)
        return unfolded if unfolded <= most else _bytes(op.inputs[2], shape_of)
    if op.type.startswith("FusedBatchNorm") and op.get_attr("data_format").startswith(b"NC"):
        images = [x for x in (*op.inputs, *op.outputs) if len(shape_of(x)) > 3]
        return sum(_bytes(x, shape_of) for x in images)  # Each is copied with its channels last.
    return _unfolded_images(op, shape_of) if op.type == "Conv2DBackpropInput" else 0


def _alignments(op: tf.Operation, shape_of: ShapeOf) -> int:
    """Two tables for each row, of its steps by its labels with a blank between each two."""
    steps, rows, _ = shape_of(op.inputs[0])
    places = 2 * math.prod(shape_of(op.inputs[2])) + rows
    return 2 * steps * places * op.inputs[0].dtype.size + 2 * _bytes(op.inputs[0], shape_of)


def _filter_of(op: tf.Operation) -> tf.Tensor:
    return op.outputs[0] if "Filter" in op.type else op.inputs[1]


def _bytes(tensor: tf.Tensor, shape_of: ShapeOf) -> int:
    return math.prod(shape_of(tensor)) * tensor.dtype.size


def _unfolded_images(op: tf.Operation, shape_of: ShapeOf) -> int:
    kernel, gradient = shape_of(_filter_of(op)), shape_of(op.inputs[2])
    if not len(kernel) == len(gradient) > 3 or not math.prod(gradient):
        return 0
    item = op.outputs[0].dtype.size
    unfolded = math.prod(gradient[1:-1]) * math.prod(kernel[:-1]) * item
    per_image = unfolded + (math.prod(gradient[1:]) + math.prod(kernel)) * item
    return unfolded * min(gradient[0], math.ceil(costs.CONVOLUTION_WORKING_SET / per_image))


def _einsum_transposes(op: tf.Operation, shape_of: ShapeOf) -> int:
    """The elements copied because an operand or the result is not laid out for a batch product."""
    terms, _, result = op.get_attr("equation").decode().replace("...", ".").partition("->")
    left, right = terms.split(",")
    batch = [label for label in left if label in right and label in result]
    summed = [label for label in left if label in right and label not in result]
    free = [[label for label in term if label not in batch + summed] for term in (left, right)]
    copied = [
        tensor
        for tensor, term, own in zip(op.inputs, (left, right), free)
        if list(term) not in (batch + own + summed, batch + summed + own)
    ]
    if list(result) != batch + free[0] + free[1]:
        copied.append(op.outputs[0])
    return sum(math.prod(shape_of(tensor)) for tensor in copied)
