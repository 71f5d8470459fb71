"""Gives a tensor a shape in which each axis that is cut stands alone, whatever reshapes merged."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tf_memsave._ops import extents
from tf_memsave._ops.axes import Cut, Dims
from tf_memsave._ops.extents import Extent

# Where a tensor has each of a sweep's axes, if it does.
Cuts: TypeAlias = tuple[Cut | None, ...]


class Side(NamedTuple):
    """Axis `at` of a view, which has `rows`, and `inner` of them for a position."""

    at: int
    rows: Extent
    inner: Extent
    is_mirrored: bool

    def excess(self, positions: Extent) -> Extent:
        return (self.rows - positions * self.inner).assumed


class View(NamedTuple):
    """The axes that are not cut are merged. With none in front, rows are taken without a copy.

    Attributes:
      sides: By the number of the sweep's axis, from the outermost in memory to the innermost.
    """

    dims: list[Extent]
    sides: dict[int, Side]


def view_of(dims: Dims, cuts: Sequence[Cut | None]) -> View | None:
    """None if the positions of one axis do not each hold whole rows of the next."""
    present = [(number, cut) for number, cut in enumerate(cuts) if cut]
    present.sort(key=lambda own: _depth(own[1]))
    view, passed = View([], {}), 0
    for (number, cut), following in zip(present, [*(cut for _, cut in present[1:]), None]):
        before = extents.product([*dims[passed : cut.axis], cut.outer]).assumed
        if passed <= cut.axis and before.static != 1:
            view.dims.append(before)
        held = following.rows(dims) if following and following.axis == cut.axis else extents.ONE
        rows, inner = cut.rows(dims).over(held), cut.inner.assumed.over(held)
        if rows is None or inner is None:
            return None
        view.sides[number] = Side(len(view.dims), rows, inner, cut.is_mirrored)
        view.dims.append(rows)
        passed = cut.axis + 1
    view.dims.append(extents.product(dims[passed:]).assumed)
    return view


def _depth(cut: Cut) -> tuple[int, int, int]:
    """Of two cuts in one axis, the inner has a multiple of the other's blocks."""
    blocks = cut.outer.assumed
    return cut.axis, len(blocks.unknowns), blocks.factor
