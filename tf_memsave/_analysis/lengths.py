"""Computes extents inside the graph."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeAlias

import tensorflow as tf

from tf_memsave._ops.extents import Extent, Unknown, unknowns_in
from tf_memsave._tf.aliases import Index, Tensors

# The value of each unknown: in int32, which a GPU works out on its host, and if need be in int64.
Measured: TypeAlias = dict[Unknown, dict[tf.DType, tf.Tensor]]


def may_exceed_int32(extent: Extent) -> bool:
    """The length of an axis does not, unless a reshape has merged several into it."""
    if extent.static is not None:
        return extent.static > tf.int32.max
    is_merged = abs(extent.factor) > 1 or len(extent.unknowns) > 1
    return is_merged or any(map(may_exceed_int32, extent.unknowns[0].parts))


class Lengths:
    """Has some extents in the default graph, as ints where they are static."""

    def __init__(
        self,
        extents: Iterable[Extent],
        made: Measured,
        shape_of: Callable[[tf.Tensor], tf.Tensor] = tf.shape,
    ) -> None:
        """`made` has the unknowns that are in the graph already, and gets the others."""
        self._extents = dict.fromkeys(extents)
        self._values: Measured = {}
        for unknown in unknowns_in(self._extents):
            if unknown not in made:
                made[unknown] = self._measured(unknown, shape_of)
            self._values[unknown] = made[unknown]

    @property
    def tensors(self) -> Tensors:
        return [own[tf.int32] for own in self._values.values()]

    def has(self, extent: Extent) -> bool:
        return all(unknown in self._values for unknown in extent.assumed.unknowns)

    def exact(self, extent: Extent, dtype: tf.DType = tf.int32) -> Index:
        values = map(self._values.__getitem__, extent.unknowns)
        factors = [tf.cast(own.get(dtype, own[tf.int32]), dtype) for own in values]
        factors += [extent.factor] if extent.factor != 1 or not factors else []
        return functools.reduce(operator.mul, factors)

    def assumed(self, extent: Extent, dtype: tf.DType = tf.int32) -> Index:
        return self.exact(extent.assumed, dtype)

    def assumptions(self) -> Tensors:
        """Bools that tell whether each of the extents is what it was assumed to be."""
        differing = (extent for extent in self._extents if extent.assumed != extent)
        return [tf.equal(self.exact(extent), self.assumed(extent)) for extent in differing]

    def _measured(
        self, unknown: Unknown, shape_of: Callable[[tf.Tensor], tf.Tensor]
    ) -> dict[tf.DType, tf.Tensor]:
        if unknown.axis is None:
            return {tf.int32: tf.cast(unknown.tensor, tf.int32)}
        if unknown.tensor is not None:
            return {tf.int32: shape_of(unknown.tensor)[unknown.axis]}
        # A part may count the values of a tensor that is too large to exist whole.
        wide = tf.int64 if any(map(may_exceed_int32, unknown.parts)) else tf.int32
        value = unknown.computed([tf.cast(self.exact(part, wide), wide) for part in unknown.parts])
        return {dtype: tf.cast(value, dtype) for dtype in (tf.int32, wide)}
