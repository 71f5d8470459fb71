"""The lengths of axes, as products of a number and of lengths that only a run will tell.

An extent is exact. Where an op can only be understood if two extents are equal, they are *assumed*
to be, and whoever relies on that has it checked when the step runs.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_memsave._tf.aliases import Index

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Unknown:
    """The length of an axis of `tensor`, or else `combine(*parts)`.

    Attributes:
      assumed: What it is taken to equal. That is made of older unknowns only.
    """

    tensor: tf.Tensor | None = None
    axis: int = 0
    parts: tuple["Extent", ...] = ()
    combine: Callable[..., Any] | None = None
    assumed: "Extent | None" = None
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))


@dataclasses.dataclass(frozen=True)
class Extent:
    factor: int = 1
    unknowns: tuple[Unknown, ...] = ()  # Oldest first.

    def __mul__(self, other: "Extent") -> "Extent":
        unknowns = sorted(self.unknowns + other.unknowns, key=lambda unknown: unknown.serial)
        return Extent(self.factor * other.factor, tuple(unknowns))

    def over(self, other: "Extent") -> "Extent | None":
        """The quotient, if it is whole for all values of the unknowns."""
        left = collections.Counter(self.unknowns)
        left.subtract(other.unknowns)
        if not other.factor or self.factor % other.factor or min(left.values(), default=0) < 0:
            return None
        return Extent(self.factor // other.factor, tuple(left.elements()))

    @property
    def static(self) -> int | None:
        return None if self.unknowns else self.factor

    @property
    def assumed(self) -> "Extent":
        """The same extent under all the assumptions so far. Equal ones are then the same."""
        if not any(unknown.assumed for unknown in self.unknowns):
            return self
        parts = (u.assumed.assumed if u.assumed else Extent(1, (u,)) for u in self.unknowns)
        return product([Extent(self.factor), *parts])


ONE = Extent()
# The value of each unknown: in int32, which a GPU works out on its host, and if need be in int64.
Measured: TypeAlias = dict[Unknown, dict[tf.DType, tf.Tensor]]


def product(extents: Iterable[Extent]) -> Extent:
    return functools.reduce(operator.mul, extents, ONE)


def of_axis(tensor: tf.Tensor, axis: int) -> Extent:
    return Extent(1, (Unknown(tensor, axis),))


def assume_equal(a: Extent, b: Extent) -> bool:
    """Returns whether an assumption could be found that makes them equal."""
    a, b = a.assumed, b.assumed
    shared = collections.Counter(a.unknowns) & collections.Counter(b.unknowns)
    common = Extent(math.gcd(a.factor, b.factor) or 1, tuple(shared.elements()))
    left, right = a.over(common), b.over(common)
    assert left is not None and right is not None
    if left == right:
        return True
    for young, old in ((left, right), (right, left)):
        if young.factor != 1 or not young.unknowns:
            continue
        if len(young.unknowns) == 1 and all(
            u.serial < young.unknowns[0].serial for u in old.unknowns
        ):
            young.unknowns[0].assumed = old
            return True
    # The rows of two flattened tensors: batch x time of the one is batch x time of the other.
    if left.factor == right.factor and len(left.unknowns) == len(right.unknowns) > 1:
        pairs = zip(left.unknowns, right.unknowns)
        return all(assume_equal(Extent(1, (x,)), Extent(1, (y,))) for x, y in pairs)
    return False


def broadcast(a: Extent, b: Extent) -> Extent | None:
    """The extent that two broadcast to. Unless one is taken to be 1, they are assumed equal."""
    if a == b or b == ONE:
        return a
    if a == ONE:
        return b
    if ONE not in (a.assumed, b.assumed) and not assume_equal(a, b):
        return None
    if a.static or b.static:
        return a if a.static else b
    assumed = b if a.assumed == ONE else a
    return Extent(1, (Unknown(parts=(a, b), combine=_broadcast, assumed=assumed),))


def quotient(a: Extent, b: Extent) -> Extent:
    """`a // b`."""
    assumed = a.assumed.over(b.assumed)
    return a.over(b) or Extent(1, (Unknown(parts=(a, b), combine=_quotient, assumed=assumed),))


def longer(a: Extent, b: Extent) -> Extent | None:
    return _either(a, b, tf.maximum)


def shorter(a: Extent, b: Extent) -> Extent | None:
    return _either(a, b, tf.minimum)


def _either(a: Extent, b: Extent, pick: Callable[..., Any]) -> Extent | None:
    if min(a.factor, b.factor) < 0:  # It is no length.
        return None
    assumed = a if a.assumed == b.assumed else None
    return a if a == b else Extent(1, (Unknown(parts=(a, b), combine=pick, assumed=assumed),))


def sliced(extent: Extent, part: slice) -> Extent:
    return Extent(1, (Unknown(parts=(extent,), combine=lambda n: tf.size(tf.range(n)[part])),))


def _broadcast(a: Index, b: Index) -> tf.Tensor:
    return tf.where(tf.equal(a, 1), b, a)


def _quotient(a: Index, b: Index) -> tf.Tensor:
    return a // tf.maximum(b, 1)


def unknowns_in(extents: Iterable[Extent]) -> list[Unknown]:
    """All that it takes to compute `extents`. The oldest is first."""
    found: set[Unknown] = set()
    pending = list(extents)
    while pending:
        for unknown in set(pending.pop().unknowns) - found:
            found.add(unknown)
            pending += unknown.parts
    return sorted(found, key=lambda unknown: unknown.serial)


def with_assumed(extents: Sequence[Extent]) -> list[Extent]:
    """`extents`, and all that their unknowns are assumed to equal."""
    found = list(extents)
    while True:
        unknowns = unknowns_in(found)
        assumed = [unknown.assumed for unknown in unknowns if unknown.assumed is not None]
        if set(unknowns).issuperset(unknowns_in(assumed)):
            return found
        found += assumed


def sources_of(extents: Iterable[Extent]) -> list[tf.Tensor]:
    """The tensors whose shapes tell `extents`."""
    return [unknown.tensor for unknown in unknowns_in(extents) if unknown.tensor is not None]


def may_exceed_int32(extent: Extent) -> bool:
    """The length of an axis does not, unless a reshape has merged several into it."""
    if extent.static is not None:
        return extent.static > tf.int32.max
    is_merged = extent.factor > 1 or len(extent.unknowns) > 1
    return is_merged or extent.unknowns[0].combine is _quotient


class Lengths:
    """Computes extents in the default graph, as ints where they are static."""

    def __init__(self, extents: Iterable[Extent], made: Measured) -> None:
        """`made` has the unknowns that are in the graph already, and gets the others."""
        self._values: Measured = {}
        for unknown in unknowns_in(extents):
            if unknown in made:
                pass
            elif unknown.combine is None:
                made[unknown] = {tf.int32: tf.shape(unknown.tensor)[unknown.axis]}
            else:
                # A part may count the values of a tensor that is too large to exist whole.
                parts = (tf.cast(self.exact(part, tf.int64), tf.int64) for part in unknown.parts)
                value = unknown.combine(*parts)
                made[unknown] = {dtype: tf.cast(value, dtype) for dtype in (tf.int32, tf.int64)}
            self._values[unknown] = made[unknown]

    @property
    def tensors(self) -> list[tf.Tensor]:
        return [own[tf.int32] for own in self._values.values()]

    def exact(self, extent: Extent, dtype: tf.DType = tf.int32) -> Index:
        values = map(self._values.__getitem__, extent.unknowns)
        factors = [tf.cast(own.get(dtype, own[tf.int32]), dtype) for own in values]
        factors += [extent.factor] if extent.factor != 1 or not factors else []
        return functools.reduce(operator.mul, factors)

    def assumed(self, extent: Extent, dtype: tf.DType = tf.int32) -> Index:
        return self.exact(extent.assumed, dtype)

    def assumptions(self) -> list[tf.Tensor]:
        """A bool for each assumption about the extents, which tells whether it holds."""
        return [
            tf.equal(own[tf.int32], self.assumed(unknown.assumed))
            for unknown, own in self._values.items()
            if unknown.assumed is not None
        ]
