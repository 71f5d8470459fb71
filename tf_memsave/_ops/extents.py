"""The one system of sizes: expressions in the lengths that only a run will tell.

An extent is exact, and can be evaluated at supposed lengths or inside the graph. Where an op can
only be understood if two extents are equal, they are *assumed* to be, and whoever relies on that
has it checked when the step runs.
"""

import collections
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TypeAlias

import tensorflow as tf

from tf_memsave._tf.aliases import Index
from tf_memsave._tf.shapes import maximum, minimum

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Unknown:
    """The length of an axis of `tensor`, with no `axis` its value, or else `build(*parts)`.

    Attributes:
      likely: For the result of a branch, a loop or a list, what it is unless shapes vary there.
      assumed: What `times` it is taken to equal. That needs no younger tensor.
      age: The serial of the youngest length that it is made of.
    """

    tensor: tf.Tensor | None = None
    axis: int | None = 0
    build: Callable[..., "Extent"] | None = None
    parts: tuple["Extent", ...] = ()
    likely: tuple["Extent", ...] = ()
    assumed: "Extent | None" = None
    times: int = 1

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        ages = (unknown.age for part in self.parts for unknown in part.unknowns)
        self.age: int = max(ages, default=self.serial)
        self.simplified: tuple[int, Extent] = (-1, ONE)

    @property
    def extent(self) -> "Extent":
        return Extent(1, (self,))

    def computed(self, parts: list[Index]) -> Index:
        """From the values of its `parts`, which may be numbers or tensors."""
        return _FORMULAS[self.build](*parts)

    def rebuilt(self, change: Callable[["Extent"], "Extent"]) -> "Extent":
        return self.extent if self.build is None else self.build(*map(change, self.parts))


