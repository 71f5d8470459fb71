"""Holds a budget in a step whose input shapes are unknown when it is traced.

What the step recomputes is fixed in its graph, so that is planned for large inputs. The sizes of
its chunks and the budgets of its loops are tensors, which `batch_settings` sets for each batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_memsave._analysis.capture import Capture
from tf_memsave._compiler.outcome import Outcome, uncounted
from tf_memsave._compiler.probes import Probes
from tf_memsave._loops import unknown_shapes
from tf_memsave._rewrite.chunks.stand_in import ChunkStandIn
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.budget import Budget
from tf_memsave._schedule.steps.allocator import Allocation
from tf_memsave._schedule.steps.batches import BatchAllocator, BatchPlan, GrowingRequest
from tf_memsave._schedule.steps.dataflow import Node, Value
from tf_memsave._schedule.steps.growth import GrowingUsage
from tf_memsave._tiling.sizing import ChunkSizes


class BatchBudget:
    """A budget for one replica of one graph, at any scales of its inputs.

    Attributes:
      outcome: The given one, with the plan that suits this budget.
    """

    def __init__(self, outcome: Outcome, probes: Probes, budget: Budget) -> None:
        self.probes, self.budget = probes, budget
        self._traced, self._spared = outcome.notes.traced_tensors, outcome.dataflow.spared_bytes
        sizes = [*map(_sizes_by_key, probes.captures)]
        self._rows = {key: row for row, key in enumerate(sizes[0], 1)}
        self._growth = probes.growth([[0, *(own[key] for key in self._rows)] for own in sizes])
        self._requests = _growing_requests(outcome, probes)
        self._plain = self._allocator_of(outcome.as_traced, Allocation(outcome.unchanged, {}))
        self.planned = [1.0] * len(probes.scales)
        size = self.in_bytes(self.planned)
        lowest = (
            Allocation(outcome.plan, {}) if outcome.budget is None else outcome.allocator.lowest()
        )
        # A share grows with the batch, so it may be met with less than the lowest peak.
        options: list[Callable[[], Allocation]] = [
            *[lambda: outcome.allocator.within(size)] * (budget.share is not None),
            lambda: lowest,
            lambda: outcome.allocator.within(size),
        ]
        for option in options:
            plan, allowances = allocation = option()
            self._allocator = self._allocator_of(outcome, allocation)
            if self.fits(self.planned) and (budget.share is None or self.fits(probes.usual)):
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
        allowances = self.plan_at(self.planned).allowances
        return [r for r, own in allowances.items() if r in self._requests and own.setting]

    def in_bytes(self, scales: Sequence[float]) -> int:
        if self.budget.share is None:
            return self.budget.in_bytes(0)
        # A share does not shrink for a short batch: the weights' gradients do not.
        plain = self._plain.plain_peak([*map(max, scales, self.probes.usual)])
        return max(self.budget.in_bytes(plain + self._spared), costs.NEGLIGIBLE_BYTES)

    def plan_at(self, scales: Sequence[float]) -> BatchPlan:
        return self._allocator.within(self.in_bytes(scales), scales)

    def fits(self, scales: Sequence[float]) -> bool:
        return self.plan_at(scales).peak <= self.in_bytes(scales)

    def _allocator_of(self, outcome: Outcome, allocation: Allocation) -> BatchAllocator:
        usage = GrowingUsage(allocation.plan.usage, outcome.dataflow.held, self._row_of)
        return BatchAllocator(usage, self._growth, self._requests, allocation.allowances)

    def _row_of(self, part: Value | Node) -> int:
        """Row 0 does not grow."""
        if isinstance(part, Node):
            return self._rows.get(part.op, 0)
        return self._rows.get(id(self._traced.get(id(part.tensor), part.tensor)), 0)


def _sizes_by_key(captured: Capture) -> dict[Any, int]:
    """The scratch of each op, and the size of each tensor under its `id`."""
    sizes: dict[Any, int] = {}
    for node in (node for dataflow in captured.dataflows for node in dataflow.nodes):
        sizes[node.op] = node.scratch
        for tensor, value in zip(node.op.outputs, node.outputs):
            sizes[id(tensor)] = value.size or captured.shapes.size(tensor)
    return sizes


def _growing_requests(outcome: Outcome, probes: Probes) -> Mapping[Request, GrowingRequest]:
    found = {}

    def add(request: Request, sizes: Sequence[Any], request_for: Callable[[Any], Request]) -> None:
        if None not in sizes and len(set(sizes)) > 1:
            found[request] = GrowingRequest(sizes[0], probes.growth(sizes), request_for)

    for forward in probes.captures[0].shapes.loops:
        sizes = [captured.shapes.loops.get(forward) for captured in probes.captures]
        request_for = functools.partial(unknown_shapes.request_at, forward, sets_budget=True)
        add(forward.request, sizes, request_for)
    runs = {
        own.request: own.run for own in outcome.notes.stand_ins if isinstance(own, ChunkStandIn)
    }
    for request in filter(runs.__contains__, outcome.dataflow.requests):
        add(request, [*map(runs[request].sizes_at, probes.captures)], _chunk_request)
    return found


def _chunk_request(sizes: ChunkSizes) -> Request:
    return Request("chunks", sizes.for_any_length().choices())
