"""Holds a budget in a step whose input shapes are unknown when it is traced.

What the step recomputes is fixed in its graph, so that is planned for large inputs. The sizes of
its chunks and the budgets of its loops are tensors, which are chosen for each batch as it comes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tf_memsave._analysis.capture import Analysis
from tf_memsave._analysis.hidden_bytes import hidden_bytes
from tf_memsave._analysis.shapes import InputShapes, Shapes
from tf_memsave._compiler.outcome import Outcome, uncounted
from tf_memsave._compiler.suppositions import Suppositions
from tf_memsave._loops import unknown_shapes
from tf_memsave._loops.stand_ins import ForwardStandIn
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance, Moment, Request, allocate, peak_of
from tf_memsave._schedule.budget import Budget
from tf_memsave._schedule.steps.allocator import Allocation
from tf_memsave._schedule.steps.dataflow import Node, Value
from tf_memsave._schedule.steps.planner import StepPlan
from tf_memsave._schedule.steps.resizing import ResizableUsage
from tf_memsave._tf import operations
from tf_memsave._tiling.tiling import Tile


class BatchPlan(NamedTuple):
    peak: int
    budget: int
    allowances: dict[Request, Allowance]

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


class BatchBudget:
    """A budget for one replica of one graph, at any shapes of its inputs.

    Attributes:
      outcome: The given one, with the plan that suits this budget.
    """

    def __init__(
        self,
        outcome: Outcome,
        analysis: Analysis,
        planned: Shapes,
        supposed: Suppositions,
        budget: Budget,
    ) -> None:
        self.supposed, self.budget, self.inputs = supposed, budget, planned.inputs
        self._analysis, self._planned, self._traced = analysis, planned, outcome.as_traced
        self._growing: dict[Request, Callable[[Shapes], Request]] = {
            loop.request: functools.partial(_loop_request, loop, sizes)
            for loop, sizes in planned.loops.items()
        }
        for tile in outcome.tiling.tiles.values() if outcome.tiling else ():
            self._growing[tile.request] = functools.partial(_chunk_request, tile)
        self._at = functools.lru_cache(costs.SIZED_BATCHES_KEPT)(self._sized)
        size = self.in_bytes(supposed.at(supposed.planned))
        for plan, allowances in self._allocations(outcome, size):  # noqa: B007
            self._schedule = self._schedule_of(plan)
            if self.fits(supposed.planned) and (budget.share is None or self.fits(1)):
                break
        self.outcome = dataclasses.replace(
            outcome,
            plan=plan,
            allowances=allowances,
            budget=size,
            remarks=[*outcome.remarks, *uncounted(outcome.dataflow)],
            is_refusable=False,
        )

    @property
    def open_requests(self) -> list[Request]:
        """Those that get a setting for each batch."""
        allowances = self.plan_at(self.supposed.at(self.supposed.planned)).allowances
        return [request for request, own in allowances.items() if own.setting]

    def in_bytes(self, inputs: InputShapes) -> int:
        if self.budget.share is None:
            return self.budget.in_bytes(0)
        # A share does not shrink for a short batch: the weights' gradients do not.
        usual = self.supposed.usual
        plain = self._plain_peak(
            {key: tuple(map(max, own, usual[key])) for key, own in inputs.items()}
        )
        return max(self.budget.in_bytes(plain), costs.NEGLIGIBLE_BYTES)

    def plan_at(self, inputs: InputShapes) -> BatchPlan:
        """The cheapest allowances that fit, or failing that the smallest."""
        size, (grown, moments) = self.in_bytes(inputs), self._moments(self._schedule, inputs)
        chosen = allocate(list(grown.values()), moments, size)
        chosen = chosen or {request: request.smallest for request in grown.values()}
        return BatchPlan(
            peak_of(moments, chosen), size, {r: chosen[own] for r, own in grown.items()}
        )

    def fits(self, factor: float) -> bool:
        return self.plan_at(self.supposed.at(factor)).fits

    def likely_extra_cost(self) -> float:
        likely, planned = map(self.supposed.at, (self.supposed.likely, self.supposed.planned))
        share = sum(map(math.prod, likely.values())) / sum(map(math.prod, planned.values()))
        loops = sum(own.cost for own in self.plan_at(likely).allowances.values())
        return self.outcome.plan.extra_cost + loops / share

    def _allocations(self, outcome: Outcome, size: int) -> Iterator[Allocation]:
        """The fastest first."""
        allocator, supposed = outcome.allocator, self.supposed
        by_default = Allocation(outcome.plan, {})
        # A share grows with the batch. Bytes must leave room for it to grow.
        aim = size
        if self.budget.share is None and supposed.far != supposed.planned:
            planned, far = (
                self._plain_peak(supposed.at(n)) for n in (supposed.planned, supposed.far)
            )
            aim = size * planned // max(far, 1)
        if (supposed.are_seen and aim > by_default.plan.peak) or self.budget.share is not None:
            yield allocator.within(aim)
        yield by_default
        yield allocator.within(size)

    def _plain_peak(self, inputs: InputShapes) -> int:
        """The peak if nothing were recomputed."""
        grown, moments = self._moments(self._plain_schedule, inputs)
        requests = (grown.get(request, request) for request in self._traced.dataflow.requests)
        saved = sum(max(own.plain_bytes - own.default.bytes, 0) for own in requests)
        peak = peak_of(moments, {own: own.default for own in grown.values()})
        return peak + saved + self._traced.dataflow.spared_bytes

    @functools.cached_property
    def _plain_schedule(self) -> "_Schedule":
        return self._schedule_of(self._traced.unchanged)

    def _schedule_of(self, plan: StepPlan) -> "_Schedule":
        rows = _Rows(self._analysis, self._planned)
        loops = [
            own
            for own in dict.fromkeys(n.works_for for n in plan.usage.nodes)
            if own in self._growing
        ]
        return _Schedule(ResizableUsage(plan.usage, loops, rows.row_of), rows, loops)

    def _sized(
        self, *inputs: tuple[int, tuple[int, ...]]
    ) -> tuple[Shapes, Callable[[Request], Request]]:
        shapes = self._analysis.shapes_at({**self.supposed.usual, **dict(inputs)})
        return shapes, functools.cache(lambda request: self._growing[request](shapes))

    def _moments(
        self, schedule: "_Schedule", inputs: InputShapes
    ) -> tuple[dict[Request, Request], list[Moment]]:
        shapes, request_at = self._at(*inputs.items())
        grown = {request: request_at(request) for request in schedule.loops}
        return grown, [
            Moment(others, frozenset(map(grown.__getitem__, holding)), working and grown[working])
            for others, holding, working in schedule.usage.moments(schedule.rows.factors(shapes))
        ]


class _Rows:
    """The distinct ways in which the sizes of a schedule follow the inputs. Row 0 does not."""

    def __init__(self, analysis: Analysis, planned: Shapes) -> None:
        self._analysis, self._planned = analysis, planned
        self._rows: dict[Hashable, int] = {}
        self._sizes: list[tuple[Callable[[Shapes], int], int]] = []

    def row_of(self, part: Value | Node) -> int:
        known = self._analysis.known
        hidden = functools.partial(
            hidden_bytes, notes=self._analysis.notes, device=self._analysis.device
        )
        if isinstance(part, Node):
            if part.works_for:
                return 0
            op = part.op
            dims = (known.supposed_dims(x) or id(x) for x in (*op.inputs, *op.outputs))
            key = op if op.type in operations.COMPOUND else (op.type, part.scratch, *dims)
            return self._row(key, lambda shapes: hidden(op, shapes).scratch)
        if (tensor := part.tensor) is None or part.held_for:
            return 0
        if operations.is_dense(tensor):
            return self._row(
                known.supposed_dims(tensor) or id(tensor), lambda own: own.size(tensor)
            )
        return self._row(
            id(tensor), lambda own: hidden(tensor.op, own).outputs.get(tensor.value_index, 0)
        )

    def factors(self, shapes: Shapes) -> np.ndarray:
        return np.array(
            [1, *(size(shapes) / planned if planned else 1 for size, planned in self._sizes)]
        )

    def _row(self, key: Hashable, size: Callable[[Shapes], int]) -> int:
        if key not in self._rows:
            self._sizes.append((size, size(self._planned)))
            self._rows[key] = len(self._sizes)
        return self._rows[key]


class _Schedule(NamedTuple):
    usage: ResizableUsage
    rows: _Rows
    loops: list[Request]


def _loop_request(
    loop: ForwardStandIn, planned: unknown_shapes.LoopSizes, shapes: Shapes
) -> Request:
    return unknown_shapes.request_at(loop, shapes.loops.get(loop, planned), sets_budget=True)


def _chunk_request(tile: Tile, shapes: Shapes) -> Request:
    return Request(tile.request.name, tile.sizes_at(shapes).for_any_length().choices())
