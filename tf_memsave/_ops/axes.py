"""How an op relates the axes of its tensors, and so how it runs on chunks of them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from tf_memsave._ops import extents
from tf_memsave._ops.extents import ONE, Extent
from tf_memsave._tf.aliases import Index, Tensors

Dims: TypeAlias = tuple[Extent, ...]
Labels: TypeAlias = Sequence[Hashable | None]


class NoRule(Exception):
    """Nothing can be proved about this op, so it runs whole."""


class Known(Protocol):
    """What a rule may ask about its op's inputs. Each raises `NoRule` if it is not known."""

    def dims(self, tensor: tf.Tensor) -> Dims: ...

    def rank(self, tensor: tf.Tensor) -> int: ...

    def value(self, tensor: tf.Tensor) -> Dims: ...

    def ints(self, tensor: tf.Tensor) -> list[int]: ...


class Cut(NamedTuple):
    """Where a region's positions lie in a tensor.

    Along `axis` come `outer` blocks, if a reshape has merged others into it. In each, a position
    has `inner` rows. Any rows that are left over at the end are the *excess*. If it `is_mirrored`,
    the last position comes first.
    """

    axis: int
    outer: Extent = ONE
    inner: Extent = ONE
    is_mirrored: bool = False

    def rows(self, dims: Dims) -> Extent:
        """Those of one block, in a tensor of `dims`."""
        return dims[self.axis].assumed // self.outer.assumed


class Window(NamedTuple):
    """An op that slides along an axis in steps, so that it gives a shorter result on fewer rows.

    Attributes:
      inputs: The rows that each input has for a step, by its index.
      output: The same for its one output.
      reach: How many steps at the start and at the end come out wrong where the axis was cut, as
        when the op pads there. It is negative where the op drops rows.
      summed: If the output is a sum over the steps, the input that has a term for each row.
      only_moves: Whether it is a slice or the gradient of one.
    """

    inputs: Mapping[int, int]
    output: int = 1
    reach: tuple[int, int] = (0, 0)
    summed: int | None = None
    only_moves: bool = False


