"""Sorts the ops of regions into sweeps, each one loop over the chunks.

An op's *level* counts the sweeps that must end before it can start: a sum is complete only after
the last chunk, and the backward pass of a recurrence starts where its forward pass ends. Ops of one
level share a sweep. So a loss and its gradient do, and the logits are computed once. A later sweep
computes again the large tensors that it needs, and reads the small ones whole.
"""

import collections
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from tf_memsave._ops.extents import Extent, sources_of
from tf_memsave._ops.products import untransposed
from tf_memsave._schedule.steps.dataflow import Kind
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.regions import ChunkedRegion, trim
from tf_memsave._tiling.views import Cuts


@dataclasses.dataclass(eq=False)
class ChunkSweep:
    """One loop over the chunks of a region.

    Attributes:
      ops: What runs on each chunk, in order.
      results: The tensors that it leaves whole, by joining or adding up their chunks.
      inner: The inputs, as (op, index), that come from another of its ops.
      first_runs: The carriers whose state it carries, and stores at each chunk.
      replayed: Those that it runs again, from the states that an earlier sweep stored.
      leaders: For a carrier that needs no state of its own, the one whose state it reads.
      crosses: The same ops along further axes, each with the positions that a tile has there.
    """

    region: ChunkedRegion
    level: int
    ops: list[tf.Operation] = dataclasses.field(default_factory=list)
    results: list[tf.Tensor] = dataclasses.field(default_factory=list)
    inner: set[tuple[tf.Operation, int]] = dataclasses.field(default_factory=set)
    first_runs: list[tf.Operation] = dataclasses.field(default_factory=list)
    replayed: list[tf.Operation] = dataclasses.field(default_factory=list)
    leaders: dict[tf.Operation, tf.Operation] = dataclasses.field(default_factory=dict)
    crosses: dict[ChunkedRegion, int] = dataclasses.field(default_factory=dict)

    @property
    def regions(self) -> list[ChunkedRegion]:
        """One for each of its axes."""
        return [self.region, *self.crosses]

    def cuts(self, tensor: tf.Tensor) -> Cuts:
        return tuple(region.cut_of(tensor) for region in self.regions)

    def input_cuts(self, op: tf.Operation, index: int) -> Cuts:
        return tuple(region.splits[op].inputs.get(index) for region in self.regions)

    def arguments(self, graph: StepGraph) -> list[tf.Tensor]:
        """What it reads from outside. For a weight's transpose in a product, the weight."""
        found: dict[int, tuple[tf.Tensor, bool]] = {}
        for op in self.ops:
            blanks = graph.carriers[op].blanks(op) if op in graph.carriers else 0
            for index, x in list(enumerate(graph.inputs[op]))[blanks:]:
                if (op, index) not in self.inner:
                    is_operand = op.type == "MatMul" and index not in self.region.splits[op].inputs
                    found[id(x)] = x, is_operand and found.get(id(x), (x, True))[1]
        is_weight = {
            key: untransposed(x).op.type == "ReadVariableOp" for key, (x, _) in found.items()
        }
        return [untransposed(x) if is_weight[id(x)] and turns else x for x, turns in found.values()]

    def extents(self, graph: StepGraph) -> list[Extent]:
        """All that it relies on."""
        needed = (extent for op in self.ops for extent in graph.extents_of(op))
        lengths = (n for own in self.regions for n in (own.length, own.length.assumed))
        return list(dict.fromkeys([*needed, *lengths]))

    def needed_by(self, ops: Sequence[tf.Operation], graph: StepGraph) -> list[tf.Operation]:
        """Those of its ops that it must run to get to the end of `ops`, in order."""
        needed = set(ops)
        for op in reversed(self.ops):
            if op in needed:
                needed.update(x.op for i, x in enumerate(graph.inputs[op]) if (op, i) in self.inner)
        return [op for op in self.ops if op in needed]


class Keeping(enum.Enum):
    """Which large tensors a sweep leaves whole for later ones."""

    PRODUCTS = enum.auto()  # All that would take a product to compute again.
    REPEATED_PRODUCTS = enum.auto()  # Those whose product has already run twice in one pass.
    NOTHING = enum.auto()  # The time then grows as the square of the depth.


