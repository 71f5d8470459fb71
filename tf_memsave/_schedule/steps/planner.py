"""Chooses what a step keeps and what it computes again."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_memsave._schedule import costs
from tf_memsave._schedule.steps import (
    chain,
    cheap,
    memory,
    packing,
    stretches,
    swapping,
    sweep_order,
    updates,
    windows,
)
from tf_memsave._schedule.steps.dataflow import (
    Dataflow,
    Node,
    Schedule,
    Value,
    extra_cost,
    total_cost,
)
from tf_memsave._schedule.steps.rounds import Round, split_into_rounds


class Strategy(enum.Enum):
    MEMORY = "memory"
    SPEED = "speed"
    MARKED = "marked"


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """A schedule with its predicted memory.

    Attributes:
      windows: The order to enforce; none where the graph is to be left as it is.
    """

    usage: memory.Usage
    windows: list[list[Node]]

    @classmethod
    def of(cls, nodes: Schedule, results: frozenset[Value], is_enforced: bool) -> "StepPlan":
        usage = memory.simulate(nodes, results)
        limit = costs.ORDER_SLACK * usage.peak
        return cls(usage, windows.windows(usage, limit) if is_enforced else [])

    @property
    def peak(self) -> int:
        return self.usage.peak

    @property
    def extra_cost(self) -> float:
        return extra_cost(self.usage.nodes)

    def with_ops(self, ops: Mapping[Any, Any]) -> "StepPlan":
        """The same plan, with some of its nodes' ops replaced."""
        old = self.usage.nodes
        new = {n: dataclasses.replace(n, op=ops[n.op]) if n.op in ops else n for n in old}
        usage = dataclasses.replace(self.usage, nodes=list(new.values()))
        return StepPlan(usage, [[new[node] for node in window] for window in self.windows])


def burden(peak: float, seconds: float) -> float:
    """With no budget, the plan with the least of this is taken: 1% of time must save 1%."""
    return peak * seconds


class _Option(NamedTuple):
    peak: int
    cost: float
    round: Round


class StepPlanner:
    """The plans of one dataflow under one strategy."""

    def __init__(self, dataflow: Dataflow, strategy: Strategy) -> None:
        self._results = dataflow.results
        rounds, tail = split_into_rounds(dataflow)
        self._dataflow, self._strategy, self._as_traced = dataflow, strategy, (rounds, tail)
        self.forward_cost = sum(total_cost(round_.forward) for round_ in rounds)
        stock = [node for round_ in rounds for node in sweep_order.as_the_executor_runs(round_)]
        self.unchanged = StepPlan.of([*stock, *_floating(tail)], self._results, is_enforced=False)
        # Left alone, the executor may run two loops at once, and put off any number of updates.
        self._unchanged_at_worst: float = self.unchanged.peak
        if dataflow.orders_updates:
            late = {value for node in tail for value in (*node.inputs, *node.outputs)}
            self._unchanged_at_worst += sum(value.size for value in late)
        if sum(node.works_for is not None for node in stock) > 1:
            self._unchanged_at_worst = math.inf

    def by_default(self) -> StepPlan:
        """The knee of the peak against the time, within about one extra forward pass."""
        options = [planner.by_default for planner in self._rounds]
        limit = max((option.peak for option in options), default=0)
        # The highest round sets the peak, so the others may use as much and recompute less.
        plan = self._joined(
            [
                planner.within(limit) if option.peak * costs.NEAR_LOWEST < limit else option
                for planner, option in zip(self._rounds, options)
            ]
        )
        return plan if plan.peak < costs.WORTHWHILE_SHARE * self.unchanged.peak else self.unchanged

    def within(self, budget: int) -> StepPlan:
        """The least recomputation that fits `budget`, or failing that the lowest peak of all."""
        if self._unchanged_at_worst <= budget:
            return self.unchanged
        plan = self._joined([planner.within(budget) for planner in self._rounds])
        return plan if plan.peak <= budget else self.smallest

    @functools.cached_property
    def smallest(self) -> StepPlan:
        plan = self._joined([planner.smallest for planner in self._rounds])
        return plan if plan.peak < self._unchanged_at_worst else self.unchanged

    @functools.cached_property
    def _ordered(self) -> tuple[list["_RoundPlanner"], Schedule]:
        """A planner for each round, and the nodes that run after the last when they like."""
        rounds, tail = self._as_traced
        ordered = [*map(sweep_order.ordered, rounds[:-1])]
        if rounds and self._dataflow.orders_updates:
            last, tail = updates.with_metrics(rounds[-1], tail, self._results)
            last, tail = updates.with_updates(sweep_order.ordered(last), tail, self._results)
            ordered.append(last)
        elif rounds:
            ordered.append(sweep_order.ordered(rounds[-1]))
        planners = [_RoundPlanner(own, self._strategy, self._dataflow) for own in ordered]
        return planners, _floating(tail)

    @property
    def _rounds(self) -> list["_RoundPlanner"]:
        return self._ordered[0]

    def _joined(self, options: Sequence[_Option]) -> StepPlan:
        nodes = [node for option in options for node in option.round.nodes]
        return StepPlan.of([*nodes, *self._ordered[1]], self._results, is_enforced=True)


