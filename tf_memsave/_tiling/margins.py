"""How far beyond its own positions each op of a sweep runs.

The rows that a chunk *owns* partition each tensor, and only they are written or summed. An op that
slides runs on a wider strip, by the margin that its readers need and by its own reach. That is the
traced op with its own padding, so the rows near a cut edge come out wrong, and are cropped.
"""

import collections
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.regions import ChunkedRegion
from tf_memsave._tiling.sweeps import ChunkSweep


class Margin(NamedTuple):
    """A strip has so many positions `before` and `after` those of its chunk.

    If it `has_excess`, it is what the op would get if the axis had only the strip's positions.
    Otherwise only the last chunk has the rows that are left over.
    """

    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)
    has_excess: bool = False

    def wider(self, reach: Iterable[int], steps: int) -> "Margin":
        before, after = (own + Fraction(n, steps) for own, n in zip(self[:2], reach))
        return Margin(before, after, True)

    def in_whole(self, steps: int) -> "Margin":
        before, after = (Fraction(math.ceil(own * steps), steps) for own in self[:2])
        return Margin(before, after, self.has_excess)


OWNED = Margin()
# A margin along each of a sweep's axes.
Frame: TypeAlias = tuple[Margin, ...]


def _covering(margins: Iterable[Margin]) -> Margin:
    return Margin(*map(max, zip(*margins)))


class Margins:
    """The strips of one sweep.

    Attributes:
      of_op: The strip that each op runs on.
      wanted: For each tensor that the sweep makes, by `id`, the strips that are read of it.
    """

    def __init__(self, graph: StepGraph, sweep: ChunkSweep) -> None:
        self._axes = [_AlongAnAxis(graph, sweep, region) for region in sweep.regions]
        self.owned: Frame = (OWNED,) * len(self._axes)
        self.of_op = {op: tuple(own.of_op[op] for own in self._axes) for op in sweep.ops}
        self.wanted: dict[int, set[Frame]] = collections.defaultdict(set)
        for tensor in sweep.results:
            self.wanted[id(tensor)].add(self.owned)
        for op, index in sweep.inner:
            self.wanted[id(graph.inputs[op][index])].add(self.of_input(op, index))

    def of_input(self, op: tf.Operation, index: int) -> Frame:
        return tuple(own.of_input(op, index) for own in self._axes)


class _AlongAnAxis:
    def __init__(self, graph: StepGraph, sweep: ChunkSweep, region: ChunkedRegion) -> None:
        self._splits = region.splits
        self.of_op = dict.fromkeys(sweep.ops, OWNED)
        wanted: dict[int, set[Margin]] = collections.defaultdict(set)
        # The parts that must be right. They are less where a slice is going to drop some rows.
        right: dict[int, list[Margin]] = collections.defaultdict(list)
        for tensor in sweep.results:
            wanted[id(tensor)].add(OWNED)
            right[id(tensor)].append(OWNED)
        has_windows = region.has_windows
        for op in reversed(sweep.ops):
            needed = OWNED
            if has_windows:
                outputs = [*map(id, op.outputs)]
                read = _covering([OWNED, *(m for y in outputs for m in wanted[y])])
                needed = self._widen(op, read, _covering([m for y in outputs for m in right[y]]))
            for index, tensor in enumerate(graph.inputs[op]):
                if (op, index) in sweep.inner:
                    wanted[id(tensor)].add(self.of_input(op, index))
                    right[id(tensor)].append(OWNED if self._is_summed(op, index) else needed)

    def of_input(self, op: tf.Operation, index: int) -> Margin:
        return OWNED if self._is_summed(op, index) else self.of_op[op]

    def _is_summed(self, op: tf.Operation, index: int) -> bool:
        window = self._splits[op].window
        return window is not None and window.summed == index

    def _widen(self, op: tf.Operation, read: Margin, right: Margin) -> Margin:
        """Settles the strip of `op`. Returns the part of its inputs that must be right."""
        window, steps = self._splits[op].window, self._splits[op].steps or 1
        if window is None:
            self.of_op[op] = read.in_whole(steps)
            return right if traits.has(op, Trait.VIEW) else self.of_op[op]
        self.of_op[op] = _covering([read, right.wider(window.reach, steps)]).in_whole(steps)
        return self.of_op[op].wider([min(n, 0) for n in window.reach], steps)
