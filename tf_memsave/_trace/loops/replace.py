"""Builds the engine loop that gives the results of a While op."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tf_memsave._kernels.function import compiling
from tf_memsave._kernels.function.traced_step import TracedStep
from tf_memsave._loops.engine import make_loop, run_loop
from tf_memsave._loops.kernel import Inputs
from tf_memsave._loops.online_engine import run_online
from tf_memsave._loops.options import LoopOptions
from tf_memsave._loops.sweeps.timeline import Order
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tf.shapes import dimensions, known, minimum
from tf_memsave._trace.loops import checks, draws, lists, sizes
from tf_memsave._trace.loops.body import Body, handed_on
from tf_memsave._trace.loops.counters import Counters, TripCount, known_integer
from tf_memsave._trace.loops.rows import RowRead
from tf_memsave._trace.loops.traced_while import (
    MAXIMUM_ITERATIONS,
    STEP_NUMBER,
    LeftAlone,
    TracedWhile,
)
from tf_memsave._trace.loops.zeros import DenseGradients


def on_engine(loop: TracedWhile, as_while: Callable[[Tensors], Tensors]) -> Tensors:
    """Returns the last value of each of the loop's `starts`.

    Where only a run can tell whether the loop keeps its shapes, the While op that `as_while` makes
    comes after the engine loop. One of the two then takes all the steps, and the other none. A
    branch between them would put the engine loop out of a budget's reach.

    Raises:
        LeftAlone: before any op has been made that runs even if nothing uses it.
    """
    checks.require_replayable(loop)
    counters = Counters(loop)
    trips = _usable(counters.trip_count(), loop)
    checks.require_gain(loop, counters, None if trips.most is None else known(trips.most))
    results, has_run = _Replacement(loop, counters, trips).run()
    if has_run is None:
        return results
    # The gradient of a While op takes as many steps as the last step number says.
    results[STEP_NUMBER] = loop.starts[STEP_NUMBER]
    limit = loop.starts[MAXIMUM_ITERATIONS]
    results[MAXIMUM_ITERATIONS] = limit * tf.cast(1 - has_run, limit.dtype)
    return as_while(results)


def _usable(trips: TripCount, loop: TracedWhile) -> TripCount:
    if not internals.in_xla_context() or (trips.most is not None and known(trips.most) is not None):
        return trips
    # XLA sizes the checkpoints when it compiles. It may know no count then but the loop's limit.
    limit = loop.starts[MAXIMUM_ITERATIONS]
    if known_integer(limit) == -1:
        raise LeftAlone("it has no maximum_iterations, which XLA needs")
    return TripCount(tf.maximum(tf.cast(limit, tf.int32), 0), is_exact=False)


class _Replacement:
    """The step's carry is the body's. If the loop stops on its data, "go on" comes before it."""

    def __init__(self, loop: TracedWhile, counters: Counters, trips: TripCount) -> None:
        self._loop, self._counters, self._trips = loop, counters, trips
        self._name = f'the loop "{loop.name}"'
        self._draws = draws.to_keep(loop, counters)
        self._is_online = not trips.is_exact and not self._draws
        self._body = body = Body(loop, counters, known(trips.most) if trips.is_exact else None)
        # Reads of the same rows share one input.
        self._inputs: dict[tuple[int, int, int], list[RowRead]] = {}
        # A read that nothing uses never runs in a While op, so its index may be out of range.
        used = body.emitter(loop.body, []).ancestors(y.op for y in loop.body.outputs)
        for read in () if self._is_online else body.reads:
            if read.op in used and counters.stride(read.index):
                key = read.position, read.axis, id(loop.origin(read.index))
                self._inputs.setdefault(key, []).append(read)
        # Where each step overwrites the same item with a carry, only the last carry matters.
        outgoing = {id(loop.origin(c.outgoing)): i for i, c in enumerate(body.carries)}
        self._last_only = {
            written.position: outgoing[id(loop.origin(written.item))]
            for written in body.written
            if not written.stride and id(loop.origin(written.item)) in outgoing
        }
        self._collected = [w for w in body.written if w.position not in self._last_only]

    def run(self) -> tuple[Tensors, tf.Tensor | None]:
        """Returns the results, and the `sizes.run_time_check`. If that is 0, no step is taken."""
        body, loop = self._body, self._loop
        traced = self._trace()
        steps = self._trips.most if self._trips.is_exact else None
        compiles = not self._is_online and compiling.is_long(steps)
        kernel = compiling.fastest(traced.kernel, self._name, steps) if compiles else traced.kernel
        may_run = self._check_shapes()
        if may_run is not None and steps is not None:
            steps = steps * may_run
        kept: Tensors = []
        if self._draws:
            kept, steps = draws.record(body, self._draws, steps, may_run)
        dense = DenseGradients()
        xs = [
            read.take_all(
                dense.entering(body.rows[read.position, read.axis]), self._counters, steps
            )
            for read, *_ in self._inputs.values()
        ]
        constants, state, _ = traced.inputs([])
        if self._is_online:
            state[0] = body.goes_on((carry, carry.start) for carry in body.carries)
            if may_run is not None:
                state[0] &= may_run > 0
        inputs = Inputs(
            [dense.entering(x) for x in constants], [dense.entering(x) for x in state], xs + kept
        )
        has_rows = {position for position, _ in body.rows}
        for position, source in body.sources.items():
            if position not in has_rows and not any(source is x for x in constants):
                dense.entering(source)

        if self._is_online:
            most = self._trips.most
            state, ys, steps = run_online(traced.kernel, inputs, most, LoopOptions(), self._name)
        else:
            engine_loop = make_loop(kernel, Order(), LoopOptions())
            engine_loop = dataclasses.replace(engine_loop, may_skip_outputs=True)
            state, ys = run_loop(engine_loop, inputs, steps, LoopOptions(), self._name)

        tied = dense.leaving()
        last = [tied(x) for x in state[self._is_online :][: len(body.carries)]]
        results = dict(enumerate(loop.starts))
        for position in loop.invariants:
            if loop.body.outputs[position] is not loop.body.inputs[position]:  # It is no capture.
                results[position] = tied(tf.identity(loop.starts[position]))
        results |= {c.position: x for c, x in zip(body.carries, last) if c.position is not None}
        results |= self._lists([tied(y) for y in ys], last, steps)
        traced.finish(state, ys)
        return list(results.values()), may_run

    def _check_shapes(self) -> tf.Tensor | None:
        equal = self._equalities
        if not all(x.shape.is_fully_defined() for x in self._draws):
            equal = draws.check_shapes(self._body, self._draws)
        # XLA refuses a loop that changes its shapes, with us or without.
        return None if internals.in_xla_context() else sizes.run_time_check(equal)

    def _arguments(self) -> tuple[Tensors, Tensors]:
        """The step's first carry, and the tensors of which it gets a row."""
        starts = [tf.constant(True)] * self._is_online + [c.start for c in self._body.carries]
        return starts, [self._body.rows[position, axis] for position, axis, _ in self._inputs]

    def _trace(self) -> TracedStep:
        carries = self._body.carries
        starts, sources = self._arguments()
        specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in sources]
        specs += [tf.TensorSpec(x.shape, x.dtype) for x in self._draws]
        try:
            traced = TracedStep(self._step, starts, specs, self._name)
        except ValueError:
            if all(carry.start.shape == carry.incoming[0].shape for carry in carries):
                raise
            raise LeftAlone("what it carries changes its shape") from None
        args, program = [*starts, *sources, *self._draws], traced.kernel.program
        self._equalities = sizes.required_equalities(program, len(starts), args, traced.captured())
        if any(x.shape.rank is None for x in [*specs, *traced.kernel.program.captured_specs]):
            raise LeftAlone("it uses a tensor of unknown rank")
        try:
            traced.kernel.require_gradients(
                Inputs([True] * len(traced.kernel.program.captured_specs), [], [True] * len(specs))
            )
        except LookupError as error:
            raise LeftAlone(f"part of it has no gradient ({error})") from None
        return traced

    def _step(self, carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        body, graph = self._body, self._loop.body
        emitter = body.emitter(graph, zip(body.carries, carry[self._is_online :]))
        for reads, row in zip(self._inputs.values(), x):
            emitter.values.update({id(read.op.outputs[0]): read.finish(row) for read in reads})
        for tensor in body.closed_over:
            tf.compat.v1.get_default_graph().capture(tensor)
        emitter.give_draws(self._draws, x[len(self._inputs) :])
        wanted = [c.outgoing for c in body.carries]
        for written in self._collected:
            wanted.append(graph.outputs[written.position])
            if (slot := body.branch_slot(written)) is None:
                wanted.append(self._loop.origin(written.item))
            elif written.item.shape.is_fully_defined():
                emitter.store[slot] = tf.zeros(written.item.shape, written.item.dtype)
            else:
                raise LeftAlone("a branch in it writes an item of unknown shape to a TensorArray")
        results = emitter.run(graph.get_operations(), wanted)
        new_carry = handed_on(body.carries, results)
        if self._is_online:
            new_carry.insert(0, body.goes_on(zip(body.carries, new_carry)))
        rest, outputs = iter(results[len(body.carries) :]), []
        for written in self._collected:
            is_written, slot = next(rest), body.branch_slot(written)
            outputs.append(next(rest) if slot is None else emitter.store[slot])
            outputs += [is_written] * written.is_conditional
        return new_carry, outputs

    def _lists(self, ys: Tensors, last: Tensors, steps: Index) -> dict[int, tf.Tensor]:
        columns, results = iter(ys), {}
        for written in self._body.written:
            start, kept = self._loop.starts[written.position], None
            if written.position in self._last_only:
                items = last[self._last_only[written.position]][tf.newaxis]
            else:
                items = next(columns)
                kept = next(columns) if written.is_conditional else None
                if not written.stride:
                    items = _last(items, steps)
            count = steps if written.stride else minimum(steps, 1)
            if known(steps) is None and internals.in_xla_context():
                count = dimensions(items)[0]  # The rows after the last step are padding.
                is_real = tf.range(count) < steps
                kept = is_real if kept is None else kept & is_real
            elif not written.stride:
                items = items[:count]
            if written.lengths:
                first = tf.raw_ops.TensorListLength(input_handle=start)
            elif (first := self._counters.known_first(written.write.inputs[1])) is None:
                first = self._counters.first(written.write.inputs[1])
            results[written.position] = lists.with_items(start, written, first, count, items, kept)
            internals.copy_handle_data(
                self._loop.body.outputs[written.position], results[written.position]
            )
        return results


def _last(items: tf.Tensor, steps: Index) -> tf.Tensor:
    """The row of the last step, with its axis."""
    if known(steps) is None and internals.in_xla_context():
        return tf.gather(items, [tf.maximum(steps - 1, 0)])
    return items[-1:]
