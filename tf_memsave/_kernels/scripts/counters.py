"""Works out, for all steps of a span at once, what follows from a state that only counts.

The seeds of Keras' random layers do. A loop over them would take longer than a small cell.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._loops.kernel import Span
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program.pure import PureProgram
from tf_memsave._tf import cloning, operations
from tf_memsave._tf.aliases import Tensors


def over_span(
    program: PureProgram,
    outputs: Sequence[tf.Tensor],
    fixed: Callable[[tf.Tensor], tf.Tensor],
    state: Tensors,
    span: Span,
) -> tuple[Tensors, Tensors] | None:
    """The program's own state after the span and its `outputs` at each step, if that can be had.

    `fixed` gives the value of a tensor that does not depend on the state.
    """
    before = program.inputs[2]
    increments = list(map(_increment, before, program.new_state))
    changing, needed, ops = set(map(id, before)), operations.ancestors(outputs), []
    for op in program.ops:
        if op in needed and any(id(x) in changing for x in op.inputs):
            # An axis of steps then stays in front of what the operands broadcast to.
            if not all(
                traits.has(op, Trait.POINTWISE) and x.shape.rank in (0, 1) for x in op.inputs
            ):
                return None
            ops.append(op)
            changing.update(map(id, op.outputs))
    if any(by is None for by in increments):
        return None
    values = {
        id(x): first + tf.cast(span.offsets[:, tf.newaxis], x.dtype) * by
        for x, first, by in zip(before, state, increments)
    }
    for op in ops:
        inputs = [values[id(x)] if id(x) in values else fixed(x) for x in op.inputs]
        values[id(op.outputs[0])] = cloning.clone(op, inputs, same_shapes=False).outputs[0]
    last = [first + tf.cast(span.count, first.dtype) * by for first, by in zip(state, increments)]
    return last, [values[id(y)] for y in outputs]


def _increment(before: tf.Tensor, after: tf.Tensor) -> Any:
    """The constant that a step adds to a vector of integers, or None if it does anything else."""
    if not before.dtype.is_integer or before.shape.rank != 1:
        return None
    total = 0
    while after is not before:
        op = after.op
        if op.type in ("Add", "AddV2") and (term := tf.get_static_value(op.inputs[1])) is not None:
            total += term
        elif op.type not in ("Identity", "StopGradient"):
            return None
        after = op.inputs[0]
    return total
