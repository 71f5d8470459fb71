"""Asks the planner for a plan: at trace time if the shapes are known, else inside the graph."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._loops.kernel import Inputs, Kernel
from tf_memsave._loops.options import LoopOptions
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.budget import Budget, Subject, format_size
from tf_memsave._schedule.loops.arithmetic import NUMPY, Arithmetic, Number
from tf_memsave._schedule.loops.plan import LoopPlan, Sizes
from tf_memsave._schedule.loops.planner import LoopPlanner
from tf_memsave._tf import internals, placement
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.ordering import after_check
from tf_memsave._tf.traces import call_traced


def _float64(value: Number) -> tf.Tensor:
    return tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(value, tf.float64)


def _on_float64(op: Any) -> Any:
    return lambda *values: op(*map(_float64, values))


TENSORFLOW = Arithmetic(
    real=_float64,
    whole=lambda value: tf.cast(value, tf.int32),
    floor=_on_float64(tf.floor),
    ceil=_on_float64(tf.math.ceil),
    sqrt=_on_float64(tf.sqrt),
    log=_on_float64(tf.math.log),
    cumprod=_on_float64(tf.math.cumprod),
    max=_on_float64(tf.reduce_max),
    argmin=_on_float64(functools.partial(tf.argmin, output_type=tf.int32)),
    take=lambda values, index: tf.gather(_float64(values), index),
    minimum=_on_float64(tf.minimum),
    maximum=_on_float64(tf.maximum),
    where=lambda condition, a, b: tf.where(condition, _float64(a), _float64(b)),
)


def arithmetic_for(values: Any) -> Arithmetic:
    return TENSORFLOW if any(map(tf.is_tensor, tf.nest.flatten(values))) else NUMPY


def make_planner(steps: Index, sizes: Sizes, longest_span: int, swapped: bool) -> LoopPlanner:
    xp = arithmetic_for((steps, sizes))
    sizes = Sizes(*map(xp.real, sizes))
    return LoopPlanner(xp.real(steps), sizes, longest_span, swapped, xp, _target.device())


def choose_plan(
    planner: LoopPlanner, options: LoopOptions, in_flight: int, subject: Subject
) -> LoopPlan:
    """`subject` names the loop and its shapes, for the refusal of a budget."""
    if options.segment_length is not None:
        return planner.every(options.segment_length, in_flight)
    if options.budget is None:
        return _default_plan(planner, in_flight)
    xp, budget = planner.xp, options.budget
    if budget.share is None:
        size = xp.real(budget.size)
    else:
        everything = planner.without_checkpointing(in_flight if budget.share >= 1 else 1)
        size = xp.ceil(budget.share * everything)
        size = forgiving(size, planner.smallest_budget(), xp)
    size = checked_budget(budget, size, planner.smallest_budget(), subject)
    return planner.within(
        size, in_flight if xp is NUMPY and planner.affords_two_in_flight(size) else 1
    )


def request_for(
    name: str,
    planner: LoopPlanner,
    options: LoopOptions,
    plan_for: Callable[[LoopOptions], LoopPlan],
    step_cost: float,
) -> Request:
    """Offers the plan for `options` and, if they leave it open, plans for a range of budgets."""
    device, sizes, smallest = planner.device, planner.sizes, math.ceil(planner.smallest_budget())

    def allowance(size: int | None) -> Allowance:
        plan = plan_for(options if size is None else options.within(size))
        # Each halving of a segment, down to one block, runs about half of it again.
        passes = 1 + math.log2(max(plan.stride / max(plan.block, 1), 1)) / 2
        launch = costs.LAUNCHES_OF_A_SPAN * device.launch_seconds + device.moving(sizes.fixed)
        launch /= plan.in_flight
        cost = 2 * plan.spans * launch + passes * plan.recomputed * (launch + plan.span * step_cost)
        held, working = int(plan.held_bytes(sizes)), int(plan.working_bytes(sizes))
        replays = passes * plan.recomputed / max(plan.spans, 1)
        return Allowance(held, working, cost, size, replays=replays)

    choices = [allowance(None)]
    if options.leaves_the_plan_open:
        everything = math.ceil(planner.without_checkpointing(costs.COMPILED_SPANS_IN_FLIGHT))
        for choice in map(allowance, budgets_between(smallest, everything)):
            if not any(own.bytes <= choice.bytes and own.cost <= choice.cost for own in choices):
                choices.append(choice)
    plain = int(planner.without_checkpointing())
    return Request(name, tuple(choices), plain, planner.steps * step_cost)


def budgets_between(smallest: int, largest: int) -> list[int]:
    """Rising budgets for a loop to offer, with both ends."""
    sizes = [max(largest, smallest)]
    while sizes[-1] > smallest:
        sizes.append(max(int(costs.NEXT_ALLOWANCE * sizes[-1]), smallest))
    return sizes[::-1]


def cost_of_a_step(kernel: Kernel, inputs: Inputs, sizes: Sizes) -> float:
    """At least it writes its reserve, and multiplies each row of its state by each matrix."""
    rows = max((x.shape[0] or 1 for x in inputs.state if x.shape.rank), default=1)
    weights = sum(x.shape.num_elements() or 0 for x in inputs.constants if x.shape.rank == 2)
    device = _target.device()
    least = device.moving(sizes.reserve + sizes.working) + device.multiplying(rows * weights)
    return max(least, kernel.step_seconds(device))


def _default_plan(planner: LoopPlanner, in_flight: int) -> LoopPlan:
    """Planning in the graph takes over a hundred ops, so on a CPU all loops call one function."""
    if planner.xp is NUMPY or internals.in_xla_context() or placement.has_gpu():
        return planner.by_default(in_flight)

    def default_plan(steps: tf.Tensor, sizes: Sizes) -> LoopPlan:
        return dataclasses.replace(planner, steps=steps, sizes=sizes).by_default(in_flight)

    key = _default_plan, dataclasses.replace(planner, steps=0, sizes=Sizes(0, 0, 0, 0)), in_flight
    plan = call_traced(key, default_plan, planner.steps, planner.sizes, inlined=False)
    return plan._replace(slots=0, in_flight=in_flight)


def forgiving(share: Number, smallest: Number, xp: Arithmetic) -> Number:
    """A share shrinks with the work, and must not stop training at one small batch."""
    return xp.maximum(share, xp.minimum(smallest, costs.NEGLIGIBLE_BYTES))


def checked_budget(budget: Budget, size: Number, smallest: Number, subject: Subject) -> Number:
    """Returns `size`. If it is below `smallest`, raises now, or as soon as the shapes are known."""
    if not budget.is_refusable:
        return arithmetic_for((size, smallest)).maximum(size, smallest)
    if not (tf.is_tensor(size) or tf.is_tensor(smallest)):
        if size < smallest:
            raise ValueError(budget.refusal(subject, format_size(int(smallest))))
        return size
    size, smallest = _float64(size), _float64(smallest)
    kibibytes = tf.cast(tf.math.ceil(smallest / 1024), tf.int32)
    if internals.in_xla_context():
        # XLA drops assertions. It knows the shapes when it compiles, so make that fail instead.
        values = tf.zeros([tf.where(size >= smallest, 0, kibibytes)])
        name = "memory_budget_is_too_small_and_the_smallest_in_KiB_is_the_number_of_values_given"
        check = tf.reshape(values, [0], name=name)
    else:
        text = budget.refusal(subject, "{}KiB")
        check = tf.debugging.Assert(size >= smallest, [tf.strings.format(text, kibibytes)])
    return after_check(check, tf.maximum(size, smallest))
