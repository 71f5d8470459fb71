"""Ops that compute each element of their result from the same element of their operands."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Axes, Chunk, Known, Labels
from tf_memsave._ops.extents import ZERO, Extent
from tf_memsave._ops.record import (
    ALL,
    FIRST,
    Record,
    Trait,
    each,
    like_input,
)
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.gradients import sum_dtype


def from_the_end(rank: int) -> list[int]:
    """Labels under which tensors of different ranks line up as broadcasting has it."""
    return list(range(-rank, 0))


def pointwise(op: tf.Operation, known: Known) -> Axes:
    inputs: dict[int, Labels] = {i: from_the_end(known.rank(t)) for i, t in enumerate(op.inputs)}
    return Axes(inputs, {0: max(inputs.values(), key=len)})


def _select(op: tf.Operation, known: Known) -> Axes:
    """Its condition lines up with the first axes, not the last."""
    inputs: dict[int, Labels] = {i: range(known.rank(t)) for i, t in enumerate(op.inputs)}
    return Axes(inputs, {0: inputs[1]})


def _channel(op: tf.Operation, rank: int) -> int:
    return 1 if op.get_attr("data_format") == b"NCHW" else rank - 1


def _bias_add(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    return Axes({0: labels, 1: [_channel(op, len(labels))]}, {0: labels})


def _bias_gradient(op: tf.Operation, known: Known) -> Axes:
    labels = range(known.rank(op.inputs[0]))
    return Axes({0: labels}, {0: [_channel(op, len(labels))]}, sums=True, emit=_bias_term)


def _bias_term(op: tf.Operation, inputs: Tensors, chunk: Chunk) -> Tensors:
    """In half precision the op's own running sum loses its small terms."""
    dtype = sum_dtype(inputs[0].dtype) if chunk.summed else inputs[0].dtype
    values, data_format = tf.cast(inputs[0], dtype), op.get_attr("data_format")
    return [tf.raw_ops.BiasAddGrad(out_backprop=values, data_format=data_format, name=op.name)]


def _on_extents(
    function: Callable[..., Extent | None], vanishes_with: slice | None = None
) -> Record:
    def arithmetic(op: tf.Operation, values: list[np.ndarray]) -> list[np.ndarray] | None:
        result = each(function, *values)
        return None if None in result.flat else [result]

    traits = Trait.POINTWISE | (Trait.XLA_IF_STATIC if function in _DIVISIONS else Trait.XLA)
    return Record(traits, pointwise, arithmetic=arithmetic, vanishes_with=vanishes_with)


def _quotient(a: Extent, b: Extent) -> Extent | None:
    return a // b if b != ZERO and extents.bounds(b)[0] >= 0 else None


def _remainder(a: Extent, b: Extent) -> Extent | None:
    return (whole := _quotient(a, b)) and a - whole * b


_DIVISIONS = _quotient, _remainder
_QUICK = Trait.POINTWISE | Trait.XLA
_SLOW = _QUICK | Trait.SLOW
_COPY = _QUICK | Trait.VIEW | Trait.MOVES_VALUES
RECORDS = {
    """Ceil DivNoNan EluGrad Equal Floor Greater GreaterEqual Inv IsFinite IsInf IsNan
    LeakyReluGrad Less LessEqual LogicalAnd LogicalNot LogicalOr MulNoNan NotEqual OnesLike
    Reciprocal ReciprocalGrad Relu6Grad ReluGrad Rsqrt RsqrtGrad SeluGrad SigmoidGrad Sign
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference
    ZerosLike""": Record(_QUICK, pointwise),
    "RealDiv": Record(_QUICK, pointwise, vanishes_with=FIRST),
    "TanhGrad": Record(_QUICK, pointwise, vanishes_with=slice(1, 2)),
    """Asinh Atan Cos Cosh Erf Erfc Exp Expm1 Log Log1p Selu Sigmoid Sin Sinh Softplus Tan Tanh
    Xdivy Xlog1py Xlogy""": Record(_SLOW, pointwise, passes=2),
    """Acos Acosh Asin Atan2 Atanh Digamma Erfinv Lgamma""": Record(
        Trait.POINTWISE | Trait.SLOW, pointwise, passes=2
    ),
    "BitwiseAnd BitwiseOr BitwiseXor ClipByValue Div Rint Round": Record(
        Trait.POINTWISE, pointwise
    ),
    "Pow": Record(Trait.POINTWISE | Trait.SLOW | Trait.XLA_IF_STATIC, pointwise, passes=2),
    "LeakyRelu Relu Relu6": Record(_QUICK | Trait.FUSED_INTO_PRODUCT, pointwise),
    "Elu": Record(_SLOW | Trait.FUSED_INTO_PRODUCT, pointwise, passes=2),
    "Add AddN AddV2": _on_extents(extents.total),
    "Sub": _on_extents(Extent.__sub__),
    "Neg": _on_extents(Extent.__neg__, vanishes_with=FIRST),
    "Abs": _on_extents(lambda a: extents.longest(a, -a)),
    "Mul": _on_extents(Extent.__mul__, vanishes_with=ALL),
    "FloorDiv": _on_extents(_quotient),
    "FloorMod": _on_extents(_remainder),
    "Maximum": _on_extents(extents.longest),
    "Minimum": _on_extents(extents.shortest),
    "Cast": Record(_QUICK, pointwise, moves=FIRST, vanishes_with=FIRST),
    "SelectV2": Record(_QUICK | Trait.SPREADS, pointwise),
    "Select": Record(Trait.IN_PLACE | Trait.XLA, _select),
    "BiasAdd": Record(Trait.IN_PLACE | Trait.XLA_IF_STATIC | Trait.FUSED_INTO_PRODUCT, _bias_add),
    "BiasAddGrad": Record(Trait.XLA_IF_STATIC, _bias_gradient),
    "Identity": Record(_COPY | Trait.SPREADS, pointwise, moves=FIRST, vanishes_with=FIRST),
    "StopGradient": Record(_COPY, pointwise, moves=FIRST),
    "PreventGradient": Record(Trait.VIEW | Trait.POINTWISE, pointwise),
    "CheckNumerics CheckNumericsV2": Record(
        Trait.VIEW | Trait.REPEATABLE | Trait.CHECK, shape=like_input()
    ),
    "IdentityN": Record(Trait.FORWARDS | Trait.XLA | Trait.MOVES_VALUES),
    "XlaOptimizationBarrier": Record(Trait.FORWARDS),
}
