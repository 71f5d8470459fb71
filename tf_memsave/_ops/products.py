"""Matrix products, solves and factorisations."""

import math
import os
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._ops.axes import Axes, Chunk, Known, Labels, NoRule
from tf_memsave._ops.elementwise import from_the_end
from tf_memsave._ops.record import (
    ALL,
    HALVES,
    Record,
    ShapeOf,
    Trait,
    bytes_of,
    like_input,
)
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors


def _matrix_product(op: tf.Operation, known: Known) -> Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    batches = [from_the_end(known.rank(tensor) - 2) for tensor in op.inputs]
    inputs: dict[int, Labels] = {
        i: [*batch, *(matrix[::-1] if op.get_attr(flag) else matrix)]
        for i, (batch, matrix, flag) in enumerate(zip(batches, ("mk", "kn"), flags))
    }
    return Axes(
        inputs,
        {0: [*max(batches, key=len), *"mn"]},
        sums=True,
        emit=_product if op.type == "MatMul" else None,
    )


def untransposed(tensor: tf.Tensor) -> tf.Tensor:
    """The matrix that `tensor` is the transpose of, or else `tensor`."""
    op = tensor.op
    is_turned = op.type == "Transpose" and np.array_equal(tf.get_static_value(op.inputs[1]), [1, 0])
    return op.inputs[0] if is_turned else tensor


def _product(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """Reads a tied table where it lies. Its transpose would be a whole copy of it."""
    a, b = sources = [*map(untransposed, inputs)]
    flags = [
        op.get_attr(flag) != (source is not given)
        for flag, source, given in zip(("transpose_a", "transpose_b"), sources, inputs)
    ]
    return [tf.raw_ops.MatMul(a=a, b=b, transpose_a=flags[0], transpose_b=flags[1], name=op.name)]


def _einsum(op: tf.Operation, known: Known) -> Axes:
    def labels_of(term: str, rank: int) -> Labels:
        before, dots, after = term.partition("...")
        if len(set(before + after)) < len(before + after):  # A diagonal.
            raise NoRule
        return [*before, *from_the_end(rank - len(before + after) if dots else 0), *after]

    terms, _, result = op.get_attr("equation").decode().partition("->")
    pairs = enumerate(zip(terms.split(","), op.inputs))
    inputs = {i: labels_of(term, known.rank(tensor)) for i, (term, tensor) in pairs}
    unnamed = max(sum(isinstance(label, int) for label in own) for own in inputs.values())
    return Axes(inputs, {0: labels_of(result, unnamed + len(result.replace(".", "")))}, sums=True)


def _solve(op: tf.Operation, known: Known) -> Axes:
    """Each right-hand side is solved by itself."""
    matrices, sides = (from_the_end(known.rank(x)) for x in op.inputs)
    batch, length = max(matrices, sides, key=len)[:-2], known.dims(op.inputs[1])[-2]
    inputs: dict[int, Labels] = {0: [*matrices[:-2], None, None], 1: [*sides[:-2], None, -1]}
    # Only a triangular matrix need not be factorised again for each chunk.
    fixed = () if op.type == "MatrixTriangularSolve" else (-1,)
    return Axes(inputs, {0: [*batch, None, -1]}, fixed, dims=[*[None] * len(batch), length, None])


def _of_matrices(op: tf.Operation, shape_of: ShapeOf) -> float:
    left, result = shape_of(op.inputs[0]), shape_of(op.outputs[0])
    return math.prod(result) * math.prod(left[-2:]) / max(math.prod(result[-2:-1]), 1)


def _of_einsum(op: tf.Operation, shape_of: ShapeOf) -> float:
    terms, _, kept = op.get_attr("equation").decode().partition("->")
    summed: dict[str, int] = {}
    for term, shape in zip(terms.split(","), map(shape_of, op.inputs)):
        before, _, after = term.partition("...")
        summed.update([*zip(before, shape), *zip(after[::-1], shape[::-1])])
    terms_of_a_sum = math.prod(n for label, n in summed.items() if label not in kept)
    return math.prod(shape_of(op.outputs[0])) * terms_of_a_sum


def _of_factors(op: tf.Operation, shape_of: ShapeOf) -> float:
    return math.prod(shape_of(op.inputs[0])) * math.prod(shape_of(op.inputs[-1])[-1:])


def _widened_operands(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """Eigen also reserves room to pack the operands whole, but never touches it."""
    result = op.outputs[0]
    if device.is_gpu:
        return 0
    if result.dtype in HALVES:
        sizes = [bytes_of(x, shape_of) for x in (*op.inputs, result)]
        # It works in float32 copies. With oneDNN on, a tensor may be copied once more.
        return 2 * sum(sizes) + max(sizes) * internals.uses_onednn()
    quantised = (x for x in op.inputs if x.dtype != result.dtype)
    return sum(math.prod(shape_of(x)) * result.dtype.size for x in quantised)


def _einsum_transposes(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """What is copied because an operand or the result is not laid out for a batch product."""
    if len(op.inputs) != 2:
        return _widened_operands(op, shape_of, device)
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
    return sum(bytes_of(tensor, shape_of) for tensor in copied)


def _factorising(copies: int, **rules: Any) -> Record:
    def scratch(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
        """Each thread takes one matrix. A batch of none stands for a chunk of any size."""
        shape, threads = shape_of(op.inputs[0]), os.cpu_count() or 1
        at_once = min(math.prod(shape[:-2]) or threads, threads)
        return copies * at_once * math.prod(shape[-2:]) * op.inputs[0].dtype.size

    return Record(Trait.FACTORISATION, multiplications=_of_factors, scratch=scratch, **rules)


_PRODUCT = Trait.MATRIX_PRODUCT | Trait.XLA_IF_STATIC
RECORDS = {
    "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul": Record(
        _PRODUCT,
        _matrix_product,
        multiplications=_of_matrices,
        scratch=_widened_operands,
        vanishes_with=ALL,
    ),
    "Einsum": Record(
        _PRODUCT, _einsum, multiplications=_of_einsum, scratch=_einsum_transposes, vanishes_with=ALL
    ),
    "MatrixSolve": _factorising(2, axes=_solve),
    "MatrixTriangularSolve": _factorising(0, axes=_solve),
    "Cholesky": _factorising(1, shape=like_input()),
    "Lu MatrixInverse": _factorising(3, shape=like_input()),
    "LogMatrixDeterminant MatrixDeterminant Qr SelfAdjointEigV2": _factorising(
        3, shape=like_input(2)
    ),
    "Svd": _factorising(10, shape=like_input(2)),
}