@dataclasses.dataclass(frozen=True)
class Split:
    """One way to run an op on chunks, by the indices of its inputs and outputs.

    An input with no cut is read whole. An output with no cut is complete after the last chunk.
    """

    label: Hashable
    inputs: dict[int, Cut]
    outputs: dict[int, Cut]
    window: Window | None = None
    is_mirrored: bool = False  # Whether the tensors that the op does not itself mirror are.

    @property
    def steps(self) -> int:
        """Into how many equal parts the op can divide a position."""
        if self.window is not None:
            index, rows = next(iter(self.window.inputs.items()))
            return self.inputs[index].inner.factor // rows
        return math.gcd(*(c.inner.factor for c in (*self.inputs.values(), *self.outputs.values())))

    def divided(self, parts: int) -> "Split":
        """The same with each position cut into `parts`."""
        inputs, outputs = (
            {i: cut._replace(inner=cut.inner // parts) for i, cut in side.items()}
            for side in (self.inputs, self.outputs)
        )
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows from `start` to `start + size`, of `length`, in an op's result or else its input."""

    start: Index
    size: Index
    length: Index
    split: Split


@dataclasses.dataclass(frozen=True)
class Chunk(Rows):
    """What an op runs on.

    Attributes:
      dims: The shape that the op's first output has on this chunk.
      evaluate: Computes an extent.
      across: If it is a tile, its rows along the other axes.
    """

    dims: list[Index]
    evaluate: Callable[[Extent], Index]
    across: Sequence[Rows] = ()

    @property
    def sides(self) -> list[Rows]:
        return [self, *self.across]

    @property
    def summed(self) -> list[Rows]:
        """The sides along which the result is only a term of a sum."""
        return [side for side in self.sides if not side.split.outputs]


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
      has_one_axis: Whether `emit` takes no tiles, even along labels that are not positional.
      windows: Labels along which it slides, so that their extents differ.
      mirrored: For a label, the inputs and the outputs that have its positions in reverse.
      dims: The extents of the one output, where the labels do not tell them.
      shape_input: The input that spells the output's shape.
      reshapes: Whether the op only gives its first input another shape.
      blocks: If it stacks parts of each row along the batch, or undoes that: how many blocks of
        rows its input and its output have.
      emit: Runs the op on a chunk, where a copy of it would not do.
      pieces: The ways in which `emit` may divide a large operand, the best first.
      is_possible: A check that takes time, and so is made only if the op is to be split.
      direction: 1 if it carries a state from the start of the axis to its end, and -1 if back.
      forward: For the backward pass of a recurrence, the op of its forward pass.
      partners: The ops that can only be split together with it.
    """

    inputs: dict[int, Labels]
    outputs: dict[int, Labels]
    fixed: Collection[Hashable] = ()
    sums: bool = False
    positional: Collection[Hashable] = ()
    has_one_axis: bool = False
    windows: Mapping[Hashable, Window] = dataclasses.field(default_factory=dict)
    mirrored: Mapping[Hashable, tuple[Collection[int], Collection[int]]] = dataclasses.field(
        default_factory=dict
    )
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

    def split(self, index: int, is_output: bool, cut: Cut) -> Split | None:
        """The split in which the input or output of this `index` has `cut`."""
        label = (self.outputs if is_output else self.inputs)[index][cut.axis]
        if label is None or label in self.fixed or not self.is_possible():
            return None
        window, step = self.windows.get(label), cut.inner
        if cut.outer != ONE and (window or label in self.positional):
            return None
        if label in self.mirrored and (cut.outer, cut.inner) != (ONE, ONE):
            return None
        if window is not None:
            steps = step.over(Extent(window.output if is_output else window.inputs[index]))
            if steps is None or steps.static is None:
                return None
            step = steps
        is_turned = index in self.mirrored.get(label, ((), ()))[is_output]
        split = self.along(label, cut.is_mirrored != is_turned, cut.outer, step)
        return split if len(split.outputs) == len(self.outputs) or self.sums else None

    def along(
        self, label: Hashable, is_mirrored: bool, outer: Extent = ONE, step: Extent = ONE
    ) -> Split:
        """The split of `label` in which a position has `step` rows, or steps of a window."""
        window = self.windows.get(label)
        rows = (window.inputs, {0: window.output}) if window else ({}, {})
        inputs, outputs = (
            {
                i: Cut(
                    list(own).index(label),
                    outer,
                    step * for_a_step.get(i, 1),
                    is_mirrored != (i in turned),
                )
                for i, own in side.items()
                if label in own
            }
            for side, for_a_step, turned in zip(
                (self.inputs, self.outputs), rows, self.mirrored.get(label, ((), ()))
            )
        )
        return Split(label, inputs, outputs, window, is_mirrored)


def reach_of(rows: Sequence[Extent], rows_of_a_step: int = 1) -> tuple[int, int] | None:
    """The steps that cover so many `rows` at each end, if those have a bound."""
    before, after = (extents.bounds(extent.assumed)[1] for extent in rows)
    if math.inf in (before, after):
        return None
    return math.ceil(before / rows_of_a_step), math.ceil(after / rows_of_a_step)


def restacked(cut: Cut, before: int, after: int) -> Cut | None:
    """Where the positions lie once a batch of `before` blocks has `after` of them."""
    outer = None if cut.axis else cut.outer.over(Extent(before))
    return None if outer is None else cut._replace(outer=outer * Extent(after))


def reshaped(cut: Cut, before: Dims, after: Dims) -> Cut | None:
    """Where the positions lie once a tensor has another shape, if they lie along one axis."""
    blocks = extents.product([*before[: cut.axis], cut.outer]).assumed
    position = extents.product([cut.inner, *before[cut.axis + 1 :]]).assumed
    for axis, extent in enumerate(after):
        outer = blocks.over(extents.product(after[:axis]).assumed)
        inner = position.over(extents.product(after[axis + 1 :]).assumed)
        if outer and inner and extent.over(outer) not in (None, ONE):
            return Cut(axis, outer, inner, cut.is_mirrored)
    return None