class _RoundPlanner:
    def __init__(self, round_: Round, strategy: Strategy, dataflow: Dataflow) -> None:
        self._round = round_
        self._strategy = strategy
        self._marked, self._swappable = dataflow.marked, dataflow.swappable
        self._plain = _option(self._round)
        self._forward_cost, self._cost = total_cost(round_.forward), total_cost(round_.nodes)
        self._is_fixed = not self._round.saved & self._round.droppable
        self._with_bits: _RoundPlanner | None = None
        if strategy is Strategy.MEMORY and (masks := dataflow.masks & round_.droppable):
            rest = dataclasses.replace(dataflow, masks=frozenset())
            self._with_bits = _RoundPlanner(packing.packed(round_, masks), strategy, rest)

    @functools.cached_property
    def by_default(self) -> _Option:
        if self._with_bits:
            options = [self._with_bits.by_default]
        elif self._is_fixed:
            options = []
        elif self._strategy is Strategy.MARKED:
            options = [_option(self._once_between(self._marked_cuts))]
        elif self._strategy is Strategy.SPEED:
            options = [self._thinned(len(self._cheap))]
        else:
            options = [o for s in self._searches for o in s.best(self._forward_cost, self._burden)]
        most_cost = costs.MOST_SWAPPING_PASSES * self._forward_cost
        options += [self._plain, *(o for o in self._swapping if o.cost <= most_cost)]
        if self._strategy is Strategy.MEMORY and not self._swappable:
            return min(options, key=lambda option: self._burden(option.peak, option.cost))
        # The user has said what to spend the time on.
        near = min(option.peak for option in options) * costs.NEAR_LOWEST
        return _cheapest([option for option in options if option.peak <= near])

    def _burden(self, peak: float, extra: float) -> float:
        return burden(peak, self._cost + extra)

    @functools.cached_property
    def smallest(self) -> _Option:
        options = [self.by_default, *self._swapping]
        for search in self._searches:
            options += search.best(costs.MOST_PASSES * self._forward_cost, lambda peak, _: peak)
        return min(options, key=lambda option: option.peak)

    def within(self, limit: int) -> _Option:
        if self._plain.peak <= limit:
            return self._plain
        if self._with_bits and self._with_bits.by_default.peak <= limit:
            return self._with_bits.within(limit)
        most = costs.MOST_PASSES * self._forward_cost
        options = [search.within(limit, most) for search in self._searches]
        options += [option for option in self._swapping if option.peak <= limit]
        if self._strategy is not Strategy.MARKED:
            options.append(_first_within(limit, self._thinned, range(1, len(self._cheap) + 1)))
        fitting = [option for option in options if option is not None]
        return _cheapest(fitting) if fitting else self.smallest

    @functools.cached_property
    def _swapping(self) -> list[_Option]:
        """The host has room for any number of checkpoints, so one level of them will do."""
        if not (self._swappable and self._round.backward):
            return []
        rounds = [self._round]
        if self._strategy is Strategy.MARKED:
            rounds.append(self._once_between(self._marked_cuts))
        elif not self._is_fixed:
            rounds.append(self._thinned(len(self._cheap)).round)
            ratios = costs.STORED_FOR_A_SWAPPED_CHECKPOINT * (self._strategy is Strategy.MEMORY)
            cuts = dict.fromkeys(tuple(chain.cuts_by_ratio(self._round, n)) for n in ratios)
            rounds += [self._once_between(list(own)) for own in cuts]
        return [_option(swapping.swapped(own, self._swappable)) for own in rounds]

    def _once_between(self, cuts: list[int]) -> Round:
        held = self._marked if self._strategy is Strategy.MARKED else frozenset()
        return stretches.carried_out(self._round, stretches.one_level(cuts), held)

    @functools.cached_property
    def _cheap(self) -> list[Value]:
        return cheap.cheap_tensors(self._round)

    def _thinned(self, count: int) -> _Option:
        """Drops only the `count` tensors that are cheapest to compute again."""
        return _option(cheap.without(self._round, self._cheap[:count]))

    @property
    def _marked_cuts(self) -> list[int]:
        position = self._round.position
        ends = {position[value] + 1 for value in self._marked if value in position}
        return sorted({0, *ends, len(self._round.forward)})

    @functools.cached_property
    def _searches(self) -> list["_StretchSearch"]:
        if self._is_fixed or self._strategy is Strategy.SPEED:
            return []
        if self._strategy is Strategy.MARKED:
            cuts = chain.thinned_out(self._marked_cuts, len(self._round.forward))
            return [_StretchSearch(self._plain, cuts, self._marked)]
        starts = [self._plain]
        if self._cheap:
            thinned = self._thinned(len(self._cheap))
            if thinned.peak < costs.WORTHWHILE_SHARE * self._plain.peak:
                starts.append(thinned)
        return [_StretchSearch(s, chain.narrow_cuts(s.round), frozenset()) for s in starts]


