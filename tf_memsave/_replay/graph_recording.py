"""Recomputation in a graph: each op's gradient reads copies that are made behind a barrier."""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave import _internals_replay as _internals
from tf_memsave._replay import operations
from tf_memsave._replay.barrier import barrier
from tf_memsave._replay.emitter import Emitter, Slot, bind
from tf_memsave._replay.gradients import Gradient, as_list, is_differentiable
from tf_memsave._replay.recording import Recording, is_shape_like
from tf_memsave._replay.steps import Region, Source, Step, Value, key_of

_TAPE_ENTRY = "MemsaveRecomputed"


class _Unfinished(threading.local):
    """The gradients that have left recomputed ops since the last replay, such as weights'.

    Nothing in the backward pass waits for them, so an executor may put them off to the end, and
    their inputs stay alive. The next replay waits for them. Each replica has its own thread.
    """

    def __init__(self) -> None:
        self._references: list[weakref.ref] = []

    def add(self, tensor: tf.Tensor) -> None:
        self._references.append(weakref.ref(tensor))

    def take(self) -> list[tf.Tensor]:
        tensors = [reference() for reference in self._references]
        self._references = []
        graph = tf.compat.v1.get_default_graph()
        return [t for t in tensors if tf.is_symbolic_tensor(t) and t.graph is graph]


_unfinished = _Unfinished()


