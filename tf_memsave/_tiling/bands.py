"""Finds the ops of attention that may skip the keys which a chunk's mask rules out.

A softmax over masked scores is zero at those keys, and so is all that vanishes with it. Such ops
run on the *band* of keys from the first that the mask allows to the last. A tensor may leave the
band only by a sum over the keys, or by being padded with the zeros that it has outside.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_memsave._ops import table, traits
from tf_memsave._ops.axes import Cut, Split
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.sweeps import ChunkSweep


class Band(NamedTuple):
    """The mask is the condition of `select`.

    Attributes:
      allows: The value that the mask has at the keys to keep.
      splits: How the keys lie in each op that runs on the band.
      padded: The ids of the tensors that are read outside it.
      needs_a_key: Whether a query with no key at all, whose softmax is even, needs the whole axis.
    """

    select: tf.Operation
    allows: bool
    splits: dict[tf.Operation, Split]
    padded: set[int]
    needs_a_key: bool

    def copies(self, graph: StepGraph) -> list[tf.Tensor]:
        """The tensors that are sliced to the band or padded from it."""
        read = (graph.inputs[op][i] for op, split in self.splits.items() for i in split.inputs)
        sliced = {id(x): x for x in read if x.op not in self.splits}
        return [
            *sliced.values(),
            *(op.outputs[0] for op in self.splits if id(op.outputs[0]) in self.padded),
        ]


class _Is(enum.IntEnum):
    """What is known of a tensor on the band. Each implies those before it."""

    RIGHT_WHERE_ALLOWED = enum.auto()
    RIGHT = enum.auto()
    ZERO_OUTSIDE = enum.auto()
    ZERO_WHERE_MASKED = enum.auto()


def bands_of(graph: StepGraph, sweep: ChunkSweep) -> list[Band]:
    found: list[Band] = []
    for softmax in () if sweep.region.has_windows else sweep.ops:
        if softmax.type == "Softmax" and (softmax, 0) in sweep.inner:
            taken = {op for band in found for op in band.splits}
            options = _BandFinder(graph, sweep, softmax).options(taken)
            found += sorted(options, key=lambda band: -len(band.splits))[:1]
    return found


def _scalar(tensor: tf.Tensor) -> float:
    """The one value that fills `tensor`, or NaN."""
    op = tensor.op
    if op.type in ("Cast", "Fill"):
        return _scalar(op.inputs[-1]) if tensor.dtype.is_floating else np.nan
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return 0 if op.type == "ZerosLike" else np.nan if value is None else float(value)


class _BandFinder:
    def __init__(self, graph: StepGraph, sweep: ChunkSweep, softmax: tf.Operation) -> None:
        self._graph, self._sweep, self._softmax = graph, sweep, softmax
        self._select = graph.inputs[softmax][0].op
        self._results = {*map(id, sweep.results)}

    def options(self, taken: set[tf.Operation]) -> Iterator[Band]:
        graph, select, region = self._graph, self._select, self._sweep.region
        if select.type != "SelectV2":
            return
        mask, *branches = graph.inputs[select]
        rank = graph.known.rank(select.outputs[0])
        cut = region.cut_of(select.outputs[0])
        # All heads have the same mask, so their chunks would look for a band in vain.
        if not cut or cut.axis not in (0, rank - 2) or 0 not in region.splits[select].inputs:
            return
        if not graph.carriers.keys().isdisjoint(self._sweep.needed_by([mask.op], graph)):
            return
        for allows, (scores, filler) in zip((True, False), (branches, branches[::-1])):
            if _scalar(filler) <= costs.MASKED_SCORE and self._is_unbiased(scores):
                for needs_a_key in (False, True):
                    yield from self._widest(allows, needs_a_key, set(taken))

    def _is_unbiased(self, scores: tf.Tensor) -> bool:
        """A bias may be a second mask, which puts the allowed scores as low as the others."""
        while not traits.has(scores.op, Trait.MATRIX_PRODUCT):
            operands = [x for x in self._graph.inputs.get(scores.op, ()) if x.dtype.is_floating]
            operands = [x for x in operands if x.shape.rank != 0]
            if len(operands) != 1:
                return False
            [scores] = operands
        return True

    def _widest(self, allows: bool, needs_a_key: bool, banned: set[tf.Operation]) -> Iterator[Band]:
        while self._softmax in (splits := self._with_sources(self._readers(banned), banned)):
            padded = {id(op.outputs[0]) for op in splits if self._leaves(op, splits)}
            band = Band(self._select, allows, splits, padded, needs_a_key)
            if (offender := self._first_to_go_wrong(band)) is None:
                yield band
                return
            banned.add(offender)

    def _split(self, op: tf.Operation, index: int, is_output: bool, cut: Cut) -> Split | None:
        """How `op` runs on some of the keys, if it can do so without knowing which."""
        graph = self._graph
        if op is self._softmax:
            return graph.axes[op].along(-1, False)
        if not (traits.has(op, Trait.POINTWISE) or table.record_of(op).vanishes_with):
            return None
        if (split := graph.split(op, index, is_output, cut)) is None:
            return None
        own = self._sweep.region.splits[op]
        sides = (split.inputs, own.inputs), (split.outputs, own.outputs)
        is_apart = all(
            keys == Cut(keys.axis) and not (i in chunks and chunks[i].axis == keys.axis)
            for cuts, chunks in sides
            for i, keys in cuts.items()
        )
        return split if is_apart else None

    def _on_band(self, op: tf.Operation, splits: dict[tf.Operation, Split]) -> dict[int, Cut]:
        """The inputs of `op` that are made on the band, with the place of their keys."""
        sources = ((i, x.op) for i, x in enumerate(self._graph.inputs[op]))
        return {
            i: splits[source].outputs[0]
            for i, source in sources
            if (op, i) in self._sweep.inner and source in splits and splits[source].outputs
        }

    def _readers(self, banned: set[tf.Operation]) -> dict[tf.Operation, Split]:
        """The select, and all that reads the keys after it."""
        keys = Cut(self._graph.known.rank(self._select.outputs[0]) - 1)
        first = self._split(self._select, 0, True, keys)
        if not first or 0 not in first.inputs or self._select in banned:
            return {}
        splits = {self._select: first}
        for op in self._sweep.ops:
            if op not in banned and (cuts := self._on_band(op, splits)):
                index, cut = next(iter(cuts.items()))
                split = self._split(op, index, False, cut)
                if split and cuts.items() <= split.inputs.items():
                    splits[op] = split
        return splits

    def _with_sources(
        self, readers: dict[tf.Operation, Split], banned: set[tf.Operation]
    ) -> dict[tf.Operation, Split]:
        """Adds the products that only `readers` need, and the ops between. All in order."""
        found, mask = dict(readers), self._graph.inputs[self._select][0]
        for op in reversed(self._sweep.ops):
            if op in found or op in banned or op is mask.op or id(op.outputs[0]) in self._results:
                continue
            cuts = {found[own].inputs.get(i) if own in found else None for own, i in self._uses(op)}
            cut = cuts.pop() if len(cuts) == 1 else None
            if cut and (split := self._split(op, 0, True, cut)):
                found[op] = split
        splits: dict[tf.Operation, Split] = {}
        for op in filter(found.__contains__, self._sweep.ops):
            # Noise is drawn whole, and its mask is less to slice.
            if op in readers or traits.has(op, Trait.MATRIX_PRODUCT) or self._on_band(op, splits):
                splits[op] = found[op]
        return splits

    def _uses(self, op: tf.Operation) -> list[tuple[tf.Operation, int]]:
        return [use for use in self._graph.readers[id(op.outputs[0])] if use in self._sweep.inner]

    def _leaves(self, op: tf.Operation, splits: dict[tf.Operation, Split]) -> bool:
        is_read = any(reader not in splits for reader, _ in self._uses(op))
        return bool(splits[op].outputs) and (is_read or id(op.outputs[0]) in self._results)

    def _first_to_go_wrong(self, band: Band) -> tf.Operation | None:
        facts: dict[tf.Operation, _Is] = {}
        for op, split in band.splits.items():
            inputs, cuts = self._graph.inputs[op], self._on_band(op, band.splits)
            given = [facts[x.op] if i in cuts else _Is.RIGHT for i, x in enumerate(inputs)]
            facts[op] = self._fact(op, given, band)
            is_zero = facts[op] >= _Is.ZERO_OUTSIDE
            if not traits.has(op, Trait.POINTWISE) and min(given) < _Is.RIGHT:
                return op
            if not is_zero and (not split.outputs or id(op.outputs[0]) in band.padded):
                return op
        return None

    def _fact(self, op: tf.Operation, given: list[_Is], band: Band) -> _Is:
        inputs = self._graph.inputs[op]
        if op is self._softmax:
            return _Is.ZERO_WHERE_MASKED if band.needs_a_key else _Is.RIGHT_WHERE_ALLOWED
        if op.type == "SelectV2":
            given = [
                _Is.ZERO_WHERE_MASKED if _scalar(x) == 0 else own for x, own in zip(inputs, given)
            ]
            is_mask = inputs[0] is self._graph.inputs[self._select][0]
            if is_mask and given[1 + band.allows] is _Is.ZERO_WHERE_MASKED:
                return _Is.ZERO_WHERE_MASKED
            return min(given[1:]) if given[0] >= _Is.RIGHT else given[0]
        if op.type in ("AddN", "AddV2", "Sub"):
            return min(given)
        zeros = max(given[table.record_of(op).vanishes_with or slice(0)], default=_Is.RIGHT)
        if not traits.has(op, Trait.POINTWISE):  # Its values may no longer line up with the mask.
            return min(zeros, _Is.ZERO_OUTSIDE)
        if zeros is _Is.ZERO_WHERE_MASKED or min(given) >= _Is.RIGHT:
            return zeros
        return min(given)
