"""The kernel for any step function, from its traced program: one step a span."""

import contextlib
from collections.abc import Hashable

import tensorflow as tf

from tf_memsave._kernels.spans import map_present
from tf_memsave._loops.kernel import Inputs, Layout, Span, StepKernel
from tf_memsave._ops import histories
from tf_memsave._program import compilable
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rule import Rule, detached_graph, placeholders
from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Gradients, Tensors
from tf_memsave._tf.gradients import is_differentiable
from tf_memsave._tf.ordering import after_check
from tf_memsave._tf.shapes import assert_shape, byte_count, bytes_of, dimensions
from tf_memsave._tf.traces import call_traced


class ProgramKernel(StepKernel):
    """The program maps `[*carry, *x]` to `[*carry, *y]`.

    The loop's state is the carry, then the program's own: the variables it writes, and its seed.
    """

    def __init__(self, program: PureProgram, carry_count: int) -> None:
        self.program, self.carry_count = program, carry_count
        self.output_specs = program.output_specs[carry_count:]
        # For each argument, then each captured tensor: why it can have no gradient, if so.
        self._obstacles: list[LookupError | None] = []
        self._rule = self._differentiate()
        self._examine()

    @property
    def key(self) -> Hashable:
        return self

    @property
    def output_dtypes(self) -> list[tf.DType]:
        return [spec.dtype for spec in self.output_specs]

    @property
    def kept_specs(self) -> list[tf.TensorSpec]:
        """What one step leaves behind: its outputs, and then its reserve."""
        return [*self.output_specs, *self._rule.reserve_specs]

    @property
    def has_all_gradients(self) -> bool:
        return not any(self._obstacles)

    @property
    def has_static_shapes(self) -> bool:
        return all(spec.shape.is_fully_defined() for spec in self.kept_specs)

    def step(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        count = self.carry_count
        outputs, own = self.program([*state[:count], *x], constants, state[count:], first_run)
        return [*outputs[:count], *own], outputs[count:]

    def step_forward(
        self, constants: Tensors, state: Tensors, x: Tensors, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        count = self.carry_count
        outputs, own, reserve = self._rule.forward(
            [*state[:count], *x], constants, state[count:], first_run
        )
        return [*outputs[:count], *own], outputs[count:], reserve

    def step_backward(
        self,
        constants: Tensors,
        reserve: Tensors,
        d_state: Gradients,
        d_y: Gradients,
        wanted: Inputs,
    ) -> Inputs:
        count = self.carry_count
        d_args, d_constants = self._rule.backward(reserve, constants, [*d_state[:count], *d_y])
        d_args = [d if d is None else tf.convert_to_tensor(d) for d in d_args]
        d_carry = list(map(_carried_back, d_args[:count], d_state))
        return Inputs(
            [d if flag else None for d, flag in zip(d_constants, wanted.constants)],
            [*d_carry, *d_state[count:]],
            [d if flag else None for d, flag in zip(d_args[count:], wanted.xs)],
        )

    def step_seconds(self, device: Device) -> float:
        return self.program.seconds(device)

    def layout(self, inputs: Inputs) -> Layout:
        specs = self.kept_specs
        if self.has_static_shapes:
            shapes = [spec.shape.as_list() for spec in specs]
            counts = [byte_count(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
        else:
            # Some shapes are known only at run time, so run the first step to learn them.
            _, y, reserve = call_traced(
                (self, "probe"), self.step_forward, *inputs, shape_of=lambda x: x.shape
            )
            shapes, counts = list(map(dimensions, y)), [bytes_of([x]) for x in [*y, *reserve]]
        outputs = len(self.output_dtypes)
        reserve_bytes = sum(counts[outputs:], 0.0) + costs.BYTES_PER_TENSOR * len(counts[outputs:])
        checkpoint = bytes_of(inputs.state) + costs.BYTES_PER_TENSOR * len(inputs.state)
        working = 2 * (sum(counts[:outputs], 0.0) + bytes_of(inputs.xs))
        dense = [x for i, x in enumerate(inputs.constants) if i not in self.sparse_constants]
        fixed = 2 * (reserve_bytes + checkpoint + self._largest_temporary) + bytes_of(dense)
        fixed += self._inner_bytes
        return Layout(Sizes(checkpoint, reserve_bytes, working, fixed), shapes[:outputs])

    def require_gradients(self, wanted: Inputs) -> None:
        flags = [True] * self.carry_count + wanted.xs + wanted.constants
        for obstacle, is_wanted in zip(self._obstacles, flags):
            if obstacle is not None and is_wanted:
                raise obstacle

    def reached(self, state: list[bool], outputs: list[bool]) -> Inputs:
        count, program = self.carry_count, self.program
        live = [ends for ends, flag in zip(self._rule.connections, state[:count] + outputs) if flag]
        args = [any(i in ends[0] for ends in live) for i in range(len(program.arg_specs))]
        constants = [any(i in ends[1] for ends in live) for i in range(len(program.captured_specs))]
        return Inputs(constants, args[:count] + [False] * len(program.state_specs), args[count:])

    def advance(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors]:
        new_state, y = self.step(constants, state, _only_step(span.xs), first_run)
        return _same_shapes(new_state, state, first_run), _as_span(y)

    def forward(
        self, constants: Tensors, state: Tensors, span: Span, first_run: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        new_state, y, reserve = self.step_forward(constants, state, _only_step(span.xs), first_run)
        return _same_shapes(new_state, state, first_run), _as_span(y), reserve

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
        found = self.step_backward(constants, reserve, d_state, _only_step(d_outputs), wanted)
        return found._replace(xs=_as_span(found.xs))

    def _differentiate(self) -> Rule:
        """The rule for every input that can have a gradient, since a tape may ask for any later."""
        args = len(self.program.arg_specs)
        count = args + len(self.program.captured_specs)

        def rule_for(flags: list[bool]) -> Rule:
            return self.program.differentiate(flags[:args], flags[args:])

        with contextlib.suppress(LookupError):
            return rule_for([True] * count)
        for chosen in range(count):
            try:
                rule_for([i == chosen for i in range(count)])
            except LookupError as error:
                self._obstacles.append(error.with_traceback(None))
            else:
                self._obstacles.append(None)
        return rule_for([obstacle is None for obstacle in self._obstacles])

    def _examine(self) -> None:
        """Emits one step with its gradient, to find sparse gradients, sizes, and if XLA fits."""
        program, graph = self.program, detached_graph("examined")
        with graph.as_default():
            specs = program.arg_specs, program.captured_specs, program.state_specs
            args, captured, own = map(placeholders, specs)
            outputs, _, reserve = self._rule.forward(args, captured, own, True)
            forward_count = graph.num_operations()
            seeds = [y if is_differentiable(y.dtype) else None for y in outputs]
            _, d_captured = self._rule.backward(reserve, captured, seeds)
        self.sparse_constants = {
            i: d.values.shape[:1].num_elements()
            for i, d in enumerate(d_captured)
            if isinstance(d, tf.IndexedSlices)
        }
        ops = graph.get_operations()
        # The backward half runs an inner loop or branch again, and then holds its history.
        # These ops show an engine loop's too, unless its counts are worked out as it runs.
        self._inner_bytes = max(histories.bytes_held_by(ops[forward_count:]), program.engine_bytes)
        self.is_compilable = not self.sparse_constants and compilable.is_safe(ops)
        made = [t for op in ops if op.inputs and op.type != "Identity" for t in op.outputs]
        self._largest_temporary = max(
            (bytes_of([t]) for t in made if t.shape.is_fully_defined()), default=0.0
        )


def _carried_back(before: tf.Tensor | None, after: tf.Tensor | None) -> tf.Tensor | None:
    """The gradient of one part of the carry `before` a step, if it has one `after` it."""
    if after is None:
        return None
    # `tape.jacobian` cannot vectorize a loop in which a variable ceases to depend on the output's
    # gradient. These zeros keep it dependent, which `tf.zeros_like`, a constant, would not.
    zeros = tf.math.multiply_no_nan(after, tf.zeros([], after.dtype))
    return zeros if before is None else before + zeros


def _same_shapes(new_state: Tensors, state: Tensors, first_run: bool) -> Tensors:
    """Checks the dimensions that were unknown at trace time. XLA checks them by itself."""
    if not first_run or internals.in_xla_context():
        return new_state
    message = "The carry changed its shape. Start it with its final shape."
    return [
        new
        if old.shape.is_fully_defined()
        else after_check(assert_shape(new, tf.shape(old), message), new)
        for new, old in zip(new_state, state)
    ]


def _only_step(spans: Gradients) -> Gradients:
    return map_present(lambda x: tf.squeeze(x, 0), spans)


def _as_span(steps: Gradients) -> Gradients:
    return map_present(lambda x: tf.expand_dims(x, 0), steps)
