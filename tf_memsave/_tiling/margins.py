"""How far beyond its own positions each op of a sweep runs."""

import collections
import math
from fractions import Fraction

import tensorflow as tf

from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.sweeps import ChunkSweep

OWNED = Fraction(0)


class Margins:
    """How many positions beyond the owned ones, on each side, the parts of a sweep cover.

    Attributes:
      of_op: The strip that each op runs on.
      wanted: For each tensor that the sweep makes, by `id`, the strips that are read of it.
    """

    def __init__(self, graph: StepGraph, sweep: ChunkSweep) -> None:
        self._splits = sweep.region.splits
        self.of_op: dict[tf.Operation, Fraction] = {}
        self.wanted: dict[int, set[Fraction]] = collections.defaultdict(set)
        for tensor in sweep.results:
            self.wanted[id(tensor)].add(OWNED)
        for op in reversed(sweep.ops):
            split, axes = self._splits[op], graph.known.axes[op]
            needed = max([OWNED, *(m for y in op.outputs for m in self.wanted[id(y)])])
            # A rule that emits its own ops may count whole positions.
            steps = 1 if axes.emit and split.window is None else split.steps
            reach = split.window.reach if split.window else 0
            self.of_op[op] = Fraction(math.ceil(needed * steps) + reach, steps)
            for index, tensor in enumerate(graph.inputs[op]):
                if (op, index) in sweep.inner:
                    self.wanted[id(tensor)].add(self.of_input(op, index))

    def of_input(self, op: tf.Operation, index: int) -> Fraction:
        window = self._splits[op].window
        return OWNED if window and window.summed == index else self.of_op[op]