@dataclasses.dataclass(frozen=True)
class Extent:
    """A product. A sum is one of its unknowns, so that the axes in a merged one stay apart."""

    factor: int = 1
    unknowns: tuple[Unknown, ...] = ()  # Oldest first.

    def __mul__(self, other: "Extent | int") -> "Extent":
        other = _as_extent(other)
        factor, unknowns = self.factor * other.factor, self.unknowns + other.unknowns
        return Extent(factor, tuple(sorted(unknowns, key=lambda u: u.serial)) if factor else ())

    def __add__(self, other: "Extent | int") -> "Extent":
        return total(self, _as_extent(other))

    def __neg__(self) -> "Extent":
        return self * -1

    def __sub__(self, other: "Extent | int") -> "Extent":
        return self + -other

    def __floordiv__(self, other: "Extent | int") -> "Extent":
        return quotient(self, _as_extent(other))

    def over(self, other: "Extent") -> "Extent | None":
        """The quotient, if it is whole for all values of the unknowns."""
        if not other.factor or self.factor % other.factor:
            return None
        left = list(self.unknowns)
        for unknown in other.unknowns:
            if unknown not in left:
                return None
            left.remove(unknown)
        return Extent(self.factor // other.factor, tuple(left))

    @property
    def static(self) -> int | None:
        return None if self.unknowns else self.factor

    @property
    def assumed(self) -> "Extent":
        """The same extent under all the assumptions so far. Equal ones are then the same."""
        if not self.unknowns:
            return self
        found = self.substituted(_as_assumed)
        for own in found.unknowns:
            if own.assumed and (rest := found.over(own.extent * own.times)):
                return (rest * own.assumed).assumed
        return found

    def substituted(self, instead: Callable[[Unknown], "Extent"]) -> "Extent":
        return product([Extent(self.factor), *map(instead, self.unknowns)])


ZERO, ONE = Extent(0), Extent()
_Terms: TypeAlias = dict[tuple[Unknown, ...], int]
_derived: weakref.WeakValueDictionary[tuple, Unknown] = weakref.WeakValueDictionary()
# The serial of the latest assumption. What was simplified before it is out of date.
_latest_assumption = [0]


def _as_extent(value: Extent | int) -> Extent:
    return value if isinstance(value, Extent) else Extent(value)


def _made(build: Callable[..., Extent], *parts: Extent) -> Extent:
    """Equal expressions share one unknown."""
    if (found := _derived.get((build, parts))) is None:
        found = _derived[build, parts] = Unknown(build=build, parts=parts)
    return found.extent


def _order(extent: Extent) -> tuple[bool, list[int], int]:
    return not extent.unknowns, [unknown.serial for unknown in extent.unknowns], extent.factor


def _only(extent: Extent, build: Callable[..., Extent]) -> tuple[Extent, ...]:
    """The parts of the one unknown of `extent`, if `build` made that."""
    unknowns = extent.unknowns
    return unknowns[0].parts if len(unknowns) == 1 and unknowns[0].build is build else ()


def _terms(extent: Extent) -> _Terms:
    if parts := _only(extent, total):
        return {part.unknowns: part.factor * extent.factor for part in parts}
    return {extent.unknowns: extent.factor}


def of_axis(tensor: tf.Tensor, axis: int | None, likely: Iterable[Extent] = ()) -> Extent:
    return Unknown(tensor, axis, likely=tuple(likely)).extent


def product(extents: Iterable[Extent]) -> Extent:
    return functools.reduce(Extent.__mul__, extents, ONE)


def total(*extents: Extent) -> Extent:
    terms: collections.Counter[tuple[Unknown, ...]] = collections.Counter()
    for extent in extents:
        terms.update(_terms(extent))
    parts = sorted((Extent(n, unknowns) for unknowns, n in terms.items() if n), key=_order)
    if len(parts) < 2:
        return parts[0] if parts else ZERO
    common = math.gcd(*terms.values()) * (1 if parts[0].factor > 0 else -1)
    return _made(total, *(Extent(p.factor // common, p.unknowns) for p in parts)) * common


def quotient(a: Extent, b: Extent) -> Extent:
    """`a // b`, for a `b` that is not negative."""
    if (exact := a.over(b)) is not None:
        return exact
    if not (divisor := b.static):
        return _made(quotient, a, b)
    terms = _terms(a)
    carried, left = divmod(terms.pop((), 0), divisor)
    whole = [Extent(n // divisor, own) for own, n in terms.items() if n % divisor == 0]
    rest = total(*(Extent(n, own) for own, n in terms.items() if n % divisor))
    common = math.gcd(rest.factor, divisor)
    rest = Extent(rest.factor // common, rest.unknowns)
    left, divisor = left // common, divisor // common
    if rest.factor == 1 and (inner := _only(rest, quotient)) and inner[1].static:
        whole.append(quotient(inner[0] + inner[1] * left, inner[1] * divisor))
    elif rest.factor:
        whole.append(_made(quotient, rest + left, Extent(divisor)))
    return total(Extent(carried), *whole)


def longest(*extents: Extent) -> Extent:
    return _extreme(longest, extents, lambda a, b: bounds(a - b)[0] >= 0)


def shortest(*extents: Extent) -> Extent:
    return _extreme(shortest, extents, lambda a, b: bounds(a - b)[1] <= 0)


def _broadcast(*extents: Extent) -> Extent:
    return _extreme(_broadcast, extents, lambda a, b: b == ONE or (a != ONE and not a.unknowns))


def _extreme(
    build: Callable[..., Extent], extents: Iterable[Extent], beats: Callable[[Extent, Extent], bool]
) -> Extent:
    kept: list[Extent] = []
    for extent in extents:
        for part in (extent.factor == 1 and _only(extent, build)) or [extent]:
            if not any(own == part or beats(own, part) for own in kept):
                kept = [*(own for own in kept if not beats(part, own)), part]
    return kept[0] if len(kept) == 1 else _made(build, *sorted(kept, key=_order))


_FORMULAS: dict[object, Callable[..., Index]] = {
    total: lambda first, *rest: sum(rest, first),
    quotient: lambda a, b: a // maximum(b, 1),
    longest: lambda *parts: functools.reduce(maximum, parts),
    shortest: lambda *parts: functools.reduce(minimum, parts),
    _broadcast: lambda *n: functools.reduce(maximum, n) * functools.reduce(minimum, [*n, 1]),
}


def bounds(extent: Extent) -> tuple[float, float]:
    """The least and the most that it can be, which may be infinite."""
    if not extent.unknowns:
        return extent.factor, extent.factor
    weights: dict[tuple[Unknown, ...], Fraction] = collections.defaultdict(Fraction)
    ranges: list[tuple[Fraction, tuple[float | Fraction, float | Fraction]]] = []
    pending = [(extent, Fraction(1))]
    while pending:
        own, scale = pending.pop()
        for unknowns, n in _terms(own).items():
            parts = _only(Extent(1, unknowns), quotient)
            # As a fraction less its rounding, a quotient cancels in a remainder.
            if parts and (divisor := parts[1].static):
                pending.append((parts[0], scale * n / divisor))
                ranges.append((scale * n, (Fraction(1 - divisor, divisor), 0)))
            else:
                weights[unknowns] += scale * n
    ranges += [(weight, _range_of(own)) for own, weight in weights.items() if weight]
    low, high = (sum(pick(w * end for end in ends) for w, ends in ranges) for pick in (min, max))
    return (
        math.ceil(low) if math.isfinite(low) else -math.inf,
        math.floor(high) if math.isfinite(high) else math.inf,
    )


def _range_of(unknowns: tuple[Unknown, ...]) -> tuple[float, float]:
    if not unknowns:
        return 1, 1
    if len(unknowns) == 1 and unknowns[0].build in (longest, shortest):
        pick = max if unknowns[0].build is longest else min
        lows, highs = zip(*map(bounds, unknowns[0].parts))
        return pick(lows), pick(highs)
    signed = (
        own.parts[0] if own.build is quotient else own.extent for own in unknowns if own.parts
    )
    is_length = len(unknowns) == 1 and unknowns[0].build is _broadcast
    return 0 if is_length or all(bounds(own)[0] >= 0 for own in signed) else -math.inf, math.inf


def clamped(extent: Extent) -> Extent:
    """A length that is cut off at zero, and assumed not to be."""
    length = longest(extent, ZERO)
    assume_equal(length, extent)
    return length


def is_negative(extent: Extent) -> Extent:
    """1 or 0. Unless it is sure to be negative, it is assumed not to be."""
    flag = shortest(longest(-extent, ZERO), ONE)
    assume_equal(flag, ZERO)
    return flag


def broadcast(a: Extent, b: Extent) -> Extent | None:
    """The extent that two broadcast to. Unless one is taken to be 1, they are assumed equal."""
    if a == b:
        return a
    return _broadcast(a, b) if ONE in (a.assumed, b.assumed) or assume_equal(a, b) else None


def _as_assumed(unknown: Unknown) -> Extent:
    if unknown.simplified[0] != _latest_assumption[0]:
        is_replaced = unknown.assumed is not None and unknown.times == 1
        found = unknown.assumed if is_replaced else unknown.rebuilt(lambda part: part.assumed)
        assert found is not None
        found = found if found == unknown.extent else found.assumed
        unknown.simplified = _latest_assumption[0], found
    return unknown.simplified[1]


def assume_equal(a: Extent, b: Extent) -> bool:
    """Returns whether an assumption could be found that makes them equal."""
    if not (a.unknowns or b.unknowns) or (a := a.assumed) == (b := b.assumed):
        return a == b
    shared = collections.Counter(a.unknowns) & collections.Counter(b.unknowns)
    common = Extent(math.gcd(a.factor, b.factor) or 1, tuple(shared.elements()))
    left, right = a.over(common), b.over(common)
    assert left is not None and right is not None
    gap = left - right
    terms = _terms(Extent(1, gap.unknowns) if gap.unknowns else gap)
    alone = (unknowns[0] for unknowns in terms if len(unknowns) == 1 and not unknowns[0].assumed)
    for young in sorted(alone, key=lambda unknown: (unknown.age, unknown.serial), reverse=True):
        times = terms[young,]
        old = total(*(Extent(-n, own) for own, n in terms.items() if own != (young,)))
        old = old if times > 0 else -old
        is_older = all(own is not young and own.age <= young.age for own in unknowns_in([old]))
        if is_older and bounds(old)[1] >= bounds(young.extent)[0]:
            young.assumed, young.times = old, abs(times)
            _latest_assumption[0] = next(_serials)
            return True
    # The rows of two flattened tensors: batch x time of the one is batch x time of the other.
    if left.factor == right.factor and len(left.unknowns) == len(right.unknowns) > 1:
        return all(assume_equal(x.extent, y.extent) for x, y in zip(left.unknowns, right.unknowns))
    return False


def unknowns_in(extents: Iterable[Extent]) -> list[Unknown]:
    """All that it takes to compute `extents`. The oldest is first."""
    found: set[Unknown] = set()
    pending = list(extents)
    while pending:
        for unknown in set(pending.pop().unknowns) - found:
            found.add(unknown)
            pending += unknown.parts
    return sorted(found, key=lambda unknown: unknown.serial)


def sources_of(extents: Iterable[Extent]) -> list[tf.Tensor]:
    """The tensors whose shapes tell `extents`."""
    return [unknown.tensor for unknown in unknowns_in(extents) if unknown.tensor is not None]
