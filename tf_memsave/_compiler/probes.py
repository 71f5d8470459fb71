"""Describes a step with unknown input shapes at a few definite ones, to learn how it grows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._analysis.capture import Capture
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.growth import Growth

InputShapes: TypeAlias = dict[int, tuple[int, ...]]

# Growth is checked at these multiples of the usual size and of the planned one. Neither is a power
# of two, which padding would leave as it is.
_NEAR, _FAR = 1.5, 3


class Dimension(NamedTuple):
    """An unknown axis of an input, with the size that an earlier trace had or that is assumed."""

    tensor: tf.Tensor
    axis: int
    usual: int


@dataclasses.dataclass(frozen=True)
class Scale:
    """Dimensions that are taken to grow together. The step is planned at `factor` x the usual."""

    dimensions: Sequence[Dimension]
    factor: int

    @property
    def probed(self) -> float:
        """Where the step is described a second time, relative to where it is planned."""
        return 1 / self.factor if self.factor > 1 else 2

    @property
    def near(self) -> float:
        usual = min(d.usual for d in self.dimensions)
        return math.ceil(_NEAR * usual) / usual / self.factor

    @property
    def far(self) -> float:
        return _FAR if self.factor > 1 else 1

    @property
    def ladder(self) -> list[float]:
        """Where sizes that follow no formula are probed: at each doubling, and at the checks."""
        usual = min(d.usual for d in self.dimensions)
        multiples = (2.0**n for n in range(-3, self.factor.bit_length() + 1))
        doublings = (n / self.factor for n in multiples if (n * usual).is_integer())
        return sorted({*doublings, self.near, self.far} - {1, self.probed})

    def of(self, shapes: InputShapes) -> float:
        """The largest of its dimensions in `shapes`, relative to where the step is planned."""
        own = (d for d in self.dimensions if id(d.tensor) in shapes)
        return max((shapes[id(d.tensor)][d.axis] / d.usual / self.factor for d in own), default=1)


@dataclasses.dataclass(frozen=True)
class Probes:
    """The step where it is planned, and then once with each of the `scales` changed.

    Attributes:
      rungs: For each of the further `captures`, which scale is changed, and to what.
    """

    scales: Sequence[Scale]
    captures: Sequence[Capture]
    rungs: Sequence[tuple[int, float]] = ()

    @property
    def usual(self) -> list[float]:
        return [1 / scale.factor for scale in self.scales]

    @property
    def likely(self) -> list[float]:
        """Lengths grow beyond those seen, but a batch size mostly varies for the last batch."""
        has_length = (any(d.axis for d in scale.dimensions) for scale in self.scales)
        return [size * costs.LIKELY_GROWTH**n for size, n in zip(self.usual, has_length)]

    @property
    def planned_shapes(self) -> InputShapes:
        return self.shapes_at([1] * len(self.scales))

    def growth(self, quantities: Sequence[Any]) -> Growth:
        """`quantities` has a list of numbers for each capture."""
        planned, *others = quantities
        probed, further = others[: len(self.scales)], others[len(self.scales) :]
        growth = Growth.fit(planned, probed, [scale.probed for scale in self.scales])
        for index in {index for index, _ in self.rungs}:
            ladder = {size: own for (i, size), own in zip(self.rungs, further) if i == index}
            ladder |= {1: planned, self.scales[index].probed: probed[index]}
            growth = growth.refined(index, ladder)
        return growth

    def shapes_at(self, sizes: Sequence[float]) -> InputShapes:
        return _shapes_at(self.scales, sizes)


def large_shapes(first: Capture) -> InputShapes:
    """The lengths seen so far say little of those to come, so a step is planned for long ones."""
    scales = _groupings(first)[0]
    return _shapes_at(scales, [1] * len(scales))


def probe(
    first: Capture, capture_at: Callable[[InputShapes], Capture], *, as_seen: bool = False
) -> Probes | None:
    """None if the inputs' dimensions are tied to each other in a way that no scale follows."""
    for scales in _groupings(first):
        scales = [Scale(scale.dimensions, 1) for scale in scales] if as_seen else scales
        if (found := _Prober(scales, first, capture_at).probes()) is not None:
            return found
    return None


