"""Asks XLA what a step will take. A trial is a trace of the step that is compiled and never run."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave import _target
from tf_memsave._analysis.shapes import InputShapes
from tf_memsave._budget.xla import buffers
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import Outcome
from tf_memsave._loops import requests
from tf_memsave._tf import internals, placement
from tf_memsave._trace import hooks, tracing


class NoAnswerError(Exception):
    """The compiler cannot be asked. The message is a clause that says why."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trace with its concrete function."""

    trace: tracing.Trace
    function: Any

    @property
    def is_refused(self) -> bool:
        return self.trace.refusal() is not None

    @property
    def outcome(self) -> Outcome:
        return max(self.trace.outcomes, key=lambda outcome: outcome.plan.peak)

    def compile(self) -> int:
        """The bytes that XLA allocates for a call, which are kept in the trace."""
        self.trace.compiled_peak = self._sizes[0]
        return self.trace.compiled_peak

    @property
    def workspace(self) -> int:
        """The part of those bytes that no plan changes."""
        return self._sizes[1]

    def peak_at(self, shapes: InputShapes) -> int:
        """The peak for other shapes of the step's arguments than those that the trace assumes."""
        return buffers.peak_bytes(self._program(shapes))

    @functools.cached_property
    def _sizes(self) -> tuple[int, int]:
        program = self._program({})
        return buffers.peak_bytes(program), buffers.workspace_bytes(program)

    def _program(self, shapes: InputShapes) -> Any:
        captures = list(zip(self.function.captured_inputs, self.function.inputs, strict=True))
        arguments = list(itertools.takewhile(lambda c: tf.is_symbolic_tensor(c[0]), captures))
        specs = [
            tf.TensorSpec(self._shape(inner, shapes.get(id(outer))), inner.dtype)
            for outer, inner in arguments
        ]
        accelerator, compiler = placement.accelerator(), _target.compiler()
        with tf.init_scope():
            values = [self._value(*capture) for capture in captures[len(arguments) :]]
            # A compiled function runs where its variables are.
            handles = sorted(value.device for value in values if value.dtype == tf.resource)
            with tf.device(handles[-1] if handles else accelerator or "/CPU:0"):
                device = tf.identity(0.0).device
            try:
                program = internals.xla_program(self.function, specs, values, device, compiler)
            except (tf.errors.OpError, ValueError) as error:
                reason = str(error).strip().partition("\n")[0]
                raise NoAnswerError(f"XLA cannot compile it from shapes alone ({reason})") from None
        if not program.buffer_assignment.buffer_allocations:
            raise NoAnswerError(f"XLA does not report its buffers on {device}")
        return program

    def _shape(self, tensor: tf.Tensor, given: tuple[int, ...] | None = None) -> tf.TensorShape:
        if tensor.dtype in (tf.resource, tf.variant):
            raise NoAnswerError("a variable or a list is an argument of the compiled function")
        shape = tensor.shape.merge_with(given or self.trace.assumed_shape(tensor))
        if not shape.is_fully_defined():
            raise NoAnswerError(f"an input has the shape {tensor.shape}")
        return shape

    def _value(self, outer: tf.Tensor, inner: tf.Tensor) -> tf.Tensor:
        """Stands for a tensor that the step reads from its surroundings."""
        if not tf.is_symbolic_tensor(outer):
            return outer
        if (known := tf.get_static_value(outer)) is not None:
            return tf.constant(known, outer.dtype)
        shape = self._shape(inner)
        if outer.dtype.is_integer and shape.rank < 2:  # It may spell a shape.
            raise NoAnswerError(f'it reads the integers "{outer.op.name}", which are no argument')
        return tf.zeros(shape, outer.dtype)


@dataclasses.dataclass(frozen=True)
class StepCall:
    """A step with the symbolic arguments of one call, in the graph that is being traced."""

    name: str
    step: Callable[..., Any]
    args: Any
    kwargs: Any
    keeper: tracing.Keeper

    def start_trace(self, options: StepOptions, rewrites: bool = True) -> tracing.Trace:
        return tracing.Trace(self.name, options, self.keeper, rewrites=rewrites)

    def trial(self, options: StepOptions) -> Trial:
        return self._trial(lambda: self.start_trace(options))

    def plain_trial(self) -> Trial:
        """The step as it is without this package."""

        def start() -> tracing.Trace:
            trace = self.start_trace(StepOptions(chunking=False), rewrites=False)
            trace.routes_layers = False
            return trace

        return self._trial(start)

    def _trial(self, start: Callable[[], tracing.Trace]) -> Trial:
        traces: list[tracing.Trace] = []
        generators = contextlib.ExitStack()

        @internals.skip_autograph
        def tried() -> list[tf.Tensor]:
            # TensorFlow traces again if variables were made. What they drew must stay drawn.
            generators.pop_all()
            generators.callback(random.setstate, random.getstate())
            generators.callback(np.random.set_state, np.random.get_state())
            args, kwargs = _captured((self.args, self.kwargs))
            traces.append(trace := start())
            trace.note_inputs((args, kwargs))
            try:
                with hooks.installed(), requests.swapping(trace.options.swap_memory):
                    return tracing.symbolic_tensors(trace.run(lambda: self.step(*args, **kwargs)))
            except ValueError:
                if trace.refusal() is None:
                    raise
                return []  # Only a trace that ends gives its new variables their values.

        compiled = tf.function(tried, jit_compile=True, autograph=internals.is_autograph_on())
        with generators:
            function = compiled.get_concrete_function()
        return Trial(traces[-1], function)


def _captured(arguments: Any) -> Any:
    """`arguments` in the default graph, whose first inputs they become."""
    graph = tf.compat.v1.get_default_graph()
    inner = {id(tensor): graph.capture(tensor) for tensor in tracing.symbolic_tensors(arguments)}
    return tf.nest.map_structure(lambda leaf: inner.get(id(leaf), leaf), arguments)
