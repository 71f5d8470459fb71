"""Recomputation in a graph: each op's gradient reads copies that are made behind a barrier."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program.emitter import bind
from tf_memsave._recompute import call_order, gating
from tf_memsave._recompute.graph_ops import CompoundOp, CustomResults, GraphOp
from tf_memsave._recompute.recording import Recording, tensors_in
from tf_memsave._recompute.replay import Delay
from tf_memsave._schedule import costs
from tf_memsave._tf import internals, operations
from tf_memsave._tf.hooks import Hook

# Ops that take a variable and leave it as it is.
_HARMLESS = frozenset({"ReadVariableOp", "VariableShape", "Identity", "IdentityN"})

# By graph, the names of the ops that some tape was told not to record.
_hidden_from_a_tape: weakref.WeakKeyDictionary[tf.Graph, set[str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _note_pause(stop_recording: Callable[..., Any], tape: tf.GradientTape) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    with stop_recording(tape):
        yield
    names = _hidden_from_a_tape.setdefault(graph, set())
    names.update(op.name for op in graph.get_operations()[start:])


_pause_hook = Hook(tf.GradientTape, "stop_recording", _note_pause)


class GraphRecording(Recording):
    """Reads the new ops off the graph whenever a wrapped call starts or ends."""

    @staticmethod
    def identify(tensor: tf.Tensor) -> int:
        return id(tensor)

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__(on_total=gating.unfinished.add)
        self._graph = graph
        self._seen = len(graph.get_operations())
        self._returned: set[int] = set()
        self._may_keep_end = True
        self._reads: list[tuple[tf.Operation, list[tf.Tensor]]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _pause_hook:
            yield
        hidden = _hidden_from_a_tape.get(self._graph, ())
        for read, tokens in self._reads:
            if read.name not in hidden:
                self.sums.note_read(read.inputs[0], read.outputs[0], tokens)
        for item in self.ops:
            item.before_recall = self._keep_end_if_backward_is_next
            if isinstance(item, GraphOp) and not isinstance(item, CustomResults):
                internals.override_gradient(item.op, item)
                if item.op.name not in hidden:  # A new entry would go on every tape.
                    item.take_over_tape_entry(self, self._returned)

    def delay(self) -> Delay:
        return gating.delay(internals.in_xla_context())

    def add_custom_results(self, computed: list[tf.Tensor], results: list[tf.Tensor]) -> None:
        op = results[0].op
        if self.is_worth_replaying(op.inputs, op.outputs):
            sources = [self.source_of(tensor) for tensor in op.inputs]
            self.add(CustomResults(self.region, op, sources), op.outputs)

    def call(self, fn: Callable[[], Any]) -> Any:
        if self.region.parent is not None:  # Keeping the end would undo the inner calls' saving.
            self._may_keep_end = False
        result = super().call(fn)
        self._returned.update(map(id, tensors_in(result)))
        return result

    def keeps_returned(self) -> bool:
        # The code after an outermost call holds its results anyway. After an inner call it is
        # recomputed, and does not.
        return self.region.parent is not None and self.region.parent.parent is None

    def catch_up(self) -> None:
        ops = self._ops_since()
        self._seen += len(ops)
        unstable = _handles_not_just_read(ops)
        for op in ops:
            inputs = list(op.inputs)
            self.note_conditions(inputs, op.outputs)
            if _has_own_gradient(op) or internals.has_tangents(inputs):
                continue
            sources = [self.source_of(tensor) for tensor in inputs]
            if op.type == "ReadVariableOp":
                self._reads.append((op, call_order.tokens()))
            elif op.type in operations.COMPOUND:
                if _is_repeatable_inside(op, unstable):
                    self.add(CompoundOp(self.region, op, sources), [])
            elif traits.can_repeat(op.type, op.get_attr) and self.is_worth_replaying(
                inputs, op.outputs
            ):
                self.add(GraphOp(self.region, op, sources, op.outputs), op.outputs)

    def _keep_end_if_backward_is_next(self) -> None:
        """Keeps the last tensors of the call, if only a little ran between it and its gradient.

        The backward pass starts with the last call, so dropping its tensors would only bring them
        straight back. Those of its first ops are still dropped, to make room for the tensors of
        what ran in between, such as the loss.
        """
        if not self._may_keep_end:
            return
        self._may_keep_end = False
        if tf.compat.v1.get_default_graph() is not self._graph:
            return
        items = [item for item in self.ops if isinstance(item, GraphOp) and item.outputs]
        room = _bytes(item.op for item in items)
        room -= costs.BLOCK_BYTES_PER_LOSS_BYTE * _bytes(self._ops_since())
        if room <= 0 or not self._runs_after_all_other_calls():
            return
        for item in reversed(items):
            room -= _bytes([item.op])
            if not 0 <= room < math.inf:
                break
            for output, tensor in zip(item.outputs, item.op.outputs):
                output.original = tensor

    def _runs_after_all_other_calls(self) -> bool:
        """The call that was traced last may run first, unless it needs the others' results."""
        pending = [item.op for item in self.ops if isinstance(item, GraphOp)]
        needed = set(pending)
        while pending:
            producers = {tensor.op for tensor in pending.pop().inputs} - needed
            needed |= producers
            pending.extend(producers)
        others = [op for op in self._graph.get_operations()[: self._seen] if op not in needed]
        return not any(
            isinstance(item, GraphOp) and any(output.is_returned for output in item.outputs)
            for item in map(internals.gradient_override, others)
        )

    def _ops_since(self) -> list[tf.Operation]:
        return self._graph.get_operations()[self._seen :]


def _bytes(ops: Iterable[tf.Operation]) -> float:
    """The size of all the results of `ops`, or infinity if the trace does not show it."""
    total = 0
    for op in ops:
        sizes = [tensor.shape.num_elements() for tensor in op.outputs]
        if None in sizes or op.type in operations.COMPOUND:
            return math.inf
        total += sum(size * tensor.dtype.size for size, tensor in zip(sizes, op.outputs))
    return total


def _has_own_gradient(op: tf.Operation) -> bool:
    # Replicas take turns inside one graph, so another replica's recording may have claimed the op.
    is_claimed = isinstance(internals.gradient_override(op), GraphOp)
    return operations.has_custom_gradient(op) and not is_claimed


def _handles_not_just_read(ops: Sequence[tf.Operation]) -> set[int]:
    """The resources for which one read after `ops` does not stand for all their uses."""
    found: set[int] = set()
    for op in ops:
        handles = [operations.origin(t) for t in op.inputs if t.dtype == tf.resource]
        if handles and op.type not in operations.COMPOUND and op.type not in _HARMLESS:
            found.update(map(id, handles))
        elif handles:
            users = operations.handle_users(op, bind(handles, map(id, handles)))
            found.update(key for leaf, key in users if key and leaf.type not in _HARMLESS)
    return found


def _is_repeatable_inside(op: tf.Operation, unstable: set[int]) -> bool:
    handles = [t for t in op.inputs if t.dtype == tf.resource]
    if any(id(operations.origin(t)) in unstable or not internals.is_variable(t) for t in handles):
        return False
    return all(
        leaf.type in _HARMLESS
        or traits.has(leaf, Trait.EFFECT)
        or traits.can_repeat(leaf.type, leaf.get_attr)
        for leaf in operations.leaves(op)
    )
