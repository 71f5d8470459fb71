"""The reasons to leave a loop alone that have nothing to do with its lists, draws or shapes."""

import functools

import tensorflow as tf

from tf_memsave._analysis.shapes import rough_bytes
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import randomness, variables
from tf_memsave._schedule import costs
from tf_memsave._tf import internals, operations
from tf_memsave._tf.gradients import is_differentiable
from tf_memsave._trace import replaying
from tf_memsave._trace.loops.counters import Counters
from tf_memsave._trace.loops.traced_while import LeftAlone, TracedWhile


def require_gain(loop: TracedWhile, counters: Counters, steps: int | None) -> None:
    if steps is not None and steps < 2:
        raise LeftAlone("it has no second step")
    made = [
        tensor
        for op in loop.leaves()
        if op.inputs and not traits.has(op, Trait.VIEW | Trait.RESIDENT)
        for tensor in op.outputs
        if is_differentiable(tensor.dtype) and not counters.is_fixed(tensor)
    ]
    step_bytes = sum(map(rough_bytes, made))
    # An inner loop, which a call may hide, makes its tensors many times in each step.
    has_inner_loop = any(op.type in operations.LOOPS | operations.CALLS for op in loop.ops)
    if not made or (
        steps is not None and not has_inner_loop and steps * step_bytes < costs.SMALLEST_LOOP_BYTES
    ):
        raise LeftAlone("it holds too little to gain")


def require_replayable(loop: TracedWhile) -> None:
    if internals.has_tangents([x for x in loop.starts if x.dtype != tf.variant]):
        raise LeftAlone("it is differentiated in forward mode")
    for graph in (loop.cond, loop.body):
        positions = {id(inner): i for i, inner in enumerate(graph.inputs)}
        objection = functools.partial(_objection, loop, graph is loop.cond)
        if reason := replaying.obstacle(graph.get_operations(), positions, objection):
            raise LeftAlone(reason)


def _objection(
    loop: TracedWhile, is_condition: bool, op: tf.Operation, position: int | None
) -> str | None:
    subject = replaying.named(op)
    if is_condition and (op.type in randomness.TWINS or op.type in variables.WRITES):
        return f"its condition changes state, in {subject}"
    if op.type not in variables.OPS:
        return None
    if position is None:
        return f"its op {subject} cannot be run a second time"
    specs = internals.variable_specs(loop.body.inputs[position])
    if len(specs) != 1:
        return f"the shape of the variable in {subject} is not known"
    is_trained = is_differentiable(specs[0].dtype) and internals.is_watched([loop.starts[position]])
    if op.type in variables.WRITES and is_trained:
        return f"it assigns a variable that a tape watches, in {subject}"
    return None
