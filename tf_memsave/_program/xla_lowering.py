"""Emits an op so that XLA gives the result of TensorFlow's own kernel, where we compile unasked.

Each result is hidden from XLA, so ops cannot affect each other, and it is enough to compare them
one by one. An op that XLA builds from other arithmetic than the kernel does is spelled out here,
after the vectorised form in `tensorflow/core/kernels`. One that still differs is not compiled.

Code that the user compiles keeps XLA's results, as it would without us.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._tf import cloning, opacity
from tf_memsave._tf.opacity import HALF, hidden

_SELU_SCALE, _SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768
_EPSILON = {tf.float16: 2**-10, tf.bfloat16: 2**-7, tf.float32: 2**-23, tf.float64: 2**-52}
# XLA takes these powers by multiplying or dividing, which is many times faster.
_PLAIN_EXPONENTS = (-1, 0, 1, 2, 3)
_DIVISIONS = frozenset({"DivNoNan", "FloorDiv", "RealDiv", "Xdivy"})


def is_needed(op: tf.Operation) -> bool:
    return (
        opacity.run_time_zero() is not None
        and not traits.has(op, Trait.MOVES_VALUES)
        and any(tensor.dtype.is_floating for tensor in (*op.inputs, *op.outputs))
    )


def emit(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if op.type in _DIVISIONS:  # XLA would multiply by the reciprocal of a scalar.
        inputs = [inputs[0], opacity.spread_over(*inputs)]
    if op.type in _SUMS:
        return [functools.reduce(_SUMS[op.type], inputs)]
    if op.type in _OF_OPERANDS:
        return [hidden(_OF_OPERANDS[op.type](*inputs))]
    if op.type in _OF_OP_AND_OPERANDS:
        return [hidden(_OF_OP_AND_OPERANDS[op.type](op, *inputs))]
    return [*map(hidden, cloning.clone(op, inputs).outputs)]


def differs(op: tf.Operation) -> bool:
    """Whether `op`, whose type XLA is trusted with, has dtypes or operands with which it is not."""
    if not (op.inputs and op.inputs[0].dtype.is_floating):
        return False
    dtype = op.inputs[0].dtype
    match op.type:
        case "Cast":  # Out of range, XLA saturates and TensorFlow does what the processor does.
            return op.outputs[0].dtype.is_integer or op.get_attr("Truncate")
        case "Cumsum":  # TensorFlow rounds the running sum, which soon stops growing.
            return dtype in HALF
        case "Erf":  # TensorFlow's is NaN far from zero.
            return dtype == tf.float64
        case "MatrixDiagPartV3" | "MatrixDiagV3":
            return tf.get_static_value(op.inputs[-1]) is None
        case "Prod":  # Whether it overflows depends on the order.
            return True
        case "Range":
            return dtype in HALF or None in map(_whole_constant, op.inputs)
    return False


def _whole_constant(tensor: tf.Tensor) -> int | None:
    if tensor.op.type == "Sub":  # The gradient of a power lowers the exponent.
        a, b = map(_whole_constant, tensor.op.inputs)
        return None if a is None or b is None else a - b
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return int(value) if value is not None and float(value).is_integer() else None


def _as_sum(total: tf.Tensor) -> tf.Tensor:
    """A sum of hidden terms tells XLA no more than a hidden value does, but it must be rounded."""
    return hidden(total) if total.dtype in HALF else total


def _plus(a: tf.Tensor, b: tf.Tensor | float) -> tf.Tensor:
    return _as_sum(a + b)


def _minus(a: tf.Tensor | float, b: tf.Tensor | float) -> tf.Tensor:
    return _as_sum(a - b)


def _times(*factors: tf.Tensor | float) -> tf.Tensor:
    return functools.reduce(lambda a, b: hidden(a * b), factors)


def _over(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return a / opacity.spread_over(a, b)


def _exp(x: tf.Tensor) -> tf.Tensor:
    return hidden(tf.exp(x))


def _select(condition: tf.Tensor, a: tf.Tensor | float, b: tf.Tensor) -> tf.Tensor:
    """XLA would make a maximum of a choice by a comparison in view, and its maximum drops NaN."""
    return tf.where(hidden(condition), tf.convert_to_tensor(a, b.dtype), b)


def _masked(dy: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """A product, so that a masked infinity gives NaN. XLA would select."""
    return dy * hidden(tf.cast(mask, dy.dtype))


def _zero_stays(dy: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    return _select(tf.equal(dy, 0), 0.0, slope * dy)


def _maximum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _select((a < b) | tf.math.is_nan(b), b, a)


def _minimum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _select((b < a) | tf.math.is_nan(b), b, a)


def _selu(x: tf.Tensor) -> tf.Tensor:
    return _select(x < 0, _minus(_exp(x), 1.0) * _SELU_SCALE_ALPHA, x * _SELU_SCALE)


def _selu_gradient(dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _select(y >= 0, dy * _SELU_SCALE, dy * _plus(y, _SELU_SCALE_ALPHA))


def _sigmoid(x: tf.Tensor) -> tf.Tensor:
    """In half precision, XLA's `exp(-x)` would overflow while the result is still above zero."""
    if x.dtype not in HALF:
        return tf.sigmoid(x)
    exp = _exp(x)
    return _select(tf.equal(exp, math.inf), 1.0, exp / _plus(exp, 1.0))


