"""Puts the sweeps of a tiling into the graph, in the place of their ops."""

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_memsave._analysis.lengths import Lengths, Measured
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._ops.extents import Extent
from tf_memsave._rewrite.chunks.stand_in import ChunkStandIn, RegionRun
from tf_memsave._tf import internals, placement
from tf_memsave._tf.sharing import shared_arithmetic
from tf_memsave._tiling.tiling import ShapeOf, Tiling


class Rewiring:
    """Every edit swaps a tensor for one that serves as well, so the graph is always right.

    Attributes:
      ops: What was made for each op of the tiled dataflow that is not as it was traced.
      tensors: What takes the place of traced tensors, by their `id`.
    """

    def __init__(self, notes: GraphNotes, tiling: Tiling) -> None:
        self._notes, self._tiling, self._graph = notes, tiling, tiling.graph
        self.ops: dict[Any, tf.Operation] = {}
        self.tensors: dict[int, tf.Tensor] = {}
        self._measured: dict[str, Measured] = {}
        with shared_arithmetic():
            self._replace_measures()
            self._add_sweeps()
        graph, inside = self._graph, tiling.inside
        readers = [op for op in [*graph.nodes, *graph.hidden] if op not in inside]
        for op in [*readers, *graph.forwarders]:
            for index, old in enumerate(op.inputs):
                if (new := self._instead(old)) is not old:
                    internals.update_input(op, index, new)
        for op in readers:
            if not inside.isdisjoint(op.control_inputs):
                internals.set_control_inputs(op, graph.control_inputs(op))

    def _instead(self, tensor: tf.Tensor) -> tf.Tensor:
        tensor = self._tiling.past_forwarders(tensor)
        return self.tensors.get(id(tensor), tensor)

    def _lengths(self, extents: list[Extent], device: str) -> Lengths:
        def shape_of(source: tf.Tensor) -> tf.Tensor:
            if (key := ShapeOf(id(source), device)) not in self.ops:
                self.ops[key] = tf.raw_ops.Shape(input=source).op
            return self.ops[key].outputs[0]

        return Lengths(extents, self._measured.setdefault(device, {}), shape_of)

    def _replace_measures(self) -> None:
        graph = self._graph
        found: dict[Hashable, tf.Tensor] = {}
        for op in self._tiling.measures:
            with placement.beside(op, "memsave_chunks/"):
                lengths, results = self._lengths(graph.measures[op], op.device), []
                for output in op.outputs:
                    is_pattern = op in graph.patterns
                    own = graph.known.dims(output) if is_pattern else graph.known.value(output)
                    key = op.device, is_pattern, output.dtype, output.shape.rank, *own
                    if key not in found and is_pattern:
                        found[key] = tf.zeros([*map(lengths.exact, own)], output.dtype)
                    elif key not in found:
                        numbers = [lengths.exact(n, output.dtype) for n in own]
                        value = numbers if output.shape.rank else numbers[0]
                        found[key] = tf.convert_to_tensor(value, output.dtype)
                    results.append(found[key])
                # An op of its own, which the plan may hold back.
                self.ops[op] = (
                    tf.identity_n(results) if results[1:] else [tf.identity(results[0])]
                )[0].op
            self.tensors.update(zip(map(id, op.outputs), self.ops[op].outputs))

    def _add_sweeps(self) -> None:
        tiling = self._tiling
        runs = {region: RegionRun(tile, self._notes.host) for region, tile in tiling.tiles.items()}
        for sweep in tiling.sweeps:
            seed = sweep.region.seed.op
            with placement.beside(seed, "memsave_chunks/"):
                lengths = self._lengths(sweep.extents(self._graph), seed.device)
                stand_in = ChunkStandIn(runs[sweep.region], sweep, lengths, self._instead)
            self.ops[sweep] = stand_in.op
            self.tensors.update(zip(map(id, sweep.results), stand_in.results[0]))
