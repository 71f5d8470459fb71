"""The rules for pointwise ops, reductions, products and losses."""

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.axes import Axes, Chunk, Labels, NoRule
from tf_memsave._analysis.extents import ONE
from tf_memsave._analysis.inference import Inference
from tf_memsave._loops.sweeps.totals import sum_dtype
from tf_memsave._tf import cloning, traits
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.traits import Trait


def from_the_end(rank: int) -> list[int]:
    """Labels under which tensors of different ranks line up as broadcasting has it."""
    return list(range(-rank, 0))


def pointwise(op: tf.Operation, known: Inference) -> Axes:
    inputs: dict[int, Labels] = {i: from_the_end(known.rank(t)) for i, t in enumerate(op.inputs)}
    return Axes(inputs, {0: max(inputs.values(), key=len)})


def _select(op: tf.Operation, known: Inference) -> Axes:
    """Its condition lines up with the first axes, not the last."""
    inputs: dict[int, Labels] = {i: range(known.rank(t)) for i, t in enumerate(op.inputs)}
    return Axes(inputs, {0: inputs[1]})


def _channel(op: tf.Operation, rank: int) -> int:
    return 1 if op.get_attr("data_format") == b"NCHW" else rank - 1


def _bias_add(op: tf.Operation, known: Inference) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    return Axes({0: labels, 1: [_channel(op, len(labels))]}, {0: labels})


def _bias_gradient(op: tf.Operation, known: Inference) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    return Axes({0: labels}, {0: [_channel(op, len(labels))]}, sums=True, emit=_bias_term)


def _bias_term(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """In half precision the op's own running sum loses its small terms."""
    dtype = inputs[0].dtype if chunk.split.outputs else sum_dtype(inputs[0].dtype)
    values, data_format = tf.cast(inputs[0], dtype), op.get_attr("data_format")
    return [tf.raw_ops.BiasAddGrad(out_backprop=values, data_format=data_format, name=op.name)]


def _reduction(op: tf.Operation, known: Inference) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    reduced = {axis % max(len(labels), 1) for axis in known.ints(op.inputs[1])}
    keeps = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    result = [None if i in reduced else i for i in labels if keeps or i not in reduced]
    axes = Axes({0: labels}, {0: result}, dims=[ONE if i is None else None for i in result])
    if op.type == "Mean" and op.outputs[0].dtype.is_floating:
        axes.sums, axes.emit = True, _share_of_mean
    elif op.type == "Sum":
        axes.sums = True
        source = op.inputs[1]
        if source.op.type == "BroadcastGradientArgs" and keeps:
            # Which axes are summed is an assumption. The shape of the operand is exact.
            own = known.value(source.op.inputs[source.value_index])
            axes.dims = [ONE] * (len(labels) - len(own)) + list(own)
    return axes


def _share_of_mean(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    [mean] = cloning.clone(op, inputs, same_shapes=False).outputs
    if chunk.split.outputs:
        return [mean]
    dtype = sum_dtype(mean.dtype)
    return [tf.cast(mean, dtype) * (tf.cast(chunk.size, dtype) / tf.cast(chunk.length, dtype))]


def _along_last_axis(op: tf.Operation, known: Inference) -> Axes:
    labels = from_the_end(known.rank(op.inputs[0]))
    return Axes({0: labels}, {0: labels}, fixed={-1})


def _cross_entropy(op: tf.Operation, known: Inference) -> Axes:
    targets = ["row"] if op.type.startswith("Sparse") else ["row", "class"]
    both = ["row", "class"]
    return Axes({0: both, 1: targets}, {0: ["row"], 1: both}, fixed={"class"})


def _in_top_k(op: tf.Operation, known: Inference) -> Axes:
    return Axes({0: ["row", None], 1: ["row"]}, {0: ["row"]})


def _top_k(op: tf.Operation, known: Inference) -> Axes:
    labels = [*range(known.rank(op.inputs[0]) - 1), None]
    return Axes({0: labels}, {0: labels, 1: labels})


def _matrix_product(op: tf.Operation, known: Inference) -> Axes:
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


def _einsum(op: tf.Operation, known: Inference) -> Axes:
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


def _solve(op: tf.Operation, known: Inference) -> Axes:
    """Each right-hand side is solved by itself."""
    matrices, sides = (from_the_end(known.rank(x)) for x in op.inputs)
    batch, length = max(matrices, sides, key=len)[:-2], known.dims(op.inputs[1])[-2]
    inputs: dict[int, Labels] = {0: [*matrices[:-2], None, None], 1: [*sides[:-2], None, -1]}
    # Only a triangular matrix need not be factorised again for each chunk.
    fixed = () if op.type == "MatrixTriangularSolve" else (-1,)
    return Axes(inputs, {0: [*batch, None, -1]}, fixed, dims=[*[None] * len(batch), length, None])


def _segment_sum(op: tf.Operation, known: Inference) -> Axes:
    labels, rank = range(known.rank(op.inputs[0])), known.rank(op.inputs[1])
    dims = [*known.value(op.inputs[2]), *[None] * (len(labels) - rank)]
    outputs: dict[int, Labels] = {0: ["segment", *labels[rank:]]}
    return Axes({0: labels, 1: labels[:rank]}, outputs, sums=True, dims=dims, emit=_some_segments)


def _some_segments(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """The gradient of a few values picked from each row is such a sum, as large as all the rows."""
    if chunk.split.label != "segment":
        return cloning.clone(op, inputs, op.name, same_shapes=False).outputs
    values, ids, _ = inputs
    inner = tf.cast(chunk.evaluate(chunk.split.outputs[0].inner), ids.dtype)
    first, count, period = (
        tf.cast(n, ids.dtype) * inner for n in (chunk.start, chunk.size, chunk.length)
    )
    offsets = ids % period - first
    # A negative id adds to no segment.
    own = tf.where((offsets >= 0) & (offsets < count), ids // period * count + offsets, -1)
    return [tf.math.unsorted_segment_sum(values, own, chunk.dims[0])]


def _cumulative(op: tf.Operation, known: Inference) -> Axes:
    values = op.inputs[0]
    labels = range(known.rank(values))
    axis = labels[known.ints(op.inputs[1])[0]]
    counts = op.type == "Cumsum" and values.op.type == "Fill" and values.dtype.is_integer
    if not counts or op.get_attr("reverse"):
        return Axes({0: labels}, {0: labels}, fixed={axis})

    # Keras' causal mask numbers its rows by summing ones. Earlier chunks hold the same values.
    def emit(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
        [sums] = cloning.clone(op, inputs, same_shapes=False).outputs
        earlier = tf.cast(chunk.start, sums.dtype)
        return [sums + earlier * inputs[0] if chunk.split.label == axis else sums]

    return Axes({0: labels}, {0: labels}, positional={axis}, emit=emit)


def _band(op: tf.Operation, known: Inference) -> Axes:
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


RULES = {
    **{name: pointwise for name, own in traits.TABLE.items() if own & Trait.POINTWISE},
    **dict.fromkeys(
        ["All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"], _reduction
    ),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul"), _matrix_product),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_gradient,
    "Cumprod": _cumulative,
    "Cumsum": _cumulative,
    "Einsum": _einsum,
    "InTopKV2": _in_top_k,
    "LogSoftmax": _along_last_axis,
    "MatrixBandPart": _band,
    "MatrixSolve": _solve,
    "MatrixTriangularSolve": _solve,
    "Select": _select,
    "Softmax": _along_last_axis,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "TopKV2": _top_k,
    "UnsortedSegmentSum": _segment_sum,
}
