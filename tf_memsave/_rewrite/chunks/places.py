"""Works out which rows of a tensor a chunk takes.

At a border of the axis a strip is moved inwards, which keeps its size and puts the op's own padding
where it belongs.
"""

from typing import NamedTuple

from tf_memsave._analysis.lengths import Lengths
from tf_memsave._loops.sweeps.chunks import Positions
from tf_memsave._ops.extents import ZERO, Extent
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.shapes import is_known_to_be, maximum, minimum
from tf_memsave._tiling.margins import Margin
from tf_memsave._tiling.views import Side


class Place(NamedTuple):
    start: Index
    size: Index


class Places:
    """Where the strips of one chunk lie along an axis of `length` positions."""

    def __init__(self, length: Extent, positions: Positions, lengths: Lengths) -> None:
        self._extent, self._positions, self._evaluate = length, positions, lengths.assumed
        self._length = lengths.assumed(length)
        self._known: dict[tuple[Extent, Extent, bool, Margin], Place] = {}

    def of(self, side: Side, margin: Margin) -> Place:
        """Equal strips get the very same answer."""
        excess = side.excess(self._extent)
        margin = margin._replace(has_excess=margin.has_excess and excess != ZERO)
        if (key := (excess, side.inner, side.is_mirrored, margin)) not in self._known:
            inner, positions = self._evaluate(side.inner), self._positions
            start, size, total = (times(n, inner) for n in (*positions[1:3], self._length))
            if side.is_mirrored:
                start = total - start - size
            if margin.before or margin.after:
                before, after = (inner // n.denominator * n.numerator for n in margin[:2])
                size = minimum(size + (before + after), total)
                start = minimum(maximum(start - before, 0), total - size)
            if excess != ZERO:
                size += times(
                    self._evaluate(side.rows) - total, margin.has_excess or self._is_last()
                )
            self._known[key] = Place(start, size)
        return self._known[key]

    def _is_last(self) -> Index:
        positions = self._positions
        if internals.in_xla_context():
            return int(positions.is_apart)
        return (positions.start + positions.size) // self._length


def times(number: Index, factor: Index) -> Index:
    return (
        number if is_known_to_be(factor, 1) else 0 if is_known_to_be(factor, 0) else number * factor
    )
