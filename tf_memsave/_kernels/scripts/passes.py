"""The scripts that run a translated step over a span, forward and backward."""

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_memsave._kernels.scripts import ops
from tf_memsave._kernels.scripts.formula import Formula
from tf_memsave._kernels.scripts.gradient import Gradient
from tf_memsave._kernels.scripts.script import Extent, Op, Role, Value, link, needed_for
from tf_memsave._kernels.scripts.translation import Translation
from tf_memsave._loops.kernel import Span
from tf_memsave._tf.aliases import Index


class Pass:
    """A script, whose inputs and outputs go by the numbers of their buffers in the formula."""

    def __init__(self, formula: Formula, reverses: bool) -> None:
        buffers = dict(enumerate(formula.buffers))
        results = {key for key, own in buffers.items() if own.role in (Role.CARRIED, Role.OUTPUT)}
        self.script, self._keys = link(buffers, needed_for(results, formula.code), reverses)
        self._numbers = {value.buffer: number for number, value in formula.numbers.items()}
        self.inputs = [self._keys[place] for place in self.script.inputs]

    def __call__(
        self, given: Mapping[int, tf.Tensor], span: Span, batch: Index
    ) -> dict[int, tf.Tensor]:
        inputs = [
            tf.constant([[self._numbers[key]]], tf.float32) if key in self._numbers else given[key]
            for key in self.inputs
        ]
        outputs = ops.run(self.script, inputs, span, batch)
        return {self._keys[place]: y for place, y in zip(self.script.outputs, outputs)}


@dataclasses.dataclass(frozen=True)
class Forward:
    """The buffers of the carry, which are also outputs, and those of the `xs` and `ys`."""

    run: Pass
    carry: list[int]
    xs: list[int]
    ys: list[int]


@dataclasses.dataclass(frozen=True)
class Backward:
    """The buffers of the gradients, or None where there is none.

    That of a shared input which is no matrix has a row for each member.
    """

    run: Pass
    carry: list[int | None]
    xs: list[int | None]
    ys: list[int | None]
    shared: list[int | None]


def forward(step: Translation, carry_count: int, reserve: Sequence[int]) -> Forward:
    """The buffers in `reserve` are outputs too."""
    f = _with_inputs(step, carry_count)
    before, after = step.arguments[:carry_count], step.results[:carry_count]
    carry = [f.new(Role.CARRIED, Extent.STEP, value.width) for value in before]
    # Through copies, since one part of the new carry may be another of the old one.
    for value, held in zip(before, carry):
        f.write(Op.COPY, value, held)
    f.code += step.formula.code
    ys = [_output(f, value) for value in step.results[carry_count:]]
    for value, held in zip(after, carry):
        f.write(Op.COPY, held, value)
    for buffer in reserve:
        if f.buffers[buffer].role == Role.SCRATCH:
            f.keep(buffer, Role.OUTPUT)
    xs = [value.buffer for value in step.arguments[carry_count:]]
    return Forward(Pass(f, reverses=False), [held.buffer for held in carry], xs, ys)


def backward(
    step: Translation,
    carry_count: int,
    seeded: Sequence[bool],
    wants_xs: Sequence[bool],
    wants_shared: Sequence[bool],
) -> Backward:
    """`seeded` flags the results that have a gradient. What it reads of the step is an input."""
    f = _with_inputs(step, carry_count)
    for key, buffer in enumerate(f.buffers):
        if buffer.role == Role.SCRATCH:
            f.keep(key, Role.INPUT)
    kinds = [(Role.CARRIED, Extent.STEP)] * carry_count + [(Role.INPUT, Extent.SPAN)] * len(seeded)
    given = [
        f.new(*kind, value.width) if flag else None
        for kind, value, flag in zip(kinds, step.results, seeded)
    ]
    seeds = [(value, f(Op.COPY, d)) for value, d in zip(step.results, given) if d]
    gradient = Gradient(f, step.formula.code, seeds)
    for value, held in zip(step.arguments[:carry_count], given):
        if held:
            f.write(Op.COPY, held, gradient.of(value) or 0)
    d_xs = [
        gradient.of(x) if flag else None for x, flag in zip(step.arguments[carry_count:], wants_xs)
    ]
    xs = [None if d is None else _output(f, d) for d in d_xs]
    shared = [
        _total(f, gradient, x) if flag else None for x, flag in zip(step.shared, wants_shared)
    ]
    keys = [None if d is None else d.buffer for d in given]
    return Backward(Pass(f, reverses=True), keys[:carry_count], xs, keys[carry_count:], shared)


def _with_inputs(step: Translation, carry_count: int) -> Formula:
    """The step's buffers, without its code."""
    f = dataclasses.replace(step.formula.copy(), code=[])
    for value in step.arguments[carry_count:]:
        f.keep(value.buffer, Role.INPUT)
    return f


def _output(f: Formula, value: Value) -> int:
    output = f.new(Role.OUTPUT, Extent.SPAN, value.width)
    f.write(Op.COPY, output, value)
    return output.buffer


def _total(f: Formula, gradient: Gradient, shared: Value) -> int | None:
    """The sum over the steps."""
    if factors := gradient.factors[shared]:
        total = f.new(Role.OUTPUT, *f.buffers[shared.buffer][1:])
        for left, d in factors:
            f.keep(d.buffer, Role.SCRATCH)
            f.write(Op.MATRIX_GRADIENT, total, left, d)
        return total.buffer
    if (term := gradient.of(shared)) is None:
        return None
    total = f.new(Role.OUTPUT, Extent.STEP, shared.width)
    f.write(Op.ADD, total, total, term)
    return total.buffer
