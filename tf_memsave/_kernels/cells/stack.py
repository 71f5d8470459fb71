"""The kernel for a stack of built-in cells: each span goes through all its layers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.cells import layer_span
from tf_memsave._kernels.cells.steps import CellConfig
from tf_memsave._loops.kernel import Inputs, Kernel, Layout, Span
from tf_memsave._schedule import costs
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf import nests
from tf_memsave._tf.aliases import Gradients, Tensors
from tf_memsave._tf.gradients import sum_dtype
from tf_memsave._tf.shapes import byte_count, bytes_of, dimensions, maximum, minimum
from tf_memsave._tf.traces import call_traced


@dataclasses.dataclass(frozen=True)
class StackKernel(Kernel):
    """Its `xs` are the input and, with a mask, two flags: is the step real, is its output nonzero.

    Each layer is compiled apart, so that a second core can run one layer beside another.
    """

    cells: tuple[CellConfig, ...]
    returns_sequences: bool
    is_masked: bool

    longest_span = costs.LONGEST_COMPILED_SPAN
    in_flight = costs.COMPILED_SPANS_IN_FLIGHT
    is_compiled = True
    is_polymorphic = True

    @property
    def key(self) -> "StackKernel":
        return self

    @property
    def output_dtypes(self) -> list[tf.DType]:
        return [self.cells[-1].dtype] * self.returns_sequences

    def step(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        h, mask, new_state = x[0], x[1] if self.is_masked else None, []
        for config, weights, before in self._layers(constants, state):
            cell = config.bind(weights)
            after, _ = cell.step(cell.input(h), before)
            new_state += layer_span.keep_where_masked(mask, after, before)
            h = new_state[-len(before)]
        return new_state, self._shown(h, x)

    def layout(self, inputs: Inputs) -> Layout:
        checkpoint, reserve, working, fixed = bytes_of(inputs.state), 0.0, 0.0, 0.0
        x = inputs.xs[0]
        for config, constants, (h, *_) in self._layers(inputs.constants, inputs.state):
            reserve += (1 + config.kind.saved) * bytes_of([h])
            rows = byte_count(dimensions(h), sum_dtype(h.dtype))
            working = maximum(working, (2 * config.kind.gates + 2) * rows + bytes_of([x]))
            fixed = maximum(fixed, maximum(*(bytes_of([matrix]) for matrix in constants[:2])))
            x = h
        working += 2 * bytes_of(inputs.xs[:1])
        runtime = minimum(2 * fixed + 8 * checkpoint, costs.MOST_RUNTIME_BYTES)
        # One matrix's gradient may be computed while the last one is added to its total.
        sizes = Sizes(checkpoint, reserve, working, 2 * fixed + 4 * checkpoint + runtime)
        return Layout(sizes, [dimensions(x)] * self.returns_sequences)

    def reached(self, state: list[bool], outputs: list[bool]) -> Inputs:
        live = [any(flags) for flags in _split(state, (c.kind.states for c in self.cells))]
        live[-1] |= any(outputs)
        found = Inputs([], [], [any(live)] + [False, False] * self.is_masked)
        for i, config in enumerate(self.cells):
            reaches = any(live[i:])
            masks = config.constant_count - config.weight_count
            found.constants.extend([reaches] * config.weight_count + [False] * masks)
            found.state.extend([reaches] * config.kind.states)
        return found

    def advance(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        return self._run(constants, state, span, saves=False)[:2]

    def forward(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        return self._run(constants, state, span, saves=True)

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
        running: Tensors = []

        def in_turn(fn: Callable[..., Any], *args: Any) -> Any:
            with tf.control_dependencies(running if in_flight == 1 else []):
                results = _compiled(fn, *args)
            running[:] = nests.flatten(results)[:1]
            return results

        layer_backwards = [functools.partial(layer_span.backward, run=in_turn)] * len(self.cells)
        return self._backward(layer_backwards, constants, span, reserve, d_state, d_outputs, wanted)

    def _backward(
        self,
        layer_backwards: Sequence[Callable[..., Any]],
        constants: Tensors,
        span: Span,
        reserve: Tensors,
        d_state: Gradients,
        d_outputs: Gradients,
        wanted: Inputs,
    ) -> Inputs:
        """Takes a function for each layer that does what `layer_span.backward` does."""
        layers = list(self._layers(constants, d_state))
        reserves = _split(reserve, (2 + config.kind.saved for config in self.cells))
        flags = _split(wanted.constants, (config.constant_count for config in self.cells))
        inputs = [span.xs[0]] + [layer_reserve[1] for layer_reserve in reserves]
        has_output = self.returns_sequences and d_outputs[0] is not None
        d_h = self._shown(d_outputs[0], span.xs)[0] if has_output else None
        d_constants: Gradients = []
        d_first: Gradients = []
        for i, (config, weights, d_last) in reversed(list(enumerate(layers))):
            d_weights: Tensors = []
            if d_last[0] is not None:
                saved = _for_layer(span, inputs[i]), reserves[i]
                wants = bool(i > 0 or wanted.xs[0]), any(flags[i])
                d_last, d_h, d_weights = layer_backwards[i](
                    config, weights, *saved, d_last, d_h, *wants
                )
            pairs = itertools.zip_longest(d_weights, flags[i])
            d_constants[:0] = [d if is_wanted else None for d, is_wanted in pairs]
            d_first[:0] = d_last
        return Inputs(d_constants, d_first, [d_h] + [None, None] * self.is_masked)

    def _run(
        self, constants: Tensors, state: Tensors, span: Span, saves: bool
    ) -> tuple[Tensors, Tensors, Tensors]:
        hs, new_state, reserve = span.xs[0], [], []
        for config, weights, first in self._layers(constants, state):
            layer = config, weights, first
            last, hs, saved = self._layer_forward(*layer, _for_layer(span, hs), saves)
            new_state += last
            reserve += [first[0], hs, *saved]
        return new_state, self._shown(hs, span.xs), reserve

    def _layer_forward(
        self, config: CellConfig, constants: Tensors, state: Tensors, span: Span, saves: bool
    ) -> tuple[Tensors, tf.Tensor, Tensors]:
        return _compiled(layer_span.forward, config, constants, state, span, saves)

    def _layers(self, constants: Tensors, state: Tensors) -> Iterable[Any]:
        return zip(
            self.cells,
            _split(constants, (config.constant_count for config in self.cells)),
            _split(state, (config.kind.states for config in self.cells)),
        )

    def _shown(self, h: tf.Tensor, xs: Tensors) -> Tensors:
        if not self.returns_sequences:
            return []
        return [tf.where(xs[2][..., tf.newaxis], h, tf.zeros([], h.dtype)) if self.is_masked else h]


def _for_layer(span: Span, x: tf.Tensor) -> Span:
    return span._replace(xs=[x, *span.xs[1:2]])


def _compiled(fn: Callable[..., Any], config: CellConfig, *args: Any) -> Any:
    bound = functools.update_wrapper(functools.partial(fn, config), fn)
    return call_traced((fn, config), bound, *args, compiled=True)


def _split(values: list[Any], counts: Iterable[int]) -> list[list[Any]]:
    ends = [0, *itertools.accumulate(counts)]
    return [list(values[start:end]) for start, end in itertools.pairwise(ends)]
