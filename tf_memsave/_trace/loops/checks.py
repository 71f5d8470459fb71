"""The reasons to leave a loop alone that have nothing to do with its lists, draws or shapes."""

import tensorflow as tf

from tf_memsave._analysis.shapes import rough_bytes
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import program, randomness, variables
from tf_memsave._schedule import costs
from tf_memsave._tf import internals, operations, tables
from tf_memsave._tf.gradients import is_differentiable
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
        if lookup := tables.mutable_lookup(graph.get_operations()):
            raise LeftAlone(f'its op {lookup.type} ("{lookup.name}") reads a table that may change')
        positions = {id(inner): i for i, inner in enumerate(graph.inputs)}
        for op in graph.get_operations():
            for leaf, position in operations.handle_users(op, positions):
                subject = f'{leaf.type} ("{leaf.name}")'
                is_random = leaf.type in randomness.TWINS
                if graph is loop.cond and (is_random or leaf.type in variables.WRITES):
                    raise LeftAlone(f"its condition changes state, in {subject}")
                if leaf.type in variables.OPS and position is not None:
                    _require_plain_variable(loop, position, leaf, subject)
                elif leaf.type in variables.OPS or not program.can_replay(leaf):
                    raise LeftAlone(f"its op {subject} cannot be run a second time")


def _require_plain_variable(
    loop: TracedWhile, position: int, op: tf.Operation, subject: str
) -> None:
    specs = internals.variable_specs(loop.body.inputs[position])
    if len(specs) != 1:
        raise LeftAlone(f"the shape of the variable in {subject} is not known")
    is_trained = is_differentiable(specs[0].dtype) and internals.is_watched([loop.starts[position]])
    if op.type in variables.WRITES and is_trained:
        raise LeftAlone(f"it assigns a variable that a tape watches, in {subject}")