class GraphStep(Step):
    """An op of a graph that is being traced."""

    def __init__(
        self,
        region: Region,
        op: tf.Operation,
        sources: Sequence[Source],
        outputs: Sequence[tf.Tensor],
    ) -> None:
        super().__init__(region, sources, outputs)
        self.op = op
        # A copy that no gradient turns out to read is pruned, and costs nothing.
        tensors = [*op.inputs, *outputs]
        self.mark_read(tensors, [True] * len(tensors))
        self._is_taped = _internals.is_watched(op.outputs)

    def take_over_gradient(self) -> None:
        """Becomes the op's gradient, for `tf.gradients` and on the active tapes."""
        _internals.override_gradient(self.op, self)
        if self._is_taped:
            inputs = list(self.op.inputs)
            _internals.record_gradient(_TAPE_ENTRY, inputs, (self,), self.taped_outputs())

    def taped_outputs(self) -> list[tf.Tensor]:
        return list(self.op.outputs)

    def __call__(self, op: tf.Operation, *gradients: Gradient) -> Sequence[Gradient]:
        return self.backward(op.outputs, gradients, skipped=())

    def backward(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        # `tf.gradients` passes an empty list for an output that has no gradient.
        gradients = [None if isinstance(g, list) else g for g in gradients]
        results = as_list(self.differentiate(outputs, gradients, skipped))
        for i, (source, result) in enumerate(zip(self.inputs, results)):
            if isinstance(result, tf.Tensor) and not isinstance(source, Value) and i not in skipped:
                _unfinished.add(result)
        return results

    def differentiate(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        tensors, gradients = self.recall(gradients)
        count, attrs = len(self.inputs), operations.flat_attrs(self.op)
        return _internals.run_gradient_function(
            self.op.type, attrs, count, tensors[:count], tensors[count:], gradients, skipped, None
        )

    def run(self, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        copy = operations.clone(self.op, inputs)
        if self._is_taped:  # For gradients of gradients.
            operations.record(copy)
        return copy.outputs

    def delay(
        self, steps: Sequence[Any], known: dict[Any, tf.Tensor], gradients: list[Gradient]
    ) -> list[Gradient]:
        keys = {
            key_of(source): None
            for step in steps
            for source, tensor in zip(step.inputs, step.op.inputs)
            if key_of(source) in known and _can_wait(tensor, step.op)
        }
        gated, gradients = _after([known[key] for key in keys], gradients)
        known.update(zip(keys, gated))
        return gradients


class CompoundStep(GraphStep):
    """A loop, branch or call. Its results are kept, and its inside is traced again."""

    def __init__(self, region: Region, op: tf.Operation, sources: Sequence[Source]) -> None:
        super().__init__(region, op, sources, outputs=[])
        self._variables = {
            i: _read(tensor) for i, tensor in enumerate(op.inputs) if tensor.dtype == tf.resource
        }

    def taped_outputs(self) -> list[tf.Tensor]:
        # Under a tape, a call also returns all that its own gradient would have read.
        return [t for t in self.op.outputs if t.dtype != tf.resource and t.consumers()]

    def differentiate(
        self, outputs: Sequence[tf.Tensor], gradients: Sequence[Gradient], skipped: Collection[int]
    ) -> Sequence[Gradient]:
        tensors, gradients = self.recall(gradients)
        tensors = [self._variables.get(i, tensor) for i, tensor in enumerate(tensors)]
        waiting = [i for i, tensor in enumerate(tensors) if _can_wait(tensor, self.op)]
        gated, gradients = _after([tensors[i] for i in waiting], gradients)
        replaced = dict(zip(waiting, gated))
        # An input given twice gets a gradient for each use.
        tensors = [tf.identity(replaced.get(i, tensor)) for i, tensor in enumerate(tensors)]
        inputs = [Slot(i) if i in self._variables else t for i, t in enumerate(tensors)]
        store = {Slot(i): tensors[i] for i in self._variables}
        later_inputs = list(self.op.inputs[len(inputs) :])  # Another gradient may have added some.
        results = Emitter({}, store).emit(self.op, inputs + later_inputs)
        pairs = [
            (results[output.value_index], gradient)
            for output, gradient in zip(outputs, gradients)
            if gradient is not None and _carries_gradient(output)
        ]
        wanted = [i for i, t in enumerate(tensors) if i not in skipped and _carries_gradient(t)]
        found = {}
        if pairs and wanted:
            targets, seeds = map(list, zip(*pairs))
            found = dict(zip(wanted, tf.gradients(targets, [tensors[i] for i in wanted], seeds)))
        return [found.get(i) for i in range(len(inputs))] + [None] * len(later_inputs)


@tf.RegisterGradient(_TAPE_ENTRY)
def _tape_gradient(entry: Any, *gradients: Gradient) -> Sequence[Gradient]:
    [step] = entry.attrs
    results = step.backward(entry.outputs, gradients, entry.skip_input_indices or ())
    return results[: len(entry.inputs)]


class GraphRecording(Recording):
    """Reads the new ops off the graph whenever a wrapped call starts or ends."""

    identify = staticmethod(id)

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__()
        self._graph = graph
        self._seen = len(graph.get_operations())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        yield
        for step in self.steps:
            assert isinstance(step, GraphStep)
            step.take_over_gradient()

    def keeps_returned(self) -> bool:
        # What comes next holds the results anyway, unless it is recomputed too.
        return self.region.parent is not None and self.region.parent.parent is None

    def catch_up(self) -> None:
        ops = self._graph.get_operations()[self._seen :]
        self._seen += len(ops)
        unstable = _handles_not_just_read(ops)
        for op in ops:
            inputs = list(op.inputs)
            if _has_own_gradient(op) or _internals.has_tangents(inputs):
                continue
            sources = [self.source_of(tensor) for tensor in inputs]
            if operations.subgraphs(op):
                if _is_repeatable_inside(op, unstable):
                    self.add(CompoundStep(self.region, op, sources), [])
            elif operations.is_repeatable(op.op_def) and self.is_worth_replaying(
                inputs, op.outputs
            ):
                self.add(GraphStep(self.region, op, sources, op.outputs), op.outputs)


def _has_own_gradient(op: tf.Operation) -> bool:
    # Replicas take turns inside one graph, so another replica's recording may have claimed the op.
    is_claimed = isinstance(_internals.gradient_override(op), GraphStep)
    return operations.has_custom_gradient(op) and not is_claimed


def _handles_not_just_read(ops: Sequence[tf.Operation]) -> set[int]:
    """The resources for which one read after `ops` does not stand for all their uses."""
    found = set()
    for op in ops:
        handles = [operations.origin(t) for t in op.inputs if t.dtype == tf.resource]
        if handles and not operations.subgraphs(op) and op.type not in _HARMLESS:
            found.update(map(id, handles))
        elif handles:
            users = operations.handle_users(op, bind(handles, map(id, handles)))
            found.update(key for leaf, key in users if key and leaf.type not in _HARMLESS)
    return found


_HARMLESS = frozenset({"ReadVariableOp", "VariableShape", "Identity", "IdentityN"})


def _is_repeatable_inside(op: tf.Operation, unstable: set[int]) -> bool:
    handles = [t for t in op.inputs if t.dtype == tf.resource]
    if any(id(operations.origin(t)) in unstable or not _internals.is_variable(t) for t in handles):
        return False
    return all(
        leaf.type in _HARMLESS
        or leaf.type in operations.EFFECTS
        or operations.is_repeatable(leaf.op_def)
        for leaf in operations.leaves(op)
    )


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=_internals.variable_spec(handle).dtype)


def _carries_gradient(tensor: tf.Tensor) -> bool:
    return is_differentiable(tensor.dtype) or tensor.dtype == tf.variant


def _can_wait(tensor: tf.Tensor, user: tf.Operation) -> bool:
    """Whether to put an input of `user` behind the barrier, where it is no constant to XLA."""
    if tensor.op.type == "Const" or tensor.dtype == tf.string or not operations.is_dense(tensor):
        return False
    if is_shape_like(tensor):
        # A draw whose seed does not wait is merged with the forward's, and kept.
        arguments = zip(user.op_def.input_arg, user.inputs)
        return any(arg.name in ("seed", "key") and given is tensor for arg, given in arguments)
    return tensor.shape.rank != 0


def _after(
    tensors: list[tf.Tensor], gradients: Sequence[Gradient]
) -> tuple[list[tf.Tensor], list[Gradient]]:
    """Returns `tensors` and `gradients`, neither available before the other."""
    arrived = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
    arrived = [g for g in arrived if g is not None and operations.is_dense(g)]
    sources = tensors + arrived
    unfinished = [t for t in _unfinished.take() if operations.is_dense(t)]
    with _internals.stop_recording():
        gated = barrier(sources + unfinished)
    for source, result in zip(sources, gated):
        operations.inherit_shape(source, result)
        # One entry each, or a second-order tape would invent zeros for the unconnected ones.
        _internals.record_operation("Identity", [result], [source], lambda gradient: [gradient])
    replaced = bind(arrived, gated[len(tensors) :])
    return gated[: len(tensors)], [replaced.get(id(g), g) for g in gradients]