class _Prober:
    """A point is the size of each scale, relative to where the step is planned."""

    def __init__(
        self, scales: Sequence[Scale], first: Capture, capture_at: Callable[[InputShapes], Capture]
    ) -> None:
        self._scales, self._conflicts, self._capture_at = scales, first.shapes.conflicts, capture_at
        self._captures: dict[tuple[float, ...], Capture | None] = {}

    def probes(self) -> Probes | None:
        scales, captures = self._scales, []
        for index, size in [(0, 1.0), *enumerate(scale.probed for scale in scales)]:
            if (captured := self._at(self._along(index, size))) is None:
                return None
            captures.append(captured)
        probes = Probes(scales, captures)
        if self._predicts(probes, [s.near for s in scales], [s.far for s in scales]):
            return probes
        axes = [dimension.axis for scale in scales for dimension in scale.dimensions[:1]]
        if len(set(axes)) < len(axes):  # Two lengths may add up, and scales only multiply.
            return None
        rungs = {
            (index, size): captured
            for index, s in enumerate(scales)
            if not self._predicts(probes, self._along(index, s.near), self._along(index, s.far))
            for size in s.ladder
            if (captured := self._at(self._along(index, size))) is not None
        }
        return Probes(scales, [*captures, *rungs.values()], list(rungs))

    def _predicts(self, probes: Probes, *points: Sequence[float]) -> bool:
        sizes = [*map(_tensor_sizes, probes.captures)]
        growth = probes.growth(sizes)
        return all(
            growth.predicts(sizes[0], _tensor_sizes(captured), point)
            for point in points
            if (captured := self._at(point)) is not None
        )

    def _along(self, index: int, size: float) -> list[float]:
        return [size if i == index else 1.0 for i in range(len(self._scales))]

    def _at(self, point: Sequence[float]) -> Capture | None:
        """None if the step cannot take such inputs."""
        if (key := tuple(point)) not in self._captures:
            captured = self._capture_at(_shapes_at(self._scales, point))
            self._captures[key] = captured if captured.shapes.conflicts <= self._conflicts else None
        return self._captures[key]


def _tensor_sizes(captured: Capture) -> list[int]:
    nodes = (node for dataflow in captured.dataflows for node in dataflow.nodes)
    return [captured.shapes.size(tensor) for node in nodes for tensor in node.op.outputs]


def _groupings(first: Capture) -> list[list[Scale]]:
    """From the most scales to the fewest.

    One for each length that has differed from the others, as a source's does from its target's;
    one for each axis; one for all lengths, as a mask may need; and one for all.
    """
    dimensions = [
        Dimension(tensor, axis, max(first.shapes.of(tensor)[axis], 1))
        for tensor in first.shapes.inputs
        for axis, size in enumerate(tensor.shape)
        if size is None
    ]
    lengths = [own for own in dimensions if own.axis]
    count = max(sum(own.tensor is other.tensor for other in lengths) for own in dimensions)
    # The positions of a sequence, an image or a volume grow by the same factor.
    least = costs.PLANNED_GROWTH ** (1 / max(count, 1))
    if lengths:
        long = costs.LONG_SIDES[min(count, len(costs.LONG_SIDES)) - 1]
        least = max(least, long / max(own.usual for own in lengths))
    factor = 2 ** math.ceil(math.log2(least))  # It keeps a length divisible by any stride.

    def grouped(key: Callable[[Dimension], Any]) -> list[Scale]:
        keys = sorted({*map(key, dimensions)})
        groups = [[own for own in dimensions if key(own) == k] for k in keys]
        return [Scale(g, factor if any(d.axis for d in g) or not lengths else 1) for g in groups]

    found = [
        grouped(lambda own: (own.axis, own.axis and own.usual)),
        grouped(lambda own: own.axis),
        grouped(lambda own: own.axis > 0),
        grouped(lambda _: 0),
    ]
    return list({len(scales): scales for scales in found}.values())


def spelled(shapes: InputShapes) -> str:
    return " and ".join(map(str, dict.fromkeys(shapes.values())))


def _shapes_at(scales: Sequence[Scale], sizes: Sequence[float]) -> InputShapes:
    shapes: dict[int, list[int]] = {}
    for scale, size in zip(scales, sizes):
        for tensor, axis, usual in scale.dimensions:
            shape = shapes.setdefault(id(tensor), tensor.shape.as_list())
            shape[axis] = max(int(usual * scale.factor * size + 1e-6), 1)
    return {key: tuple(shape) for key, shape in shapes.items()}
