"""Copies traced ops into the default graph, with variables and randomness made explicit."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import randomness, variables, xla_lowering
from tf_memsave._tf import cloning, internals, operations
from tf_memsave._tf.gradients import Gradient, as_list, is_differentiable


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a variable's handle, and is the key of its value in a store."""

    index: int
    for_gradient: bool = False

    @property
    def trained(self) -> "Slot":
        """Holds the tensor that takes the gradient of a variable both trained and written."""
        return Slot(self.index, for_gradient=True)


SEED = Slot(-1)
# The ops that a user notices even if nothing reads their results.
_SEEN = Trait.EFFECT | Trait.CHECK


def bind(sources: Iterable[tf.Tensor], values: Iterable[Any]) -> dict[int, Any]:
    return {id(source): value for source, value in zip(sources, values)}


class Emitter:
    """Evaluates tensors of traced graphs by emitting the ops that make them.

    Attributes:
        values: the `id` of a traced tensor -> its copy, or the `Slot` that it is a handle of.
        store: the present value of each slot. Variable and random ops read and replace these.
        effects: whether assertions and prints are emitted.
    """

    def __init__(
        self,
        values: MutableMapping[int, Any],
        store: Mapping[Slot, tf.Tensor] | None = None,
        effects: bool = False,
    ) -> None:
        self.values: MutableMapping[int, Any] = collections.ChainMap({}, values)
        self.store = dict(store or {})
        self.effects = effects
        self._emitted: set[tf.Operation] = set()
        self._last_effect: list[tf.Operation] = []

    def child(self, values: Mapping[int, Any], store: Mapping[Slot, tf.Tensor]) -> "Emitter":
        """An emitter for an inner graph, which can see this one's values but not add to them."""
        child = Emitter(self.values, {**self.store, **store}, self.effects)
        child.values.update(values)
        return child

    def run(self, ops: Sequence[tf.Operation], outputs: Sequence[tf.Tensor]) -> list[Any]:
        """Emits those of `ops` that touch state or have effects, and what `outputs` need."""
        acting = [op for op in ops if self._acts(op)]
        needed = self.ancestors([*acting, *(t.op for t in outputs if id(t) not in self.values)])
        for op in ops:  # State changes in the order of the trace.
            if op in needed:
                self._require(op)
        results = [self.value(output) for output in outputs]
        if not self._last_effect:
            return results
        with tf.control_dependencies(self._last_effect):
            return [r if isinstance(r, Slot) else tf.identity(r) for r in results]

    def run_nested(self, ops: Sequence[tf.Operation], outputs: list[Gradient]) -> list[Gradient]:
        """Like `run`, for outputs that may be None or sparse."""
        flat = tf.nest.flatten(outputs, expand_composites=True)
        copies = iter(self.run(ops, [t for t in flat if t is not None]))
        flat = [None if t is None else next(copies) for t in flat]
        return tf.nest.pack_sequence_as(outputs, flat, expand_composites=True)

    def value(self, tensor: tf.Tensor) -> Any:
        if id(tensor) not in self.values:
            self._require(tensor.op)
        return self.values[id(tensor)]

    def ancestors(self, ops: Iterable[tf.Operation]) -> set[tf.Operation]:
        """`ops` and the ops that must be emitted before them."""
        found: set[tf.Operation] = set()
        pending = list(ops)
        while pending:
            op = pending.pop()
            if op not in found:
                found.add(op)
                pending.extend(t.op for t in op.inputs if id(t) not in self.values)
        return found

    def changed_slots(self, op: tf.Operation) -> list[Slot]:
        """The slots to which `op`, or anything inside it, gives a new value."""
        slots = {
            id(operations.origin(t)): self.value(t) for t in op.inputs if t.dtype == tf.resource
        }
        changed = set()
        for leaf, slot in operations.handle_users(op, slots):
            if leaf.type in variables.WRITES and isinstance(slot, Slot):
                changed.add(slot)
            elif leaf.type in randomness.TWINS and SEED in self.store:
                changed.add(SEED)
        return sorted(changed, key=lambda slot: slot.index)

    def _acts(self, op: tf.Operation) -> bool:
        if not (self.store or self.effects):
            return False
        return any(
            (self.effects and traits.has(leaf, _SEEN))
            or (self.store and (leaf.type in variables.OPS or leaf.type in randomness.TWINS))
            for leaf in operations.leaves(op)
        )

    def _require(self, op: tf.Operation) -> None:
        pending = [op]  # Not recursive: an unrolled loop is deeper than Python's stack.
        while pending:
            op = pending[-1]
            missing = [t.op for t in op.inputs if id(t) not in self.values]
            if missing:
                pending.extend(missing)
            elif pending.pop() not in self._emitted:
                self._emitted.add(op)
                results = self.emit(op, [self.values[id(t)] for t in op.inputs])
                for output, result in zip(op.outputs, results):
                    if id(output) not in self.values:
                        self.values[id(output)] = result

    def emit(self, op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
        """Emits one op on the given inputs, and returns its outputs."""
        if op.type == "Placeholder":
            return [_captured_by(op)]
        if traits.has(op, Trait.EFFECT):
            with tf.control_dependencies(self._last_effect):
                self._last_effect = [cloning.clone(op, inputs)]
            return []
        if self.effects and traits.has(op, Trait.CHECK):
            results = self._emit_plain(op, inputs)
            self._last_effect = [*self._last_effect, results[0].op]
        elif op.type in operations.CALLS:
            results = self._emit_call(op, inputs)
        elif op.type in operations.BRANCHES:
            results = self._emit_branch(op, inputs)
        elif op.type in operations.LOOPS:
            results = self._emit_loop(op, inputs)
        elif xla_lowering.is_needed(op):
            results = xla_lowering.emit(op, inputs)
        elif op.type in randomness.TWINS and SEED in self.store:
            sample, self.store[SEED] = randomness.draw(op, inputs, self.store[SEED])
            results = [sample]
        elif any(isinstance(value, Slot) for value in inputs):
            results = self._emit_variable_op(op, inputs)
        else:
            return self._emit_plain(op, inputs)
        for output, result in zip(op.outputs, results):
            if not isinstance(result, Slot):
                cloning.inherit_shape(output, result)
        return results

    def _emit_plain(self, op: tf.Operation, inputs: list[Any]) -> Sequence[tf.Tensor]:
        copy = cloning.clone(op, inputs)
        if operations.has_custom_gradient(op):
            # Traced once: the Python values that the user's gradient reads may change later.
            traced = functools.cache(functools.partial(trace_gradient, op))
            gradient = functools.partial(self.child({}, {})._emit_gradient, traced)
            internals.override_gradient(copy, lambda _, *gradients: gradient(*gradients))
            internals.record_operation(op.type, copy.outputs, list(copy.inputs), gradient)
        else:
            operations.record(copy)
        return copy.outputs

    def _emit_gradient(self, traced: Callable[..., Any], *gradients: Gradient) -> list[Gradient]:
        """Runs a custom gradient, whose closure holds traced tensors, on their copies."""
        graph, placeholders, results = traced(tuple(g is not None for g in gradients))
        given = [tf.convert_to_tensor(g) for g in gradients if g is not None]
        inner = self.child(bind(placeholders, given), {})
        inner.effects = True
        for outer, placeholder in graph.captures:
            is_traced = id(outer) in self.values or tf.is_symbolic_tensor(outer)
            inner.values[id(placeholder)] = inner.value(outer) if is_traced else outer
        return inner.run_nested(graph.get_operations(), results)

    def _emit_variable_op(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        if op.type in ("Identity", "IdentityN"):
            return inputs
        slot, *others = inputs
        value = self.store[slot]
        if op.type in variables.WRITES:
            # No gradient passes through an assignment.
            self.store[slot] = tf.stop_gradient(variables.WRITES[op.type](op, value, *others))
        if slot.trained in self.store:
            trained = self.store[slot.trained]
            value = tf.stop_gradient(value) + (trained - tf.stop_gradient(trained))
        return [variables.READS[op.type](op, value, *others)] if op.outputs else []

    def _emit_call(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        [graph] = operations.subgraphs(op)
        outputs = graph.outputs[: len(op.outputs)]
        changed = self.changed_slots(op)

        def call() -> list[Any]:
            return self._run_inner(graph, inputs, {}, outputs, changed)

        # Inlining a compiled function would lose its speed, and ops that only XLA has.
        is_compiled = internals.is_compiled_call(op)
        results = tf.function(call, autograph=False, jit_compile=True)() if is_compiled else call()
        return self._finish(op, results, changed)

    def _emit_branch(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        changed = self.changed_slots(op)
        branches = [
            functools.partial(self._run_inner, graph, inputs[1:], {}, graph.outputs, changed)
            for graph in operations.subgraphs(op)
        ]
        if op.type.endswith("If"):
            results = tf.cond(inputs[0], *branches)
        else:
            results = tf.switch_case(inputs[0], branches)
        return self._finish(op, tf.nest.flatten(results), changed)

    def _emit_loop(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        cond, body = operations.subgraphs(op)
        changed = self.changed_slots(op)
        carried = [
            i
            for i, (before, after) in enumerate(zip(body.inputs, body.outputs))
            if before is not after and before.dtype != tf.resource
        ]

        def merged(loop_vars: Sequence[tf.Tensor]) -> list[Any]:
            current = dict(zip(carried, loop_vars))
            return [current.get(i, value) for i, value in enumerate(inputs)]

        def run(
            graph: tf.Graph, outputs: list[tf.Tensor], slots: list[Slot], *loop_vars: tf.Tensor
        ) -> list[Any]:
            store = dict(zip(changed, loop_vars[len(carried) :]))
            return self._run_inner(graph, merged(loop_vars), store, outputs, slots)

        state = [self.store[slot] for slot in changed]
        # `tf.while_loop` passes its limit as the second input, and -1 for none.
        limit = inputs[1] if internals.is_made_by_while_loop(op) else None
        results = tf.while_loop(
            lambda *loop_vars: run(cond, cond.outputs[:1], [], *loop_vars)[0],
            functools.partial(run, body, [body.outputs[i] for i in carried], changed),
            [inputs[i] for i in carried] + state,
            shape_invariants=[body.inputs[i].shape for i in carried] + [s.shape for s in state],
            parallel_iterations=op.get_attr("parallel_iterations"),
            maximum_iterations=None if limit is None or tf.get_static_value(limit) == -1 else limit,
        )
        return self._finish(op, merged(results) + list(results[len(carried) :]), changed, results)

    def _run_inner(
        self,
        graph: tf.Graph,
        inputs: Sequence[Any],
        store: Mapping[Slot, tf.Tensor],
        outputs: Sequence[tf.Tensor],
        slots: Sequence[Slot],
    ) -> list[Any]:
        """Emits a subgraph. Returns its outputs and then the final values of `slots`."""
        inner = self.child(bind(graph.inputs, inputs), store)
        results = inner.run(graph.get_operations(), outputs)
        return results + [inner.store[slot] for slot in slots]

    def _finish(
        self,
        op: tf.Operation,
        results: Sequence[Any],
        changed: Sequence[Slot],
        witnesses: Sequence[Any] | None = None,
    ) -> list[Any]:
        """Takes the new state off the end of the results of a call, branch or loop."""
        count = len(results) - len(changed)
        self.store.update(zip(changed, results[count:]))
        if self.effects and any(traits.has(leaf, _SEEN) for leaf in operations.leaves(op)):
            done = [r.op for r in witnesses or results if not isinstance(r, Slot)]
            self._last_effect = self._last_effect + done[:1]
        return list(results[:count])


def _captured_by(placeholder: tf.Operation) -> tf.Tensor:
    """The eager tensor, such as a lookup table's handle, that a placeholder stands for."""
    for outer, inner in placeholder.graph.captures:
        if inner.op is placeholder and not tf.is_symbolic_tensor(outer):
            return outer
    raise LookupError(f"A replayed function needs {placeholder.name!r}, which is not its input.")


def trace_gradient(
    op: tf.Operation, given: Sequence[bool]
) -> tuple[tf.Graph, list[tf.Tensor], list[Gradient]]:
    """Traces the gradient function of `op` in a graph of its own.

    Returns the graph, a placeholder for the gradient of each output that is `given` one, and the
    gradients of the inputs.
    """
    with op.graph.as_default():
        graph = internals.FuncGraph("gradient")
    with graph.as_default():
        gradients = [
            tf.compat.v1.placeholder(output.dtype, output.shape) if is_given else None
            for output, is_given in zip(op.outputs, given)
        ]
        results = internals.gradient_function_of(op)(op, *gradients)
        results = tf.nest.map_structure(
            lambda t: None if t is None else graph.capture(tf.convert_to_tensor(t)),
            as_list(results),
            expand_composites=True,
        )
    return graph, [g for g in gradients if g is not None], results


def closed_over_by_gradients(graph: tf.Graph) -> list[tf.Tensor]:
    """The tensors of enclosing graphs that a `tf.custom_gradient` inside `graph` reads.

    They may be no inputs of `graph`, since only the backward pass uses them.
    """
    enclosing, outer = set(), graph
    while (outer := getattr(outer, "outer_graph", None)) is not None:
        enclosing.add(outer)
    leaves = (leaf for op in graph.get_operations() for leaf in operations.leaves(op))
    found = {}
    for op in leaves:
        if op.type not in operations.CALLS and internals.has_mapped_gradient(op):
            traced, _, _ = trace_gradient(op, [is_differentiable(y.dtype) for y in op.outputs])
            for tensor in traced.external_captures:
                if tf.is_symbolic_tensor(tensor) and tensor.graph in enclosing:
                    found[id(tensor)] = tensor
    return list(found.values())
