"""Edits a graph in place so that it runs a plan."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._rewrite import bits, comparisons, fusions
from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Kind, Node, Origin, Value
from tf_memsave._schedule.steps.planner import StepPlan
from tf_memsave._tf import cloning, internals, ordering, placement


def rewrite(
    graph: tf.Graph, plan: StepPlan, host: str | None, replaced: Mapping[int, tf.Tensor]
) -> None:
    """`host` is where swapped tensors wait. `replaced` has what chunks give for traced tensors."""
    with (
        graph.as_default(),
        internals.without_control_dependencies(graph),
        graph.device(None),
        graph.name_scope(None),
    ):
        _Rewriter(graph, plan, host, replaced).run()


def run_sweeps_in_turn(plan: StepPlan) -> None:
    """For loops that grow with the batch, each to all that is free, whatever the windows are."""
    sweeps = [node.op for node in plan.usage.nodes if node.works_for]
    for earlier, later in itertools.pairwise(sweeps):
        ordering.hold_back(later, earlier)


class _Rewriter:
    def __init__(
        self, graph: tf.Graph, plan: StepPlan, host: str | None, replaced: Mapping[int, tf.Tensor]
    ) -> None:
        self._graph, self._plan, self._host, self._replaced = graph, plan, host, replaced
        self._noticeable = costs.UNORDERED_SHARE * plan.peak
        self._allocated = dict(zip(plan.usage.nodes, plan.usage.allocated))
        self._overwritten = {v: v.shown_bytes for node in plan.usage.nodes for v in node.overwrites}
        self._readers = collections.Counter(
            plan.usage.buffers[value].value
            for node in plan.usage.nodes
            if node.kind not in (Kind.VIEW, Kind.FORWARDING, Kind.SHAPE)
            for value in node.inputs
        )
        self._fetched = {n.outputs[0] for n in plan.usage.nodes if n.origin is Origin.FROM_HOST}
        self._tensors: dict[Value, tf.Tensor] = {}
        self._ops: dict[Node, tf.Operation] = {}

    def run(self) -> None:
        nodes = [node for node in self._plan.usage.nodes if not node.origin.is_copy]
        compared = {node: comparisons.made_by(node.op) for node in nodes}
        if internals.is_compiled_by_xla(self._graph):
            self._build_with_barriers()
        else:
            self._build_with_gates()
        for node in nodes:
            if node.floating:
                self._build(node)
            for comparison in compared[node]:
                if node.inputs[comparison.x_index] not in self._fetched:
                    comparison.repair(self._ops[node])

    def _build_with_gates(self) -> None:
        """Makes each window wait for the one before it."""
        gate: tf.Operation | None = None
        finished: list[Node] = []
        for window in fusions.kept_together(self._plan.windows):
            heads = self._first_in(window)
            regrouped = self._read_too_early(window)
            if (heads or regrouped) and finished:
                awaited = [self._ops[node] for node in self._last_in(finished)]
                with self._beside(window[0]):
                    gate = fusions.gate([*awaited, *([gate] if gate else [])], "memsave/gate")
                finished = []
            for node in window:
                entries = regrouped.get(node, [])
                if node in heads and node.kind is Kind.PRODUCT:
                    entries = [fusions.input_to_gate(node)]
                if gate is None:
                    self._build(node)
                elif entries:
                    with self._beside(node):
                        gated = {
                            entry: ordering.behind(gate, self._tensor(entry), "memsave/gated")
                            for entry in entries
                        }
                    self._build(node, gated)
                elif node in heads:
                    ordering.hold_back(self._build(node), gate)
                else:
                    self._build(node)
            finished += window

    def _build_with_barriers(self) -> None:
        """XLA ignores control edges. Only a barrier keeps a clone apart from its original."""
        finished: list[Node] = []
        for_updates = {v for node in self._plan.usage.nodes if node.floating for v in node.inputs}
        kept = self._outliving_their_operands() if _target.device().is_gpu else set()
        for recomputes, group in itertools.groupby(
            (node for window in self._plan.windows for node in window),
            key=lambda node: node.origin is Origin.CLONE,
        ):
            nodes = list(group)
            entering = _entering(nodes) if recomputes else []
            passed: dict[Value, tf.Tensor] = {}
            if entering:
                results = [v for node in self._last_in(finished) for v in node.outputs[:1]]
                # XLA may drop from a barrier what nothing reads behind it.
                final = [v for node in finished for v in node.outputs if v in for_updates]
                held_back = [*entering, *filter(_may_pass_barrier, [*results, *final])]
                tensors = {value: self._tensor(value) for value in held_back}
                with self._beside(nodes[0]), self._graph.name_scope("memsave/"):
                    behind = dict(zip(tensors, ordering.wait_for([], [*tensors.values()])))
                passed = {value: behind[value] for value in entering}
                self._tensors |= {value: behind[value] for value in final if value in behind}
                finished = []
            for node in nodes:
                self._build(node, passed)
                for value in filter(kept.__contains__, node.outputs):
                    with self._beside(node), self._graph.name_scope("memsave/"):
                        self._tensors[value] = ordering.wait_for([], self._tensor(value))
            finished += nodes

    def _outliving_their_operands(self) -> set[Value]:
        """Pointwise results that wait for the backward pass, while what they are made of is freed.

        XLA:GPU would compute them again inside their readers, and so keep the operands instead.
        """
        nodes, buffers = self._plan.usage.nodes, self._plan.usage.buffers
        gradients = [*itertools.accumulate(node.gradient_call is not None for node in nodes)]
        found = set()
        for node in nodes:
            if node.kind is Kind.ELEMENTWISE and _may_pass_barrier(value := node.outputs[0]):
                operands = [buffers[x] for x in node.inputs if x.size > self._noticeable]
                freed = min((own.last for own in operands), default=len(nodes) - 1)
                if node.gradient_call is None and gradients[freed] < gradients[buffers[value].last]:
                    found.add(value)
        return found

    def _first_in(self, window: Sequence[Node]) -> set[Node]:
        """The nodes to hold back so that nothing in `window` takes memory early."""
        heads: set[Node] = set()
        held_back: set[Value] = set()
        for node in window:
            if held_back.isdisjoint(node.inputs):
                # Grappler would merge a clone that waits for nothing with its original.
                is_twin = node.origin is Origin.CLONE and node.kind is not Kind.VIEW
                must_wait = is_twin or node.origin is Origin.FROM_HOST
                is_small = self._bytes_if_early(node) <= self._noticeable
                if not must_wait and (is_small or fusions.must_not_wait(node)):
                    continue
                heads.add(node)
            held_back.update(value for value in node.outputs if value.tensor is not None)
        return heads

    def _read_too_early(self, window: Sequence[Node]) -> dict[Node, list[Value]]:
        """The large, older inputs of the products that Grappler may regroup."""
        made = {value for node in window for value in node.outputs}
        found = {
            node: [v for v in node.inputs if v not in made and v.size > self._noticeable]
            for node in filter(fusions.may_be_regrouped, window)
        }
        return {node: values for node, values in found.items() if values}

    def _bytes_if_early(self, node: Node) -> int:
        """An op cannot write over a tensor or a variable that another has yet to read."""
        sizes = [self._allocated[node], *(value.shown_bytes for value in node.overwrites)]
        if node.kind in (Kind.ELEMENTWISE, Kind.SUM):
            buffers = (self._plan.usage.buffers[value].value for value in node.inputs)
            sizes += [node.outputs[0].size for v in buffers if v.size and self._readers[v] > 1]
        return max(sizes)

    def _last_in(self, nodes: Sequence[Node]) -> list[Node]:
        """The fewest nodes whose end means that all of `nodes` have let go of their memory."""
        lasts: list[Node] = []
        implied: set[Value] = set()
        for node in reversed(nodes):
            if implied.isdisjoint(value for value in node.outputs if value.tensor is not None):
                if not self._holds_memory(node):
                    continue
                lasts.append(node)
            implied.update(node.inputs)
        return lasts

    def _holds_memory(self, node: Node) -> bool:
        """Whether it uses much, or reads a large variable that is to be written in place."""
        if node.kind in (Kind.VIEW, Kind.FORWARDING) or node.origin is Origin.FROM_HOST:
            return False
        if not node.op.outputs and not node.states_its_order:
            return False
        buffers = self._plan.usage.buffers
        sizes = [value.size for value in (*node.inputs, *node.outputs)]
        sizes += [self._overwritten.get(buffers[value].value, 0) for value in node.inputs]
        return max(sizes) > self._noticeable

    def _build(self, node: Node, instead: Mapping[Value, tf.Tensor] | None = None) -> tf.Operation:
        """Creates the node's op, or rewires it if the trace made it."""
        op = node.op
        inputs = [
            instead[value] if instead and value in instead else self._tensor(value)
            for value in node.inputs
            if value.tensor is not None
        ]
        if node.origin is Origin.TRACED:
            # The op of a sweep has further inputs before those that the plan knows.
            for index, new in enumerate(inputs, len(op.inputs) - len(inputs)):
                if op.inputs[index] is not new:
                    internals.update_input(op, index, new)
        elif node.inputs and node.inputs[0].is_packed:
            with self._beside(node), self._graph.name_scope("memsave/unpacked/"):
                op = tf.identity(inputs[0]).op  # The first op is the one to hold back.
                self._tensors[node.outputs[0]] = bits.unpack(
                    op.outputs[0], node.outputs[0].tensor.shape
                )
        elif node.origin is Origin.PACKING:
            with self._beside(node), self._graph.name_scope("memsave/packed/"):
                op = bits.pack(inputs[0]).op
            self._tensors[node.outputs[0]] = op.outputs[0]
        elif node.origin.is_copy:
            # A fetch starts with an op on the host, so that it can be held back.
            with self._graph.device(self._host), self._graph.name_scope("memsave/swapped/"):
                copy = placement.copied_here(inputs[0])
            op = copy.op
            if node.origin is Origin.FROM_HOST:
                with self._beside(node), self._graph.name_scope("memsave/fetched/"):
                    copy = placement.copied_here(copy)
            self._tensors[node.outputs[0]] = copy
        else:
            name = f"recomputed/{op.name}" if node.origin is Origin.CLONE else "memsave/partial_sum"
            op = cloning.clone(op, inputs, name)
            self._tensors.update(zip(node.outputs, op.outputs))
        self._ops[node] = op
        return op

    def _tensor(self, value: Value) -> tf.Tensor:
        return self._tensors.get(value, self._replaced.get(id(value.tensor), value.tensor))

    def _beside(self, node: Node) -> contextlib.AbstractContextManager[None]:
        return self._graph.device(node.op.device)


def _entering(clones: Sequence[Node]) -> list[Value]:
    """The values to pass through a barrier: one for each clone that reads no other clone."""
    made_here = {value for node in clones for value in node.outputs}
    chosen = []
    for node in clones:
        if made_here.isdisjoint(node.inputs) and (
            data := [*filter(_may_pass_barrier, node.inputs)]
        ):
            chosen.append(max(data, key=lambda value: value.size))
    return list(dict.fromkeys(chosen))


def _may_pass_barrier(value: Value) -> bool:
    """Signed integers may spell shapes, which XLA must know while it compiles."""
    tensor = value.tensor
    if tensor is None or tensor.op.type == "Const":
        return False
    dtype = tensor.dtype
    return dtype.is_floating or dtype.is_complex or dtype.is_bool or dtype.is_unsigned
