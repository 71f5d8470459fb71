"""The shapes that a step is planned for, where those of its inputs are unknown."""

import itertools
import math
from typing import NamedTuple

from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.shapes import InputShapes, Shapes
from tf_memsave._schedule import costs


class Suppositions(NamedTuple):
    """Each factor is on the unknown lengths of the `usual` inputs, or else on their batch size.

    Attributes:
      usual: Those of earlier traces if they `are_seen`, and else nominal ones.
      planned: Where the graph is planned. The lengths seen so far say little of those to come.
      far: Where a budget should still hold.
      likely: Where the step should be fast.
    """

    usual: InputShapes
    unknown_axes: dict[int, list[int]]
    are_seen: bool
    planned: float = 1
    far: float = 1
    likely: float = 1

    @classmethod
    def of(cls, shapes: Shapes, notes: GraphNotes) -> "Suppositions":
        usual = {id(x): tuple(max(n, 1) for n in shapes.of(x)) for x in shapes.inputs}
        axes = {id(x): [i for i, n in enumerate(x.shape) if n is None] for x in shapes.inputs}
        found = cls(usual, axes, usual.keys() <= notes.assumed_shapes.keys())
        lengths = [[usual[key][axis] for axis in own if axis] for key, own in axes.items()]
        if not (count := max(map(len, lengths))):
            growth = 1 if notes.is_fit else costs.PLANNED_GROWTH
            return found._replace(planned=growth, far=growth)
        # The positions of a sequence, an image or a volume grow by the same factor.
        long = costs.LONG_SIDES[min(count, len(costs.LONG_SIDES)) - 1]
        least = max(costs.PLANNED_GROWTH ** (1 / count), long / max(itertools.chain(*lengths)))
        planned = 2 ** math.ceil(math.log2(least))  # It keeps a length divisible by any stride.
        far = planned * costs.FAR_GROWTH ** (1 / count)
        return found._replace(planned=planned, far=far, likely=costs.LIKELY_GROWTH)

    def at(self, factor: float, rows: int | None = None) -> InputShapes:
        """`rows` is for a batch size that is unknown beside some lengths."""
        has_lengths = any(map(any, self.unknown_axes.values()))
        shapes = {key: list(shape) for key, shape in self.usual.items()}
        for key, shape in shapes.items():
            for axis in self.unknown_axes[key]:
                grows = axis or not has_lengths
                shape[axis] = max(int(shape[axis] * factor), 1) if grows else rows or shape[axis]
        return {key: tuple(shape) for key, shape in shapes.items()}

    def trials(self) -> list[tuple[InputShapes, float]]:
        """The inputs at which a budget should hold, the most important first.

        Where it holds for no plan, peaks within the factor beside them count as equal.
        """
        slack = costs.NEAR_LOWEST_SHORTFALL
        ahead = [
            (self.at(self.far, 1), slack),
            (self.at(self.planned), 1),
            (self.at(self.far), slack),
        ]
        return [(self.usual, 1), *ahead] if self.are_seen else ahead

    def as_seen(self) -> "Suppositions":
        return self._replace(planned=1, far=self.likely)
