"""Has a `tf.cond` keep nothing for its gradient, so that a budget can be held inside it.

The forward op stays as it is. The gradient is a second `tf.cond`, which runs the same branch again
under a tape of its own. That is a graph with a gradient like any other, and is planned as one.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._analysis.shapes import holds_numbers, rough_bytes
from tf_memsave._program import randomness, variables
from tf_memsave._program.emitter import Emitter, Slot, bind, closed_over_by_gradients
from tf_memsave._schedule import costs
from tf_memsave._tf import internals, operations
from tf_memsave._tf.aliases import Gradients, Tensors
from tf_memsave._tf.gradients import is_differentiable, with_gradient
from tf_memsave._tf.hooks import own_work
from tf_memsave._trace import replaying


class ReplayedCond:
    """`graphs` are the two branches, and `sources` what each of them reads from outside."""

    def __init__(self, graphs: Sequence[tf.Graph], sources: Sequence[Tensors]) -> None:
        self._graphs = graphs
        self._inputs = [list(zip(graph.inputs, own)) for graph, own in zip(graphs, sources)]
        self._sources = {id(x): x for own in sources for x in own}

    @property
    def is_worthwhile(self) -> bool:
        made = (y for op in self._ops() if op.inputs for y in op.outputs)
        held = sum(rough_bytes(y) for y in made if is_differentiable(y.dtype))
        sources = list(self._sources.values())
        return held >= costs.MUCH_BYTES and internals.is_watched(sources) and self._is_replayable()

    def run(
        self,
        build: Callable[[], Any],
        predicate: tf.Tensor,
        planning: Callable[[], contextlib.AbstractContextManager],
    ) -> Any:
        """`build` makes the forward op. The branches of the gradient are traced in `planning`."""
        specs = {
            id(outer): internals.variable_specs(inner)[0]
            for own in self._inputs
            for inner, outer in own
            if outer.dtype == tf.resource
        }
        # Variables are read first, since the branch may write them.
        values = {
            key: _read(x, specs[key]) if key in specs else x for key, x in self._sources.items()
        }
        watched = [k for k, x in values.items() if internals.is_watched([x])]
        with internals.stop_recording():
            results = build()
        leaves = tf.nest.flatten(results, expand_composites=True)
        tensors = [y for y in leaves if y is not None]
        floats = {at: y for at, y in enumerate(tensors) if is_differentiable(y.dtype)}

        def backward(given: Gradients, _: list[bool]) -> Gradients:
            reached: set[int] = set()

            def branch(index: int) -> Tensors:
                own = values | {key: tf.identity(values[key]) for key in watched}
                sources = [own[key] for key in watched]
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(sources)
                    outputs = self._replay(index, own, list(floats))
                # As in a plain `tf.cond`, an unused output passes on zeros rather than nothing.
                seeds = [tf.zeros_like(y) if d is None else d for y, d in zip(outputs, given)]
                found = tape.gradient(outputs, sources, [*map(tf.convert_to_tensor, seeds)])
                reached.update(at for at, d in enumerate(found) if d is not None)
                pairs = zip(sources, found)
                return [
                    tf.zeros_like(x) if d is None else tf.convert_to_tensor(d) for x, d in pairs
                ]

            with planning():
                found = tf.cond(predicate, lambda: branch(0), lambda: branch(1))
            return [d if at in reached else None for at, d in enumerate(found)]

        if not floats:
            return results
        outputs = with_gradient([*floats.values()], [values[key] for key in watched], backward)
        renewed = dict(zip(map(id, floats.values()), outputs))
        leaves = [renewed.get(id(y), y) for y in leaves]
        return tf.nest.pack_sequence_as(results, leaves, expand_composites=True)

    def _replay(self, index: int, values: dict[int, tf.Tensor], wanted: list[int]) -> Tensors:
        graph, closed_over = self._graphs[index], closed_over_by_gradients(self._graphs[index])
        known: dict[int, Any] = bind(closed_over, closed_over)
        store = {}
        for at, (inner, outer) in enumerate(self._inputs[index]):
            value: Any = values[id(outer)]
            if outer.dtype == tf.resource:
                store[Slot(at)], value = value, Slot(at)
            known[id(inner)] = known[id(outer)] = value  # A custom gradient may read either.
        with own_work():
            outputs = [graph.outputs[at] for at in wanted]
            return [*map(tf.identity, Emitter(known, store).run(graph.get_operations(), outputs))]

    def _ops(self) -> list[tf.Operation]:
        return [op for graph in self._graphs for op in graph.get_operations()]

    def _is_replayable(self) -> bool:
        sources = [x for x in self._sources.values() if x.dtype != tf.resource]
        outputs = [y for graph in self._graphs for y in graph.outputs]
        if not all(map(holds_numbers, [*sources, *outputs])) or internals.has_tangents(sources):
            return False
        for graph, inputs in zip(self._graphs, self._inputs):
            handles = {id(inner): outer for inner, outer in inputs if outer.dtype == tf.resource}
            if any(len(internals.variable_specs(x)) != 1 for x in graph.inputs if id(x) in handles):
                return False
            ops = graph.get_operations()
            # A loop in the branch is on the engine already.
            if any(map(_has_loop, ops)) or replaying.obstacle(ops, handles, _objection):
                return False
        return True


def _has_loop(op: tf.Operation) -> bool:
    inner = (own for graph in operations.subgraphs(op) for own in graph.get_operations())
    return op.type in operations.LOOPS | operations.CALLS or any(map(_has_loop, inner))


def _objection(op: tf.Operation, handle: tf.Tensor | None) -> str | None:
    if op.type in randomness.TWINS or (op.type in variables.OPS and handle is None):
        return "it has state of its own"
    changes = op.type in variables.SPARSE_READS or op.type in variables.WRITES
    if changes and internals.is_watched([handle]):
        return "its gradient would be sparse, or end at an assignment"
    return None


def _read(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)
    value.set_shape(spec.shape)
    return value