class SweepSorter:
    def __init__(
        self,
        graph: StepGraph,
        regions: Sequence[ChunkedRegion],
        is_large: Callable[[tf.Tensor], bool],
        keeping: Keeping,
    ) -> None:
        self._graph, self._is_large, self._keeping = graph, is_large, keeping
        self._position = {op: at for at, op in enumerate(graph.nodes)}
        while True:
            self._region_of = {op: region for region in regions for op in region.splits}
            self._level = level = self._levels()
            if not [r for r in regions if trim(graph, r, lambda a, b: level[a] == level[b])]:  # noqa: B023
                break
        # The inputs that a sweep computes for itself, and the tensors that some sweep leaves whole.
        self._followed: set[tuple[tf.Operation, int]] = set()
        self._whole: dict[int, tf.Tensor] = {}
        self._pinned: set[tf.Operation] = set()
        self._choose_what_is_whole()
        self._leaders = self._find_leaders()

    def sweeps(self) -> list[ChunkSweep]:
        """In an order in which they can run."""
        sweeps: dict[tuple[ChunkedRegion, int], ChunkSweep] = {}
        contents: dict[ChunkSweep, int] = collections.defaultdict(int)
        cones, needs = self._cones(), self._needs()
        latest: dict[int, int] = {}

        def place(op: tf.Operation, level: int) -> ChunkSweep:
            region = self._region_of[op]
            sweep = sweeps.setdefault((region, level), ChunkSweep(region, level))
            contents[sweep] |= cones[op]
            for key in needs[op]:
                latest[key] = min(latest.get(key, level), level - 1)
            return sweep

        for op in self._graph.nodes:
            if op in self._region_of and self._stores_states(op):
                place(op, self._level[op]).first_runs.append(op)
        for tensor in sorted(self._whole.values(), key=lambda t: -self._level[t.op]):
            op, level = tensor.op, self._level[tensor.op]
            # It waits for a later sweep that computes most of what it takes anyway.
            later = (
                sweep.level
                for (region, _), sweep in sweeps.items()
                if region is self._region_of[op]
                and level < sweep.level <= latest.get(id(tensor), sweep.level)
                and 2 * (contents[sweep] & cones[op]).bit_count() >= cones[op].bit_count()
            )
            may_wait = op not in self._pinned and not self._direction(op)
            place(op, next(later, level) if may_wait else level).results.append(tensor)
        ordered = sorted(sweeps.values(), key=lambda sweep: sweep.level)
        made_at = {id(tensor): sweep.level for sweep in ordered for tensor in sweep.results}
        for sweep in ordered:
            self._fill(sweep, made_at)
        return ordered

    def _find_leaders(self) -> dict[tf.Operation, tf.Operation]:
        graph, first, leaders = self._graph, dict[Hashable, tf.Operation](), {}
        for op in filter(graph.carries_forward, graph.nodes):
            if op in self._region_of and (key := graph.carriers[op].state_key):
                split = self._region_of[op].splits[op]
                place = self._region_of[op], self._level[op], split.is_mirrored
                if (leader := first.setdefault((key, place), op)) is not op:
                    leaders[op] = leader
        return leaders

    def _stores_states(self, op: tf.Operation) -> bool:
        if op not in self._graph.carriers or op in self._leaders:
            return False
        return self._keeping is Keeping.NOTHING or self._graph.carries_forward(op)

    def _direction(self, op: tf.Operation) -> int:
        return self._region_of[op].direction(op, self._graph)

    def _hands_on(self, tensor: tf.Tensor, reader: tf.Operation, index: int) -> bool:
        region = self._region_of.get(reader)
        return region is not None and region.hands_on(tensor, reader, index)

    def _earlier(self, op: tf.Operation) -> Iterator[tf.Operation]:
        """What must have ended before `op` starts, besides the ops that it reads."""
        yield from self._graph.waits_for(op)
        if op in self._region_of:
            sources = sources_of([*self._graph.extents_of(op), self._region_of[op].length])
            yield from (self._graph.source(tensor).op for tensor in sources)

    def _levels(self) -> dict[tf.Operation, int]:
        """An op outside the regions has the level of the last sweep that it waits for."""
        graph = self._graph
        level: dict[tf.Operation, int] = collections.defaultdict(int)
        for op in graph.nodes:
            wait = int(op in self._region_of)
            level[op] = max(
                [
                    wait,
                    *(level[other] + wait for other in self._earlier(op)),
                    *(
                        level[tensor.op] + wait * (not self._hands_on(tensor, op, index))
                        for index, tensor in enumerate(graph.reads(op))
                    ),
                ]
            )
            if wait and (direction := self._direction(op)):
                forward = graph.axes[op].forward
                level[op] = max(level[op], level[forward] + 1 if forward else 0)
                # Odd levels go from the first chunk to the last, and even ones back.
                level[op] += level[op] % 2 != (direction > 0)
        return level

    def _choose_what_is_whole(self) -> None:
        graph, level = self._graph, self._level
        costly: set[int] = set()  # Computing it again would repeat a product.
        repeated: set[int] = set()  # It already rests on a product that an earlier sweep ran too.
        for op, node in graph.nodes.items():
            if op not in self._region_of:
                continue
            sources = [t for i, t in enumerate(graph.inputs[op]) if (op, i) in self._followed]
            if graph.axes[op].forward is not None or any(t.op in self._pinned for t in sources):
                self._pinned.add(op)
            is_costly = node.kind is Kind.PRODUCT or self._direction(op) != 0
            is_costly |= any(id(t) in costly for t in sources)
            is_repeated = any(
                id(t) in repeated or (id(t) in costly and level[t.op] < level[op])
                for t in sources
                if not self._is_replay(t.op, op)
            )
            for tensor in op.outputs:
                for reader, index in graph.readers[id(tensor)]:
                    may_repeat = not is_repeated or self._is_replay(op, reader)
                    may_repeat &= not (is_costly and self._keeping is Keeping.PRODUCTS)
                    may_repeat = self._keeping is Keeping.NOTHING or (
                        may_repeat and op not in self._pinned
                    )
                    if self._hands_on(tensor, reader, index) and (
                        level[reader] == level[op] or (may_repeat and self._is_large(tensor))
                    ):
                        self._followed.add((reader, index))
                    else:
                        self._whole[id(tensor)] = tensor
                if id(tensor) not in self._whole:
                    costly.update([id(tensor)] * is_costly)
                    repeated.update([id(tensor)] * is_repeated)

    def _is_replay(self, op: tf.Operation, reader: tf.Operation) -> bool:
        nodes = self._graph.nodes
        return nodes[op].gradient_call != nodes[reader].gradient_call

    def _cones(self) -> dict[tf.Operation, int]:
        """For each op of a region, the ops that a sweep runs to get to it, as bits."""
        cones: dict[tf.Operation, int] = {}
        for bit, op in enumerate(op for op in self._graph.nodes if op in self._region_of):
            cones[op] = 1 << bit
            for index, tensor in enumerate(self._graph.inputs[op]):
                cones[op] |= cones[tensor.op] if (op, index) in self._followed else 0
            cones[op] |= cones.get(self._graph.axes[op].forward, 0)
        return cones

    def _needs(self) -> dict[tf.Operation, frozenset[int]]:
        """For each op, the nearest whole results of sweeps that it waits for, by `id`."""
        needs: dict[tf.Operation, frozenset[int]] = collections.defaultdict(frozenset)
        for op in self._graph.nodes:
            parts = [needs[other] for other in self._earlier(op)]
            for index, tensor in enumerate(self._graph.reads(op)):
                is_result = id(tensor) in self._whole and (op, index) not in self._followed
                parts.append(frozenset([id(tensor)]) if is_result else needs[tensor.op])
            distinct = {part for part in parts if part}
            needs[op] = distinct.pop() if len(distinct) == 1 else frozenset().union(*distinct)
        return needs

    def _fill(self, sweep: ChunkSweep, made_at: dict[int, int]) -> None:
        ops: set[tf.Operation] = set()
        pending = [*sweep.first_runs, *(tensor.op for tensor in sweep.results)]
        while pending:
            if (op := pending.pop()) in ops:
                continue
            ops.add(op)
            if (forward := self._graph.axes[op].forward) is not None:
                pending.append(forward)
            if op in self._leaders:
                pending.append(sweep.leaders.setdefault(op, self._leaders[op]))
            for index, tensor in enumerate(self._graph.inputs[op]):
                is_at_hand = made_at.get(id(tensor), sweep.level) < sweep.level
                if (op, index) in self._followed and not is_at_hand:
                    sweep.inner.add((op, index))
                    pending.append(tensor.op)
        sweep.ops = sorted(ops, key=self._position.__getitem__)
        stored = filter(self._stores_states, sweep.ops)
        sweep.replayed = [op for op in stored if op not in sweep.first_runs]
