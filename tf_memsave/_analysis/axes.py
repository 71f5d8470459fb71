"""How an op relates the axes of its tensors, and so how it runs on chunks of them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.extents import ONE, Extent
from tf_memsave._tf.aliases import Index, Tensors

Dims: TypeAlias = tuple[Extent, ...]
Labels: TypeAlias = Sequence[Hashable | None]


class NoRule(Exception):
    """Nothing can be proved about this op, so it runs whole."""


class Cut(NamedTuple):
    """Where the chunked positions lie in a tensor.

    A reshape may have merged them with other axes: `axis` is then outer x positions x inner.
    `kept` is how many of them the tensor has, if a slice has dropped a few at the ends, and
    `skipped` how many of those were at the start.
    """

    axis: int
    outer: Extent = ONE
    inner: Extent = ONE
    kept: Extent | None = None
    skipped: int = 0


class Window(NamedTuple):
    """How an op that slides along an axis relates its tensors there. It moves in steps.

    Attributes:
      inputs: The rows that each input has for a step, by its index.
      output: The same for its one output, or None if that is a sum over the steps.
      reach: Given this many steps more on each side, the op is right whatever it pads with.
      summed: For a sum, the input that has a term for each of its rows.
    """

    inputs: Mapping[int, int]
    output: int | None
    reach: int = 0
    summed: int | None = None

    def split(self, cut: Cut, rows: int) -> "Split | None":
        """The split in which a tensor that has `rows` for a step has `cut`."""
        steps = cut.inner.over(Extent(rows))
        if steps is None or steps.static is None or cut.outer != ONE or cut.kept:
            return None
        sides = self.inputs, {} if self.output is None else {0: self.output}
        inputs, outputs = (
            {i: Cut(cut.axis, inner=steps * Extent(n)) for i, n in side.items()} for side in sides
        )
        return Split(None, inputs, outputs, self)


@dataclasses.dataclass(frozen=True)
class Split:
    """One way to run an op on chunks, by the indices of its inputs and outputs.

    An input with no cut is read whole. An output with no cut is complete after the last chunk.
    """

    label: Hashable
    inputs: dict[int, Cut]
    outputs: dict[int, Cut]
    window: Window | None = None

    @property
    def steps(self) -> int:
        """Into how many equal parts the op can divide a position."""
        if self.window is not None:
            index, rows = next(iter(self.window.inputs.items()))
            return self.inputs[index].inner.factor // rows
        return math.gcd(*(c.inner.factor for c in (*self.inputs.values(), *self.outputs.values())))

    @property
    def shortened(self) -> Cut | None:
        """The cut of its shortest tensor, if that lacks a few positions."""
        return next((c for c in (*self.inputs.values(), *self.outputs.values()) if c.kept), None)


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The positions from `start` to `start + size`, of `length`, as one op sees them.

    Attributes:
      dims: The shape that the op's first output has on this chunk.
      evaluate: Computes an extent.
      skipped: The positions that a slice drops at the start of this chunk.
    """

    start: Index
    size: Index
    length: Index
    split: Split
    dims: list[Index]
    evaluate: Callable[[Extent], Index]
    skipped: int = 0


class Pieces(NamedTuple):
    """A way to divide an operand of a product, so that the results lie side by side."""

    operand: int
    axis: int
    result_axis: int
    parts: int
    whole_bytes: int

    @staticmethod
    def for_split(ways: Sequence["Pieces"], split: Split) -> "Pieces | None":
        """The first that divides an operand which every chunk reads whole."""
        return next(
            (way for way in ways if split.outputs and way.operand not in split.inputs), None
        )


@dataclasses.dataclass
class Axes:
    """A label for each axis, as in an einsum. Positions with one label correspond one to one.

    An axis labelled None cannot be split. Inputs that are not listed are always read whole.

    Attributes:
      fixed: Labels along which the op mixes positions, although their extent passes through.
      sums: Whether splitting a label that the output lacks gives terms that add up to it.
      positional: Labels along which `emit` needs to know the positions.
      shortened: Labels along which one side lacks a few positions of the other, each with how many
        of those are at the start.
      windows: The axes, by their number in each tensor, along which it can run on strips.
      dims: The extents of the one output, where the labels do not tell them.
      shape_input: The input that spells the output's shape.
      reshapes: Whether the op only gives its first input another shape.
      blocks: If it stacks parts of each row along the batch, or undoes that: how many blocks of
        rows its input and its output have.
      emit: Runs the op on a chunk, where a copy of it would not do.
      pieces: The ways in which `emit` may divide a large operand, the best first.
      is_possible: A check that takes time, and so is made only if the op is to be split.
      direction: 1 if it carries a state from each chunk to the next, and -1 if to the one before.
      forward: For the backward pass of a recurrence, the op of its forward pass.
      partners: The ops that can only be split together with it.
    """

    inputs: dict[int, Labels]
    outputs: dict[int, Labels]
    fixed: Collection[Hashable] = ()
    sums: bool = False
    positional: Collection[Hashable] = ()
    shortened: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    windows: Mapping[int, Window] = dataclasses.field(default_factory=dict)
    dims: Sequence[Extent | None] | None = None
    shape_input: int | None = None
    reshapes: bool = False
    blocks: tuple[int, int] | None = None
    emit: Callable[[tf.Operation, Tensors, Chunk], Tensors] | None = None
    pieces: Sequence[Pieces] = ()
    is_possible: Callable[[], bool] = lambda: True
    direction: int = 0
    forward: tf.Operation | None = None
    partners: Sequence[tf.Operation] = ()

    def split(self, labels: Labels, cut: Cut) -> Split | None:
        """The split in which the tensor with these `labels` has `cut`."""
        label = labels[cut.axis]
        if label is None or label in self.fixed or not self.is_possible():
            return None
        if label in self.positional and (cut.outer, cut.inner) != (ONE, ONE):
            return None
        inputs, outputs = (
            {
                i: cut._replace(axis=list(own).index(label))
                for i, own in side.items()
                if label in own
            }
            for side in (self.inputs, self.outputs)
        )
        is_complete = len(outputs) == len(self.outputs) or self.sums
        return Split(label, inputs, outputs) if is_complete else None


def restacked(cut: Cut, before: int, after: int) -> Cut | None:
    """Where the positions lie once a batch of `before` blocks has `after` of them."""
    outer = None if cut.axis else cut.outer.over(Extent(before))
    return None if outer is None else cut._replace(outer=outer * Extent(after))


def reshaped(cut: Cut, length: Extent, before: Dims, after: Dims) -> Cut | None:
    """Where `length` positions lie once a tensor has another shape, if they lie along one axis."""
    earlier = extents.product(before[: cut.axis]) * cut.outer
    for axis, extent in enumerate(after):
        outer = earlier.over(extents.product(after[:axis]))
        if outer is not None and (inner := extent.over(outer * (cut.kept or length))) is not None:
            return cut._replace(axis=axis, outer=outer, inner=inner)
    return None
