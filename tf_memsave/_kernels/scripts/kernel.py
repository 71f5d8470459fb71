"""The kernel for a custom cell whose step can be a script. It compiles nothing, for any shape."""

import contextlib
import functools
from collections.abc import Hashable

import tensorflow as tf

from tf_memsave._kernels.function.program_kernel import ProgramKernel
from tf_memsave._kernels.native import library
from tf_memsave._kernels.native.ops import write_span
from tf_memsave._kernels.native.portability import register_substitutes
from tf_memsave._kernels.native.sizes import padded, sizes_of, whole_panels
from tf_memsave._kernels.scripts import ops, passes, portability
from tf_memsave._kernels.scripts.remainder import Remainder
from tf_memsave._kernels.scripts.script import Extent, Op, Role
from tf_memsave._kernels.scripts.translation import Translation, Untranslatable
from tf_memsave._loops.kernel import Inputs, Kernel, Layout, Span
from tf_memsave._schedule import costs
from tf_memsave._tf.aliases import Gradients, Tensors
from tf_memsave._tf.hooks import own_work
from tf_memsave._tf.shapes import bytes_of, dimensions


def scripted(single: ProgramKernel) -> Kernel | None:
    """`single` on the native library, if that runs here and can run it."""
    return _scripted(single) if library.runs_here() else None


@functools.lru_cache(maxsize=costs.KERNELS_KEPT)
def _scripted(single: ProgramKernel) -> Kernel | None:
    for draws in True, False:
        with contextlib.suppress(Untranslatable), own_work():
            return ScriptKernel(single, draws)
    return None


class ScriptKernel(Kernel):
    """Its reserve is the buffers that the backward script reads and the `xs` do not hold."""

    longest_span = costs.LONGEST_COMPILED_SPAN
    span_writer = staticmethod(write_span)

    def __init__(self, single: ProgramKernel, draws: bool) -> None:
        self._single, self._carries, program = single, single.carry_count, single.program
        # Only the mask may have other specs, since it has no gradient to be written.
        first_x, *others = program.arg_specs[self._carries :]
        vectors = [*program.arg_specs[: self._carries], first_x, *single.output_specs]
        is_plain = all(x.dtype == tf.float32 and x.shape.rank == 2 for x in vectors)
        is_plain &= all(x.dtype == tf.bool for x in others)
        if not is_plain or single.sparse_constants or not single.has_all_gradients:
            raise Untranslatable
        step = self._step = Translation(program, draws)
        self._remainder = Remainder(program, step)
        shared = self._remainder.reaching([True] * len(program.captured_specs))
        flags = [True] * len(step.results), [True] + [False] * len(others), shared
        self._fullest = passes.backward(step, self._carries, *flags).run
        held = {value.buffer for value in (*step.arguments[self._carries :], *step.shared)}
        held |= {value.buffer for value in step.formula.numbers.values()}
        self._reserve = sorted({*self._fullest.inputs} & {*range(len(step.formula.buffers))} - held)
        self._advance = passes.forward(step, self._carries, [])
        self._forward = passes.forward(step, self._carries, self._reserve)
        for script in self._fullest.script, self._forward.run.script:
            if len(script.inputs + script.outputs) > ops.MOST_TENSORS:
                raise Untranslatable
        register_substitutes()
        portability.register_substitute()

    @property
    def key(self) -> Hashable:
        return self

    @property
    def output_dtypes(self) -> list[tf.DType]:
        return self._single.output_dtypes

    def step(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        return self._single.step(constants, state, x, first_run)

    def reached(self, state: list[bool], outputs: list[bool]) -> Inputs:
        return self._single.reached(state, outputs)

    def layout(self, inputs: Inputs) -> Layout:
        step, count, batch = self._step, self._carries, dimensions(inputs.xs[0])[0]
        ys = [value.width for value in step.results[count:]]
        scripts = self._forward.run.script, self._fullest.script

        def widths(extent: Extent, *roles: Role) -> int:
            return max(
                sum(
                    padded(own.width)
                    for own in s.buffers
                    if own.extent == extent and own.role in roles
                )
                for s in scripts
            )

        packed = max(
            sum(
                line.a.width * whole_panels(line.result.width)
                for line in s.code
                if line.op in _PRODUCTS
            )
            for s in scripts
        )
        # What a span reads is gathered and then transposed. The `xs` may have a gradient too.
        moved = 2 * sum(ys) + 3 * sum(value.width for value in step.arguments[count:])
        sizes = sizes_of(
            batch,
            state=sum(value.width for value in step.arguments[:count]),
            reserve=sum(step.formula.buffers[key].width for key in self._reserve),
            working=widths(Extent.SPAN, Role.SCRATCH) + moved + sum(x.width for x in step.drawn),
            one_step=widths(Extent.STEP, Role.INPUT, Role.OUTPUT, Role.SCRATCH),
            # A span's gradients exist apart from their totals.
            fixed_bytes=4.0 * packed
            + 2 * self._remainder.static_bytes
            + bytes_of(inputs.constants),
        )
        own = bytes_of(inputs.state[count:]) + costs.BYTES_PER_TENSOR * len(inputs.state)
        return Layout(sizes._replace(checkpoint=sizes.checkpoint + own), [[batch, y] for y in ys])

    def advance(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        return self._run(self._advance, constants, state, span)[:2]

    def forward(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        state, ys, found = self._run(self._forward, constants, state, span)
        return state, ys, [found[key] for key in self._reserve]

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
        count, batch = self._carries, dimensions(span.xs[0])[1]
        seeds = [*d_state[:count], *d_outputs]
        flags = (
            [d is not None for d in seeds],
            wanted.xs,
            self._remainder.reaching(wanted.constants),
        )
        backward = passes.backward(self._step, count, *flags)
        given = self._inputs(constants, span) | dict(zip(self._reserve, reserve))
        given |= {k: d for k, d in zip([*backward.carry, *backward.ys], seeds) if k is not None}
        found = backward.run(given, span, batch)
        d_carry, d_xs, d_shared = (
            [None if key is None else found[key] for key in keys]
            for keys in (backward.carry, backward.xs, backward.shared)
        )
        d_constants = self._remainder.backward(constants, d_shared, batch)
        d_constants = [d if flag else None for d, flag in zip(d_constants, wanted.constants)]
        return Inputs(d_constants, [*d_carry, *d_state[count:]], d_xs)

    def _run(
        self, forward: passes.Forward, constants: Tensors, state: Tensors, span: Span
    ) -> tuple[Tensors, Tensors, dict[int, tf.Tensor]]:
        batch = dimensions(span.xs[0])[1]
        own, drawn = self._remainder.drawn(constants, state[self._carries :], span, batch)
        found = self._inputs(constants, span) | dict(zip(forward.carry, state))
        found |= {value.buffer: x for value, x in zip(self._step.drawn, drawn)}
        found |= forward.run(found, span, batch)
        return [*(found[key] for key in forward.carry), *own], [found[y] for y in forward.ys], found

    def _inputs(self, constants: Tensors, span: Span) -> dict[int, tf.Tensor]:
        """Those that all passes have."""
        shared = self._remainder.shared(constants, dimensions(span.xs[0])[1])
        xs = [tf.cast(x if x.shape.rank == 3 else x[..., tf.newaxis], tf.float32) for x in span.xs]
        keys = [*(value.buffer for value in self._step.shared), *self._advance.xs]
        return dict(zip(keys, [*shared, *xs]))


_PRODUCTS = Op.PRODUCT, Op.TRANSPOSED_PRODUCT
