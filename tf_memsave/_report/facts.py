"""Reads off a plan the facts that a report gives."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from tf_memsave._compiler.outcome import Outcome
from tf_memsave._report.holdings import Holding, Holdings
from tf_memsave._report.owners import source
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._schedule.steps.allocator import StepAllocator
from tf_memsave._schedule.steps.dataflow import Dataflow, Value, total_cost
from tf_memsave._schedule.steps.memory import Usage
from tf_memsave._schedule.steps.planner import StepPlan, Strategy
from tf_memsave._tf import internals

_UNLISTED_SHARE = 0.005
_TIMELINE_POINTS = 400
_TRADE_OFF_POINTS = 8


@dataclasses.dataclass(frozen=True)
class TensorGroup:
    """The tensors of one shape that one layer makes at one line of the user's code."""

    layer: str
    op: str
    shape: tuple[int | None, ...] | None
    source: str
    count: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class TradeOff:
    peak_bytes: int
    extra_compute: float


@dataclasses.dataclass(frozen=True)
class RegionEnd:
    """An op that needs a large tensor whole, or makes it so, next to ops that run in chunks."""

    layer: str
    op: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Ops that run on `count` chunks of `size` positions, along `axis` of their largest tensor."""

    layer: str
    op: str
    shape: tuple[int, ...]
    source: str
    axis: int
    count: int
    size: int
    ends: list[RegionEnd]


def chunks_of(outcome: Outcome, holdings: Holdings) -> list[Chunks]:
    found = []
    for chunks in outcome.chunks:
        op, shape, axis, size = (
            chunks.op,
            chunks.shape,
            chunks.axis,
            chunks.size * chunks.region.rows,
        )
        where = holdings.owners.name(op), holdings.label(op), shape, source(op)
        ends = dict.fromkeys(
            RegionEnd(holdings.owners.name(end), holdings.label(end), source(end), reason)
            for end, reason in dict(chunks.tiling.finder.ends(chunks.region)).items()
        )
        found.append(Chunks(*where, axis, -(-shape[axis] // size), size, list(ends)))
    return found


def extra_compute(outcome: Outcome) -> float:
    repeated = sum(chunks.repeated_cost for chunks in outcome.chunks)
    return _share_of_step(outcome, _recomputed(outcome.plan, outcome.allowances) + repeated)


def _recomputed(plan: StepPlan, allowances: Mapping[Request, Allowance]) -> float:
    """The time of the step's clones, and of the forward passes that its loops run again."""
    loops = {node.works_for for node in plan.usage.nodes if node.works_for}
    return plan.extra_cost + sum(allowances.get(r, r.default).replays * r.pass_cost for r in loops)


def _share_of_step(outcome: Outcome, cost: float) -> float:
    return float(cost / (total_cost(outcome.as_traced.dataflow.nodes) or 1))


def grouped(holdings: Iterable[Holding], peak: int) -> list[TensorGroup]:
    """The largest first, without those that are nothing beside `peak`."""
    sizes: dict[tuple, list[int]] = {}
    for holding in holdings:
        key = holding.layer, holding.label, holding.shape, source(holding.op)
        sizes.setdefault(key, []).append(holding.size)
    groups = [TensorGroup(*key, len(found), sum(found)) for key, found in sizes.items()]  # type: ignore[call-arg]
    groups.sort(key=lambda group: -group.bytes)
    left_out = 0
    while groups and (left_out := left_out + groups[-1].bytes) < _UNLISTED_SHARE * peak:
        groups.pop()
    return groups


def timeline(usage: Usage) -> list[int]:
    """The highest memory in each of a few hundred equal stretches of the step's estimated time."""
    times = np.cumsum([0, *(node.cost for node in usage.nodes)])
    stretches = (times * (_TIMELINE_POINTS - 1) / (times[-1] or 1)).astype(int)
    highest = np.zeros(_TIMELINE_POINTS, np.int64)
    for (first, last), level in zip(itertools.pairwise(stretches), usage.levels):
        highest[first : last + 1] = np.maximum(highest[first : last + 1], level)
    return highest.tolist()


def variable_bytes(dataflow: Dataflow) -> tuple[int, int]:
    """The size of the variables that the gradients depend on, and that of the others."""
    feeds_gradient: set[Value] = set()
    sizes: dict[int, int] = {}
    of_the_model: set[int] = set()
    first_gradient = next(
        (i for i, n in enumerate(dataflow.nodes) if n.gradient_call is not None), 0
    )
    for at, node in reversed(list(enumerate(dataflow.nodes))):
        feeds = node.gradient_call is not None or not feeds_gradient.isdisjoint(node.outputs)
        for value in node.inputs:
            if value.tensor is None:
                continue
            if feeds:
                feeds_gradient.add(value)
            if value.tensor.dtype == tf.resource and value.tensor.op.type == "Placeholder":
                specs = internals.variable_specs(value.tensor)
                sizes[id(value.tensor)] = sum(map(_spec_bytes, specs))
                if feeds or at < first_gradient:
                    of_the_model.add(id(value.tensor))
    weights = sum(sizes[handle] for handle in of_the_model)
    return weights, sum(sizes.values()) - weights


def _spec_bytes(spec: tf.TensorSpec) -> int:
    return (spec.shape.num_elements() or 0) * spec.dtype.size


def trade_off(outcome: Outcome) -> list[TradeOff]:
    """The cheapest plans for budgets from the lowest that works up to no recomputation."""
    allocator = StepAllocator(outcome.as_traced.dataflow, Strategy.MEMORY)
    lowest, highest = max(allocator.smallest.plan.peak, 1), max(allocator.plain_peak, 1)
    budgets = [*np.geomspace(lowest, highest, _TRADE_OFF_POINTS)[1:-1], 2 * highest]
    found = [allocator.smallest, *(allocator.within(int(budget)) for budget in budgets)]
    options = [(own.plan.peak, _share_of_step(outcome, _recomputed(*own))) for own in found]
    if outcome.chunks:
        options.append((outcome.plan.peak, extra_compute(outcome)))
    points: list[TradeOff] = []
    for peak, extra in sorted(options):
        if not points or extra < points[-1].extra_compute:
            points.append(TradeOff(peak, extra))
    return points
