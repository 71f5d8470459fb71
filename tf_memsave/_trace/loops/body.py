"""Sorts out what a loop carries, reads and writes, and emits its body without the lists."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._program import randomness
from tf_memsave._program.emitter import Emitter, Slot, bind, closed_over_by_gradients
from tf_memsave._tf import operations
from tf_memsave._tf.aliases import Tensors
from tf_memsave._trace.loops import lists, rows
from tf_memsave._trace.loops.counters import Counters, has_effect, known_integer
from tf_memsave._trace.loops.traced_while import LeftAlone, TracedWhile


@dataclasses.dataclass(frozen=True)
class Carry:
    """A tensor that each step hands to the next.

    Attributes:
        incoming: the tensors of the body that get it.
        outgoing: the tensor of the body that makes it, once `increment` is added.
        position: the loop variable that it is, unless it stands for part of a list.
    """

    start: tf.Tensor
    incoming: Sequence[tf.Tensor]
    outgoing: tf.Tensor
    position: int | None = None
    increment: int = 0


class Body:
    """The body of a loop as a function of dense tensors.

    Attributes:
        sources: the invariants by position, with each list stacked.
        closed_over: the tensors outside the loop that its custom gradients read.
        written: the lists that it writes.
        reads: where it takes one row of a source.
    """

    def __init__(self, loop: TracedWhile, counters: Counters, steps: int | None) -> None:
        self.loop = loop
        self.closed_over = closed_over_by_gradients(loop.body)
        self.sources: dict[int, tf.Tensor] = {}
        self.carries: list[Carry] = []
        self.written: list[lists.WrittenList] = []
        for position, start in enumerate(loop.starts):
            if position in loop.invariants:
                is_list = start.dtype == tf.variant
                self.sources[position] = lists.as_tensor(loop, position) if is_list else start
            elif start.dtype == tf.variant:
                self._add_written(lists.examine_writes(loop, counters, position), counters)
            else:
                incoming, outgoing = loop.body.inputs[position], loop.body.outputs[position]
                self.carries.append(Carry(start, [incoming], outgoing, position))
        for carry in self.carries:
            dtype = carry.start.dtype
            if not (dtype.is_numeric or dtype.is_bool):
                raise LeftAlone(f"it carries a {dtype.name} tensor from step to step")
            if carry.start.shape.rank is None:
                raise LeftAlone("it carries a tensor of unknown rank")
        self.reads = list(rows.find(loop, counters, self.sources, steps))
        places = dict.fromkeys((read.position, read.axis) for read in self.reads)
        self.rows = {(i, axis): rows.axis_first(self.sources[i], axis) for i, axis in places}

    def _add_written(self, written: lists.WrittenList, counters: Counters) -> None:
        self.written.append(written)
        if written.rereads:
            start = lists.item_before_loop(self.loop, counters, written)
            self.carries.append(Carry(start, written.rereads, written.item))
        if written.lengths:
            start = tf.raw_ops.TensorListLength(input_handle=self.loop.starts[written.position])
            self.carries.append(Carry(start, written.lengths, written.lengths[0], increment=1))

    def emitter(
        self, graph: tf.Graph, carried: Iterable[tuple[Carry, tf.Tensor]], acts: bool = True
    ) -> "BodyEmitter":
        """An emitter for the body or the condition, given the values of some carries."""
        outside = [*self.closed_over, *self.sources.values()]  # Gradients may refer to these.
        values: dict[int, Any] = bind(outside, outside)
        for position, source in self.sources.items():
            values[id(graph.inputs[position])] = _inlined(source)
        for written in self.written:
            values[id(graph.inputs[written.position])] = tf.constant(False)
        for carry, value in carried:
            if graph is self.loop.body:
                values.update(bind(carry.incoming, [value] * len(carry.incoming)))
            elif carry.position is not None:
                values[id(graph.inputs[carry.position])] = value
        return BodyEmitter(self, values, {}, acts)

    def goes_on(self, carried: Iterable[tuple[Carry, tf.Tensor]], acts: bool = True) -> tf.Tensor:
        cond = self.loop.cond
        [decision] = self.emitter(cond, carried, acts).run(cond.get_operations(), cond.outputs)
        return tf.reshape(tf.cast(decision, tf.bool), [])

    def branch_slot(self, written: lists.WrittenList) -> Slot | None:
        """Where an item that is computed inside a branch is put, to get it out of the branch."""
        is_inside = self.loop.origin(written.item).graph is not self.loop.body
        return Slot(written.position) if is_inside else None


def handed_on(carries: Sequence[Carry], outgoing: Tensors) -> Tensors:
    return [x + carry.increment if carry.increment else x for carry, x in zip(carries, outgoing)]


class BodyEmitter(Emitter):
    """Copies a body with its variables and random ops as they are.

    A list that is only read is its stacked items here. A list that is written is a bool, which
    says whether this step has written it.
    """

    def __init__(
        self, body: Body, values: dict[int, Any], store: Mapping[Slot, tf.Tensor], acts: bool
    ) -> None:
        super().__init__(values, store, effects=acts)
        self._body = body
        self._draws_are_given = False
        self._reads = {read.op: read for read in body.reads}
        self._writes = {written.write: body.branch_slot(written) for written in body.written}

    def give_draws(self, kept: Tensors, values: Tensors) -> None:
        """Takes `values` for what is `kept` of the random ops, and emits none of them."""
        self.values.update(bind(kept, values))
        self._draws_are_given = bool(kept)

    def child(self, values: Mapping[int, Any], store: Mapping[Slot, tf.Tensor]) -> "BodyEmitter":
        merged = {**self.values, **values}
        return BodyEmitter(self._body, merged, {**self.store, **store}, self.effects)

    def changed_slots(self, op: tf.Operation) -> list[Slot]:
        slots = map(self._writes.get, operations.leaves(op))
        return [slot for slot in slots if slot in self.store]

    def _acts(self, op: tf.Operation) -> bool:
        if self._draws_are_given and op.type in randomness.TWINS:
            return False
        return self.effects and any(map(has_effect, operations.leaves(op)))

    def emit(self, op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
        if op in self._reads:
            read = self._reads[op]
            source = self._body.rows[read.position, read.axis]
            return [read.finish(read.take(source, self.value(read.index)))]
        if op in self._writes:
            if (slot := self._writes[op]) is not None:
                self.store[slot] = inputs[2]
            return [tf.constant(True)]
        if op.inputs and op.inputs[0].dtype == tf.variant and inputs[0].dtype != tf.variant:
            if op.type == lists.LENGTH:
                return [tf.shape(inputs[0])[0]]
            if op.type == "Identity":
                return inputs
        return super().emit(op, inputs)


def _inlined(source: tf.Tensor) -> tf.Tensor:
    """Shapes and axes must stay constants, for shape inference and for XLA."""
    if not source.dtype.is_integer or source.shape.rank not in (0, 1):
        return source
    value = tf.get_static_value(source) if source.shape.rank else known_integer(source)
    return source if value is None else tf.constant(value, source.dtype)
