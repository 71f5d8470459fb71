"""Computes, in TensorFlow's own ops, the inputs that a translated step has not translated."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.scripts import counters, ops
from tf_memsave._kernels.scripts.script import Extent
from tf_memsave._kernels.scripts.translation import Translation
from tf_memsave._kernels.spans import over_steps
from tf_memsave._loops.kernel import Span
from tf_memsave._ops import traits
from tf_memsave._program.emitter import Emitter, bind
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rule import Rule
from tf_memsave._tf import operations
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.shapes import dimensions


class Remainder:
    """Its shared inputs are made once for a span, and its drawn ones for each step."""

    def __init__(self, program: PureProgram, step: Translation) -> None:
        self._program, self._step = program, step
        self._buffers = [step.formula.buffers[value.buffer] for value in step.shared]
        captured = [*program.captured_specs, tf.TensorSpec([], tf.int32)]
        self._rule = Rule(
            lambda _, given, __: (self.shared(given[:-1], given[-1]), []),
            ([], captured, []),
            [True] * len(captured),
        )

    @property
    def static_bytes(self) -> int:
        """What it takes to make the shared inputs, but for those with a row for each member."""
        made = [
            y
            for op in operations.ancestors(self._step.shared.values())
            if op.inputs and not traits.has(op, traits.Trait.VIEW)
            for y in op.outputs
            if operations.is_dense(y)
        ]
        return sum((y.shape.num_elements() or 0) * y.dtype.size for y in made)

    def shared(self, constants: Sequence[tf.Tensor], batch: Index) -> Tensors:
        values = self._emitter(constants, [], batch).run(
            self._program.ops, [*self._step.shared.values()]
        )
        return [
            _as_floats(x, ops.shape_of(buffer, None, batch))
            for x, buffer in zip(values, self._buffers)
        ]

    def drawn(
        self, constants: Tensors, state: Tensors, span: Span, batch: Index
    ) -> tuple[Tensors, Tensors]:
        """The program's own `state` after the span, and the drawn inputs of all its steps."""
        program, drawn = self._program, self._step.drawn

        def step(_: Index, state: Tensors) -> Any:
            emitter = self._emitter(constants, state, batch)
            values = emitter.run(program.ops, [*drawn.values(), *program.new_state])
            rows = [_as_floats(x, [batch, value.width]) for x, value in zip(values, drawn)]
            return values[len(drawn) :], rows

        fixed = self._emitter(constants, [], batch).value
        if not (found := counters.over_span(program, [*drawn.values()], fixed, state, span)):
            return over_steps(step, state, span)
        [length] = dimensions(span.offsets)
        pairs = zip(found[1], drawn)
        return found[0], [_as_floats(x[:, tf.newaxis], [length, batch, v.width]) for x, v in pairs]

    def reaching(self, constants: Sequence[bool]) -> list[bool]:
        """Which shared inputs pass a gradient on to one of the flagged `constants`."""
        return [any(constants[i] for i in reached) for _, reached in self._rule.connections]

    def backward(self, constants: Tensors, d_shared: Gradients, batch: Index) -> Gradients:
        """The gradients of the constants, from those of `passes.Backward`."""
        d_shared = [
            tf.reduce_sum(d, 0, True) if d is not None and own.extent == Extent.SHARED else d
            for d, own in zip(d_shared, self._buffers)
        ]
        given = [*constants, tf.convert_to_tensor(batch)]
        reserve = self._rule.forward([], given, [])[2]
        return self._rule.backward(reserve, given, d_shared)[1][:-1]

    def _emitter(self, constants: Sequence[tf.Tensor], state: Tensors, batch: Index) -> Emitter:
        _, captured, own = self._program.inputs
        values = bind(captured, constants) | bind(own, state)
        for op in self._step.measures:
            for x, y in zip(op.inputs, op.outputs):
                shape = [x.shape[0] or batch, *x.shape[1:]]
                measures = {"Rank": len(shape), "Size": math.prod(shape)}
                values[id(y)] = tf.cast(measures.get(op.type, shape), y.dtype)
        return Emitter(values)


def _as_floats(x: tf.Tensor, shape: list[Index]) -> tf.Tensor:
    """The only integers are seeds, which keep their bits."""
    x = (tf.bitcast if x.dtype == tf.int32 else tf.cast)(x, tf.float32)
    is_whole = not any(map(tf.is_tensor, shape)) and x.shape == shape
    return x if is_whole else tf.broadcast_to(x, shape)
