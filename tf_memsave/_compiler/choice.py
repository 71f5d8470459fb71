"""Tries a few sizes from which a tensor counts as large, and keeps the chunking that pays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._analysis.capture import Capture, live_ops
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.rules import RULES
from tf_memsave._compiler.outcome import Chunking, Outcome
from tf_memsave._rewrite.chunks.edits import Rewiring
from tf_memsave._rewrite.chunks.stand_in import RegionRun
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value, total_cost
from tf_memsave._tf import internals, traits
from tf_memsave._tf.sharing import shared_arithmetic
from tf_memsave._tf.traits import Trait
from tf_memsave._tiling import pieces
from tf_memsave._tiling.carriers.carrier import Carrier
from tf_memsave._tiling.carriers.convolution import causal_convolutions
from tf_memsave._tiling.carriers.recurrence import recurrences
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.regions import Along, ChunkedRegion, RegionFinder
from tf_memsave._tiling.sizing import ChunkSizes, RegionMeter
from tf_memsave._tiling.sweeps import ChunkSweep, SweepSorter

Planned: TypeAlias = tuple[Capture, list[Outcome]]


class Choice(NamedTuple):
    """The outcomes of a graph, and the edits that gave it chunks, if any."""

    outcomes: list[Outcome]
    rewiring: Rewiring | None = None

    def apply(self) -> None:
        if self.rewiring is not None:
            self.rewiring.apply()

    def undo(self) -> None:
        if self.rewiring is not None:
            self.rewiring.undo()


def chunked(
    notes: GraphNotes,
    results: Sequence[tf.Tensor],
    plain: Planned,
    plan: Callable[[list[Outcome]], Planned],
    has_budget: bool,
) -> Choice:
    """Leaves the graph of `plain` as it is, or gives it chunks. `plan` plans the graph anew."""
    captured, outcomes = plain
    best = Choice(outcomes)
    if not (_may_pay(outcomes) and (seeds := _seeds(captured))):
        return best
    chunker = _Chunker(notes, results, captured, has_budget)
    largest = math.prod(captured.shapes.of(seeds[0]))
    tried = set()
    one_row = captured.shapes.size(seeds[0]) // (captured.shapes.of(seeds[0])[0] or 1)
    has_large_rows = one_row >= costs.CHUNKS_IN_A_LARGE_ROW * _target.device().chunk_tensor_bytes
    for share, along in _attempts():
        is_over = any(outcome.is_over_budget for outcome in best.outcomes)
        if along is Along.BATCH and not is_over:
            continue
        if along is Along.SIDES and not (chunker.has_windows and (is_over or has_large_rows)):
            continue
        finder = RegionFinder(
            chunker.graph,
            captured.shapes,
            share * largest,
            has_budget=has_budget,
            along=along,
            has_seen_batch=notes.batch is not None,
        )
        attempt = sum(map(finder.is_large, seeds)), along
        if attempt in tried:
            continue
        tried.add(attempt)
        if (rewiring := chunker.rewiring(finder, seeds, _peak(best.outcomes))) is None:
            continue
        rewiring.apply()
        try:
            found = chunker.with_chunks(plan(outcomes)[1], rewiring)
        finally:
            rewiring.undo()
        if _is_better(found, best.outcomes):
            best = Choice(found, rewiring)
            if not _may_pay(found):
                break
    best.apply()
    return best


def _attempts() -> Iterator[tuple[float, Along]]:
    yield from ((share, Along.ANY) for share in costs.LARGE_SHARES)
    yield costs.BATCH_SHARE, Along.BATCH
    yield from ((share, Along.SIDES) for share in costs.STRIP_SHARES)


def _peak(outcomes: Sequence[Outcome]) -> int:
    return max((outcome.plan.peak for outcome in outcomes), default=0)


def _may_pay(outcomes: Sequence[Outcome]) -> bool:
    if internals.is_any_tape_active():  # A tape around the step will differentiate it.
        return False
    if any(outcome.budget is not None for outcome in outcomes):
        return any(outcome.is_over_budget or _is_slow(outcome) for outcome in outcomes)
    return _peak(outcomes) >= costs.SMALLEST_PEAK_TO_CHUNK


def _is_slow(outcome: Outcome) -> bool:
    plain = total_cost(outcome.as_traced.dataflow.nodes)
    return outcome.extra_cost > costs.EXTRA_TIME_TO_TRY_CHUNKS * plain


def _shortfall(outcomes: Sequence[Outcome]) -> tuple[int, float]:
    """The peak where it misses the budget, and then the extra time. Low is good."""
    missed = [outcome for outcome in outcomes if outcome.is_over_budget]
    return _peak(missed), max(outcome.extra_cost for outcome in outcomes)


def _is_better(found: Sequence[Outcome], before: Sequence[Outcome]) -> bool:
    if any(outcome.budget is not None for outcome in found):
        return _shortfall(found) < _shortfall(before)
    return _peak(found) <= costs.CHUNKED_PEAK_SHARE * _peak(before)


def _seeds(captured: Capture) -> list[tf.Tensor]:
    """The forward pass's tensors that are not made of weights alone, the largest first."""
    seeds = []
    for dataflow in captured.dataflows:
        of_weights: set[Value] = set()
        of_gradients: set[Value] = set()
        for node in dataflow.nodes:
            data = [v for v in node.inputs if v.tensor is not None and v.tensor.op.type != "Const"]
            if node.gradient_call is not None or not of_gradients.isdisjoint(data):
                of_gradients.update(node.outputs)
            elif node.op.type == "ReadVariableOp" or (data and of_weights.issuperset(data)):
                of_weights.update(node.outputs)
            elif node.kind is not Kind.FORWARDING:
                is_large = (v for v in node.outputs if v.size >= costs.SMALLEST_TENSOR_TO_CHUNK)
                seeds += [value.tensor for value in is_large if value.tensor.dtype.is_numeric]
    # An axis that a reshape has merged is easier to follow from where it stands alone.
    return sorted(seeds, key=lambda t: (-math.prod(captured.shapes.of(t)), -(t.shape.rank or 0)))


