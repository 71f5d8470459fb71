"""Bands of matrices, and the main diagonal, which contrastive losses mask or pick."""

from collections.abc import Callable

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Known, Labels, NoRule
from tf_memsave._ops.elementwise import from_the_end
from tf_memsave._ops.extents import Extent
from tf_memsave._ops.record import Record, Trait, like_input
from tf_memsave._tf import cloning
from tf_memsave._tf.aliases import Tensors

_ROW = "row"


def _labels(batch_rank: int) -> tuple[Labels, Labels]:
    """Those of the matrices, and of their diagonals."""
    return [*range(batch_rank), _ROW, None], [*range(batch_rank), _ROW]


def _on_rows(compute: Callable[[Tensors, Chunk], tf.Tensor]) -> Callable[..., Tensors]:
    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        if chunk.split.label == _ROW:
            return [compute(inputs, chunk)]
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs

    return emit


def _with_diagonal(diagonal: tf.Tensor, others: tf.Tensor, chunk: Chunk) -> tf.Tensor:
    rows = chunk.start + tf.range(chunk.size)
    is_diagonal = tf.equal(rows[:, tf.newaxis], tf.range(chunk.length))
    return tf.where(is_diagonal, diagonal[..., tf.newaxis], others)


def _require_main_of_square(offset: tf.Tensor, sides: list[Extent], known: Known) -> None:
    if known.ints(offset) != [0] or not all(extents.assume_equal(sides[0], n) for n in sides):
        raise NoRule


def _from_diagonal(op: tf.Operation, known: Known) -> Axes:
    *batch, length = known.dims(op.inputs[0])
    sides = [length if n == Extent(-1) else n for t in op.inputs[2:4] for n in known.value(t)]
    if sides != [length, length]:
        raise NoRule
    _require_main_of_square(op.inputs[1], sides, known)
    matrix, diagonal = _labels(len(batch))
    emit = _on_rows(lambda inputs, chunk: _with_diagonal(inputs[0], inputs[4], chunk))
    return Axes({0: diagonal}, {0: matrix}, positional={_ROW}, dims=[*batch, *sides], emit=emit)


def _set_diagonal(op: tf.Operation, known: Known) -> Axes:
    dims = known.dims(op.inputs[0])
    _require_main_of_square(op.inputs[2], list(dims[-2:]), known)
    matrix, diagonal = _labels(len(dims) - 2)
    emit = _on_rows(lambda inputs, chunk: _with_diagonal(inputs[1], inputs[0], chunk))
    return Axes({0: matrix, 1: diagonal}, {0: matrix}, positional={_ROW}, dims=dims, emit=emit)


def _diagonal_part(op: tf.Operation, known: Known) -> Axes:
    *batch, rows, columns = known.dims(op.inputs[0])
    _require_main_of_square(op.inputs[1], [rows, columns], known)

    def part(inputs: Tensors, chunk: Chunk) -> tf.Tensor:
        square = tf.gather(inputs[0], chunk.start + tf.range(chunk.size), axis=-1)
        return tf.linalg.diag_part(square)

    matrix, diagonal = _labels(len(batch))
    dims = [*batch, extents.shortest(rows, columns)]
    return Axes({0: matrix}, {0: diagonal}, positional={_ROW}, dims=dims, emit=_on_rows(part))


def _band(op: tf.Operation, known: Known) -> Axes:
    labels = from_the_end(known.rank(op.inputs[0]))
    [below], [above] = map(known.ints, op.inputs[1:])

    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        rows, columns = (
            tf.range(chunk.dims[axis]) + (chunk.start if chunk.split.label == axis else 0)
            for axis in (-2, -1)
        )
        depth = rows[:, tf.newaxis] - columns
        is_kept = ((depth <= below) | (below < 0)) & ((-depth <= above) | (above < 0))
        return [tf.where(is_kept, inputs[0], tf.zeros([], inputs[0].dtype))]

    return Axes({0: labels}, {0: labels}, positional={-2, -1}, emit=emit)


RECORDS = {
    "MatrixBandPart": Record(Trait.XLA_IF_STATIC, _band),
    "MatrixDiagPartV3": Record(Trait.XLA_IF_STATIC, _diagonal_part),
    "MatrixDiagV3": Record(Trait.XLA_IF_STATIC, _from_diagonal),
    "MatrixSetDiagV3": Record(Trait.XLA_IF_STATIC, _set_diagonal, shape=like_input()),
}
