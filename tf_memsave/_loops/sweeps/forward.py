"""The forward pass of a plan, and what the backward pass shares with it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._loops.kernel import Inputs, Kernel, Span
from tf_memsave._loops.sweeps.control import Control
from tf_memsave._loops.sweeps.stores import Store, make_store
from tf_memsave._loops.sweeps.timeline import Order, SpanSteps, Timeline
from tf_memsave._schedule.loops.plan import LoopPlan
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import is_known_to_be, minimum


@dataclasses.dataclass(frozen=True)
class Loop:
    """The parts of a loop that are Python values, and so are fixed in its trace."""

    kernel: Kernel
    order: Order
    control: Control
    compiles_sweeps: bool = False
    # Whether the caller hands the outputs to ops and keeps none, so that the graph shows all uses.
    may_skip_outputs: bool = False
    # The outputs that the forward sweep does not collect. It gives None for them.
    skipped_outputs: frozenset[int] = frozenset()
    # Whether a constant that no gradient reaches gets zeros. An optimizer skips a weight with None.
    gives_zeros: bool = False

    @property
    def key(self) -> Hashable:
        return self.kernel.key, self.order, self.control, self.skipped_outputs


class Saved(NamedTuple):
    """The contents of the stores that the forward pass leaves, or None where it needs none."""

    checkpoints: Any
    reserves: Any
    # Swapped checkpoints once more, as dense tensors, for a backward pass in another function.
    stacked: Tensors | None = None


class _Run(NamedTuple):
    """Segments that one loop goes through. With no `length`, they may differ in it."""

    first: int
    trips: Index
    length: int | None


class Sweep:
    def __init__(self, loop: Loop, plan: LoopPlan, inputs: Inputs) -> None:
        self.kernel, self.order, self.control = loop.kernel, loop.order, loop.control
        self.plan, self.inputs = plan, inputs
        writer = loop.kernel.span_writer
        self.timeline = Timeline(loop.order, loop.control, plan.steps, plan.span, writer)
        self.checkpoints = make_store(loop.control, inputs.state, swapped=True)

    def reserve_store(self) -> Store:
        if self.control.unrolled:
            return make_store(self.control, [])
        # Only the shapes of this reserve are used, so it is never computed.
        span = self.span(self.timeline.steps_of(0))
        *_, like = self.kernel.forward(self.inputs.constants, self.inputs.state, span)
        return make_store(self.control, like)

    def span(self, place: SpanSteps) -> Span:
        xs = [self.timeline.read(x, place, self.order.reads_backwards) for x in self.inputs.xs]
        return Span(xs, place.count, place.offsets)

    def segment(self, index: Index) -> tuple[Index, Index]:
        """The first span of a segment, and how many it has."""
        plan = self.plan
        if is_known_to_be(plan.stride, 1) and is_known_to_be(plan.longer, 0):
            return index, 1
        start, end = (
            minimum(i * plan.stride + minimum(i, plan.longer), plan.recomputed)
            for i in (index, index + 1)
        )
        return start, end - start

    def over_segments(
        self, body: Callable[[Index, Index, Index, Any], Any], carry: Any, goes_back: bool = False
    ) -> Any:
        """Runs `carry = body(number, first span, length, carry)` on each segment."""
        for run in self._runs()[:: -1 if goes_back else 1]:

            def trip(done: Index, carry: Any, run: _Run = run) -> Any:
                number = run.first + (run.trips - 1 - done if goes_back else done)
                start, length = self.segment(number)
                return body(number, start, length if run.length is None else run.length, carry)

            carry = self.control.repeat(run.trips, trip, carry, self.plan.in_flight)
        return carry

    def _runs(self) -> list[_Run]:
        """XLA:GPU counts the trips within a segment only in a loop over segments of one length."""
        plan = self.plan
        if not (self.control.in_xla and _target.device().is_gpu) or any(map(tf.is_tensor, plan)):
            return [_Run(0, plan.segments, None)]
        groups = itertools.groupby(range(plan.segments), lambda number: self.segment(number)[1])
        runs = ((length, [*numbers]) for length, numbers in groups)
        return [_Run(numbers[0], len(numbers), length) for length, numbers in runs]


def forward_sweep(
    loop: Loop, plan: LoopPlan, inputs: Inputs, output_shapes: list[list[Index]]
) -> tuple[Tensors, Tensors, Saved]:
    """Returns the last state, the whole output sequences, and what the backward pass needs."""
    sweep = Sweep(loop, plan, inputs)
    kernel, control, timeline = loop.kernel, loop.control, sweep.timeline

    collected = [i for i in range(len(output_shapes)) if i not in loop.skipped_outputs]

    def written(sequences: Tensors, place: SpanSteps, outputs: Tensors) -> Tensors:
        backwards = loop.order.writes_backwards
        return [
            timeline.write(s, place, outputs[i], backwards) for s, i in zip(sequences, collected)
        ]

    def advance(index: Index, carry: tuple[Tensors, Tensors]) -> tuple[Tensors, Tensors]:
        state, sequences = carry
        place = timeline.steps_of(index, after=state)
        state, outputs = kernel.advance(inputs.constants, state, sweep.span(place), True)
        return state, written(sequences, place, outputs)

    def checkpoint_and_advance(segment: Index, start: Index, length: Index, carry: Any) -> Any:
        checkpoints, (state, sequences) = carry
        checkpoints = sweep.checkpoints.write(checkpoints, segment, state)
        carry = control.repeat(
            length, lambda i, c: advance(start + i, c), (state, sequences), plan.in_flight
        )
        return checkpoints, carry

    def keep(offset: Index, carry: Any) -> Any:
        reserves, (state, sequences) = carry
        index = plan.recomputed + offset
        place = timeline.steps_of(index, after=state)
        span = sweep.span(place)
        state, outputs, reserve = kernel.forward(inputs.constants, state, span, True)
        reserves = reserve_store.write(reserves, index % plan.kept, reserve)
        return reserves, (state, written(sequences, place, outputs))

    ready = inputs.state, inputs.xs
    blanks = [timeline.blank(output_shapes[i], kernel.output_dtypes[i], ready) for i in collected]
    carry, checkpoints, reserves = (list(inputs.state), blanks), None, None
    if not is_known_to_be(plan.segments, 0):
        checkpoints = sweep.checkpoints.empty(plan.segments, ready)
        checkpoints, carry = sweep.over_segments(checkpoint_and_advance, (checkpoints, carry))
    if not is_known_to_be(plan.kept, 0):
        reserve_store = sweep.reserve_store()
        reserves = reserve_store.empty(plan.kept, carry)
        reserves, carry = control.repeat(plan.kept, keep, (reserves, carry), plan.in_flight)
    state, outputs = carry[0], dict(zip(collected, carry[1]))
    saved = control.at_home(Saved(checkpoints, reserves))
    return state, [outputs.get(i) for i in range(len(output_shapes))], saved
