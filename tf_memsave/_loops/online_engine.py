"""Runs a kernel until it says to stop, and plans the backward pass from how far it got."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_memsave._loops import requests
from tf_memsave._loops.engine import in_this_graph, make_loop
from tf_memsave._loops.gradient import detached, differentiable
from tf_memsave._loops.kernel import Inputs, Kernel, Layout, StepKernel
from tf_memsave._loops.launch import launch, shares_traces
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.planning import (
    TENSORFLOW,
    arithmetic_for,
    budgets_between,
    checked_budget,
    cost_of_a_step,
    forgiving,
)
from tf_memsave._loops.stand_ins import ForwardStandIn, Swept
from tf_memsave._loops.sweeps.forward import Loop
from tf_memsave._loops.sweeps.online import Limits, online_sweep
from tf_memsave._loops.sweeps.timeline import Order
from tf_memsave._ops import histories
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import Budget, Subject
from tf_memsave._schedule.loops.arithmetic import NUMPY
from tf_memsave._schedule.loops.online import UNLIMITED
from tf_memsave._schedule.loops.plan import LoopPlan, Sizes
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.hooks import own_work
from tf_memsave._tf.ordering import after_check, wait_for
from tf_memsave._tf.shapes import known


def run_online(
    kernel: StepKernel, inputs: Inputs, most_steps: Index | None, options: LoopOptions, name: str
) -> tuple[Tensors, Tensors, Index]:
    """Returns the last state, the outputs of each step, and the number of steps."""
    loop = make_loop(kernel, Order(), options)
    most_steps = int(UNLIMITED) if most_steps is None else most_steps
    with own_work(), tf.name_scope("memsave_loop"):
        inputs = in_this_graph(inputs)
        can_wait = requests.can_wait(inputs)
        with internals.stop_recording():
            start = _stand_in if can_wait else _sweep
            forward = start(loop, inputs, most_steps, options, name)
        steps = forward.plan.steps if isinstance(forward, Swept) else forward.steps_taken
        most = most_steps if loop.control.in_xla else None
        return *differentiable(forward, inputs, most), steps


def _stand_in(
    loop: Loop, inputs: Inputs, most_steps: Index, options: LoopOptions, name: str
) -> ForwardStandIn:
    sizes, shapes = _layout(loop.kernel, inputs)
    request = Request(name)
    if arithmetic_for((sizes, most_steps)) is NUMPY:
        limits = _limits(loop, sizes, most_steps, options, name)
        request = _request(limits, options, name, cost_of_a_step(loop.kernel, inputs, sizes))
    static = [[None, *map(known, shape)] for shape in shapes]
    return ForwardStandIn(request, _sweep, loop, inputs, most_steps, options, static, True)


def _request(limits: Limits, options: LoopOptions, name: str, step_cost: float) -> Request:
    """Sized for the longest run that the loop may take. A budget holds however long that is."""
    planner, is_endless = limits.planner(), limits.most_steps == UNLIMITED
    if is_endless and not options.leaves_the_plan_open:
        return Request(name, (Allowance(limits.budget),) if limits.budget else ())
    steps = costs.LONG_LENGTH if is_endless else limits.most_steps
    plain, one_pass = int(steps * limits.sizes.reserve), steps * step_cost

    def allowance(size: int | None) -> Allowance:
        own = planner if size is None else limits._replace(budget=size).planner()
        bounded = dataclasses.replace(own, most_steps=min(own.most_steps, steps + is_endless))
        plan = own.after(steps, bounded.first_stride(may_thin=False))
        passes = 1 + math.log2(max(plan.stride / max(plan.block, 1), 1)) / 2
        cost, replays = (
            passes * plan.recomputed * step_cost,
            passes * plan.recomputed / (steps or 1),
        )
        if size is not None:
            return Allowance(size, 0, cost, size, replays=replays)
        if is_endless:
            return Allowance(is_bounded=False, replays=replays)
        held, working = int(plan.held_bytes(limits.sizes)), int(plan.working_bytes(limits.sizes))
        return Allowance(held, working, cost, replays=replays)

    choices = [allowance(None)]
    if options.leaves_the_plan_open:
        everything = math.ceil(plain + limits.sizes.working + limits.sizes.fixed) + 1
        choices += map(allowance, budgets_between(math.ceil(planner.smallest_budget()), everything))
    return Request(name, tuple(choices), 0 if is_endless else plain, one_pass)


def _limits(loop: Loop, sizes: Sizes, most_steps: Index, options: LoopOptions, name: str) -> Limits:
    """Refuses a budget that is too small: now, or when the sizes are known."""
    budget = options.budget
    limits = Limits(
        sizes,
        budget.size if budget else None,
        budget.share if budget else None,
        most_steps,
        loop.control.swap is not None,
        options.segment_length,
    )
    if budget is not None and budget.size is not None:
        smallest = limits.planner().smallest_budget()
        if tf.is_tensor(size := checked_budget(budget, budget.size, smallest, Subject(name))):
            limits = limits._replace(most_steps=after_check(size, most_steps))
    return limits


def _sweep(loop: Loop, inputs: Inputs, most_steps: Index, options: LoopOptions, name: str) -> Swept:
    sizes, shapes = _layout(loop.kernel, inputs)
    limits, budget = _limits(loop, sizes, most_steps, options, name), options.budget
    histories.note_engine_loop(histories.InnerBytes(limits.budget or 0, 0, bool(limits.budget)))
    state, outputs, saved, steps, stride = launch(
        loop, online_sweep, _as_arguments(loop, limits), inputs, shapes, sequences=[]
    )
    if tf.executing_eagerly():
        steps, stride = int(steps), int(stride)
    plan = _plan(loop, limits, steps, stride, budget, name)
    for last, first in zip(state, inputs.state):
        last.set_shape(first.shape)
    for output, shape in zip(outputs, shapes):
        output.set_shape([None, *map(known, shape)])
    if budget is not None and budget.share is not None and tf.is_tensor(plan.steps):
        # Nothing may change before the share is known to be enough.
        state = wait_for(plan.steps, state)
    return Swept(loop, plan, state, outputs, detached(loop, saved, inputs.state))


def _layout(kernel: Kernel, inputs: Inputs) -> Layout:
    assert isinstance(kernel, StepKernel)
    if kernel.has_static_shapes or internals.in_xla_context():
        return kernel.layout(inputs)

    # Learning the shapes takes a run of the body, which may be an error if the loop never starts.
    def of_first_step() -> Any:
        sizes, shapes = kernel.layout(inputs)
        return [TENSORFLOW.real(size) for size in sizes], tf.nest.map_structure(tf.identity, shapes)

    def of_no_step() -> Any:
        shapes = [[tf.constant(n or 0) for n in spec.shape] for spec in kernel.output_specs]
        return [TENSORFLOW.real(0)] * len(Sizes._fields), shapes

    sizes, shapes = tf.cond(inputs.state[0], of_first_step, of_no_step)
    static = [spec.shape for spec in kernel.output_specs]
    shapes = [[n if s is None else s for s, n in zip(*pair)] for pair in zip(static, shapes)]
    return Layout(Sizes(*sizes), shapes)


def _as_arguments(loop: Loop, limits: Limits) -> Limits:
    """One trace serves every `maximum_iterations`."""
    if not shares_traces(loop):
        return limits
    return limits._replace(most_steps=tf.convert_to_tensor(limits.most_steps))


def _plan(
    loop: Loop, limits: Limits, steps: Index, stride: Index, budget: Budget | None, name: str
) -> LoopPlan:
    # XLA sizes the backward pass's buffers when it compiles, so for the longest run.
    planned = limits.most_steps if loop.control.in_xla else steps
    planner = limits.planner(planned, stride)
    plan = planner.after(planned, stride)
    if budget is not None and budget.share is not None:
        subject = name if known(planned) is None else f"{name} at {planned:,} steps"
        smallest = planner.smallest_budget_after(planned, stride)
        size = forgiving(planner.budget_after(planned), smallest, planner.xp)
        size = checked_budget(budget, size, smallest, Subject(subject))
        steps = after_check(size, steps) if tf.is_tensor(size) else steps
    actual = limits.planner(steps).after(steps, stride) if loop.control.in_xla else plan
    return plan._replace(steps=steps, kept=actual.kept, segments=actual.segments)
