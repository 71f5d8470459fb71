"""Keeps what the seeded `tf.random` ops of a loop draw, so that their numbers stay the same.

Such an op has a generator of its own, which a replay cannot set back. So a first loop makes all the
draws, computing only what they depend on, and the engine reads them as inputs.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._ops import masking
from tf_memsave._ops.extents import Extent
from tf_memsave._program import program, randomness, variables
from tf_memsave._program.rule import specs_of
from tf_memsave._tf import internals, operations
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._trace.loops import sizes
from tf_memsave._trace.loops.body import Body, Carry, handed_on
from tf_memsave._trace.loops.counters import Counters
from tf_memsave._trace.loops.traced_while import LeftAlone, TracedWhile


def to_keep(loop: TracedWhile, counters: Counters) -> Tensors:
    """For each random op, its result or the dropout mask made from it. Empty if none is seeded."""
    ops = [op for op in loop.leaves() if op.type in randomness.TWINS]
    if not any(map(randomness.is_seeded, ops)):
        return []
    for op in ops:
        subject = f'its seeded {op.type} ("{op.name}")'
        if internals.in_xla_context():
            raise LeftAlone(f"XLA would draw other numbers for {subject}")
        if op.graph is not loop.body:
            raise LeftAlone(f"{subject} is inside a branch, a call or another loop")
        if op.type == "RandomGamma":
            raise LeftAlone(f"{subject} has a gradient")
    return [_mask_or_draw(op.outputs[0], loop, counters) for op in ops]


def check_shapes(body: Body, kept: Tensors) -> list[tuple[Extent, Extent]]:
    """The draws of all steps are stacked, so each op must draw the same shape every time.

    Returns the `sizes.required_equalities` of the draws and the carries.
    """
    graph, carries = body.loop.body, body.carries

    @tf.autograph.experimental.do_not_convert
    def step(values: Tensors) -> Tensors:
        emitter = body.emitter(graph, zip(carries, values), acts=False)
        return emitter.run(graph.get_operations(), [*(c.outgoing for c in carries), *kept])

    starts = [carry.start for carry in carries]
    traced = program.trace(step, specs_of(starts))
    return sizes.required_equalities(traced.pure, len(carries), starts, traced.read_captured())


def record(
    body: Body, kept: Tensors, steps: Index | None, may_run: tf.Tensor | None
) -> tuple[Tensors, Index]:
    """Returns each of `kept` for all steps, and their number, which is `steps` if that is given.

    Otherwise the loop's condition decides, and there is no step if `may_run` is 0.
    """
    loop = body.loop
    carries = _needed(body, kept, with_condition=steps is None)

    def goes_on(done: tf.Tensor, values: Tensors, _: Any) -> tf.Tensor:
        if steps is not None:
            return done < steps
        decision = body.goes_on(zip(carries, values), acts=False)
        return decision if may_run is None else decision & (may_run > 0)

    def step(done: tf.Tensor, values: Tensors, arrays: list[tf.TensorArray]) -> Any:
        emitter = body.emitter(loop.body, zip(carries, values), acts=False)
        results = emitter.run(loop.body.get_operations(), [*kept, *(c.outgoing for c in carries)])
        arrays = [array.write(done, draw) for array, draw in zip(arrays, results)]
        return done + 1, handed_on(carries, results[len(kept) :]), arrays

    with internals.stop_recording():
        arrays = [
            tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=x.shape) for x in kept
        ]
        starts = [tf.stop_gradient(carry.start) for carry in carries]
        # One at a time, so that each step gets its own turn of each generator.
        done, _, arrays = tf.while_loop(goes_on, step, (0, starts, arrays), parallel_iterations=1)
        stacks = [_stacked(array, x.shape, done) for array, x in zip(arrays, kept)]
    return stacks, done if steps is None else steps


def _stacked(array: tf.TensorArray, shape: tf.TensorShape, count: tf.Tensor) -> tf.Tensor:
    if shape.is_fully_defined():
        return tf.stop_gradient(array.stack())
    no_rows = [0, *(1 if n is None else n for n in shape)]
    stack = tf.cond(count > 0, array.stack, lambda: tf.zeros(no_rows, array.dtype))
    stack.set_shape([None, *shape])
    return tf.stop_gradient(stack)


def _mask_or_draw(draw: tf.Tensor, loop: TracedWhile, counters: Counters) -> tf.Tensor:
    chain = [op.outputs[0] for op in masking.after_draw(draw.op, loop.ops, counters.is_fixed)]
    is_returned = any(x is output for x in [draw, *chain[:-1]] for output in loop.body.outputs)
    return chain[-1] if chain and chain[-1].dtype == tf.bool and not is_returned else draw


def _needed(body: Body, kept: Tensors, with_condition: bool) -> Sequence[Carry]:
    """The carries that the draws depend on, in this step or a later one."""
    loop = body.loop
    labels = {id(handle): i for i, handle in enumerate(loop.body.inputs)}
    labels |= {id(handle): i for i, handle in enumerate(loop.cond.inputs)}
    assigned = {
        position
        for op in loop.body.get_operations()
        for leaf, position in operations.handle_users(op, labels)
        if leaf.type in variables.WRITES
    }
    owners = {id(x): i for i, carry in enumerate(body.carries) for x in carry.incoming}
    for i, carry in enumerate(body.carries):
        if carry.position is not None:
            owners[id(loop.cond.inputs[carry.position])] = i
    pending, seen, needed = [*kept, *(loop.cond.outputs if with_condition else [])], set(), set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if id(tensor) in owners:
            needed.add(owners[id(tensor)])
            pending.append(body.carries[owners[id(tensor)]].outgoing)
        elif id(tensor) in labels and labels[id(tensor)] in assigned:
            raise LeftAlone("its seeded random ops depend on a variable that it assigns")
        else:
            pending.extend(tensor.op.inputs)
    return [body.carries[i] for i in sorted(needed)]
