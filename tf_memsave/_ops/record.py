"""What is known of a type of op."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_memsave._ops.axes import Axes, Known
from tf_memsave._ops.extents import Extent
from tf_memsave._schedule.devices import Device
from tf_memsave._tf import operations

ShapeOf: TypeAlias = Callable[[tf.Tensor], tuple[int, ...]]
Scratch: TypeAlias = Callable[[tf.Operation, ShapeOf, Device], int]
HALVES = (tf.bfloat16, tf.float16)
FIRST, ALL = slice(1), slice(None)


class Trait(enum.Flag):
    # Each element of the result comes from the same element of each operand, after broadcasting.
    POINTWISE = enum.auto()
    # Not pointwise, but it too may write its result over an operand.
    IN_PLACE = enum.auto()
    # XLA would rather store its result than compute it again.
    SLOW = enum.auto()
    # Its result shares the memory of its first input: always, or if it has as many elements.
    VIEW = enum.auto()
    VIEW_IF_SAME_SIZE = enum.auto()
    # Each result is the matching input.
    FORWARDS = enum.auto()
    # Each element of its results is a copy of an element of its operands.
    MOVES_VALUES = enum.auto()
    # It reads only the shape of its input.
    SHAPE = enum.auto()
    # A sum or a mean, which XLA:GPU fuses with the pointwise ops before it.
    SUMS = enum.auto()
    # It repeats its input, which XLA:GPU does inside the ops that read it.
    BROADCASTS = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    CONVOLUTION = enum.auto()
    CONVOLUTION_INPUT_GRADIENT = enum.auto()
    CONVOLUTION_FILTER_GRADIENT = enum.auto()
    FACTORISATION = enum.auto()
    # Its result exists before the step starts.
    RESIDENT = enum.auto()
    # It uses a variable and does not change it.
    READS_VARIABLE = enum.auto()
    # It changes the variable that is its first input, and uses no other.
    WRITES_VARIABLE = enum.auto()
    # It reads or writes some rows of a variable.
    USES_ROWS = enum.auto()
    # It is run for what it does. It returns nothing, so a replay can leave it out.
    EFFECT = enum.auto()
    # It hands its input on, but may fail, so it is run even if nothing reads its result.
    CHECK = enum.auto()
    # Marked stateful, yet equal inputs give equal results.
    REPEATABLE = enum.auto()
    REPEATABLE_WITHOUT_DROPOUT = enum.auto()
    # Not marked stateful, yet it runs Python or writes in place.
    UNREPEATABLE = enum.auto()
    # Its gradient tests its result for equality with its input, so both must come from one run.
    COMPARES_IN_GRADIENT = enum.auto()
    # Gradients use it to give a result the shape of the input that it is compared with.
    SPREADS = enum.auto()
    # Grappler merges it into the product before it, unless it has a control edge.
    FUSED_INTO_PRODUCT = enum.auto()
    # As `xla_lowering` emits it, XLA computes what TensorFlow does: on any values, or while its
    # integer operands are constants.
    XLA = enum.auto()
    XLA_IF_STATIC = enum.auto()


@dataclasses.dataclass(frozen=True)
class Record:
    """An op's time is that of its launch, of moving its tensors, and of its multiplications.

    Attributes:
      axes: How it relates the axes of its tensors. A wrong rule is a wrong gradient.
      shape: If it can only run whole, the leading extents of its first result.
      largest: If the data decides its shape, the bound on that, from definite inputs.
      moves: The inputs whose values it only moves about, so that they may be extents.
      vanishes_with: The inputs of which any, where it is zero, makes the result zero.
      arithmetic: Its results where its inputs hold extents, if those are extents too.
      passes: How many times as long it takes as a plain copy of its tensors.
      multiplications: How many it makes, if it is a product.
      scratch: The memory that its kernel touches beyond its inputs and outputs.
    """

    traits: Trait = Trait(0)  # noqa: RUF009
    axes: Callable[[tf.Operation, Known], Axes] | None = None
    _: dataclasses.KW_ONLY
    shape: Callable[[tf.Operation, Known], Sequence[Extent]] | None = None
    largest: Callable[[tf.Operation], list[int] | None] | None = None
    moves: slice | Callable[[int], slice] | None = None
    vanishes_with: slice | None = None
    arithmetic: Callable[[tf.Operation, list[np.ndarray]], list[np.ndarray] | None] | None = None
    passes: float = 1
    multiplications: Callable[[tf.Operation, ShapeOf], float] | None = None
    scratch: Scratch | None = None


def bytes_of(tensor: tf.Tensor, shape_of: ShapeOf) -> int:
    return math.prod(shape_of(tensor)) * tensor.dtype.size


def each(function: Callable[..., object], *arrays: object) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def copy_of_input(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    return bytes_of(op.inputs[0], shape_of)


def copies_of_all(op: tf.Operation, shape_of: ShapeOf, device: Device) -> int:
    """A kernel that nobody has measured is taken to copy all that it reads and writes."""
    tensors = [*op.inputs, *op.outputs]
    if operations.subgraphs(op) or not all(x.dtype.is_numeric or x.dtype.is_bool for x in tensors):
        return 0  # Calls, loops and lists are sized by what is in them.
    return sum(bytes_of(x, shape_of) for x in tensors)


def like_input(without: int = 0, index: int = 0) -> Callable[..., Sequence[Extent]]:
    """The extents of an input, `without` some of the last."""
    return lambda op, known: known.dims(op.inputs[index])[: -without or None]


def as_spelled(op: tf.Operation, known: Known) -> Sequence[Extent]:
    return known.value(op.inputs[0])
