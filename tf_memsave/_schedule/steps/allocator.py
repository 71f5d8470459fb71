"""Plans a step together with the loops in it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Request, allocate
from tf_memsave._schedule.steps.dataflow import Dataflow
from tf_memsave._schedule.steps.planner import StepPlan, StepPlanner, Strategy
from tf_memsave._schedule.steps.resizing import ResizableUsage


class Allocation(NamedTuple):
    """A plan, and the allowances that it counts on. Any other request gets its default."""

    plan: StepPlan
    allowances: Mapping[Request, Allowance]

    @property
    def extra_cost(self) -> float:
        """The time that the step's clones, its loops and its chunks add together."""
        requests = {node.works_for for node in self.plan.usage.nodes if node.works_for}
        return self.plan.extra_cost + sum(self.allowances.get(r, r.default).cost for r in requests)


class StepAllocator:
    """Shares a budget between the step's own tensors and its loops, for the least extra time."""

    def __init__(self, dataflow: Dataflow, strategy: Strategy) -> None:
        self._dataflow, self._strategy = dataflow, strategy
        self.planner = StepPlanner(dataflow, strategy)
        working = dict.fromkeys(node.works_for for node in dataflow.nodes)
        self._open = [r for r in working if r and r.for_a_budget not in ((), (r.default,))]

    @property
    def plain_peak(self) -> int:
        """The peak if neither the step nor its loops recomputed anything."""
        saved = (max(r.plain_bytes - r.default.bytes, 0) for r in self._dataflow.requests)
        return self.planner.unchanged.peak + sum(saved) + self._dataflow.spared_bytes

    def by_default(self) -> Allocation:
        return Allocation(self.planner.by_default(), {})

    def within(self, budget: int) -> Allocation:
        """The cheapest that fits `budget`, or failing that the lowest peak of all.

        The step is planned around loops at their smallest, and they share what it leaves. It
        leaves more if it recomputes more, so a few such plans are compared.
        """
        plan = self._planner_of_smallest_loops.within(budget)
        if plan.peak > budget or not self._open:
            return Allocation(plan, self._smallest_loops)
        options = [self._filled(plan, budget)]
        if any(a.cost > r.cheapest.cost for r, a in options[0].allowances.items()):
            lowest = min(self._planner_of_smallest_loops.by_default().peak, plan.peak)
            limits = {int(n) for n in np.linspace(lowest, plan.peak, costs.SPLITS_OF_A_BUDGET)}
            plans = map(self._planner_of_smallest_loops.within, sorted(limits - {plan.peak}))
            options += [self._filled(other, budget) for other in plans if other.peak <= budget]
        return min(options, key=lambda option: option.extra_cost)

    @property
    def smallest(self) -> Allocation:
        return Allocation(self._planner_of_smallest_loops.smallest, self._smallest_loops)

    @property
    def _smallest_loops(self) -> dict[Request, Allowance]:
        return {request: request.smallest for request in self._open}

    @functools.cached_property
    def _with_smallest_loops(self) -> Dataflow:
        return _resized(self._dataflow, self._smallest_loops)

    @functools.cached_property
    def _planner_of_smallest_loops(self) -> StepPlanner:
        if not self._open:
            return self.planner
        return StepPlanner(self._with_smallest_loops, self._strategy)

    def _filled(self, plan: StepPlan, budget: int) -> Allocation:
        """`plan`, which fits with the smallest loops, with the fastest loops that fit."""
        moments = ResizableUsage(plan.usage, self._open).moments()
        chosen = allocate(self._open, moments, budget) or self._smallest_loops
        scheduled = dataclasses.replace(self._with_smallest_loops, nodes=plan.usage.nodes)
        nodes = _resized(scheduled, chosen).nodes
        return Allocation(StepPlan.of(nodes, scheduled.results, bool(plan.windows)), chosen)


def _resized(dataflow: Dataflow, allowances: Mapping[Request, Allowance]) -> Dataflow:
    """The same step, with its loops taking what `allowances` give them."""
    resized = {
        value: dataclasses.replace(value, size=allowances[value.held_for].held_bytes)
        for node in dataflow.nodes
        for value in node.outputs
        if value.held_for is not None and value.held_for in allowances
    }
    nodes = list(dataflow.nodes)
    for at, node in enumerate(nodes):
        if node.works_for or not resized.keys().isdisjoint((*node.inputs, *node.outputs)):
            nodes[at] = node.reading(resized.get(value, value) for value in node.inputs)
            nodes[at].outputs = tuple(resized.get(value, value) for value in node.outputs)
            if node.works_for and node.works_for in allowances:
                nodes[at].scratch = allowances[node.works_for].working_bytes
    return dataclasses.replace(dataflow, nodes=nodes)
