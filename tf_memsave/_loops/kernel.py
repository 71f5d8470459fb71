"""What the engine asks of a kernel: the forward and the backward of one span."""

import abc
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf.aliases import Gradients, Index, Tensors


class Inputs(NamedTuple):
    """The inputs of a loop, or one value (a gradient, a flag) for each of them."""

    constants: list[Any]  # The same at every step: weights, dropout masks, captured tensors.
    state: list[Any]
    xs: list[Any]  # One slice for each step.


class Span(NamedTuple):
    """A time-major piece of the `xs`.

    In a rolled loop every span has the same shape, so that a kernel compiles once, and only
    the first `count` steps are real. In an unrolled one `count` is an int and all are real.
    """

    xs: Tensors
    count: Index
    offsets: tf.Tensor  # 0, 1, ... up to the length of `xs`, which may be an empty list.


class Layout(NamedTuple):
    """The sizes of one step. Those unknown at trace time are tensors."""

    sizes: Sizes
    output_shapes: list[list[Index]]


# (values, start, count, backwards, sequence): the batch-major `sequence` with the first `count` of
# the time-major `values` from step `start` on, in reverse if `backwards`. In place where it can be.
SpanWriter = Callable[[tf.Tensor, Index, Index, bool, tf.Tensor], tf.Tensor]


class Kernel(abc.ABC):
    """A pure function of explicit tensors. It holds none itself, so its traces can be shared."""

    longest_span: int = 1
    # How many spans are worth having in flight.
    in_flight: int = 1
    # Whether XLA compiles its spans.
    is_compiled: bool = False
    # Whether one trace serves all shapes of a given rank.
    is_polymorphic: bool = False
    # By index, the constants whose gradient is `tf.IndexedSlices`, with its rows in one step.
    sparse_constants: Mapping[int, int | None] = types.MappingProxyType({})
    # A faster way than TensorFlow's to store its outputs and the gradients of its `xs`.
    span_writer: SpanWriter | None = None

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

    def step_seconds(self, device: Device) -> float:
        """The time of the ops of one step, if it knows them."""
        return 0.0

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
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        """Returns the state after the span, and its outputs. Assertions fire if `first_run`."""

    @abc.abstractmethod
    def forward(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        """As `advance`, and the reserve."""

    @abc.abstractmethod
    def backward(
        self,
        constants: Tensors,
        span: Span,
        reserve: Tensors,
        d_state: Gradients,
        d_outputs: Gradients,
        wanted: Inputs,
        in_flight: int,
    ) -> Inputs:
        """The gradients of the `wanted` inputs, and None for the others.

        With one span in flight, a kernel of several parts runs them in turn, to save memory.
        """

    def backward_onto(self, totals: list[Any], *arguments: Any) -> tuple[list[Any], Inputs]:
        """The constants' `totals`, and `backward(*arguments)`.

        A kernel may add the gradient of a constant to its total itself, and give None for it.
        """
        return totals, self.backward(*arguments)


class StepKernel(Kernel):
    """A kernel whose span is one step, so that its loop can stop after any of them."""

    output_specs: list[tf.TensorSpec]

    @property
    @abc.abstractmethod
    def has_static_shapes(self) -> bool:
        """Whether `layout` can tell the sizes without running a step."""
