"""Follows an axis from a large tensor through the ops around it."""

import collections
import dataclasses
import enum
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops import extents
from tf_memsave._ops.axes import Cut, Dims, Split
from tf_memsave._ops.extents import ONE, Extent
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Kind, Node
from tf_memsave._tiling.graph import StepGraph


class Along(enum.Enum):
    """Which axes regions may have."""

    ANY = enum.auto()  # Any along which no op mixes positions, or does so by carrying a state.
    BATCH = enum.auto()
    SIDES = enum.auto()  # Those along which convolutions and poolings slide.


@dataclasses.dataclass(eq=False)
class ChunkedRegion:
    """Ops that can all run on the same chunks of `seed`'s axis, which has `length` positions.

    Attributes:
      rows: How many entries of that axis a position has. Strips must suit every stride.
      bridges: Its ops that touch no large tensor, but lie between those that do.
    """

    seed: tf.Tensor
    axis: int
    length: Extent
    rows: int = 1
    splits: dict[tf.Operation, Split] = dataclasses.field(default_factory=dict)
    bridges: set[tf.Operation] = dataclasses.field(default_factory=set)

    @property
    def has_strips(self) -> bool:
        return any(own.window and not own.window.only_moves for own in self.splits.values())

    def takes_turns(self, op: tf.Operation) -> bool:
        """Whether `op` fills the cores. Side by side, such ops would only add up their memory."""
        return self.splits[op].window is not None and self.has_strips

    @property
    def has_windows(self) -> bool:
        return any(split.window for split in self.splits.values())

    def direction(self, op: tf.Operation, graph: StepGraph) -> int:
        """1 if `op` carries a state from each chunk to the next, and -1 if to the one before."""
        return graph.axes[op].direction * (-1 if self.splits[op].is_mirrored else 1)

    def excess(self, dims: Dims, cut: Cut) -> Extent:
        """The rows that a tensor has beyond those of all positions."""
        return (cut.rows(dims) - self.length * cut.inner).assumed

    def positions(self, shapes: Shapes) -> int:
        return shapes.length(self.length)

    def cut_of(self, tensor: tf.Tensor) -> Cut | None:
        split = self.splits.get(tensor.op)
        return None if split is None else split.outputs.get(tensor.value_index)

    def hands_on(self, tensor: tf.Tensor, reader: tf.Operation, index: int) -> bool:
        """Whether `reader` takes the very chunks in which the region makes `tensor`."""
        cut, split = self.cut_of(tensor), self.splits.get(reader)
        return cut is not None and split is not None and split.inputs.get(index) == cut

    def efficient_share(self, nodes: Sequence[Node], graph: StepGraph, shapes: Shapes) -> float:
        """How much of the axis a chunk needs to outweigh what its products move for every chunk."""
        moved = 0
        for op in (node.op for node in nodes if node.kind is Kind.PRODUCT):
            split, inputs = self.splits[op], enumerate(graph.inputs[op])
            moved += sum(shapes.size(x) for index, x in inputs if index not in split.inputs)
            moved += 0 if split.outputs else 2 * shapes.size(op.outputs[0])
        bearable = costs.CHUNK_OVERHEAD_SHARE * sum(node.cost for node in nodes)
        return min(_target.device().moving(moved) / (bearable or 1), 1 / costs.FEWEST_LARGE_CHUNKS)


