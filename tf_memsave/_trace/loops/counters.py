"""Finds the integers that move by a fixed stride at each step, and from them the trip count."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._tf import cloning, operations
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.shapes import known, maximum, minimum
from tf_memsave._trace.loops.traced_while import TracedWhile

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Cast": operator.pos,
    "Identity": operator.pos,
    "Maximum": max,
    "Minimum": min,
}
_CHEAP = Trait.POINTWISE | Trait.SHAPE | Trait.VIEW | Trait.VIEW_IF_SAME_SIZE


class TripCount(NamedTuple):
    """The most steps that the loop can take, if the graph tells, and whether it takes them all."""

    most: Index | None
    is_exact: bool


class Counters:
    """Answers questions about the tensors of a loop's condition and body."""

    def __init__(self, loop: TracedWhile) -> None:
        self._loop = loop
        self._fixed: set[int] = set()
        for op in loop.ops:
            is_cheap = op.type in ("Const", "Pack") or traits.has(op, _CHEAP)
            if is_cheap and all(map(self.is_fixed, op.inputs)):
                self._fixed.update(map(id, op.outputs))

    def is_fixed(self, tensor: tf.Tensor) -> bool:
        """Whether it is the same at each step, and cheap to compute before the loop."""
        loop = self._loop
        is_invariant = loop.position(tensor) in loop.invariants and operations.is_dense(tensor)
        return is_invariant or id(loop.origin(tensor)) in self._fixed

    def constant(self, tensor: tf.Tensor) -> int | None:
        """The value of an integer that is the same at each step and known now."""
        return self.known_first(tensor) if self.is_fixed(tensor) else None

    def stride(self, tensor: tf.Tensor) -> int | None:
        """What each step adds to a scalar integer, if that is known and always the same."""
        tensor = self._loop.origin(tensor)
        if not _is_index(tensor):
            return None
        if self.is_fixed(tensor):
            return 0
        if (position := self._loop.position(tensor)) is not None:
            return self._increment(self._loop.body.outputs[position], position)
        op = tensor.op
        if op.type == "Mul":
            for counter, factor in (op.inputs, op.inputs[::-1]):
                if (size := self.constant(factor)) is not None:
                    stride = self.stride(counter)
                    return None if stride is None else stride * size
        if op.type in ("Add", "AddV2", "Sub", "Neg", "Cast"):
            strides = [self.stride(x) for x in op.inputs]
            return None if None in strides else _ARITHMETIC[op.type](*strides)
        return None

    def known_first(self, tensor: tf.Tensor) -> int | None:
        """The value of a scalar integer in the first step, if it is known now."""

        def source(tensor: tf.Tensor) -> tf.Tensor:
            if not tf.is_symbolic_tensor(tensor):
                return tensor
            position = self._loop.position(tensor)
            return self._loop.origin(tensor) if position is None else self._loop.starts[position]

        return known_integer(tensor, source)

    def first(self, tensor: tf.Tensor) -> tf.Tensor:
        """Computes outside the loop the first value of a tensor that has a stride."""
        tensor = self._loop.origin(tensor)
        if (value := self.known_first(tensor)) is not None:
            return tf.constant(value, tensor.dtype)
        if (position := self._loop.position(tensor)) is not None:
            return self._loop.starts[position]
        inputs = [self.first(x) for x in tensor.op.inputs]
        return cloning.clone(tensor.op, inputs).outputs[tensor.value_index]

    def offset(self, a: tf.Tensor, b: tf.Tensor) -> int | None:
        """`a - b` in the first step, if it is known now."""
        (base_a, offset_a), (base_b, offset_b) = self._split(a), self._split(b)
        return offset_a - offset_b if base_a is base_b else None

    def trip_count(self) -> TripCount:
        limits = [self._limit(test) for test in self._tests(self._loop.cond.outputs[0])]
        found = [limit for limit in limits if limit is not None]
        has_effects = any(
            has_effect(leaf)
            for op in self._loop.cond.get_operations()
            for leaf in operations.leaves(op)
        )
        most = functools.reduce(minimum, found) if found else None
        return TripCount(most, len(found) == len(limits) and not has_effects)

    def _increment(self, tensor: tf.Tensor, position: int) -> int | None:
        """The constant by which `tensor` exceeds the loop variable at `position`."""
        if self._loop.position(tensor) == position:
            return 0
        op = self._loop.origin(tensor).op
        for counter, amount in self._sums(op):
            if (before := self._increment(counter, position)) is not None:
                return before + amount
        return None

    def _sums(self, op: tf.Operation) -> Iterator[tuple[tf.Tensor, int]]:
        """The ways to read `op` as a tensor plus a constant."""
        if op.type in ("Add", "AddV2", "Sub"):
            a, b = op.inputs
            if (amount := self.constant(b)) is not None:
                yield a, -amount if op.type == "Sub" else amount
            elif op.type != "Sub" and (amount := self.constant(a)) is not None:
                yield b, amount

    def _split(self, tensor: tf.Tensor) -> tuple[tf.Tensor | None, int]:
        """Its first value, as a tensor that is not known now, if any, plus a constant."""
        if (value := self.known_first(tensor)) is not None:
            return None, value
        tensor = self._loop.origin(tensor)
        for rest, amount in self._sums(tensor.op):
            base, offset = self._split(rest)
            return base, offset + amount
        return tensor, 0

    def _tests(self, condition: tf.Tensor) -> Iterator[tf.Tensor]:
        """Conditions that all hold if and only if `condition` does."""
        condition = self._loop.origin(condition)
        op = condition.op
        if op.type == "LogicalAnd":
            for operand in op.inputs:
                yield from self._tests(operand)
            return
        if op.type in ("If", "StatelessIf"):  # AutoGraph's `a and b`, and its test for `break`.
            otherwise = operations.subgraphs(op)[1].outputs[condition.value_index]
            if np.array_equal(tf.get_static_value(self._loop.origin(otherwise)), False):
                yield from self._tests(op.inputs[0])
        yield condition

    def _limit(self, test: tf.Tensor) -> Index | None:
        """The number of steps for which a comparison of counters holds."""
        if test.op.type not in operations.COMPARISONS:
            return None
        side, may_equal = operations.COMPARISONS[test.op.type]
        low, high = test.op.inputs[side], test.op.inputs[1 - side]
        rise, fall = self.stride(low), self.stride(high)
        if rise is None or fall is None or rise <= fall:
            return None
        gap: Index = self.offset(high, low)
        if gap is None:
            gap = tf.cast(self.first(high), tf.int64) - tf.cast(self.first(low), tf.int64)
        speed = rise - fall
        count = minimum(maximum((gap + (speed - 1 + may_equal)) // speed, 0), tf.int32.max)
        return tf.cast(count, tf.int32) if known(count) is None else count


def has_effect(op: tf.Operation) -> bool:
    """Whether it matters when and how often a plain op runs."""
    return traits.has(op, Trait.CHECK) or not traits.is_repeatable(op.type)


def known_integer(
    tensor: tf.Tensor, source: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor
) -> int | None:
    """`tf.get_static_value` for a scalar, which also sees through sums, captures and `source`."""
    if not _is_index(tensor):
        return None
    tensor = source(tensor)
    if (value := tf.get_static_value(tensor)) is not None:
        return int(value)
    op = tensor.op
    if op.type in _ARITHMETIC:
        operands = [known_integer(x, source) for x in op.inputs]
        return None if None in operands else _ARITHMETIC[op.type](*operands)
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
        shape, begin = op.inputs[0].op.inputs[0].shape, tf.get_static_value(op.inputs[1])
        is_one_axis = begin is not None and begin.size == 1 and shape.rank is not None
        return shape[int(begin[0])] if is_one_axis else None
    for outer, inner in op.graph.captures if op.type == "Placeholder" else ():
        if inner is tensor:
            return known_integer(outer)
    return None


def _is_index(tensor: tf.Tensor) -> bool:
    """Narrower and unsigned integers wrap around too soon to count with."""
    return tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank == 0
