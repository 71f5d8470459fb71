"""Finds the extents of every tensor of a step, and how each op relates the axes of its tensors."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Axes, Dims, NoRule
from tf_memsave._analysis.extents import ONE, Extent
from tf_memsave._analysis.shape_values import ShapeValues


class Inference:
    """Takes the ops in an order in which they can run.

    Attributes:
      axes: The ops that can be split in some way.
    """

    def __init__(
        self,
        ops: Iterable[tf.Operation],
        rule_for: Callable[[tf.Operation], Callable[[tf.Operation, "Inference"], Axes] | None],
        stand_ins: Container[tf.Operation] = (),
        reads: Mapping[tf.Operation, Sequence[tf.Tensor]] | None = None,
    ) -> None:
        self._stand_ins, self._reads = stand_ins, reads or {}
        self.axes: dict[tf.Operation, Axes] = {}
        self._dims: dict[int, Dims | None] = {}
        self._values = ShapeValues(self.exact_dims)
        for op in ops:
            try:
                if (rule := rule_for(op)) is not None:
                    self._apply(op, rule(op, self))
            except NoRule:
                continue

    def inputs(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """Its own, unless it stands for a chain of ops."""
        return self._reads.get(op) or op.inputs

    def forwards(self, op: tf.Operation) -> bool:
        """Whether `op` only hands on its inputs, as the one that has a custom gradient does."""
        return op.type == "IdentityN" and op not in self._stand_ins and not op.control_inputs

    def exact_dims(self, tensor: tf.Tensor) -> Dims | None:
        """None for a tensor of unknown rank, and for one that holds no numbers."""
        return None if tensor.shape.rank is None else self._known_dims(tensor)

    def dims(self, tensor: tf.Tensor) -> Dims:
        """Its exact extents. Where TensorFlow does not know the rank, that is assumed."""
        if (dims := self._known_dims(tensor)) is None:
            raise NoRule
        return dims

    def assumed_dims(self, tensor: tf.Tensor) -> Dims:
        return tuple(extent.assumed for extent in self.dims(tensor))

    def rank(self, tensor: tf.Tensor) -> int:
        return len(self.dims(tensor))

    def known_value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """The extents that a small integer tensor holds."""
        return self._values.of(tensor)

    def value(self, tensor: tf.Tensor) -> Dims:
        if (value := self.known_value(tensor)) is None:
            raise NoRule
        return tuple(value.flat)

    def ints(self, tensor: tf.Tensor) -> list[int]:
        value = [extent.static for extent in self.value(tensor)]
        if None in value:
            raise NoRule
        return value  # type: ignore[return-value]

    def _known_dims(self, tensor: tf.Tensor) -> Dims | None:
        while self.forwards(tensor.op):
            tensor = tensor.op.inputs[tensor.value_index]
        if id(tensor) not in self._dims:
            shape = tensor.shape
            has_dims = shape.rank is not None and tensor.dtype not in (tf.variant, tf.resource)
            self._dims[id(tensor)] = (
                tuple(
                    extents.of_axis(tensor, axis) if n is None else Extent(n)
                    for axis, n in enumerate(shape)
                )
                if has_dims
                else None
            )
        return self._dims[id(tensor)]

    def _apply(self, op: tf.Operation, axes: Axes) -> None:
        extent_of = self._label_extents(op, axes)
        is_understood = True
        found = {}
        for index, labels in axes.outputs.items():
            tensor = op.outputs[index]
            if tensor.shape.rank not in (None, len(labels)):
                raise NoRule
            dims = []
            for axis, label in enumerate(labels):
                given = axes.dims[axis] if axes.dims is not None else None
                extent = given or extent_of.get(label)
                static = None if tensor.shape.rank is None else tensor.shape[axis]
                if static is not None:
                    is_understood &= extent is None or extents.assume_equal(extent, Extent(static))
                    extent = Extent(static)
                elif extent is None:  # Only the whole result can tell, so the op must run whole.
                    is_understood = False
                    extent = extents.of_axis(tensor, axis)
                dims.append(extent)
            found[id(tensor)] = tuple(dims)
        self._dims.update(found)
        tensors = [
            *(self.inputs(op)[i] for i in axes.inputs),
            *(op.outputs[i] for i in axes.outputs),
        ]
        if is_understood and all(math.prod(n.factor for n in self.dims(t)) for t in tensors):
            self.axes[op] = axes

    def _label_extents(self, op: tf.Operation, axes: Axes) -> dict[object, Extent]:
        """Also takes its label from each axis that is broadcast."""
        extent_of: dict[object, Extent] = {}
        for index, labels in axes.inputs.items():
            dims = self.dims(self.inputs(op)[index])
            if len(dims) != len(labels):
                raise NoRule
            for label, extent in zip(labels, dims):
                if label is not None:
                    if (both := extents.broadcast(extent_of.get(label, ONE), extent)) is None:
                        raise NoRule
                    extent_of[label] = both
            axes.inputs[index] = [
                None if extent.assumed == ONE else label for label, extent in zip(labels, dims)
            ]
        return extent_of
