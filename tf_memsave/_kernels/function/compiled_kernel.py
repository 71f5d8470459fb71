"""Runs many steps of a program in one XLA call, which is much faster when its ops are small."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.function.program_kernel import ProgramKernel
from tf_memsave._kernels.spans import once, over_steps, rows_at
from tf_memsave._loops.kernel import Inputs, Kernel, Layout, Span
from tf_memsave._loops.sweeps import totals
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import XLA_ON_A_CPU, Device
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.shapes import bytes_of, maximum
from tf_memsave._tf.traces import call_traced


@dataclasses.dataclass(frozen=True)
class CompiledKernel(Kernel):
    """Only for programs that are compilable, and so have no assertion to fire.

    Attributes:
        single: the kernel for one step.
    """

    single: ProgramKernel

    longest_span = costs.LONGEST_COMPILED_SPAN
    in_flight = costs.COMPILED_SPANS_IN_FLIGHT
    is_compiled = True

    @property
    def key(self) -> "CompiledKernel":
        return self

    @property
    def output_dtypes(self) -> list[tf.DType]:
        return self.single.output_dtypes

    def step(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        return self.single.step(constants, state, x, first_run)

    def step_seconds(self, device: Device) -> float:
        return self.single.step_seconds(device if device.is_gpu else XLA_ON_A_CPU)

    def layout(self, inputs: Inputs) -> Layout:
        sizes, shapes = self.single.layout(inputs)
        # A span sums its own steps' gradients before the engine adds them to the totals.
        fixed = sizes.fixed + bytes_of(inputs.constants)
        # Under XLA a span's reserve is copied into its store and out again.
        working = maximum(sizes.working, sizes.reserve)
        return Layout(sizes._replace(working=working, fixed=fixed), shapes)

    def require_gradients(self, wanted: Inputs) -> None:
        self.single.require_gradients(wanted)

    def reached(self, state: list[bool], outputs: list[bool]) -> Inputs:
        return self.single.reached(state, outputs)

    def advance(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        return self._call(self._advance, constants, state, span)

    def forward(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        state, (outputs, reserve) = self._call(self._forward, constants, state, span)
        return state, outputs, reserve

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
        arguments = constants, span._replace(xs=[]), reserve, d_state, d_outputs, wanted
        (d_constants, d_state), d_xs = self._call(self._backward, *arguments)
        return Inputs(d_constants, d_state, d_xs)

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        key = self, method.__name__
        return call_traced(key, method, *args, shape_of=lambda x: x.shape, compiled=True)

    def _advance(self, constants: Tensors, state: Tensors, span: Span) -> Any:
        def step(t: Index, state: Tensors) -> Any:
            state, y = self.single.step(constants, state, rows_at(t, span.xs))
            results = once(*state, *y)
            return results[: len(state)], results[len(state) :]

        return over_steps(step, state, span)

    def _forward(self, constants: Tensors, state: Tensors, span: Span) -> Any:
        def step(t: Index, state: Tensors) -> Any:
            state, y, reserve = self.single.step_forward(constants, state, rows_at(t, span.xs))
            return state, (y, reserve)

        return over_steps(step, state, span)

    def _backward(
        self,
        constants: Tensors,
        span: Span,
        reserve: Tensors,
        d_state: Gradients,
        d_outputs: Gradients,
        wanted: Inputs,
    ) -> Any:
        def step(t: Index, carry: Any) -> Any:
            sums, d_state = carry
            found = self.single.step_backward(
                constants, rows_at(t, reserve), d_state, rows_at(t, d_outputs), wanted
            )
            return (
                [totals.add(s, d) for s, d in zip(sums, found.constants)],
                found.state,
            ), found.xs

        sums = [
            tf.zeros_like(constant, totals.sum_dtype(constant.dtype)) if flag else None
            for constant, flag in zip(constants, wanted.constants)
        ]
        return over_steps(step, (sums, d_state), span, reverse=True)
