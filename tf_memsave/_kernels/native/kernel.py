"""The kernel for a stack of built-in cells on the native ops."""

import dataclasses
import functools
import itertools
from typing import Any

import tensorflow as tf

from tf_memsave._kernels.cells.stack import StackKernel
from tf_memsave._kernels.cells.steps import CellConfig
from tf_memsave._kernels.native import library, ops, portability
from tf_memsave._kernels.native.sizes import padded, sizes_of, whole_panels
from tf_memsave._kernels.spans import map_present
from tf_memsave._loops.kernel import Inputs, Layout, Span
from tf_memsave._tf.aliases import Gradients, Tensors
from tf_memsave._tf.shapes import byte_count, bytes_of, dimensions, maximum


def can_run_natively(configs: tuple[CellConfig, ...], constants: Tensors) -> bool:
    if configs[0].dtype not in (tf.float32, tf.bfloat16):
        return False
    for config, start in zip(configs, _starts(configs)):
        # Any tensor may stand in a weight's place, but the ops broadcast none.
        if config.use_bias and constants[start + 2].shape.rank != config.kind.bias_rank:
            return False
    return library.runs_here()


@dataclasses.dataclass(frozen=True)
class NativeKernel(StackKernel):
    """Each op takes all the cores, so a second span in flight would only take memory."""

    in_flight = 1
    is_compiled = False
    span_writer = staticmethod(ops.write_span)

    def __post_init__(self) -> None:
        portability.register_substitutes()

    def layout(self, inputs: Inputs) -> Layout:
        state, reserve, working, packed = 0, 0, 0, 0
        for config, start in zip(self.cells, _starts(self.cells)):
            features, units = (dimensions(matrix)[0] for matrix in inputs.constants[start:][:2])
            kind, widest = config.kind, maximum(features, units)
            state += kind.states * units
            reserve += (1 + kind.saved) * units
            d_gates = (1 if kind.gates == 1 else 4) * padded(units)
            # And the gradients of the layer's input and output, the second also before masking.
            working = maximum(working, d_gates + features + 2 * units)
            matrix = maximum(widest * whole_panels(units), units * whole_panels(widest))
            packed = maximum(packed, kind.gates * matrix)
        batch, features = dimensions(inputs.xs[0])[0], dimensions(inputs.constants[0])[0]
        # The ops take and give floats, so what a span has in another dtype is there twice.
        if self.cells[0].dtype != tf.float32:
            working += features + units
        copies = [x for x in inputs.constants if x.dtype != tf.float32]
        sizes = sizes_of(
            batch,
            state=state,
            reserve=reserve,
            working=working + 2 * features,
            one_step=state,
            fixed_bytes=byte_count([packed], tf.float32) + 2 * bytes_of(copies),
        )
        sizes = sizes._replace(checkpoint=sizes.checkpoint / 4 * self.cells[0].dtype.size)
        return Layout(sizes, [[batch, units]] * self.returns_sequences)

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
        layer_backwards = [ops.backward] * len(self.cells)
        return self._backward(layer_backwards, constants, span, reserve, d_state, d_outputs, wanted)

    def backward_onto(self, totals: list[Any], *arguments: Any) -> tuple[list[Any], Inputs]:
        """The ops add to the totals in place, so no weight's gradient exists apart from them."""
        layer_backwards, is_added = [], []
        for config, start in zip(self.cells, _starts(self.cells)):
            own = totals[start : start + config.weight_count]
            # An op takes totals for all its weights or for none.
            if not all(total is not None and total.dtype == tf.float32 for total in own):
                own = []
            layer_backwards.append(functools.partial(ops.backward, totals=own))
            is_added += [i < len(own) for i in range(config.constant_count)]
        found = self._backward(layer_backwards, *arguments[:-1])
        totals, left = list(totals), list(found.constants)
        for i, d in enumerate(found.constants):
            if is_added[i] and d is not None:
                totals[i], left[i] = d, None
        return totals, found._replace(constants=left)

    def _backward(self, *arguments: Any) -> Inputs:
        found = super()._backward(*arguments)
        return found._replace(state=self._in_dtype(found.state), xs=self._in_dtype(found.xs))

    def _run(
        self, constants: Tensors, state: Tensors, span: Span, saves: bool
    ) -> tuple[Tensors, Tensors, Tensors]:
        last, outputs, reserve = super()._run(constants, state, span, saves)
        return self._in_dtype(last), self._in_dtype(outputs), reserve

    def _in_dtype(self, values: Gradients) -> Gradients:
        return map_present(lambda x: tf.cast(x, self.cells[0].dtype), values)

    def _layer_forward(
        self, config: CellConfig, constants: Tensors, state: Tensors, span: Span, saves: bool
    ) -> tuple[Tensors, tf.Tensor, Tensors]:
        return ops.forward(config, constants, state, span, saves)


def _starts(configs: tuple[CellConfig, ...]) -> list[int]:
    """Where each layer's constants begin."""
    return [0, *itertools.accumulate(config.constant_count for config in configs)]
