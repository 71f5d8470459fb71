"""Proposes sets of regions for a captured graph."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from tf_memsave._analysis.capture import Analysis, Capture
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value, total_cost
from tf_memsave._tf import internals
from tf_memsave._tiling import pieces
from tf_memsave._tiling.carriers.carrier import Carrier
from tf_memsave._tiling.carriers.convolution import causal_convolutions
from tf_memsave._tiling.carriers.recurrence import recurrences
from tf_memsave._tiling.crosses import Crossing
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.meter import RegionMeter, kernels_of
from tf_memsave._tiling.regions import Along, ChunkedRegion, RegionFinder
from tf_memsave._tiling.sweeps import ChunkSweep, Keeping, SweepSorter
from tf_memsave._tiling.tiling import Tile, Tiling


class Tiler:
    """`seeds` are the tensors that regions may start from, the largest first."""

    def __init__(self, analysis: Analysis, captured: Capture, has_budget: bool) -> None:
        self._analysis, self._captured, self._has_budget = analysis, captured, has_budget
        self._notes, self._shapes = analysis.notes, captured.shapes
        self._is_compiled = internals.is_compiled_by_xla(self._notes.graph)
        # A GPU, like XLA, runs one op at a time whatever the graph allows.
        self._is_serial = analysis.device.is_gpu or self._is_compiled
        self.seeds = _seeds(captured)

    @property
    def has_large_rows(self) -> bool:
        one_row = self._shapes.size(self.seeds[0]) // (self._shapes.of(self.seeds[0])[0] or 1)
        return one_row >= costs.CHUNKS_IN_A_LARGE_ROW * self._analysis.device.chunk_tensor_bytes

    def ways_to_keep(
        self, finder: RegionFinder, regions: Collection[ChunkedRegion]
    ) -> list[Keeping]:
        """Others than the usual one pay where a sum or a turn of direction follows each layer."""
        graph, found = finder.graph, [Keeping.REPEATED_PRODUCTS]
        ways = (
            {own.direction(op, graph) for op in filter(graph.carries_forward, own.splits)}
            for own in regions
        )
        if self._notes.host is None and {1, -1} in ways:
            found.append(Keeping.NOTHING)
        if any(own.has_strips for own in regions):
            found.append(Keeping.PRODUCTS)
        return found

    def finder(self, share: float, along: Along) -> RegionFinder:
        """For the tensors that have at least `share` of the largest one's elements."""
        with_states = self._with_states  # First, since its rules add assumptions.
        return RegionFinder(
            with_states if along is Along.ANY else self._without_states,
            self._shapes,
            share * math.prod(self._shapes.of(self.seeds[0])),
            has_budget=self._has_budget,
            along=along,
            has_seen_batch=self._notes.batch is not None,
        )

    def tiling(
        self,
        finder: RegionFinder,
        regions: Collection[ChunkedRegion],
        keeping: Keeping,
        crossing: Crossing | None = None,
        offers_whole: bool = False,
        may_skip: bool = True,
    ) -> Tiling:
        graph, device = finder.graph, self._analysis.device
        sweeps = SweepSorter(graph, list(regions), finder.is_large, keeping).sweeps()
        by_region: dict[ChunkedRegion, list[ChunkSweep]] = {}
        for sweep in sweeps:
            by_region.setdefault(sweep.region, []).append(sweep)
        for own in by_region.values() if crossing else ():
            crosses = crossing.sizes(finder, own, self._shapes)  # type: ignore[union-attr]
            for sweep in own:
                sweep.crosses = crosses
        setting = self._shapes, device, self._notes.host is not None, self._is_compiled
        meters = [RegionMeter(graph, own, *setting, may_skip) for own in by_region.values()]
        plain = kernels_of(graph.nodes.values(), device, self._is_compiled)
        launches = sum(meter.launches for meter in meters) or 1
        affordable = (costs.MOST_LAUNCHES_MULTIPLIED - 1) * plain / launches
        tiles = [self._tile(meter, affordable, offers_whole) for meter in meters]
        return Tiling(finder, sweeps, dict(zip(by_region, tiles)), self._shapes, keeping)

    def _tile(self, meter: RegionMeter, affordable: float, offers_whole: bool) -> Tile:
        sizes = meter.sizes(self._shapes)._replace(idle_chunks=affordable)
        if not (self._has_budget or self._is_serial):
            sizes = sizes.overlapped()
        choices = sizes.choices()
        if self._has_budget and not (self._shapes.inputs or self._is_compiled):
            choices += sizes.with_more_levels()
        if offers_whole:
            choices += (sizes.whole(),)
        name = meter.sweeps[0].region.seed.op.name
        scope = name.rpartition("/")[0] or name
        return Tile(meter, sizes, Request(f'the chunks of "{scope}"', choices))

    def objection(self, tiling: Tiling, peak: int, needs_less: bool) -> str | None:
        """Why it is plain without planning that `tiling` does not pay against this `peak`."""
        if not tiling.sweeps:
            return "no run of ops keeps the large tensors from being needed whole"
        if tiling.kept_bytes() > peak * max(len(self._notes.replica_devices()), 1):
            return "they would leave more for the backward pass than the step takes now"
        repeated = sum(tile.sizes.repeated_cost for tile in tiling.tiles.values())
        most = costs.MOST_REPEATED_TO_FIT if needs_less else costs.MOST_CHUNKED_SHARE_REPEATED
        if tiling.keeping is Keeping.NOTHING:
            most = costs.MOST_REPEATED_KEEPING_NOTHING
        if repeated > most * total_cost(tiling.graph.nodes.values()):
            return "they would repeat too much of the step's work"
        return None

    @functools.cached_property
    def _with_states(self) -> StepGraph:
        live = set(self._captured.ops)
        loops = recurrences([own for own in self._notes.stand_ins if own.op in live])
        found = [*loops, *causal_convolutions(self._captured.ops, self._shapes)]
        return self._graph([own for own in found if own.sizes(self._shapes) is not None])

    @functools.cached_property
    def _without_states(self) -> StepGraph:
        return self._graph([]) if self._with_states.hidden else self._with_states

    def _graph(self, carriers: Sequence[Carrier]) -> StepGraph:
        described = {node.op: node for flow in self._captured.dataflows for node in flow.nodes}
        nodes = [
            described.get(op) or Node(op, (), tuple(Value(0, t) for t in op.outputs))
            for op in self._captured.ops
        ]
        graph = StepGraph(nodes, self._shapes.known, self._analysis.results, carriers)
        for op, carrier in graph.carriers.items():
            if op in carrier.reads and op in graph.nodes:
                graph.nodes[op] = _for_chain(graph.nodes[op], described)
        # Neither a GPU nor XLA copies a product's operands as a CPU kernel does.
        for op, axes in () if self._is_serial else graph.axes.items():
            if traits.has(op, Trait.MATRIX_PRODUCT) and pieces.are_due(op, self._has_budget):
                graph.axes[op] = pieces.in_pieces(op, axes)
        return graph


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
