"""A set of regions, and the dataflow in which their sweeps take the place of their ops."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._analysis.capture import is_swappable
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops import traits
from tf_memsave._ops.extents import Extent, sources_of
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Node, Value, in_running_order
from tf_memsave._tf import internals
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.meter import RegionMeter
from tf_memsave._tiling.regions import ChunkedRegion, RegionFinder
from tf_memsave._tiling.sizing import ChunkSizes
from tf_memsave._tiling.sweeps import ChunkSweep, Keeping


class Tile(NamedTuple):
    """What a region takes at the shapes that it is planned for, and what it offers the step."""

    meter: RegionMeter
    sizes: ChunkSizes
    request: Request

    def sizes_at(self, shapes: Shapes) -> ChunkSizes:
        return self.meter.sizes(shapes)._replace(idle_chunks=self.sizes.idle_chunks)


class ShapeOf(NamedTuple):
    """Stands for the op that will measure the tensor of this `id`, on `device`."""

    source: int
    device: str


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`sweeps` are in an order in which they can run."""

    finder: RegionFinder
    sweeps: Sequence[ChunkSweep]
    tiles: Mapping[ChunkedRegion, Tile]
    shapes: Shapes
    keeping: Keeping

    @property
    def graph(self) -> StepGraph:
        return self.finder.graph

    @property
    def has_negligible_chunks(self) -> bool:
        """Whether the smallest vanish beside the tensors that stay whole, or the heap's gaps."""
        least = (min(own.bytes for own in tile.request.choices) for tile in self.tiles.values())
        beside_whole = costs.NEGLIGIBLE_CHUNK_SHARE * self.kept_bytes()
        return max(least) < max(beside_whole, costs.NEGLIGIBLE_CHUNK_BYTES)

    @property
    def has_bands(self) -> bool:
        return any(bands for tile in self.tiles.values() for bands in tile.meter.bands.values())

    @functools.cached_property
    def inside(self) -> set[tf.Operation]:
        return {op for region in self.tiles for op in region.splits}

    @functools.cached_property
    def measures(self) -> list[tf.Operation]:
        """The ops that would have a region run for the sake of a shape, in it or after it."""
        graph, later = self.graph, set(self.inside)
        for op in graph.nodes:
            if not later.isdisjoint([*(x.op for x in graph.inputs[op]), *graph.waits_for(op)]):
                later.add(op)
        return [op for op in graph.measures if op in later and op not in self.inside]

    def past_forwarders(self, tensor: tf.Tensor) -> tf.Tensor:
        """An `IdentityN` would keep all its inputs alive for the sake of one."""
        while tensor.op in self.graph.forwarders and any(
            self.graph.source(other).op in self.inside for other in tensor.op.inputs
        ):
            tensor = tensor.op.inputs[tensor.value_index]
        return tensor

    def kept_bytes(self) -> int:
        """What forward sweeps leave for backward ones. No plan can drop it."""
        nodes = self.graph.nodes
        results = (y for sweep in self.sweeps for y in sweep.results)
        forward = {id(y) for y in results if nodes[y.op].gradient_call is None}
        backward = (
            s for s in self.sweeps if any(nodes[op].gradient_call is not None for op in s.ops)
        )
        kept = {id(x): x for sweep in backward for x in sweep.arguments(self.graph)}
        return sum(self.shapes.size(x) for key, x in kept.items() if key in forward)

    def applied_to(self, dataflow: Dataflow) -> Dataflow:
        """Each value keeps the tensor that was traced. A sweep's node has the sweep as its op."""
        return _Substitution(self, dataflow).dataflow()