def _for_chain(node: Node, described: Mapping[tf.Operation, Node]) -> Node:
    """The node of the last op of a convolution's chain, with the convolution's cost."""
    product = node.op
    while not traits.has(product, traits.PRODUCT):
        product = product.inputs[0].op
    return dataclasses.replace(node, kind=Kind.PRODUCT, cost=described.get(product, node).cost)


class _Chunker:
    def __init__(
        self, notes: GraphNotes, results: Sequence[tf.Tensor], captured: Capture, has_budget: bool
    ) -> None:
        self._notes, self._shapes = notes, captured.shapes
        # A GPU, like XLA, runs one op at a time whatever the graph allows.
        is_serial = _target.device().is_gpu or internals.is_compiled_by_xla(notes.graph)
        self._may_overlap = not (has_budget or is_serial)
        # Neither of them copies a product's operands as a CPU kernel does.
        self._has_budget, self._may_divide = has_budget, not is_serial
        is_static = not captured.shapes.inputs and not internals.is_compiled_by_xla(notes.graph)
        self._may_add_levels = has_budget and is_static
        described = {node.op: node for flow in captured.dataflows for node in flow.nodes}
        ops = live_ops(notes, results)
        nodes = [
            described.get(op) or Node(op, (), tuple(Value(0, t) for t in op.outputs)) for op in ops
        ]
        self._carriers: dict[tf.Operation, Carrier] = {}
        self._kernels: dict[tf.Operation, Sizes] = {}
        live = [own for own in notes.stand_ins if own.op in described]
        for carrier in [*recurrences(live), *causal_convolutions(ops, self._shapes)]:
            if (sizes := carrier.sizes(self._shapes)) is not None:
                self._carriers |= dict.fromkeys(carrier.ops, carrier)
                self._kernels |= dict.fromkeys(carrier.ops, sizes)
        reads = {op: own.reads[op] for op, own in self._carriers.items() if op in own.reads}
        known = Inference(ops, self._rule_for, {own.op for own in notes.stand_ins}, reads)
        nodes = [_for_chain(node, described) if node.op in reads else node for node in nodes]
        self.graph = StepGraph(nodes, known, results)
        self.has_windows = any(axes.windows for axes in known.axes.values())
        setting = notes.host is not None, internals.is_compiled_by_xla(notes.graph)
        self._meter = RegionMeter(
            self.graph, self._shapes, self.graph.nodes, self._kernels, *setting
        )

    def _rule_for(self, op: tf.Operation) -> Any:
        if op in self._carriers:
            return self._carriers[op].rule
        if self._may_divide and traits.has(op, Trait.MATRIX_PRODUCT):
            return pieces.rule if pieces.are_due(op, self._has_budget) else RULES[op.type]
        return None if traits.has(op, Trait.RESIDENT) else RULES.get(op.type)

    def rewiring(self, finder: RegionFinder, seeds: list[tf.Tensor], peak: int) -> Rewiring | None:
        """None if it is plain without planning that it cannot bring `peak` down."""
        regions = finder.regions(seeds)
        by_region: dict[ChunkedRegion, list[ChunkSweep]] = {}
        sweeps = SweepSorter(self.graph, regions, finder.is_large).sweeps()
        for sweep in sweeps:
            by_region.setdefault(sweep.region, []).append(sweep)
        if not sweeps or self._kept_bytes(sweeps) > peak:
            return None
        runs, repeated, affordable = {}, 0.0, self._meter.affordable_chunks(sweeps)
        for region, own in by_region.items():
            sizes = self._meter.sizes(own)._replace(idle_chunks=affordable)
            sizes = sizes.overlapped() if self._may_overlap else sizes
            name = region.seed.op.name.rpartition("/")[0] or region.seed.op.name
            deeper = sizes.with_more_levels() if self._may_add_levels else ()
            request = Request(f'the chunks of "{name}"', sizes.choices() + deeper)
            sizes_at = functools.partial(self._sizes_at, own, affordable)
            runs[region] = RegionRun(
                self.graph, self._shapes, self._carriers, request, sizes, sizes_at, self._notes.host
            )
            repeated += sizes.repeated_cost
            if not self._has_budget and sizes.margin > costs.WIDEST_MARGIN * sizes.positions:
                return None
        if repeated > costs.MOST_CHUNKED_SHARE_REPEATED * sum(
            n.cost for n in self.graph.nodes.values()
        ):
            return None
        with shared_arithmetic():
            return Rewiring(self._notes, self.graph, sweeps, runs)

    def _sizes_at(
        self, sweeps: Sequence[ChunkSweep], affordable: float, captured: Capture
    ) -> ChunkSizes | None:
        ops = {op for sweep in sweeps for op in sweep.ops}
        nodes = {
            n.op: dataclasses.replace(self.graph.nodes[n.op], outputs=n.outputs, scratch=n.scratch)
            for dataflow in captured.dataflows
            for n in dataflow.nodes
            if n.op in ops
        }
        carriers = {self._carriers[op] for op in ops if op in self._carriers}
        found = {carrier: carrier.sizes(captured.shapes) for carrier in carriers}
        kernels = {op: sizes for own, sizes in found.items() for op in own.ops if sizes}
        nodes = {**self.graph.nodes, **nodes}
        meter = dataclasses.replace(
            self._meter, shapes=captured.shapes, nodes=nodes, kernels=kernels
        )
        return meter.sizes(sweeps)._replace(idle_chunks=affordable) if all(found.values()) else None

    def _kept_bytes(self, sweeps: Sequence[ChunkSweep]) -> int:
        """What forward sweeps leave for backward ones. No plan can drop it."""
        nodes = self.graph.nodes
        kept: dict[int, int] = {}
        forward = {id(t) for s in sweeps for t in s.results if nodes[t.op].gradient_call is None}
        for sweep in sweeps:
            if any(nodes[op].gradient_call is not None for op in sweep.ops):
                read = (
                    tensor
                    for op in sweep.ops
                    for index, tensor in enumerate(self.graph.inputs[op])
                    if (op, index) not in sweep.inner and id(tensor) in forward
                )
                kept |= {id(tensor): self._shapes.size(tensor) for tensor in read}
        return sum(kept.values()) // max(len(self._notes.replica_devices()), 1)

    def with_chunks(self, found: list[Outcome], rewiring: Rewiring) -> list[Outcome]:
        """`found`, each with what it chunks."""
        stand_ins = {own.request: own for own in rewiring.stand_ins}
        described = []
        for outcome in found:
            chunks = []
            for request in filter(stand_ins.__contains__, outcome.dataflow.requests):
                own, allowance = stand_ins[request], outcome.allowances.get(request)
                region, sizes = own.sweep.region, own.run.sizes
                shape, size = (
                    self._shapes.of(region.seed),
                    (allowance or request.default).setting or 1,
                )
                count = -(-sizes.positions // size)
                chunks.append(
                    Chunking(
                        request,
                        region.seed.op,
                        shape,
                        region.axis,
                        size * region.rows,
                        sizes.repeated_cost + count * sizes.margin_cost,
                        region.ends,
                    )
                )
            described.append(dataclasses.replace(outcome, chunks=chunks))
        return described
