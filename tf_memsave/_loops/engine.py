"""Runs a kernel over a known number of steps: plans, sweeps forward, and sets the gradient."""

import dataclasses

import tensorflow as tf

from tf_memsave._loops import requests, serving, whole_sweeps
from tf_memsave._loops.gradient import detached, differentiable
from tf_memsave._loops.kernel import Inputs, Kernel, Layout
from tf_memsave._loops.launch import launch_sweep, shares_traces
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.planning import choose_plan, cost_of_a_step, make_planner, request_for
from tf_memsave._loops.stand_ins import ForwardStandIn, Swept
from tf_memsave._loops.sweeps.control import Control
from tf_memsave._loops.sweeps.forward import Loop, forward_sweep
from tf_memsave._loops.sweeps.timeline import Order, first_slices
from tf_memsave._ops import histories
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.budget import Subject
from tf_memsave._schedule.loops.arithmetic import NUMPY
from tf_memsave._schedule.loops.plan import LoopPlan, Sizes
from tf_memsave._schedule.loops.planner import LoopPlanner
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.hooks import own_work
from tf_memsave._tf.shapes import known


def make_loop(
    kernel: Kernel, order: Order, options: LoopOptions, unroll: bool = False, is_layer: bool = False
) -> Loop:
    # Eager code has no graph to unroll into.
    unrolled = unroll and not tf.executing_eagerly()
    swap = placement.swap_for(options.swap_memory or requests.step_swaps())
    control = Control(unrolled, internals.in_xla_context(), swap, placement.host())
    # In a graph, Keras' rolled loop is a While op, whose gradients are never None.
    is_while = is_layer and not (unroll or tf.executing_eagerly())
    return Loop(kernel, order, control, gives_zeros=is_while)


def run_loop(
    loop: Loop, inputs: Inputs, steps: Index, options: LoopOptions, name: str
) -> tuple[Tensors, Tensors]:
    """Returns the last state and the output sequences. Errors call the loop by `name`."""
    with own_work(), tf.name_scope("memsave_loop"):
        inputs = in_this_graph(inputs)
        infers = tf.executing_eagerly() and not internals.is_any_tape_active()
        forward: Swept | ForwardStandIn
        can_wait = requests.can_wait(inputs)
        with internals.stop_recording():
            if can_wait:
                forward = _stand_in(loop, inputs, steps, options, name)
            else:
                forward = _sweep(loop, inputs, steps, options, name, infers)
        return differentiable(forward, inputs)


def in_this_graph(inputs: Inputs) -> Inputs:
    """The gradient of an enclosing `tf.cond` or loop cannot refer to an eager tensor."""
    return inputs if tf.executing_eagerly() else tf.nest.map_structure(tf.identity, inputs)


def _stand_in(
    loop: Loop, inputs: Inputs, steps: Index, options: LoopOptions, name: str
) -> ForwardStandIn:
    layout, planner = _measure(loop, inputs, steps)
    request, subject = Request(name), _subject(loop, inputs, steps, name)
    if planner.xp is NUMPY:
        request = request_for(
            name,
            planner,
            options,
            lambda options: _plan(loop, planner, options, subject)[1],
            cost_of_a_step(loop.kernel, inputs, planner.sizes),
        )
    shapes = _output_shapes(loop, layout, steps)
    return ForwardStandIn(request, _sweep, loop, inputs, steps, options, shapes)


def _sweep(
    loop: Loop, inputs: Inputs, steps: Index, options: LoopOptions, name: str, infers: bool = False
) -> Swept:
    layout, planner = _measure(loop, inputs, steps)
    subject = _subject(loop, inputs, steps, name)
    if infers:
        plan = _without_backward(_plan_spans(loop, planner, options, subject))
    else:
        loop, plan = _plan(loop, planner, options, subject)
        sizes = histories.InnerBytes(is_complete=False)
        if planner.xp is NUMPY:
            held, working = plan.held_bytes(planner.sizes), plan.working_bytes(planner.sizes)
            sizes = histories.InnerBytes(int(held), int(working))
        histories.note_engine_loop(sizes)
    shapes = layout.output_shapes
    if shares_traces(loop) and not loop.compiles_sweeps:
        shapes = tf.nest.map_structure(tf.convert_to_tensor, shapes)
    with serving.unique_scope():
        state, outputs, saved = launch_sweep(
            loop, forward_sweep, plan, inputs, shapes, sequences=inputs.xs
        )
    for last, first in zip(state, inputs.state):
        last.set_shape(first.shape)
    for output, shape in zip(outputs, _output_shapes(loop, layout, steps)):
        if output is not None:
            output.set_shape(shape)
    # The call has the count of steps only as a part of the plan.
    count = steps if known(steps) is not None else plan.steps
    offer = serving.offer_plain_loop(loop, count, inputs, (state, outputs))
    return Swept(loop, plan, state, outputs, detached(loop, saved, inputs.state), offer)


def _measure(loop: Loop, inputs: Inputs, steps: Index) -> tuple[Layout, LoopPlanner]:
    layout = loop.kernel.layout(inputs._replace(xs=first_slices(loop.order, inputs.xs)))
    return layout, planner_for(loop, steps, layout.sizes)


def planner_for(loop: Loop, steps: Index, sizes: Sizes) -> LoopPlanner:
    longest = loop.kernel.longest_span
    if loop.control.unrolled:
        longest = min(longest, costs.LONGEST_UNROLLED_SPAN)
    return make_planner(steps, sizes, longest, loop.control.swap is not None)


def _output_shapes(loop: Loop, layout: Layout, steps: Index) -> list[list[int | None]]:
    return [[*map(known, loop.order.with_time(shape, steps))] for shape in layout.output_shapes]


def _plan(
    loop: Loop, planner: LoopPlanner, options: LoopOptions, subject: Subject
) -> tuple[Loop, LoopPlan]:
    """The plan, and the loop as it is to be launched: span by span, or a whole sweep at once."""
    plan = _plan_spans(loop, planner, options, subject)
    if not whole_sweeps.are_worth_compiling(loop, planner, options, plan):
        return loop, plan
    loop = dataclasses.replace(loop, compiles_sweeps=True)
    return loop, _plan_spans(loop, planner, options, subject).evened()


def _plan_spans(
    loop: Loop, planner: LoopPlanner, options: LoopOptions, subject: Subject
) -> LoopPlan:
    # A GPU runs one kernel at a time, so a second span in flight would only take memory.
    is_serial = (
        planner.device.is_gpu
        or loop.control.unrolled
        or loop.control.in_xla
        or loop.compiles_sweeps
    )
    with placement.on(loop.control.host):  # The plan's counts are used there.
        return choose_plan(planner, options, 1 if is_serial else loop.kernel.in_flight, subject)


def _without_backward(plan: LoopPlan) -> LoopPlan:
    return plan._replace(kept=0, segments=1, stride=plan.spans, longer=0, slots=0)


def _subject(loop: Loop, inputs: Inputs, steps: Index, name: str) -> Subject:
    batch = inputs.xs[0].shape[0] if loop.order.axis else None
    facts = [] if batch is None else [f"batch {batch}"]
    facts += [] if known(steps) is None else [f"{steps:,} steps"]
    return Subject(f"{name} at {' and '.join(facts)}" if facts else name, batch)