class _Substitution:
    def __init__(self, tiling: Tiling, traced: Dataflow) -> None:
        self._tiling, self._graph, self._traced = tiling, tiling.graph, traced
        self._makers = {value: node for node in traced.nodes for value in node.outputs}
        self._nodes = {node.op: node for node in traced.nodes}
        self._sweeps = [sweep for sweep in tiling.sweeps if sweep.region.seed.op in self._nodes]
        self._values = {id(v.tensor): v for v in self._makers if v.tensor is not None}
        for tensor in (y for sweep in self._sweeps for y in sweep.results):
            self._values[id(tensor)] = Value(tiling.shapes.size(tensor), tensor)
        self._measuring: dict[ShapeOf, Node] = {}

    def dataflow(self) -> Dataflow:
        traced, measures = self._traced, set(self._tiling.measures)
        nodes = [
            self._measure(node) if node.op in measures else node.reading(self._now(node.inputs))
            for node in traced.nodes
            if node.op not in self._tiling.inside
        ]
        sweeps = self._sweep_nodes()
        results = frozenset(self._now(traced.results))
        nodes = self._live([*nodes, *self._measuring.values(), *sweeps], results)
        stand_ins = self._graph.known.stand_ins
        requests = (stand_ins[n.op].request if n.op in stand_ins else n.works_for for n in nodes)
        made = (
            y for node in sweeps for y in node.outputs if traced.swappable and y.tensor is not None
        )
        return dataclasses.replace(
            traced,
            nodes=nodes,
            results=results,
            requests=list(dict.fromkeys(filter(None, requests))),
            swappable=traced.swappable.union(filter(is_swappable, made)),
        )

    def _value(self, tensor: tf.Tensor) -> Value:
        tensor = self._tiling.past_forwarders(tensor)
        while id(tensor) not in self._values and tensor.op in self._graph.forwarders:
            tensor = tensor.op.inputs[tensor.value_index]
        return self._values.get(id(tensor)) or Value(0, tensor)

    def _now(self, values: Iterable[Value]) -> list[Value]:
        """What takes their place. Nothing waits for an op of a region, except to be put off."""
        return [
            value if value.tensor is None else self._value(value.tensor)
            for value in values
            if value.tensor is not None or self._makers[value].op not in self._tiling.inside
        ]

    def _shapes_for(self, extents: Iterable[Extent], device: str) -> list[Value]:
        found: list[Value] = []
        for source in sources_of(extents):
            if (key := ShapeOf(id(source), device)) not in self._measuring:
                self._measuring[key] = Node(key, (self._value(source),), (Value(),), Kind.SHAPE)
            found += self._measuring[key].outputs
        return found

    def _measure(self, node: Node) -> Node:
        shapes = self._shapes_for(self._graph.measures[node.op], node.op.device)
        return Node(node.op, tuple(shapes), node.outputs)

    def _sweep_nodes(self) -> list[Node]:
        """One value stands for all that the sweeps of a region hand on to each other."""
        nodes: list[Node] = []
        handed_on: dict[ChunkedRegion, list[Value]] = collections.defaultdict(list)
        counted: set[tf.Operation] = set()
        for sweep in self._sweeps:
            region, own = sweep.region, [self._graph.nodes[op] for op in sweep.ops]
            request = self._tiling.tiles[region].request
            awaited = {other for op in sweep.ops for other in self._graph.control_inputs(op)}
            tokens = [v for op in awaited & self._nodes.keys() for v in self._nodes[op].outputs]
            inputs = [
                *map(self._value, sweep.arguments(self._graph)),
                *self._shapes_for(sweep.extents(self._graph), region.seed.op.device),
                *(value for value in tokens if value.tensor is None),
                *handed_on[region],
            ]
            outputs = [self._values[id(tensor)] for tensor in sweep.results]
            if not handed_on[region]:
                handed_on[region].append(Value(request.default.held_bytes, held_for=request))
                outputs += handed_on[region]
            handed_on[region] = [handed_on[region][0], Value()]
            calls = [node.gradient_call for node in own if node.gradient_call is not None]
            nodes.append(
                Node(
                    sweep,
                    tuple(inputs),
                    (*outputs, handed_on[region][1]),
                    cost=sum(node.cost for node in own if node.op not in counted),
                    scratch=request.default.working_bytes,
                    anchored=any(node.anchored for node in own),
                    gradient_call=calls[-1] if calls else None,
                    seeds_gradient=any(node.seeds_gradient for node in own),
                    works_for=request,
                )
            )
            counted.update(sweep.ops)
        return nodes

    def _live(self, nodes: Sequence[Node], results: frozenset[Value]) -> list[Node]:
        maker = {value: node for node in nodes for value in node.outputs}
        sources = {node: [maker[v] for v in node.inputs if v in maker] for node in nodes}
        traced = {node.op: node for node in nodes if node.op in self._nodes}
        for op, node in traced.items():
            if node.anchored:
                sources[node] += [traced[own] for own in self._graph.waits_for(op) if own in traced]
        effects = (
            node
            for op, node in traced.items()
            if node.anchored and not traits.has(op, Trait.READS_VARIABLE) and internals.must_run(op)
        )
        return in_running_order(
            nodes, sources.__getitem__, [*filter(None, map(maker.get, results)), *effects]
        )
