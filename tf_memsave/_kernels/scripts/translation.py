"""Turns a traced step into a formula, if it treats each member of the batch apart.

Only what depends on the step's arguments has to be translated. TensorFlow computes the rest: what
is the same at every step, such as a slice of a weight, and what follows from a seed, such as noise.
So any op may occur there.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._kernels.scripts.formula import Formula
from tf_memsave._kernels.scripts.script import Extent, Op, Role, Value
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program.pure import PureProgram
from tf_memsave._tf import operations
from tf_memsave._tf.gradients import is_differentiable

_UNIFORM = "StatelessRandomUniformV2"
# On a CPU the automatic choice is Philox.
_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value


class Untranslatable(Exception):
    """The step needs more than a script can do."""


def _require(condition: Any) -> None:
    if not condition:
        raise Untranslatable


class Translation:
    """The formula of a `program` that maps `[*carry, *x]` to `[*carry, *y]`.

    Attributes:
        arguments: their values, which are temporaries that no instruction writes.
        results: the values of the outputs.
        shared: the inputs of the formula that are the same at every step, each with its tensor.
        drawn: those that follow from the program's own state.
        measures: the ops that read the shape of a translated tensor.
    """

    def __init__(self, program: PureProgram, draws: bool) -> None:
        """If it `draws`, it translates the uniform draws too, and so all that depends on them."""
        self.formula, self._draws = Formula(), draws
        self.shared: dict[Value, tf.Tensor] = {}
        self.drawn: dict[Value, tf.Tensor] = {}
        self.measures: list[tf.Operation] = []
        args, captured, state = program.inputs
        sizes = {x.shape[0] for x in args if x.shape.rank}
        _require(len(sizes - {None}) <= 1 and sizes != {1, None})  # No row may be shared.
        self._batch = tf.TensorShape([max(sizes - {None}, default=None)])
        self.arguments = [self.formula.temporary(self._width(x)) for x in args]
        self._values = dict(zip(map(id, args), self.arguments))
        self._inputs: dict[tuple[int, bool], Value] = {}
        self._changing = set(map(id, state))
        self._trained = {id(x) for x in captured if is_differentiable(x.dtype)}
        for op in program.ops:
            self._visit(op)
        _require(not any(id(x) in self._values for x in program.new_state))
        self.results = [self.row(y) for y in program.outputs]

    def row(self, x: tf.Tensor) -> Value:
        """The value of a tensor that has a row for each member."""
        self._width(x)
        return self.operand(x, x.shape.rank)

    def operand(self, x: tf.Tensor, rank: int) -> Value:
        """The value of a tensor that is broadcast to a result of `rank`."""
        if id(x) in self._values:
            _require(x.shape.rank == rank)
            return self._values[id(x)]
        _require(x.dtype in (tf.float32, tf.bool) and x.shape.rank is not None)
        _require(rank == 2 or x.shape.num_elements() == 1)
        rows, width = [1, 1, *x.shape][-2:]
        _require(width)
        if id(x) in self._changing:
            return self._input(x, self.drawn, Extent.SPAN, width)
        return self._input(x, self.shared, Extent.SHARED if rows == 1 else Extent.STEP, width)

    def matrix(self, x: tf.Tensor) -> Value:
        _require(id(x) not in self._values and id(x) not in self._changing)
        _require(x.shape.rank == 2 and x.shape.num_elements())
        return self._input(x, self.shared, Extent.MATRIX, x.shape[1], x.shape[0])

    def seed(self, x: tf.Tensor) -> Value:
        _require(x.dtype == tf.int32 and x.shape == [2] and id(x) in self._changing)
        return self._input(x, self.drawn, Extent.SPAN, 2)

    def _input(self, x: tf.Tensor, group: dict[Value, tf.Tensor], *buffer: Any) -> Value:
        key = id(x), buffer[0] == Extent.MATRIX
        if key not in self._inputs:
            self._inputs[key] = self.formula.new(Role.INPUT, *buffer)
            group[self._inputs[key]] = x
        return self._inputs[key]

    def _width(self, x: tf.Tensor) -> int:
        _require(x.dtype in (tf.float32, tf.bool) and x.shape.rank in (1, 2))
        _require(x.shape[:1].is_compatible_with(self._batch) and x.shape[1:].num_elements())
        return x.shape[1:].num_elements()

    def _visit(self, op: tf.Operation) -> None:
        # A custom gradient need not be linear, so it could not be left until the steps are summed.
        _require(op.type not in operations.COMPOUND and not operations.has_custom_gradient(op))
        _require(not traits.has(op, Trait.EFFECT | Trait.CHECK))
        is_translated, changes, is_trained = (
            any(id(x) in group for x in op.inputs)
            for group in (self._values, self._changing, self._trained)
        )
        if is_translated and traits.has(op, Trait.SHAPE):
            self.measures.append(op)
        elif is_translated or (changes and (is_trained or (self._draws and op.type == _UNIFORM))):
            _require(op.type in _RULES)
            widths = [self._width(y) for y in op.outputs]
            values = _RULES[op.type](self, op)
            _require([value.width for value in values] == widths)
            self._values.update(zip(map(id, op.outputs), values))
        elif changes:
            self._changing.update(map(id, op.outputs))
        elif is_trained:
            self._trained.update(id(y) for y in op.outputs if is_differentiable(y.dtype))


_Rule = Callable[[Translation, tf.Operation], Sequence[Value]]


def _pointwise(formula: Op | Callable[..., Value], *attributes: str) -> _Rule:
    """`formula` takes the `Formula`, the operands and then the `attributes`."""

    def rule(step: Translation, op: tf.Operation) -> list[Value]:
        operands = [step.operand(x, op.outputs[0].shape.rank) for x in op.inputs]
        if isinstance(formula, Op):
            return [step.formula(formula, *operands)]
        return [formula(step.formula, *operands, *map(op.get_attr, attributes))]

    return rule


def _negated(f: Formula, x: Value) -> Value:
    return f(Op.MULTIPLY, x, -1)


def _square(f: Formula, x: Value) -> Value:
    return f(Op.MULTIPLY, x, x)


def _integers(tensors: Iterable[tf.Tensor]) -> list[int]:
    values = [tf.get_static_value(x) for x in tensors]
    _require(all(value is not None for value in values))
    return [int(n) for value in values for n in np.ravel(value)]


def _require_last_axis(x: tf.Tensor, axis: tf.Tensor) -> None:
    _require(x.shape.rank == 2 and _integers([axis]) in ([1], [-1]))


def _same_rows(step: Translation, op: tf.Operation) -> list[Value]:
    """A result that is as wide as its operand, and as large, has the same rows."""
    return [step.row(op.inputs[0])]


def _cast(step: Translation, op: tf.Operation) -> list[Value]:
    _require(op.outputs[0].dtype == tf.float32)
    return _same_rows(step, op)


def _power(step: Translation, op: tf.Operation) -> list[Value]:
    _require(op.inputs[1].shape.rank == 0 and tf.get_static_value(op.inputs[1]) == 2)
    return [_square(step.formula, step.row(op.inputs[0]))]


def _sum(step: Translation, op: tf.Operation) -> list[Value]:
    _require_last_axis(*op.inputs)
    return [step.formula(Op.SUM, step.row(op.inputs[0]), width=1)]


def _mean(step: Translation, op: tf.Operation) -> list[Value]:
    return [step.formula(Op.DIVIDE, *_sum(step, op), op.inputs[0].shape[1])]


def _product(step: Translation, op: tf.Operation) -> list[Value]:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    _require(not any(map(op.get_attr, flags)))
    matrix = step.matrix(op.inputs[1])
    return [step.formula(Op.PRODUCT, step.row(op.inputs[0]), matrix, width=matrix.width)]


def _concatenation(step: Translation, op: tf.Operation) -> list[Value]:
    *parts, axis = op.inputs
    _require_last_axis(op.outputs[0], axis)
    return [step.formula.joined([step.row(x) for x in parts])]


def _split(step: Translation, op: tf.Operation) -> list[Value]:
    x, axis = (op.inputs[1], op.inputs[0]) if op.type == "Split" else (op.inputs[0], op.inputs[2])
    _require_last_axis(x, axis)
    widths = [y.shape[1] for y in op.outputs]
    return [step.row(x).columns(sum(widths[:i]), width) for i, width in enumerate(widths)]


def _slice(step: Translation, op: tf.Operation) -> list[Value]:
    x, *bounds = op.inputs
    index: list[Any] = []
    for axis, (start, stop, stride) in enumerate(zip(*(_integers([b]) for b in bounds))):
        is_ellipsis, is_new, is_shrunk, from_first, to_last = (
            op.get_attr(f"{name}_mask") >> axis & 1
            for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        whole = slice(None if from_first else start, None if to_last else stop, stride)
        index.append(... if is_ellipsis else None if is_new else start if is_shrunk else whole)
    value, named = step.row(x), sum(part not in (..., None) for part in index)
    _require(index[:1] == [slice(None, None, 1)] or (index[:1] == [...] and named < x.shape.rank))
    columns = np.arange(value.width).reshape(1, *x.shape[1:])[tuple(index)].ravel()
    _require(np.all(np.diff(columns) == 1))
    return [value.columns(int(columns[0]), len(columns))]


def _uniform(step: Translation, op: tf.Operation) -> list[Value]:
    shape, key, counter, algorithm = op.inputs
    _require(key.op is counter.op and key.op.type == "StatelessRandomGetKeyCounter")
    _require(_integers([algorithm])[0] in _PHILOX and op.outputs[0].shape.rank == 2)
    rows, width = op.outputs[0].shape
    # One row for all members would be broadcast.
    _require(rows != 1 and (rows or _is_measured(step, shape)))
    return [step.formula(Op.UNIFORM, step.seed(key.op.inputs[0]), width=width)]


def _is_measured(step: Translation, sizes: tf.Tensor) -> bool:
    """Whether the only unknown among these sizes is the batch size."""
    op = sizes.op
    is_moved = traits.has(op, Trait.MOVES_VALUES) and all(_is_measured(step, x) for x in op.inputs)
    return is_moved or op.type == "Const" or op in step.measures


def _filled(number: float) -> _Rule:
    return lambda step, op: [step.formula(Op.COPY, number, width=step.row(op.inputs[0]).width)]


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"), _same_rows),
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), _pointwise(Op.ADD)),
    **dict.fromkeys(("BatchMatMulV2", "MatMul"), _product),
    **dict.fromkeys(("Split", "SplitV"), _split),
    _UNIFORM: _uniform,
    "AddN": _pointwise(lambda f, *terms: functools.reduce(functools.partial(f, Op.ADD), terms)),
    "Cast": _cast,
    "ConcatV2": _concatenation,
    "Equal": _pointwise(Op.EQUAL),
    "Exp": _pointwise(Op.EXP),
    "Greater": _pointwise(lambda f, a, b: f(Op.LESS, b, a)),
    "GreaterEqual": _pointwise(lambda f, a, b: f(Op.LESS_EQUAL, b, a)),
    "LeakyRelu": _pointwise(
        lambda f, x, alpha: f(Op.SELECT, f(Op.LESS, 0, x), x, f(Op.MULTIPLY, x, alpha)), "alpha"
    ),
    "Less": _pointwise(Op.LESS),
    "LessEqual": _pointwise(Op.LESS_EQUAL),
    "Maximum": _pointwise(Op.MAXIMUM),
    "Mean": _mean,
    "Minimum": _pointwise(
        lambda f, a, b: _negated(f, f(Op.MAXIMUM, _negated(f, a), _negated(f, b)))
    ),
    "Mul": _pointwise(Op.MULTIPLY),
    "Neg": _pointwise(_negated),
    "OnesLike": _filled(1),
    "Pow": _power,
    "RealDiv": _pointwise(Op.DIVIDE),
    "Relu": _pointwise(Op.RELU),
    "Relu6": _pointwise(lambda f, x: f(Op.SELECT, f(Op.LESS_EQUAL, 6, x), 6, f(Op.RELU, x))),
    "Rsqrt": _pointwise(Op.RSQRT),
    "SelectV2": _pointwise(Op.SELECT),
    "Sigmoid": _pointwise(Op.SIGMOID),
    "Sqrt": _pointwise(Op.SQRT),
    "Square": _pointwise(_square),
    "SquaredDifference": _pointwise(lambda f, a, b: _square(f, f(Op.SUBTRACT, a, b))),
    "StopGradient": _pointwise(Op.DETACH),
    "StridedSlice": _slice,
    "Sub": _pointwise(Op.SUBTRACT),
    "Sum": _sum,
    "Tanh": _pointwise(Op.TANH),
    "ZerosLike": _filled(0),
}