class _StretchSearch:
    """Proposes plans from a `stretches.CostTable`, and judges them by simulation."""

    def __init__(self, start: _Option, cuts: list[int], held: frozenset[Value]) -> None:
        self._start = start
        self._held = held
        self._chain = chain.summarise(start.round, cuts)
        self._tried: dict[tuple[stretches.Stretch, ...], _Option] = {}

    def best(self, most_cost: float, score: Callable[[float, float], float]) -> list[_Option]:
        """Of the plans that cost at most `most_cost`, the lowest `score` of peak and cost."""

        def best_in(table: stretches.CostTable) -> int | None:
            def own(slots: int) -> float:
                peak = self._start.round.carried + slots * table.slot_bytes
                return score(peak, self._start.cost + table.costs[slots])

            return min(self._affordable(table, most_cost), key=own, default=None)

        coarse = self._coarse
        if (rough := best_in(coarse)) is None:
            return []
        table = stretches.CostTable(self._chain, (rough + 1) * coarse.slot_bytes, costs.FINE_SLOTS)
        fine = best_in(table)
        return [self._try(coarse, rough) if fine is None else self._try(table, fine)]

    def within(self, limit: int, most_cost: float) -> _Option | None:
        room = costs.FINE_TABLE_REACH * (limit - self._start.round.carried)
        table = stretches.CostTable(self._chain, room, costs.FINE_SLOTS)
        amounts = self._affordable(table, most_cost)[::-1]
        return _first_within(limit, functools.partial(self._try, table), amounts)

    @functools.cached_property
    def _coarse(self) -> stretches.CostTable:
        everything = costs.COARSE_TABLE_REACH * self._chain.need[0, -1]
        few_blocks = self._chain.coarser(costs.COARSE_BLOCKS)
        return stretches.CostTable(few_blocks, everything, costs.COARSE_SLOTS, cautious=True)

    def _affordable(self, table: stretches.CostTable, most_cost: float) -> list[int]:
        """The rising numbers of slots at which a cheaper plan fits, within `most_cost`."""
        extra = table.costs + self._start.cost
        falls = extra < np.concatenate([[np.inf], extra[:-1]])
        return np.flatnonzero(falls & (extra <= most_cost)).tolist()

    def _try(self, table: stretches.CostTable, slots: int) -> _Option:
        parts = table.stretches(slots)
        if parts not in self._tried:
            self._tried[parts] = _option(
                stretches.carried_out(self._start.round, parts, self._held)
            )
        return self._tried[parts]


def _floating(nodes: Schedule) -> list[Node]:
    return [dataclasses.replace(node, floating=True) for node in nodes]


def _option(round_: Round) -> _Option:
    peak = round_.carried + memory.simulate(round_.nodes, round_.results).peak
    return _Option(peak, extra_cost(round_.nodes) + swapping.waiting_cost(round_), round_)


def _cheapest(options: Sequence[_Option]) -> _Option:
    return min(options, key=lambda option: (option.cost, option.peak))


def _first_within(
    limit: int, option_for: Callable[[int], _Option], settings: Sequence[int]
) -> _Option | None:
    """Bisects `settings`, along which the peak falls, for the first that fits."""
    found, low, high = None, 0, len(settings)
    while high - low > (len(settings) * costs.SEARCH_PRECISION if found else 0):
        middle = (low + high) // 2
        option = option_for(settings[middle])
        if option.peak <= limit:
            found, high = option, middle
        else:
            low = middle + 1
    return found
