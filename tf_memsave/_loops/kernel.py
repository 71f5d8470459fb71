"""What the engine asks of a kernel: the forward and the backward of one segment."""

import abc
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._schedule.plan import Sizes

Tensors: TypeAlias = list[tf.Tensor]
# One for each tensor of a list: a tensor, IndexedSlices, or None where there is no gradient.
Gradients: TypeAlias = list[Any]
# A Python int when it is known at trace time, else an int32 scalar.
Index: TypeAlias = Any


class Inputs(NamedTuple):
    """The inputs of a loop, or one value (a gradient, a flag) for each of them."""

    constants: list[Any]  # The same at every step: weights, dropout masks, captured tensors.
    state: list[Any]
    xs: list[Any]  # One slice for each step.


class Segment(NamedTuple):
    """A time-major piece of the `xs`.

    In a rolled loop every segment has the same shape, so that a kernel compiles once, and only
    the first `count` steps are real. In an unrolled one `count` is an int and all are real.
    """

    xs: Tensors
    count: Index
    offsets: tf.Tensor  # 0, 1, ... up to the length of `xs`, which may be an empty list.


class Layout(NamedTuple):
    """The sizes of one step. Those unknown at trace time are tensors."""

    sizes: Sizes
    output_shapes: list[list[Index]]


class Kernel(abc.ABC):
    """A pure function of explicit tensors. It holds none itself, so its traces can be shared."""

    longest_segment: int = 1
    # How many segments are worth having in flight.
    lanes: int = 1
    # Whether XLA compiles its segments.
    is_compiled: bool = False
    # Whether one trace serves all shapes of a given rank.
    is_polymorphic: bool = False
    # Indices of the constants whose gradient is `tf.IndexedSlices`.
    sparse_constants: frozenset[int] = frozenset()

    @property
    @abc.abstractmethod
    def key(self) -> Hashable:
        """Equal for two kernels only if they compute the same."""

    @property
    @abc.abstractmethod
    def output_dtypes(self) -> list[tf.DType]: ...

    @abc.abstractmethod
    def step(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        """One step in plain differentiable ops. Returns the new state and the outputs."""

    @abc.abstractmethod
    def layout(self, inputs: Inputs) -> Layout:
        """Takes the inputs of one step."""

    def require_gradients(self, wanted: Inputs) -> None:  # noqa: B027
        """Raises if a `wanted` gradient would have to pass an op that has none."""

    @abc.abstractmethod
    def reached(self, state: list[bool], outputs: list[bool]) -> Inputs:
        """Which inputs of one step get a gradient from the flagged new state and outputs."""

    @abc.abstractmethod
    def advance(
        self, constants: Tensors, state: Tensors, segment: Segment, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        """Returns the state after the segment, and its outputs. Assertions fire if `first_run`."""

    @abc.abstractmethod
    def forward(
        self, constants: Tensors, state: Tensors, segment: Segment, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        """As `advance`, and the reserve."""

    @abc.abstractmethod
    def backward(
        self,
        constants: Tensors,
        segment: Segment,
        reserve: Tensors,
        d_state: Gradients,
        d_outputs: Gradients,
        wanted: Inputs,
        lanes: int,
    ) -> Inputs:
        """The gradients of the `wanted` inputs, and None for the others.

        With one lane, a kernel of several parts runs them one after the other to save memory.
        """
