"""What makes one plan of a graph better than another."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tf_memsave._analysis.capture import Analysis, Capture
from tf_memsave._analysis.shapes import InputShapes
from tf_memsave._compiler.every_batch import BatchBudget
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome, allocate
from tf_memsave._compiler.suppositions import Suppositions
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.planner import burden
from tf_memsave._tiling.tiling import Tiling


class Candidate(NamedTuple):
    """A plan for each replica. With unknown input shapes, a budget for each batch too."""

    outcomes: list[Outcome]
    budgets: Sequence[BatchBudget] = ()

    @property
    def tiling(self) -> Tiling | None:
        return next((own.tiling for own in self.outcomes), None)

    @property
    def peak(self) -> int:
        return max((own.plan.peak for own in self.outcomes), default=0)

    @property
    def seconds(self) -> float:
        return max(own.seconds for own in self.outcomes)

    def need(self, inputs: InputShapes) -> int:
        """The peak at such inputs, or their budget if they fit."""
        return max(max(own.plan_at(inputs)[:2]) for own in self.budgets)

    @property
    def has_budget(self) -> bool:
        return any(own.budget is not None for own in self.outcomes)


@dataclasses.dataclass(frozen=True)
class Goal:
    """The fastest plan that fits the budget, or with none the knee of the peak against the time."""

    analysis: Analysis
    captured: Capture
    options: StepOptions

    @property
    def may_leave_regions_whole(self) -> bool:
        return self.options.budget is not None

    def plan(self, tiling: Tiling | None = None, plain: Candidate | None = None) -> Candidate:
        """`plain` is the candidate with no tiling."""
        notes, flows = self.analysis.notes, self.captured.dataflows
        pairs = zip(flows, plain.outcomes if plain else [None] * len(flows))
        return Candidate(
            [allocate(notes, self.captured, flow, self.options, own, tiling) for flow, own in pairs]
        )

    def is_missed(self, found: Candidate) -> bool:
        return any(own.is_over_budget for own in found.outcomes)

    def is_tight(self, found: Candidate) -> bool:
        """Whether it fits only if the allocator wastes no room on its few huge tensors."""
        budget = self.options.budget
        if budget is None or (budget.share or 0) >= 1:  # The plain step fits 100%, waste and all.
            return False
        return not self.analysis.device.is_gpu and any(map(_is_tight, found.outcomes))

    def needs_less(self, found: Candidate) -> bool:
        return self.is_missed(found) or self.is_tight(found)

    def is_slow(self, found: Candidate) -> bool:
        """Whether the budget or the chunks take so much time that another way may be faster."""
        extra = max(own.extra_cost for own in found.outcomes)
        return bool(found.has_budget or found.tiling) and extra > costs.EXTRA_TIME_TO_TRY_CHUNKS * (
            found.seconds - extra
        )

    def may_gain(self, found: Candidate) -> bool:
        if found.has_budget:
            return self.needs_less(found) or self.is_slow(found)
        return found.peak >= costs.SMALLEST_PEAK_TO_CHUNK or self.is_slow(found)

    def prefers(self, found: Candidate, best: Candidate) -> bool:
        if not found.has_budget:
            share = 1 if best.tiling else costs.CHUNKED_BURDEN_SHARE
            return burden(found.peak, found.seconds) < share * burden(best.peak, best.seconds)
        ours, theirs = (
            (own.peak * self.is_missed(own), self.is_tight(own), own.seconds)
            for own in (found, best)
        )
        return ours < theirs


@dataclasses.dataclass(frozen=True)
class EveryBatch(Goal):
    """Of the plans that hold the budget for far longer inputs, the fastest on the likely ones."""

    supposed: Suppositions

    @property
    def may_leave_regions_whole(self) -> bool:
        return False

    def plan(self, tiling: Tiling | None = None, plain: Candidate | None = None) -> Candidate:
        budget, unbounded = self.options.budget, dataclasses.replace(self.options, budget=None)
        assert budget is not None
        outcomes = Goal(self.analysis, self.captured, unbounded).plan(tiling, plain).outcomes
        setting = self.analysis, self.captured.shapes, self.supposed, budget
        budgets = [BatchBudget(outcome, *setting) for outcome in outcomes]
        return Candidate([own.outcome for own in budgets], budgets)

    def is_missed(self, found: Candidate) -> bool:
        is_small = found.peak < costs.SMALLEST_PEAK_TO_CHUNK
        reach = self.supposed.planned if is_small else self.supposed.far
        return not all(own.fits(reach) for own in found.budgets)

    def is_tight(self, found: Candidate) -> bool:
        return False

    def is_slow(self, found: Candidate) -> bool:
        plain = found.seconds - max(own.extra_cost for own in found.outcomes)
        return _likely_cost(found) > costs.EXTRA_TIME_TO_TRY_CHUNKS * plain

    def prefers(self, found: Candidate, best: Candidate) -> bool:
        for inputs, slack in self.supposed.trials():
            ours, theirs = (own.need(inputs) for own in (found, best))
            if max(ours, theirs) > slack * min(ours, theirs):
                return ours < theirs
        return _likely_cost(found) < _likely_cost(best)


def _is_tight(outcome: Outcome) -> bool:
    if outcome.budget is None or outcome.notes.is_compiled:
        return False
    sizes = (value.size for value in outcome.plan.usage.buffers if value.held_for is None)
    largest = max(sizes, default=0)
    is_huge = largest >= max(costs.HUGE_TENSOR_BYTES, costs.HUGE_TENSOR_SHARE * outcome.budget)
    return is_huge and outcome.plan.peak + largest > outcome.budget


def _likely_cost(found: Candidate) -> float:
    return max(own.likely_extra_cost() for own in found.budgets)
