"""Sizes a loop that was traced with unknown shapes, for any shapes that a step supposes."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._loops import planning
from tf_memsave._loops.engine import planner_for
from tf_memsave._loops.kernel import Inputs, Layout
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.stand_ins import ForwardStandIn
from tf_memsave._program.rule import detached_graph
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.budget import Subject
from tf_memsave._schedule.loops.plan import LoopPlan, Sizes
from tf_memsave._tf.hooks import own_work


class LoopSizes(NamedTuple):
    """All that a loop's request follows from. The last four are its `Sizes`."""

    steps: float
    step_cost: float
    checkpoint: float
    reserve: float
    working: float
    fixed: float


def layout_at(
    forward: ForwardStandIn, shape_of: Callable[[tf.Tensor], tuple[int, ...]]
) -> tuple[Layout, float] | None:
    """The layout and the cost of one step, unless they depend on the data."""

    def like(x: tf.Tensor, is_sequence: bool = False) -> tf.Tensor:
        shape = list(shape_of(x))
        shape = forward.loop.order.without_time(shape) if is_sequence else shape
        return tf.compat.v1.placeholder(x.dtype, shape)

    constants, state, xs = forward.inputs
    with detached_graph("sizes").as_default(), own_work():
        step = Inputs([*map(like, constants)], [*map(like, state)], [like(x, True) for x in xs])
        layout = forward.loop.kernel.layout(step)
    if any(map(tf.is_tensor, tf.nest.flatten(layout))):
        return None
    return layout, planning.cost_of_a_step(forward.loop.kernel, step, layout.sizes)


def request_at(forward: ForwardStandIn, sizes: LoopSizes, sets_budget: bool = False) -> Request:
    """If it `sets_budget`, each choice that the loop's options leave open has a `setting`."""
    loop, name = forward.loop, forward.request.name
    planner = planner_for(loop, max(math.ceil(sizes.steps), 1), Sizes(*sizes[2:]))
    default: int | None = None

    def plan_for(options: LoopOptions) -> LoopPlan:
        options = options if options.budget or default is None else options.within(default)
        if options.budget is None:
            in_flight = 1 if planner.device.is_gpu or loop.control.in_xla else loop.kernel.in_flight
            return planning.choose_plan(planner, options, in_flight, Subject(name))
        # The loop refuses a budget of its own when it runs, at the shapes that it really gets.
        lenient = dataclasses.replace(options.budget, is_refusable=False)
        return planning.choose_plan(
            planner, dataclasses.replace(options, budget=lenient), 1, Subject(name)
        )

    if sets_budget and forward.options.leaves_the_plan_open:
        plan = plan_for(forward.options)
        default = math.ceil(plan.held_bytes(planner.sizes) + plan.working_bytes(planner.sizes))
    request = planning.request_for(name, planner, forward.options, plan_for, sizes.step_cost)
    request.choices = (request.default._replace(setting=default), *request.choices[1:])
    if forward.infers:
        request.drop_backward()
    return request
