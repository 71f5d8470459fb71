"""Chooses how many positions a chunk has, and tells the step what that takes."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._analysis import scratch
from tf_memsave._analysis.axes import Pieces, Split
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._schedule.steps import memory
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.levels import Levels
from tf_memsave._tiling.margins import OWNED, Margins
from tf_memsave._tiling.sweeps import ChunkSweep


class ChunkSizes(NamedTuple):
    """The bytes and the time of a region's sweeps, at one shape of the step's inputs."""

    positions: int  # The length of the axis.
    largest: float  # One position of the largest tensor.
    per_position: float  # All that one position of a chunk takes.
    fixed: float  # What a chunk takes whatever its length.
    checkpoint: float  # The states at the start of a chunk.
    moved: float  # The traffic of adding a chunk's terms to their sums.
    launches: int  # The ops that a chunk starts.
    busy_chunks: float  # The most chunks whose kernels still keep a GPU busy.
    repeated_cost: float  # The time of the ops that more than one sweep runs.
    efficient_share: float  # The share of the axis that makes a chunk's products efficient.
    replay_cost: float = 0.0  # The time of one more level of checkpoints, if there can be one.
    margin_cost: float = 0.0  # The time that a strip spends beyond its own positions...
    margin: float = 0.0  # ...and how many of its own take as long.
    idle_chunks: float = 2  # The most that the step can afford to start, however small.
    in_flight: int = 1  # The chunks that run at the same time.
    is_exact: bool = True  # Whether a chunk should divide `positions`.

    def for_any_length(self) -> "ChunkSizes":
        """Its chunks are powers of two, so that a kernel compiles for few sizes."""
        return self._replace(
            positions=max(math.ceil(self.positions), 1),
            largest=max(self.largest, 1),
            per_position=max(self.per_position, 1),
            is_exact=False,
        )

    def overlapped(self) -> "ChunkSizes":
        """With two chunks in flight, if even two are small and neither waits for a state."""
        size, both = self._default(), self._replace(in_flight=2)
        are_many = self.positions >= costs.FEWEST_CHUNKS_TO_OVERLAP * size
        are_small = both._allowance(size).bytes <= costs.LARGE_CHUNK_BYTES
        return both if are_many and are_small and not self.checkpoint else self

    def choices(self) -> tuple[Allowance, ...]:
        """The default, and for a budget smaller chunks, and wider strips."""
        found = [self._allowance(self._default())]
        while (size := found[-1].setting or 1) > 1:
            smaller = self._allowance(self._evened(size // 2))
            if smaller.bytes > costs.WORTHWHILE_SHARE * found[-1].bytes:
                break
            found.append(smaller)
        size = self._default()
        while self.margin and (size := self._evened(2 * size)) <= self.positions / 2:
            found.append(self._allowance(size))
        return tuple(found)

    def with_more_levels(self) -> tuple[Allowance, ...]:
        """For a tight budget: fewer states are stored, and the chunks between them run again."""
        sizes = [self._default()]
        while self.replay_cost and sizes[-1] > 1:
            sizes.append(self._evened(sizes[-1] // 2))
        depths = range(2, costs.MOST_LEVELS + 1) if self.replay_cost else ()
        return tuple(self._allowance(size, depth) for depth in depths for size in sizes)

    def _default(self) -> int:
        return self._evened(min(self.ideal, math.ceil(self.positions / 2)))

    @property
    def ideal(self) -> float:
        """The positions of a chunk that is small and yet efficient. It may be less than one."""
        largest, device = self.largest, _target.device()
        fitting = min(device.chunk_tensor_bytes / largest, device.chunk_bytes / self.per_position)
        if device.is_gpu:
            fitting = min(fitting, self.positions / costs.FEWEST_LARGE_CHUNKS)
            fitting = max(fitting, self.positions / max(self.busy_chunks, self.idle_chunks, 2))
        large = (
            costs.LARGE_CHUNK_TENSOR_BYTES / largest,
            costs.LARGE_CHUNK_BYTES / self.per_position,
        )
        efficient = max(
            min(self.efficient_share * self.positions, *large),
            costs.SMALLEST_CHUNK_TENSOR_BYTES / largest,
            self.moved / 2 / self.per_position,
            self.margin / costs.MARGIN_SHARE,
            # As much for one chunk as for all checkpoints: both grow as a square root.
            math.sqrt(self.positions * self.checkpoint / self.per_position),
        )
        return max(fitting, efficient)

    def _evened(self, size: float) -> int:
        """Near `size`: a divisor of the length if there is one, so that all chunks are alike."""
        if not self.is_exact:
            return 2 ** round(math.log2(max(size, 1)))
        near = range(max(math.ceil(0.7 * size), 1), min(int(1.4 * size), self.positions - 1) + 1)
        divisors = [n for n in near if self.positions % n == 0]
        return min(divisors, key=lambda n: abs(n - size), default=max(int(size), 1))

    def _allowance(self, size: int, depth: int = 1) -> Allowance:
        count = math.ceil(self.positions / size)
        levels = Levels.for_chunks(count, depth)
        launches = self.launches * _target.device().launch_bytes
        cost = self.repeated_cost + count * (launches + self.moved + self.margin_cost)
        cost += (depth - 1) * (self.replay_cost + count * launches / 2)
        held = levels.top_rows(count) * self.checkpoint
        working = self.in_flight * (size * self.per_position + self.fixed)
        working += levels.lower_rows * self.checkpoint
        return Allowance(int(held), int(working), cost, size, levels=depth)


@dataclasses.dataclass(frozen=True)
class RegionMeter:
    """Finds `ChunkSizes` at the shapes that `nodes` and `kernels` are sized for.

    `kernels` has the sizes of each recurrence, under the ops of both its passes.
    """

    graph: StepGraph
    shapes: Shapes
    nodes: Mapping[tf.Operation, Node]
    kernels: Mapping[tf.Operation, Sizes]
    swaps: bool
    is_compiled: bool

    def affordable_chunks(self, sweeps: Sequence[ChunkSweep]) -> float:
        """How many chunks each of all the step's `sweeps` may have, by the count of launches."""
        spare = (costs.MOST_LAUNCHES_MULTIPLIED - 1) * self._kernels_of(self.nodes)
        return spare / self.kernels_of_a_chunk(sweeps)

    def kernels_of_a_chunk(self, sweeps: Sequence[ChunkSweep]) -> int:
        return sum(self._kernels_of(sweep.ops) + costs.LAUNCHES_OF_A_TRIP for sweep in sweeps)

    def _kernels_of(self, ops: Iterable[tf.Operation]) -> int:
        """XLA fuses pointwise and small ops into the others."""
        nodes = [self.nodes[op] for op in ops]
        if not self.is_compiled:
            return sum(node.cost > 0 and _is_on_numbers(node.op) for node in nodes)
        least = 2 * _target.device().launch_bytes
        return sum(n.kind in (Kind.PRODUCT, Kind.OTHER) and n.cost > least for n in nodes)

    def sizes(self, sweeps: Sequence[ChunkSweep]) -> ChunkSizes:
        region, nodes, kernels = sweeps[0].region, self.nodes, self.kernels
        positions = region.positions(self.shapes)
        runs = [op for sweep in sweeps for op in sweep.ops]
        terms = [*map(self._terms, sweeps)]
        # A chunk's term of a sum, and what a kernel takes whatever its length.
        fixed = max(max([0, *own]) + sum(own) / 2 for own in terms)
        fixed += max(map(self._whole_copies, sweeps))
        fixed += max([0, *(kernels[op].fixed for op in runs if op in kernels)])
        fixed += max(self._fixed_bytes(op, region.splits[op]) for op in runs)
        states = sum(kernels[op].checkpoint for s in sweeps for op in s.first_runs)
        fixed += self.swaps * costs.COPIES_IN_FLIGHT * states
        whole, margin_cost = float(max(self._peak(own, lambda _: 1) for own in sweeps)), 0.0
        if region.has_strips:
            beyond = max(self._peak(own, lambda m: _beyond(m, positions)) for own in sweeps)
            fixed, whole = fixed + costs.STRIP_OVERHEAD * beyond, costs.STRIP_OVERHEAD * whole
            margin_cost = sum(self._margin_cost(own, positions) for own in sweeps)
        once = sum(nodes[op].cost for op in set(runs))
        device = _target.device()
        work = sum(max(nodes[op].cost - device.launch_bytes, 0) for op in runs)
        work *= costs.FUSED_TIME_SHARE if self.is_compiled else 1
        return ChunkSizes(
            positions=positions,
            largest=self.shapes.size(region.seed) / positions,
            per_position=whole / positions,
            fixed=fixed,
            checkpoint=0 if self.swaps else states,
            moved=2 * sum(map(sum, terms)),
            launches=sum(nodes[op].kind is not Kind.VIEW for op in runs),
            busy_chunks=work / max(self.kernels_of_a_chunk(sweeps) * device.busy_kernel_bytes, 1),
            repeated_cost=sum(nodes[op].cost for op in runs) - once,
            margin_cost=margin_cost,
            margin=positions * margin_cost / max(sum(nodes[op].cost for op in runs), 1),
            replay_cost=0.0 if self.swaps else self._replay_cost(sweeps),
            efficient_share=region.efficient_share(
                [nodes[op] for op in runs], self.graph, self.shapes
            ),
        )

    def _replay_cost(self, sweeps: Sequence[ChunkSweep]) -> float:
        """Zero unless every sweep that reads the stored states runs from the last chunk back."""
        graph, cost = self.graph, 0.0
        for sweep in sweeps:
            if replayed := sweep.replayed(graph):
                needed = sweep.needed_by(replayed, graph)
                is_backward = {op: graph.known.axes[op].direction < 0 for op in sweep.ops}
                if not any(is_backward.values()) or any(map(is_backward.get, needed)):
                    return 0.0
                cost += sum(self.nodes[op].cost for op in needed)
        return cost

    def _pieces(self, op: tf.Operation, split: Split) -> Pieces | None:
        return Pieces.for_split(self.graph.known.axes[op].pieces, split)

    def _fixed_bytes(self, op: tf.Operation, split: Split) -> int:
        whole = self._fixed_scratch(op, split)
        if (pieces := self._pieces(op, split)) is None:
            return whole
        # A piece is sliced out, and the kernel copies it.
        return (pieces.whole_bytes + max(whole, pieces.whole_bytes)) // pieces.parts

    def _fixed_scratch(self, op: tf.Operation, split: Split) -> int:
        """What its kernel takes on a chunk of no positions, as for copies of the weights."""
        if not self.nodes[op].scratch or op in self.kernels:
            return 0
        sides = (op.inputs, split.inputs), (op.outputs, split.outputs)
        axes = {id(tensors[i]): cut.axis for tensors, cuts in sides for i, cut in cuts.items()}

        def shape_of(x: tf.Tensor) -> tuple[int, ...]:
            return tuple(n * (i != axes.get(id(x))) for i, n in enumerate(self.shapes.of(x)))

        return min(scratch.bytes_of(op, shape_of, _target.device()), self.nodes[op].scratch)

    def _terms(self, sweep: ChunkSweep) -> list[int]:
        return [self.shapes.size(t) for t in sweep.results if sweep.region.cut_of(t) is None]

    def _whole_copies(self, sweep: ChunkSweep) -> int:
        """An `Einsum` also transposes what is not cut, and two of them may run at once."""
        copies = []
        for op in (op for op in sweep.ops if op.type == "Einsum"):
            split = sweep.region.splits[op]
            if self._pieces(op, split) is not None:
                continue
            whole = [x for i, x in enumerate(self.graph.inputs[op]) if i not in split.inputs]
            whole += [] if split.outputs else op.outputs
            copies.append(min(self.nodes[op].scratch, sum(map(self.shapes.size, whole))))
        return sum(sorted(copies)[-2:])

    def _peak(self, sweep: ChunkSweep, share: Callable[[Fraction], float]) -> int:
        """What the ops of `sweep` take, if `share` of the axis goes with each margin."""
        graph, region, margins = self.graph, sweep.region, Margins(self.graph, sweep)
        positions = region.positions(self.shapes) * share(OWNED)
        values: dict[object, Value] = {}
        nodes: list[Node] = []
        for op in sweep.ops:
            inputs, split, own = [], region.splits[op], share(margins.of_op[op])
            for index, tensor in enumerate(graph.inputs[op]):
                cut, margin = split.inputs.get(index), margins.of_input(op, index)
                key = id(tensor), margin, None if (op, index) in sweep.inner else (cut,)
                if key not in values:  # All the slices are read at the start.
                    size = self.shapes.size(tensor) if cut else 0
                    values[key] = Value(int(size * share(margin)), tensor)
                    nodes.insert(0, Node(None, (), (values[key],)))
                inputs.append(values[key])
            node = self.nodes[op]
            outputs = [
                Value(int(value.size * own) if region.cut_of(tensor) else 0, tensor)
                for value, tensor in zip(node.outputs, op.outputs)
            ]
            working = int((node.scratch - self._fixed_scratch(op, split)) * own)
            if split.window is not None:
                summed = split.window.summed  # That input is copied into a wider strip of zeros.
                working += 0 if summed is None else int(self.shapes.size(op.inputs[summed]) * own)
            elif not split.outputs:
                working = 0
            if self._pieces(op, split) is not None:  # They are joined at the end.
                working = max(working, outputs[0].size)
            if (kernel := self.kernels.get(op)) is not None:
                working = int(kernel.working * positions)
                if (forward := graph.known.axes[op].forward) is None:
                    values[op] = Value(int(kernel.reserve * positions))
                    outputs.append(values[op])
                else:
                    inputs.append(values[forward])
            changes = {"inputs": tuple(inputs), "outputs": tuple(outputs), "scratch": working}
            nodes.append(dataclasses.replace(node, **changes))  # type: ignore[arg-type]
            for tensor, made in zip(op.outputs, outputs):
                for margin in sorted(margins.wanted[id(tensor)]):
                    values[id(tensor), margin, None] = made
                    if margin != margins.of_op[op] and split.outputs:
                        crop = Value(int(self.shapes.size(tensor) * share(margin)), tensor)
                        nodes.append(Node(None, (made,), (crop,)))
                        values[id(tensor), margin, None] = crop
        return memory.simulate(nodes, ()).peak

    def _margin_cost(self, sweep: ChunkSweep, positions: int) -> float:
        margins = Margins(self.graph, sweep).of_op
        return sum(self.nodes[op].cost * _beyond(m, positions) for op, m in margins.items())


def _beyond(margin: Fraction, positions: int) -> float:
    """The share of the axis that a strip has besides its own positions."""
    return min(2 * float(margin) / positions, 1.0)


def _is_on_numbers(op: tf.Operation) -> bool:
    """The host works out shapes itself."""
    return any(y.dtype.is_floating or y.dtype.is_bool for y in op.outputs)
