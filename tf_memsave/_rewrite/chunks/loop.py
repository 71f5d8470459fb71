"""Builds the loop of one sweep."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_memsave._loops.sweeps import totals
from tf_memsave._loops.sweeps.chunks import Positions, chunk_count, over_chunks
from tf_memsave._ops.products import untransposed
from tf_memsave._rewrite.chunks.body import ChunkBody, ChunkSetting
from tf_memsave._rewrite.chunks.host_states import HostStates
from tf_memsave._rewrite.chunks.replays import Stack, States, states_at, with_row
from tf_memsave._tf import cloning, internals
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tf.ordering import zeros_after
from tf_memsave._tf.shapes import dimensions, known, maximum
from tf_memsave._tiling.levels import Levels

# For each carrier, its state at the start of every chunk of the top level. If those are on the
# host, it is the flow of their `HostStates`.
Checkpoints = dict[tf.Operation, Tensors]


class _ChunkCarry(NamedTuple):
    wholes: Tensors
    states: list[Gradients]
    checkpoints: list[Tensors]
    stack: Stack | None
    fetched: States


class ChunkLoop:
    """`on_host` has the states of all the region's carriers, or is empty."""

    def __init__(
        self,
        setting: ChunkSetting,
        size: Index,
        depth: int,
        on_host: Mapping[tf.Operation, HostStates],
    ) -> None:
        self._setting, self._size, self._on_host = setting, size, on_host
        graph, sweep, _, lengths, self._given, _ = setting
        self._graph, self._sweep, self._lengths = graph, sweep, lengths
        self._carriers = carriers = graph.carriers
        self._length = lengths.assumed(sweep.region.length)
        self._count = chunk_count(self._length, size)
        self._levels = Levels.for_chunks(self._count, depth) if depth > 1 else Levels()
        self._replayed = sweep.replayed
        backwards = [op for op in sweep.ops if graph.axes[op].forward is not None]
        self._carrying = [
            op for op in dict.fromkeys([*sweep.first_runs, *backwards]) if op not in self._replayed
        ]
        self._goes_back = any(sweep.region.direction(op, graph) < 0 for op in self._carrying)
        self._saving = {graph.axes[op].forward for op in backwards}
        first_states = self.first_states()
        last = [carriers[op].last_outputs(op, s) for op, s in zip(self._carrying, first_states)]
        carried = {id(op.outputs[i]) for op, own in zip(self._carrying, last) for i in own}
        self._gathered = [tensor for tensor in sweep.results if id(tensor) not in carried]

    def in_chunks(self, stored: Checkpoints, in_flight: int) -> tuple[Tensors, list[Tensors]]:
        """Returns the results, and the checkpoints of the first runs."""
        carry = _ChunkCarry(
            [*map(self._blank, self._gathered)],
            self.first_states(),
            self._blank_checkpoints(stored),
            self._blank_stack(stored) if self._levels.slots and self._replayed else None,
            self._first_fetch(stored) if self._on_host else [],
        )
        chunk = functools.partial(self._chunk, stored)
        are_alike = not self._setting.has_excess(self._sweep.region)
        carry = over_chunks(
            self._length, self._size, chunk, carry, self._goes_back, in_flight, are_alike
        )
        values = {id(t): self._finished(t, whole) for t, whole in zip(self._gathered, carry.wholes)}
        for op, state in zip(self._carrying, carry.states):
            outputs = self._carriers[op].last_outputs(op, state)
            values |= {id(op.outputs[index]): value for index, value in outputs.items()}
        return [values[id(tensor)] for tensor in self._sweep.results], carry.checkpoints

    def whole(self, stored: Checkpoints) -> tuple[Tensors, list[Tensors]]:
        """The same from the traced ops, for shapes that are not as the pass assumed."""
        values: dict[int, tf.Tensor] = dict(self._given)
        reserves = {}
        for op in self._sweep.ops:
            inputs = [values.get(id(tensor)) for tensor in self._graph.inputs[op]]
            if (carrier := self._carriers.get(op)) is None:
                outputs = dict(enumerate(cloning.clone(op, inputs, op.name).outputs))
            else:
                state = carrier.first_state(op, inputs, self._lengths)
                if (forward := self._graph.axes[op].forward) is None:
                    outputs, state, reserves[op] = carrier.run_forward(inputs, state, None, True)
                else:
                    outputs, state = carrier.run_backward(
                        op, inputs, reserves[forward], state, None
                    )
                outputs |= carrier.last_outputs(op, state)
            values |= {id(op.outputs[index]): value for index, value in outputs.items()}
        results = [tf.cast(values[id(tensor)], tensor.dtype) for tensor in self._sweep.results]
        return results, self._blank_checkpoints(stored)

    def first_states(self) -> list[Gradients]:
        return [
            self._carriers[op].first_state(
                op, [*map(self._given.get, map(id, inputs))], self._lengths
            )
            for op in self._carrying
            for inputs in [self._graph.inputs[op]]
        ]

    @functools.cached_property
    def _inputs_ready(self) -> tf.Tensor:
        """One gate for all blanks: a deep model has hundreds of them, and of inputs."""
        floats = [untransposed(x) for x in self._given.values() if x.dtype.is_floating]
        return zeros_after(floats, [], tf.float32)

    def _zeros(self, dims: list[Index], dtype: tf.DType) -> tf.Tensor:
        zeros = zeros_after(self._inputs_ready, tf.convert_to_tensor(dims, tf.int32), dtype)
        zeros.set_shape([*map(known, dims)])
        return zeros

    def _blank(self, tensor: tf.Tensor) -> tf.Tensor:
        cuts, setting = self._sweep.cuts(tensor), self._setting
        dims = setting.view_dims(tensor) if any(cuts) else setting.dims(tensor)
        return self._zeros(dims, tensor.dtype if all(cuts) else totals.sum_dtype(tensor.dtype))

    def _first_fetch(self, stored: Checkpoints) -> States:
        return self._fetch(stored, self._count - 1 if self._goes_back else 0)

    def _fetch(self, stored: Checkpoints, chunk: Index) -> States:
        return [self._on_host[op].fetch(stored[op], chunk, self._count) for op in self._replayed]

    def _blank_checkpoints(self, stored: Checkpoints) -> list[Tensors]:
        if self._on_host:
            return [stored[op] for op in self._sweep.first_runs]
        states = self.first_states()[: len(self._sweep.first_runs)]
        slots = maximum(self._levels.stored(self._count), 1)
        return [
            [x if x is None else self._zeros([slots, *dimensions(x)], x.dtype) for x in state]
            for state in states
        ]

    def _blank_stack(self, stored: Checkpoints) -> Stack:
        rows = self._levels.slots + 1
        buffers = [
            [self._zeros([rows, *dimensions(like)[1:]], like.dtype) for like in stored[op]]
            for op in self._replayed
        ]
        return Stack(-1, tf.zeros([rows], tf.int32), buffers)

    def _advance(self, number: Index, states: States) -> States:
        """The states of the replayed recurrences after a chunk that is not the last."""
        positions = Positions(number, number * self._size, self._size)
        body = ChunkBody(self._setting, positions)
        own = dict(zip(self._replayed, states))
        own |= {op: own[leader] for op, leader in self._sweep.leaders.items() if leader in own}
        for op in self._sweep.needed_by(self._replayed, self._graph):
            if op in own:
                carrier, inputs = self._carriers[op], body.inputs(op)
                outputs, own[op], _ = carrier.run_forward(inputs, own[op], self._size, False)
                body.set(op, outputs)
            else:
                body.run(op)
        return [list(own[op]) for op in self._replayed]

    def _finished(self, tensor: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
        cuts = self._sweep.cuts(tensor)
        if cuts[0] is None and tensor.op.type == "Mean":  # Of no values it is NaN, unlike a sum.
            whole += tf.where(self._length > 0, tf.zeros([], whole.dtype), math.nan)
        whole = tf.cast(whole, tensor.dtype)
        return tf.reshape(whole, self._setting.dims(tensor)) if any(cuts) else whole

    def _tiles(self, chosen: Sequence[Positions], wholes: Tensors) -> Tensors:
        """Runs the tiles that have the `chosen` positions along the first axes."""
        if crosses := list(self._sweep.crosses.items())[len(chosen) - 1 :]:
            region, size = crosses[0]
            length, are_alike = (
                self._lengths.assumed(region.length),
                not self._setting.has_excess(region),
            )
            return over_chunks(
                length,
                size,
                lambda own, carry: self._tiles([*chosen, own], carry),
                wholes,
                are_alike=are_alike,
            )
        body = ChunkBody(self._setting, *chosen)
        for op in self._sweep.ops:
            body.run(op)
        return [*map(body.gathered, wholes, self._gathered)]

    def _chunk(self, stored: Checkpoints, positions: Positions, carry: _ChunkCarry) -> _ChunkCarry:
        sweep, index = self._sweep, positions.number
        if sweep.crosses:  # Strips carry no states.
            return carry._replace(wholes=self._tiles([positions], carry.wholes))
        body = ChunkBody(self._setting, positions)
        span = None if internals.in_xla_context() else self._size
        states: dict[tf.Operation, Any] = dict(zip(self._carrying, carry.states))
        starts = [list(states[op]) for op in sweep.first_runs]
        if self._on_host:
            written = zip(sweep.first_runs, carry.checkpoints, starts)
            checkpoints = [self._on_host[op].write(flow, index, x) for op, flow, x in written]
            # Unlike its number, a chunk's start is not known until the one before it is done.
            following = positions.start // self._size + (-1 if self._goes_back else 1)
            restored, stack, fetched = carry.fetched, carry.stack, self._fetch(stored, following)
        else:
            checkpoints = with_row(carry.checkpoints, self._levels.row_for(index), starts)
            top = [list(stored[op]) for op in self._replayed]
            restored, stack = states_at(self._levels, index, top, carry.stack, self._advance)
            fetched = []
        states.update(zip(self._replayed, restored))
        states |= {op: states[leader] for op, leader in sweep.leaders.items()}
        reserves = {}
        for op in sweep.ops:
            if (carrier := self._carriers.get(op)) is None:
                body.run(op)
                continue
            inputs = body.inputs(op)
            if (forward := self._graph.axes[op].forward) is None:
                outputs, states[op], reserves[op] = carrier.run_forward(
                    inputs, states[op], span, op in self._saving
                )
            else:
                outputs, states[op] = carrier.run_backward(
                    op, inputs, reserves[forward], states[op], span, op in self._replayed
                )
            body.set(op, outputs)
        wholes = [*map(body.gathered, carry.wholes, self._gathered)]
        last_states = [states[op] for op in self._carrying]
        return _ChunkCarry(wholes, last_states, checkpoints, stack, fetched)