def _softplus(x: tf.Tensor) -> tf.Tensor:
    rounded = x.dtype.as_numpy_dtype
    threshold, exp = float(rounded(np.log(_EPSILON[x.dtype]))) + 2, _exp(x)
    return _select(x > -threshold, x, _select(x < threshold, exp, tf.math.log1p(exp)))


def _shifted(logits: tf.Tensor) -> tf.Tensor:
    return _minus(logits, hidden(tf.reduce_max(logits, -1, keepdims=True)))


def _row_sums(x: tf.Tensor) -> tf.Tensor:
    return hidden(tf.reduce_sum(x, -1, keepdims=True))


def _softmax(logits: tf.Tensor) -> tf.Tensor:
    def as_kernel_reads(x: tf.Tensor) -> tf.Tensor:
        return _select(tf.math.is_nan(x), math.inf, x) if _softmax_confines_nan(x.dtype) else x

    exp = as_kernel_reads(_exp(_shifted(as_kernel_reads(logits))))
    return exp * hidden(1 / _row_sums(exp))


@functools.cache
def _softmax_confines_nan(dtype: tf.DType) -> bool:
    """oneDNN's takes NaN for infinity, and so gives zero for the rest of the row.

    Which dtypes oneDNN serves depends on the processor, so this asks the kernel itself.
    """
    with tf.init_scope():
        return tf.executing_eagerly() and bool(
            tf.nn.softmax(tf.constant([[0, math.inf]], dtype))[0, 0] == 0
        )


def _log_softmax(logits: tf.Tensor) -> tf.Tensor:
    shifted = _shifted(logits)
    return shifted - hidden(tf.math.log(_row_sums(_exp(shifted))))


def _extreme(op: tf.Operation, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    has_nan = tf.reduce_any(tf.math.is_nan(x), axes, op.get_attr("keep_dims"))
    return _select(has_nan, math.nan, cloning.clone(op, [x, axes]).outputs[0])


def _mean(op: tf.Operation, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    if x.dtype != tf.float16:
        return cloning.clone(op, [x, axes]).outputs[0]
    total = hidden(tf.reduce_sum(x, axes, op.get_attr("keep_dims")))  # This may overflow.
    return _over(total, tf.cast(tf.size(x) // tf.maximum(tf.size(total), 1), x.dtype))


def _power(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    exponent = _whole_constant(op.inputs[1])
    # Hiding also flushes a denormal operand to zero, as TensorFlow's kernel does.
    return tf.pow(hidden(x), exponent if exponent in _PLAIN_EXPONENTS else hidden(y))


def _range(op: tf.Operation, *_: tf.Tensor) -> tf.Tensor:
    """XLA must see the operands, since they give a shape."""
    return tf.range(*map(_whole_constant, op.inputs), dtype=op.outputs[0].dtype)


def _diagonal(op: tf.Operation, *operands: tf.Tensor) -> tf.Tensor:
    """XLA must see the padding."""
    padding = tf.constant(tf.get_static_value(op.inputs[-1]), op.inputs[-1].dtype)
    return cloning.clone(op, [*operands[:-1], padding]).outputs[0]


_Formulas = dict[str, Callable[..., tf.Tensor]]
_SUMS: _Formulas = {"Add": _plus, "AddN": _plus, "AddV2": _plus, "Sub": _minus}
_OF_OPERANDS: _Formulas = {
    "Elu": lambda x: _select(x < 0, _exp(x) - 1, x),
    "EluGrad": lambda dy, y: _select(y < 0, _plus(y, 1.0) * dy, dy),
    "FloorDiv": lambda a, b: tf.floor(hidden(a / b)),
    "LogSoftmax": _log_softmax,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "ReciprocalGrad": lambda y, dy: _zero_stays(dy, -_times(y, y)),
    "Relu": lambda x: _maximum(x, tf.zeros_like(x)),
    "Relu6": lambda x: _select(x > 6, 6.0, _maximum(x, tf.zeros_like(x))),
    "Relu6Grad": lambda dy, x: _masked(dy, (x > 0) & (x < 6)),
    "ReluGrad": lambda dy, x: _masked(dy, x > 0),
    "RsqrtGrad": lambda y, dy: _zero_stays(
        _select(tf.equal(dy, 0), 0.0, _times(y, dy)), _times(y, y, -0.5)
    ),
    "Selu": _selu,
    "SeluGrad": _selu_gradient,
    "Sigmoid": _sigmoid,
    "SigmoidGrad": lambda y, dy: dy * _times(y, _minus(1.0, y)),
    "Softmax": _softmax,
    "Softplus": _softplus,
    "SoftplusGrad": lambda dy, x: _over(dy, _plus(_exp(-x), 1.0)),
    "Softsign": lambda x: x / _plus(tf.abs(x), 1.0),
    "SoftsignGrad": lambda dy, x: _over(dy, hidden(tf.square(_plus(tf.abs(x), 1.0)))),
    "SqrtGrad": lambda y, dy: _zero_stays(dy, hidden(0.5 / y)),
    "SquaredDifference": lambda a, b: tf.square(_minus(a, b)),
    "TanhGrad": lambda y, dy: dy * _minus(1.0, _times(y, y)),
}
_OF_OP_AND_OPERANDS: _Formulas = {
    "MatrixDiagPartV3": _diagonal,
    "MatrixDiagV3": _diagonal,
    "Max": _extreme,
    "Mean": _mean,
    "Min": _extreme,
    "Pow": _power,
    "Range": _range,
}
