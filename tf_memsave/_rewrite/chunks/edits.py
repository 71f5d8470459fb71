"""Rewires a graph to read from sweeps, and back."""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_memsave._analysis.extents import Lengths, Measured
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._rewrite.chunks.stand_in import ChunkStandIn, RegionRun
from tf_memsave._tf import internals
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.sweeps import ChunkSweep


class Rewiring:
    """Every edit swaps a tensor for one that serves as well, so the graph is always right."""

    def __init__(
        self,
        notes: GraphNotes,
        graph: StepGraph,
        sweeps: Sequence[ChunkSweep],
        runs: Mapping[ChunkedRegion, RegionRun],
    ) -> None:
        self._notes, self._graph = notes, graph
        self._replaced: dict[int, tf.Tensor] = {}
        self.stand_ins: list[ChunkStandIn] = []
        inside = {op for region in runs for op in region.splits}
        self._replace_measures(inside)
        for sweep in sweeps:
            with self._beside(sweep.region.seed.op):
                stand_in = ChunkStandIn(runs[sweep.region], sweep, self._replaced)
            notes.stand_ins.remove(stand_in)
            self.stand_ins.append(stand_in)
            self._replaced.update(zip(map(id, sweep.results), stand_in.results[0]))
            for traced, result in zip(sweep.results, stand_in.results[0]):
                if not result.shape.is_fully_defined():
                    notes.assumed_shapes[id(result)] = runs[sweep.region].shapes.of(traced)
            if backward := [op for op in sweep.ops if graph.nodes[op].gradient_call is not None]:
                notes.note_backward([stand_in.op], like=backward[-1])
        traced_tensors = {id(t): t for op in graph.nodes for t in op.outputs}
        notes.traced_tensors |= {id(new): traced_tensors[k] for k, new in self._replaced.items()}
        readers = [op for op in [*graph.nodes, *graph.hidden] if op not in inside]
        self._edits = [
            (op, index, old, new)
            for op in [*readers, *graph.forwarders, *(own.op for own in self.stand_ins)]
            for index, old in enumerate(op.inputs)
            if (new := self._instead(old, inside)) is not old
        ]
        self._hints = {
            op: op.control_inputs for op in readers if not inside.isdisjoint(op.control_inputs)
        }

    def apply(self) -> None:
        self._notes.stand_ins += self.stand_ins
        for op, index, _, new in self._edits:
            internals.update_input(op, index, new)
        for op in self._hints:
            internals.set_control_inputs(op, self._graph.control_inputs(op))

    def undo(self) -> None:
        self._notes.stand_ins[:] = [s for s in self._notes.stand_ins if s not in self.stand_ins]
        for op, index, old, _ in self._edits:
            internals.update_input(op, index, old)
        for op, control_inputs in self._hints.items():
            internals.set_control_inputs(op, control_inputs)

    def _instead(self, tensor: tf.Tensor, inside: set[tf.Operation]) -> tf.Tensor:
        graph = self._graph
        # An `IdentityN` would keep all its inputs alive for the sake of one.
        while tensor.op in graph.forwarders and any(
            graph.source(other).op in inside for other in tensor.op.inputs
        ):
            tensor = tensor.op.inputs[tensor.value_index]
        return self._replaced.get(id(tensor), tensor)

    def _replace_measures(self, inside: set[tf.Operation]) -> None:
        """Gets the shapes of a region's tensors, and of those after it, without running it."""
        graph, later = self._graph, set(inside)
        made: dict[str, Measured] = collections.defaultdict(dict)
        found: dict[Hashable, tf.Tensor] = {}
        for op in graph.nodes:
            if later.isdisjoint([*(x.op for x in graph.inputs[op]), *graph.waits_for(op)]):
                continue
            later.add(op)
            for output in op.outputs if op in graph.measures else ():
                is_pattern = op in graph.patterns
                extents = graph.known.dims(output) if is_pattern else graph.known.value(output)
                key = op.device, is_pattern, output.dtype, output.shape.rank, *extents
                if key not in found:
                    with self._beside(op):
                        lengths = Lengths(graph.measures[op], made[op.device])
                        found[key] = self._measured(output, lengths)
                self._replaced[id(output)] = found[key]

    def _measured(self, tensor: tf.Tensor, lengths: Lengths) -> tf.Tensor:
        known = self._graph.known
        if tensor.op in self._graph.patterns:
            return tf.zeros([*map(lengths.exact, known.dims(tensor))], tensor.dtype)
        numbers = [lengths.exact(n, tensor.dtype) for n in known.value(tensor)]
        return tf.convert_to_tensor(numbers if tensor.shape.rank else numbers[0], tensor.dtype)

    @contextlib.contextmanager
    def _beside(self, op: tf.Operation) -> Iterator[None]:
        graph = self._notes.graph
        with (
            graph.device(None),
            graph.device(op.device),
            internals.without_control_dependencies(graph),
            graph.name_scope("memsave_chunks/"),
        ):
            yield