class RegionFinder:
    """Finds the regions that keep tensors of at least `large` elements from existing whole."""

    def __init__(
        self,
        graph: StepGraph,
        shapes: Shapes,
        large: float,
        *,
        has_budget: bool,
        along: Along,
        has_seen_batch: bool,
    ) -> None:
        self.graph, self._shapes, self._large = graph, shapes, large
        self._has_budget, self._along = has_budget, along
        self._has_seen_batch = has_seen_batch
        self._chunk_bytes = _target.device().chunk_tensor_bytes
        self._taken: set[tf.Operation] = set()
        self._spare = 1  # Into how many parts a position of the growing region can be divided.

    def is_large(self, tensor: tf.Tensor) -> bool:
        return self._elements(tensor) >= self._large

    def count_large(self, seeds: list[tf.Tensor]) -> int:
        return sum(map(self.is_large, seeds))

    def regions(self, seeds: list[tf.Tensor]) -> list[ChunkedRegion]:
        """`seeds` are sorted, the largest first."""
        found: list[ChunkedRegion] = []
        tried: set[tf.Operation] = set()
        for seed in itertools.takewhile(self.is_large, seeds):
            if seed.op in tried or seed.op not in self.graph.nodes:
                continue
            options = self._options(seed)
            scores = {region: self._score(region) for region in options}
            best = min(options, key=scores.__getitem__, default=None)
            if best is None:
                continue
            tried.update(best.splits)
            if scores[best][0] < math.inf:
                found.append(best)
                self._add_bias_gradients(best)
                self._taken.update(best.splits)
        for region in found:
            self._bridge(region)
            self._fit_length(region)
        return found

    def _options(self, seed: tf.Tensor) -> list[ChunkedRegion]:
        dims = self.graph.known.assumed_dims(seed)[: 1 if self._along is Along.BATCH else None]
        axes = [axis for axis, n in enumerate(dims) if 1 < (n.static or 2) <= tf.int32.max]
        if self._along is Along.SIDES and not self.graph.has_slides:
            return []
        if self._along is not Along.SIDES:
            return [self._grown(seed, axis, 1) for axis in axes]
        sides = (self._grown(seed, axis, costs.STRIDES_IN_STRIPS) for axis in axes if axis)
        return [region for region in sides if region.has_strips]

    def across(self, region: ChunkedRegion, axis: int) -> ChunkedRegion | None:
        """As many of the ops of `region` as can follow another `axis` of its seed."""
        other = self._grown(region.seed, axis, costs.STRIDES_IN_STRIPS if axis else 1, region)
        return other if other.splits else None

    def ends(self, region: ChunkedRegion) -> Iterator[tuple[tf.Operation, str]]:
        """The ops of the forward pass that keep one of its large tensors whole, each with why."""
        graph = self.graph
        for op, split in region.splits.items():
            read = filter(self.is_large, map(graph.inputs[op].__getitem__, split.inputs))
            made = filter(self.is_large, map(op.outputs.__getitem__, split.outputs))
            beside = [
                *(x.op for x in read),
                *(own for y in made for own, _ in graph.readers[id(y)]),
            ]
            for other in beside:
                node = graph.nodes.get(other)
                if (
                    node
                    and node.gradient_call is None
                    and other.inputs
                    and other not in region.splits
                ):
                    yield other, self._why_outside(other)

    def _why_outside(self, op: tf.Operation) -> str:
        if op not in self.graph.axes:
            return "it has no rule for chunks, at these shapes"
        if not self.graph.can_split([op]):
            return "the step returns its result, or waits for it"
        if op in self._taken:
            return "it runs in other chunks"
        return "it mixes the positions of that axis"

    def _elements(self, tensor: tf.Tensor) -> int:
        return math.prod(self._shapes.of(tensor))

    def _grown(
        self, seed: tf.Tensor, axis: int, rows: int, within: ChunkedRegion | None = None
    ) -> ChunkedRegion:
        """Where two large tensors would split an op in different ways, the larger decides.

        A position starts with `rows`, and ends with as few as the region's strides allow.
        """
        graph, region = self.graph, ChunkedRegion(seed, axis, Extent(), rows)
        ties, first = itertools.count(), Cut(axis, inner=Extent(rows))
        pending, seen = [(0, next(ties), seed, first)], {(id(seed), first)}
        self._spare = rows
        while pending:
            *_, tensor, cut = heapq.heappop(pending)
            for op in self._neighbours(region, tensor, cut, True, within):
                for other, own in graph.cuts(op, region.splits[op]):
                    if (id(other), own) not in seen and (within or self.is_large(other)):
                        seen.add((id(other), own))
                        heapq.heappush(pending, (-self._elements(other), next(ties), other, own))
        if self._spare > 1:
            region.splits = {op: own.divided(self._spare) for op, own in region.splits.items()}
        region.rows, self._spare = rows // self._spare, 1
        self._fit_length(region)
        return region

    def _fit_length(self, region: ChunkedRegion) -> None:
        """As many positions as every tensor has rows for."""
        graph, dims = self.graph, self.graph.known.dims
        cuts = [(region.seed, Cut(region.axis, inner=Extent(region.rows)))]
        for op, split in region.splits.items():
            cuts += graph.cuts(op, split) if split.window else ()
        pairs = dict.fromkeys((cut.rows(dims(tensor)), cut.inner) for tensor, cut in cuts)
        region.length = extents.shortest(*(rows // inner for rows, inner in pairs))

    def _neighbours(
        self,
        region: ChunkedRegion,
        tensor: tf.Tensor,
        cut: Cut,
        with_producer: bool,
        within: ChunkedRegion | None = None,
    ) -> Iterator[tf.Operation]:
        """Adds the ops at `tensor` that can take it in chunks, and yields them."""
        graph = self.graph
        ends = [(tensor.op, tensor.value_index, True)] if with_producer else []
        for op, index, is_output in [*ends, *((*own, False) for own in graph.readers[id(tensor)])]:
            is_free = op in within.splits if within else op not in self._taken
            if op in region.splits or not is_free or not _beside(op, region.seed.op):
                continue
            split = graph.split(op, index, is_output, cut)
            if split is None or not self._suits(region, op, split):
                continue
            partners = graph.axes[op].partners
            if partners and not (with_producer and graph.can_split(partners)):
                continue
            self._spare = math.gcd(self._spare, split.steps)
            for member in partners or [op]:
                region.splits[member] = (
                    graph.axes[member].along(split.label, split.is_mirrored) if partners else split
                )
                yield member

    def _suits(self, region: ChunkedRegion, op: tf.Operation, split: Split) -> bool:
        graph, in_strips = self.graph, self._along is Along.SIDES
        # A kernel that carries a state takes exactly the positions of a chunk, as a reversal does.
        if self._is_exact(op, split):
            are_plain = all((c.outer, c.inner) == (ONE, ONE) for _, c in graph.cuts(op, split))
            return are_plain and not (in_strips or region.has_windows)
        if in_strips:
            rows = region.rows // math.gcd(self._spare, split.steps)
            if 2 * rows > self._shapes.of(region.seed)[region.axis]:
                return False
        if split.window is None:
            return True
        if not in_strips and not (split.window.only_moves and self._along is Along.ANY):
            return False
        # The first sweep needs the number of positions, so no later tensor may tell it.
        own = (cut.rows(graph.known.dims(x)) for x, cut in graph.cuts(op, split))
        sources = extents.sources_of([graph.known.assumed_dims(region.seed)[region.axis]])
        is_known = {*map(id, extents.sources_of(own))}.issubset(map(id, sources))
        return is_known and (
            in_strips or not any(itertools.starmap(self._is_exact, region.splits.items()))
        )

    def _is_exact(self, op: tf.Operation, split: Split) -> bool:
        return op in self.graph.carriers or split.label in self.graph.axes[op].mirrored

    def _add_bias_gradients(self, region: ChunkedRegion) -> None:
        """oneDNN sums one in float32 only beside its product. Left behind, it would lose digits."""
        graph = self.graph
        for op, split in list(region.splits.items()):
            for index, cut in split.inputs.items():
                for reader, _ in graph.readers[id(graph.inputs[op][index])]:
                    is_free = reader not in region.splits and reader not in self._taken
                    is_bias = is_free and reader.type == "BiasAddGrad" and _beside(reader, op)
                    if is_bias and (own := graph.split(reader, 0, False, cut)):
                        region.splits[reader] = own

    def _score(self, region: ChunkedRegion) -> tuple[float, float]:
        """Its memory, and then the bytes that the chunks move again and again. Low is good."""
        graph, size = self.graph, self._shapes.size
        hidden: dict[int, int] = {}
        whole: dict[int, int] = {}
        repeated = 0
        for op, split in region.splits.items():
            for index, tensor in enumerate(graph.inputs[op]):
                repeated += 0 if index in split.inputs else size(tensor)
                if self.is_large(tensor) and not region.hands_on(tensor, op, index):
                    node = graph.nodes.get(tensor.op)
                    whole[id(tensor)] = node.outputs[tensor.value_index].size if node else 0
            for index, tensor in enumerate(op.outputs):
                repeated += 0 if index in split.outputs else 2 * size(tensor)
                if self.is_large(tensor):
                    readers = graph.readers[id(tensor)]
                    is_hidden = all(region.hands_on(tensor, *reader) for reader in readers)
                    (hidden if is_hidden else whole)[id(tensor)] = size(tensor)
        positions = region.positions(self._shapes)
        largest = max(hidden.values(), default=0)
        if positions < 2 or sum(hidden.values()) <= sum(whole.values()):
            return math.inf, 0
        if self._may_be_one_large_row(region):
            return math.inf, 0
        chunk = max(largest / positions, self._chunk_bytes)
        # Chunks of queries that would grow as large as a head are no better than heads. But only
        # they can shrink again, for a budget or for a longer sequence.
        if not self._has_budget and all(
            n.static for n in graph.known.assumed_dims(region.seed)[1:]
        ):
            share = region.efficient_share(
                [*map(graph.nodes.__getitem__, region.splits)], graph, self._shapes
            )
            chunk = max(chunk, min(share * largest, costs.LARGE_CHUNK_TENSOR_BYTES))
        return sum(whole.values()) + chunk, repeated * largest / chunk

    def _may_be_one_large_row(self, region: ChunkedRegion) -> bool:
        """A batch of a guessed size may turn out a few long rows, each square in their length."""
        if not self._has_budget or self._has_seen_batch or region.axis or region.length.static:
            return False
        lengths = [n for n in self.graph.known.assumed_dims(region.seed)[1:] if not n.static]
        return len(set(lengths)) < len(lengths) and self._along is not Along.BATCH

    def _bridge(self, region: ChunkedRegion) -> None:
        """Adds the small ops through which chunks leave the region and come back."""
        core = set(region.splits)
        pending = list(region.splits)
        while pending:
            op = pending.pop()
            for index, cut in region.splits[op].outputs.items():
                pending += self._neighbours(region, op.outputs[index], cut, with_producer=False)
        region.bridges = region.splits.keys() - core
        trim(self.graph, region, lambda a, b: True)
        self._taken.update(region.bridges)


def trim(
    graph: StepGraph, region: ChunkedRegion, together: Callable[[tf.Operation, tf.Operation], bool]
) -> bool:
    """Drops the bridges that do not lie between large tensors `together` with them, if any."""
    edges = [
        (tensor.op, op)
        for op in region.splits
        for index, tensor in enumerate(graph.inputs[op])
        if region.hands_on(tensor, op, index) and together(tensor.op, op)
    ]
    idle: set[tf.Operation] = set()
    for pairs in (edges, [(reader, source) for source, reader in edges]):
        following = collections.defaultdict(list)
        for first, second in pairs:
            following[first].append(second)
        unreached = set(region.bridges)
        pending = [op for op in region.splits if op not in unreached]
        while pending:
            reached = unreached.intersection(following[pending.pop()])
            unreached -= reached
            pending += reached
        idle |= unreached
    region.bridges -= idle
    for op in idle:
        del region.splits[op]
    return bool(idle)


def _beside(op: tf.Operation, other: tf.Operation) -> bool:
    return op.graph is other.graph and op.device in (other.device, "")
