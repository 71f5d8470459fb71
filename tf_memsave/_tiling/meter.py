"""Works out what the sweeps of a region take, at any shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops import table
from tf_memsave._ops.axes import Cut, Pieces, Split
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.steps import memory
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value
from tf_memsave._tiling.bands import Band, bands_of
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.margins import OWNED, Frame, Margin, Margins
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.sizing import ChunkSizes
from tf_memsave._tiling.sweeps import ChunkSweep

_ALIGNMENT = 64


def kernels_of(nodes: Iterable[Node], device: Device, is_compiled: bool) -> int:
    """XLA fuses pointwise and small ops into the others. The host works out shapes itself."""
    if is_compiled:
        least = 2 * device.launch_seconds
        return sum(node.kind in (Kind.PRODUCT, Kind.OTHER) and node.cost > least for node in nodes)
    results = (node.op.outputs for node in nodes if node.cost)
    return sum(any(y.dtype.is_floating or y.dtype.is_bool for y in own) for own in results)


@dataclasses.dataclass(frozen=True)
class RegionMeter:
    """The nodes of `graph` are sized for the shapes that are `planned`."""

    graph: StepGraph
    sweeps: Sequence[ChunkSweep]
    planned: Shapes
    device: Device
    swaps: bool
    is_compiled: bool
    may_skip: bool

    @functools.cached_property
    def margins(self) -> dict[ChunkSweep, Margins]:
        return {sweep: Margins(self.graph, sweep) for sweep in self.sweeps}

    @functools.cached_property
    def bands(self) -> dict[ChunkSweep, list[Band]]:
        """A band's width depends on data, so a GPU's host would wait for it at every chunk.

        XLA would need a branch for each width, which compiles for long and loses its fusions.
        """
        may_skip = self.may_skip and not (self.is_compiled or self.device.is_gpu)
        return {sweep: self._long_bands(sweep) if may_skip else [] for sweep in self.sweeps}

    def _long_bands(self, sweep: ChunkSweep) -> list[Band]:
        return [
            band
            for band in bands_of(self.graph, sweep)
            if self.planned.of(band.select.outputs[0])[-1] >= costs.FEWEST_KEYS_TO_SKIP
        ]

    @functools.cached_property
    def launches(self) -> int:
        """Those of one chunk, in all sweeps."""
        nodes = (self.graph.nodes[op] for sweep in self.sweeps for op in sweep.ops)
        carried = sum(op in self.graph.carriers for sweep in self.sweeps for op in sweep.ops)
        trips = costs.LAUNCHES_OF_A_TRIP * (len(self.sweeps) + carried)
        return kernels_of(nodes, self.device, self.is_compiled) + trips

    def sizes(self, shapes: Shapes) -> ChunkSizes:
        return _Reading(self, shapes).sizes()


class _Reading:
    def __init__(self, meter: RegionMeter, shapes: Shapes) -> None:
        self.meter, self.graph, self.shapes, self.device = meter, meter.graph, shapes, meter.device
        self.region, self.swaps = meter.sweeps[0].region, meter.swaps
        self.positions = max(self.region.positions(shapes), 1)
        self.crosses = meter.sweeps[0].crosses
        self.tiles = math.prod(
            math.ceil(max(own.positions(shapes), 1) / size) for own, size in self.crosses.items()
        )
        ops = dict.fromkeys(op for sweep in meter.sweeps for op in sweep.ops)
        self.nodes = {op: self._resized(self.graph.nodes[op]) for op in ops}
        carriers = {self.graph.carriers[op] for op in ops if op in self.graph.carriers}
        found = {own: own.sizes(shapes) or own.sizes(meter.planned) for own in carriers}
        self.kernels = {op: sizes for own, sizes in found.items() for op in own.ops if sizes}

    def _resized(self, node: Node) -> Node:
        op, shapes, planned = node.op, self.shapes, self.meter.planned
        if shapes is planned:
            return node
        cut = [x for x, _ in self.graph.cuts(op, self.region.splits[op])]
        growth = max(map(shapes.size, cut)) / max(1, *map(planned.size, cut))
        launch = min(node.cost, self.device.launch_seconds)
        return dataclasses.replace(
            node,
            outputs=tuple(
                Value(v.size and shapes.size(y), y) for v, y in zip(node.outputs, op.outputs)
            ),
            cost=launch + (node.cost - launch) * growth,
            scratch=node.scratch and table.scratch_of(op, shapes.of, self.device),
        )

    def sizes(self) -> ChunkSizes:
        region, nodes, kernels, sweeps = self.region, self.nodes, self.kernels, self.meter.sweeps
        positions, device = self.positions, self.device
        runs = [op for sweep in sweeps for op in sweep.ops]
        terms = [*map(self._terms, sweeps)]
        # A chunk's term of a sum, and what a kernel takes whatever its length.
        fixed = max(max([0, *own]) + sum(own) / 2 for own in terms)
        fixed += max(map(self._whole_copies, sweeps))
        fixed += max([0, *(kernels[op].fixed for op in runs if op in kernels)])
        fixed += max(self._fixed_bytes(op, region.splits[op]) for op in runs)
        states = sum(kernels[op].checkpoint for s in sweeps for op in s.first_runs)
        fixed += self.swaps * costs.COPIES_IN_FLIGHT * states
        in_turn, peak = self._peaks(lambda *_: 1)
        whole, margin_cost = float(peak), 0.0
        in_turn_share = in_turn / whole if whole else 1
        fixed += max(self._band_copies(own, in_chunks=False) for own in sweeps)
        whole += max(self._band_copies(own, in_chunks=True) for own in sweeps)
        if region.has_windows:
            overhead = costs.STRIP_OVERHEAD if region.has_strips else 1
            _, of_margins = self._peaks(self._beyond)
            fixed += overhead * of_margins
            whole, margin_cost = overhead * whole, sum(map(self._margin_cost, sweeps))
        once, in_all = (sum(nodes[op].cost for op in own) for own in (nodes, runs))
        work = sum(max(nodes[op].cost - device.launch_seconds, 0) for op in runs)
        work *= costs.FUSED_TIME_SHARE if self.meter.is_compiled else 1
        launches, crossing = self.tiles * self.meter.launches, sum(map(self._crossing_cost, sweeps))
        efficient = region.efficient_share([nodes[op] for op in runs], self.graph, self.shapes)
        busy = launches * device.busy_kernel_seconds
        return ChunkSizes(
            positions=positions,
            largest=self.shapes.size(region.seed) / positions / self.tiles,
            per_position=whole / positions,
            fixed=fixed,
            checkpoint=0 if self.swaps else states,
            moved=2 * self.tiles * sum(map(sum, terms)),
            launches=launches,
            cost=once,
            busy_chunks=work / busy if busy else math.inf,
            repeated_cost=in_all - once + sum(map(self._copying_cost, sweeps)),
            recomputed=self._recomputed_bytes(),
            margin_cost=margin_cost,
            margin=positions * margin_cost / (in_all + crossing or 1),
            crossing_cost=crossing,
            in_turn_share=in_turn_share,
            replay_cost=0.0 if self.swaps else self._replay_cost(sweeps),
            efficient_share=min(efficient * self.tiles, 1 / costs.FEWEST_LARGE_CHUNKS),
        )

    def _band_copies(self, sweep: ChunkSweep, in_chunks: bool) -> int:
        copies = (x for band in self.meter.bands[sweep] for x in band.copies(self.graph))
        cut = {id(x) for op in sweep.ops for x, _ in self.graph.cuts(op, self.region.splits[op])}
        return sum(self.shapes.size(x) for x in copies if (id(x) in cut) == in_chunks)

    def _recomputed_bytes(self) -> int:
        """What the ops of a later sweep read from those that it runs again."""
        earlier: set[tf.Operation] = set()
        read: dict[int, int] = {}
        for sweep in self.meter.sweeps:
            for op, index in sweep.inner:
                if op not in earlier and (x := self.graph.inputs[op][index]).op in earlier:
                    read[id(x)] = self.shapes.size(x)
            earlier.update(sweep.ops)
        reserves = {self.graph.carriers[op]: own.reserve for op, own in self.kernels.items()}
        return sum(read.values()) + int(sum(reserves.values()) * self.positions)

    def _copying_cost(self, sweep: ChunkSweep) -> float:
        """The time to slice its inputs, to crop or unfold them, and to write its results."""
        margins, size = self.meter.margins[sweep], self.shapes.size
        copied = {(id(y), margins.owned): size(y) for y in sweep.results if self.region.cut_of(y)}
        for op in sweep.ops:
            for index, cut in self.region.splits[op].inputs.items():
                x, margin = self.graph.inputs[op][index], margins.of_input(op, index)
                is_cropped = (op, index) not in sweep.inner or margins.of_op[x.op] != margin
                copies = (is_cropped and (self.tiles > 1 or not self._is_view(x, cut))) + (
                    margin != margins.of_op[op]
                )
                copied[id(x), margin] = max(copies * size(x), copied.get((id(x), margin), 0))
        carriers = self.graph.carriers
        unfolding = (op for op in sweep.ops if op in carriers and op in carriers[op].reads)
        windows = sum(self.kernels[op].working for op in unfolding) * self.positions
        return self.device.moving(2 * sum(copied.values()) + windows)

    def _is_view(self, tensor: tf.Tensor, cut: Cut) -> bool:
        """TensorFlow takes aligned rows from the front axis without copying them."""
        shape = self.shapes.of(tensor)
        is_aligned = math.prod(shape[cut.axis + 1 :]) * tensor.dtype.size % _ALIGNMENT == 0
        dims = self.graph.known.assumed_dims(tensor)[: cut.axis]
        return is_aligned and all(n.static == 1 for n in (*dims, cut.outer))

    def _replay_cost(self, sweeps: Sequence[ChunkSweep]) -> float:
        """Zero unless every sweep that reads the stored states runs from the last chunk back."""
        graph, cost = self.graph, 0.0
        stored = (op for sweep in self.meter.sweeps for op in sweep.first_runs)
        if any(self.region.direction(op, graph) < 0 or graph.axes[op].forward for op in stored):
            return 0.0
        for sweep in sweeps:
            if replayed := sweep.replayed:
                needed = sweep.needed_by(replayed, graph)
                is_backward = {op: self.region.direction(op, graph) < 0 for op in sweep.ops}
                if not any(is_backward.values()) or any(map(is_backward.get, needed)):
                    return 0.0
                cost += sum(self.nodes[op].cost for op in needed)
        return cost

    def _pieces(self, op: tf.Operation, split: Split) -> Pieces | None:
        return Pieces.for_split(self.graph.axes[op].pieces, split)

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

        return min(table.scratch_of(op, shape_of, self.device), self.nodes[op].scratch)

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

    def _peaks(self, along: Callable[[tf.Operation, Margin], float]) -> tuple[int, int]:
        """The most that a sweep takes op after op, and as its ops may really run."""
        runs = [self._nodes_of(sweep, along) for sweep in self.meter.sweeps]
        in_turn = max(memory.simulate(nodes, ()).peak for nodes in runs)
        if self.meter.is_compiled:
            return in_turn, in_turn
        return in_turn, max(in_turn, *map(memory.peak_side_by_side, runs))

    def _nodes_of(
        self, sweep: ChunkSweep, along: Callable[[tf.Operation, Margin], float]
    ) -> list[Node]:
        """The ops of `sweep`, sized as `along` gives each margin its share of the axis."""
        graph, region, margins = self.graph, sweep.region, self.meter.margins[sweep]
        positions = self.positions * along(sweep.ops[0], OWNED)

        def share(op: tf.Operation, frame: Frame) -> float:
            return along(op, frame[0]) * self._across(op, frame)

        values: dict[object, Value] = {}
        nodes: list[Node] = []
        turn = Value()
        for op in sweep.ops:
            inputs, split, own = [], region.splits[op], share(op, margins.of_op[op])
            for index, tensor in enumerate(graph.inputs[op]):
                cut, margin = split.inputs.get(index), margins.of_input(op, index)
                key = id(tensor), margin, None if (op, index) in sweep.inner else (cut,)
                if key not in values:  # All the slices are read at the start.
                    size = self.shapes.size(tensor) if cut else 0
                    values[key] = Value(int(size * share(op, margin)), tensor)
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
                if (forward := graph.axes[op].forward) is None:
                    values[op] = Value(int(kernel.reserve * positions))
                    outputs.append(values[op])
                else:
                    inputs.append(values[forward])
            if region.takes_turns(op):
                inputs.append(turn)
                outputs.append(turn := Value())
            changes = {"inputs": tuple(inputs), "outputs": tuple(outputs), "scratch": working}
            nodes.append(dataclasses.replace(node, **changes))  # type: ignore[arg-type]
            for tensor, made in zip(op.outputs, outputs):
                for margin in sorted(margins.wanted[id(tensor)]):
                    values[id(tensor), margin, None] = made
                    if margin != margins.of_op[op] and split.outputs:
                        crop = Value(int(self.shapes.size(tensor) * share(op, margin)), tensor)
                        nodes.append(Node(None, (made,), (crop,)))
                        values[id(tensor), margin, None] = crop
        return nodes

    def _margin_cost(self, sweep: ChunkSweep) -> float:
        return self.tiles * sum(
            self.nodes[op].cost * self._beyond(op, frame[0]) * self._across(op, frame)
            for op, frame in self.meter.margins[sweep].of_op.items()
        )

    def _crossing_cost(self, sweep: ChunkSweep) -> float:
        """The time that tiles spend on their margins along the further axes."""
        frames = self.meter.margins[sweep].of_op.items() if self.crosses else ()
        return sum(
            self.nodes[op].cost * (self.tiles * self._across(op, own) - 1) for op, own in frames
        )

    def _across(self, op: tf.Operation, frame: Frame) -> float:
        """The share of a strip that a tile has."""
        return math.prod(
            min(size / max(own.positions(self.shapes), 1) + self._beyond(op, margin, own), 1)
            for (own, size), margin in zip(self.crosses.items(), frame[1:])
        )

    def _beyond(
        self, op: tf.Operation, margin: Margin, other: ChunkedRegion | None = None
    ) -> float:
        """The share of the axis, or of an `other`, that a strip has besides its own positions."""
        region, length, excess = other or self.region, self.shapes.length, 0.0
        positions = max(other.positions(self.shapes), 1) if other else self.positions
        for tensor, cut in self.graph.cuts(op, region.splits[op]) if margin.has_excess else ():
            rows = self.shapes.of(tensor)[cut.axis] / max(length(cut.outer * cut.inner), 1)
            excess = max(excess, rows - positions)
        return min((float(margin.before + margin.after) + excess) / positions, 1.0)
