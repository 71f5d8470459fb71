"""Describes the live ops of a graph to the planner."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_memsave import _target
from tf_memsave._analysis import variable_uses, xla_fusions
from tf_memsave._analysis.hidden_bytes import hidden_bytes
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.notes import GraphNotes
from tf_memsave._analysis.shapes import InputShapes, Shapes, holds_numbers
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops import unknown_shapes
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import ForwardStandIn
from tf_memsave._ops import histories, masking, table, timing, traits
from tf_memsave._ops.record import Trait
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Node, Value, in_running_order
from tf_memsave._tf import internals

_KINDS = {
    Kind.ELEMENTWISE: Trait.POINTWISE | Trait.IN_PLACE,
    Kind.PRODUCT: traits.PRODUCT,
    Kind.FORWARDING: Trait.FORWARDS,
    Kind.SHAPE: Trait.SHAPE,
}


@dataclasses.dataclass(frozen=True)
class Capture:
    """A graph at one supposed shape of its inputs, with a dataflow for each replica."""

    ops: Sequence[tf.Operation]
    dataflows: list[Dataflow]
    shapes: Shapes
    plain_loops: list[histories.PlainLoop]


class Analysis:
    """The live ops of a finished graph, and the extents of their tensors."""

    def __init__(self, notes: GraphNotes, results: Sequence[tf.Tensor]) -> None:
        self.notes, self.results, self.device = notes, results, _target.device()
        self.ops = live_ops(notes, results)
        self.known = Inference(self.ops, notes.stand_ins)

    def shapes_at(self, given: InputShapes) -> Shapes:
        """`given` replace the shapes that the notes assume."""
        return Shapes(self.known, {**self.notes.assumed_shapes, **given}, self.notes.batch)

    def capture(self, given: InputShapes) -> Capture:
        """It also sizes the requests of the loops for these shapes."""
        shapes, ops = self.shapes_at(given), self.ops
        for forward, sizes in shapes.loops.items():
            if not forward.is_built:
                vars(forward.request).update(vars(unknown_shapes.request_at(forward, sizes)))
        # One order across replicas would deadlock on their collectives.
        devices = self.notes.replica_devices()
        replicas = [[op for op in ops if op.device == device] for device in devices] or [ops]
        describers = [_Describer(self, shapes, own) for own in replicas if own]
        dataflows = [describer.dataflow(self.results) for describer in describers]
        loops = [loop for describer in describers for loop in describer.plain_loops]
        return Capture(ops, dataflows, shapes, loops)


def _waits_for(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def live_ops(notes: GraphNotes, results: Iterable[tf.Tensor]) -> list[tf.Operation]:
    """The ops that will run, in the order of creation as far as their inputs allow.

    Ordering a dead op would bring it to life. An op may have been given younger inputs.
    """
    ops = notes.new_ops()
    sources = {op: _waits_for(op) for op in ops}
    for stand_in in notes.stand_ins:  # It is one op, whether its results are blanks or built.
        del sources[stand_in.op][: stand_in.result_count]
    effects = (
        op for op in ops if not traits.has(op, Trait.READS_VARIABLE) and internals.must_run(op)
    )
    pending = [*(tensor.op for tensor in results), *effects]
    return in_running_order(ops, sources.__getitem__, pending)


class _Describer:
    """Builds the dataflow of the ops in `own`, which are some or all of the live ones."""

    def __init__(self, analysis: Analysis, shapes: Shapes, own: Sequence[tf.Operation]) -> None:
        notes, live = analysis.notes, analysis.ops
        self.plain_loops: list[histories.PlainLoop] = []
        self._notes, self._shapes, self._device, self._own = notes, shapes, analysis.device, own
        self._stand_ins = {stand_in.op: stand_in for stand_in in notes.stand_ins}
        self._values: dict[int, Value] = {}
        self._nodes: dict[tf.Operation, Node] = {}
        self._tokens: dict[tf.Operation, Value] = {}
        self._uses = variable_uses.VariableUses(set(live))
        self._is_compiled = internals.is_compiled_by_xla(notes.graph)
        self._others = set(live).difference(own)
        self._sent = [tensor for op in self._others for tensor in op.inputs]
        self._awaited = {source for op in self._others for source in _waits_for(op)}

    def dataflow(self, results: Sequence[tf.Tensor]) -> Dataflow:
        calls, seeds = self._notes.gradient_ops(self._own)
        outliving = {id(tensor) for tensor in [*results, *self._sent]}
        # XLA places the updates itself, and replicas sum all their gradients before any update.
        orders_updates = not self._is_compiled and not self._others
        bundles = self._needless_bundles(results, calls) if orders_updates else set()
        for op in self._own:
            if op in bundles:
                self._values.update(zip(map(id, op.outputs), map(self._value_of, op.inputs)))
                continue
            node = self._nodes[op] = self._node(op)
            node.gradient_call = calls.get(op)
            node.seeds_gradient = op in seeds
        nodes = list(self._nodes.values())
        for node in nodes:
            if _is_gradient_sum(node) and id(node.op.outputs[0]) not in outliving:
                node.kind = Kind.SUM
        masks = _masks(nodes)
        marked = self._known(map(id, self._notes.marked))
        in_rows = (
            histories.updates_in_rows[op] for op in self._own if op in histories.updates_in_rows
        )
        spared = max((sizes.whole - sizes.in_rows for sizes in in_rows), default=0)
        requests = self._requests()
        swappable = frozenset(
            filter(is_swappable, self._values.values()) if self._notes.host else ()
        )
        outlive = self._known(outliving)
        if self._is_compiled and self._device.is_gpu:
            xla_fusions.leave_out_fused(nodes, outlive)
        return Dataflow(
            nodes,
            outlive,
            marked,
            requests,
            orders_updates,
            spared,
            swappable,
            self._device,
            frozenset() if self._is_compiled or self._device.is_gpu else masks,
        )

    def _needless_bundles(
        self, results: Sequence[tf.Tensor], backward: Iterable[tf.Operation]
    ) -> set[tf.Operation]:
        """The `IdentityN` ops that nothing differentiates. A plan reads past them, like Grappler.

        Keras passes all gradients through one, which would make each update wait for them all.
        """
        needed = {*(tensor.op for tensor in results), *backward, *self._stand_ins}
        for op in reversed(self._own):
            if op in needed:
                needed.update(tensor.op for tensor in op.inputs)
        bundles = {op for op in self._own if op.type == "IdentityN" and op not in needed}
        awaited = {source for op in self._own for source in op.control_inputs} if bundles else ()
        return {
            op
            for op in bundles.difference(awaited)
            if not op.control_inputs and all(map(holds_numbers, op.inputs))
        }

    def _value_of(self, tensor: tf.Tensor) -> Value:
        return self._values.get(id(tensor)) or Value(0, tensor)

    def _requests(self) -> list[Request]:
        """Those of the live loops. It sizes the values that carry their checkpoints."""
        live = [stand_in for op, stand_in in self._stand_ins.items() if op in self._nodes]
        working = {stand_in.request for stand_in in live if stand_in.takes_gradient}
        for own in live:
            if own.held is not None and own.request in working:
                value = self._values[id(own.held)]
                value.size, value.held_for = own.request.default.held_bytes, own.request
        return list(dict.fromkeys(stand_in.request for stand_in in live))

    def _known(self, tensor_ids: Iterable[int]) -> frozenset[Value]:
        return frozenset(self._values[key] for key in tensor_ids if key in self._values)

    def _node(self, op: tf.Operation) -> Node:
        inputs = [*map(self._value_of, op.inputs)]
        outputs = tuple(Value(self._shapes.size(tensor), tensor) for tensor in op.outputs)
        self._values.update((id(value.tensor), value) for value in outputs)
        has_state = op.op_def.is_stateful or any(t.dtype == tf.resource for t in op.inputs)
        uses = self._uses.add(op) if has_state else []
        earlier = [*op.control_inputs, *uses]
        tokens = [self._token(other) for other in earlier if other in self._nodes]
        anchored = has_state or self._talks_to_other_replicas(op)
        # As it stands, the node is run once and shares no memory, which is safe for any op.
        node = Node(op, (*inputs, *tokens), outputs, anchored=anchored)
        with leaving_alone(op):
            if op in self._stand_ins:
                _describe_sweep(node, self._stand_ins[op], self._device)
            else:
                self._refine(node)
            if has_state and not self._is_compiled:
                self._describe_use(node, uses)
        return node

    def _describe_use(self, node: Node, earlier: Sequence[tf.Operation]) -> None:
        """Adds what an op does to a variable. `earlier` are the uses that it waits for."""
        node.states_its_order = self._uses.tells_all_of(node.op)
        if node.op.type == "ReadVariableOp":
            value, size = node.outputs[0], self._shapes.size(node.op.outputs[0])
            is_copy = self._uses.makes_a_copy(node.op)
            value.size, value.shown_bytes = (size, 0) if is_copy else (0, size)
        elif traits.has(node.op, Trait.WRITES_VARIABLE) or node.op in histories.updates_in_rows:
            reads = (self._nodes[op].outputs[0] for op in earlier if op.type == "ReadVariableOp")
            node.overwrites = tuple(value for value in reads if value.shown_bytes)

    def _refine(self, node: Node) -> None:
        """Adds what the record of the node's op tells about its memory and time."""
        op, shapes = node.op, self._shapes
        kind = _kind_of(op, shapes)
        sizes = [value.size for value in node.outputs]
        node.cost = timing.seconds_of([op], shapes, self._device)
        hidden = hidden_bytes(op, shapes, self._notes, self._device)
        sizes = [hidden.outputs.get(index, size) for index, size in enumerate(sizes)]
        node.scratch, node.is_counted = hidden.scratch, hidden.is_complete
        self.plain_loops += filter(None, [hidden.loop])
        if traits.has(op, Trait.RESIDENT):
            sizes = [0] * len(sizes)
        elif kind is Kind.VIEW:
            sizes = [min(size, node.inputs[0].size) for size in sizes]
        elif kind is Kind.FORWARDING:
            sizes = [value.size for value in node.inputs]
        for value, size in zip(node.outputs, sizes):
            value.size = size
        node.kind = kind
        plain = all(map(holds_numbers, [*op.inputs, *op.outputs]))
        node.recomputable = plain and _is_worth_repeating(op)

    def _talks_to_other_replicas(self, op: tf.Operation) -> bool:
        if not self._others or op.type in ("Const", "Placeholder"):
            return False
        return op in self._awaited or any(
            source in self._others and source.type not in ("Const", "Placeholder")
            for source in _waits_for(op)
        )

    def _token(self, op: tf.Operation) -> Value:
        if op not in self._tokens:
            self._tokens[op] = Value()
            self._nodes[op].outputs += (self._tokens[op],)
        return self._tokens[op]


def _describe_sweep(node: Node, stand_in: StandIn, device: Device) -> None:
    for argument in node.outputs[stand_in.result_count :]:  # Nothing reads these.
        argument.size = 0
    if isinstance(stand_in, ForwardStandIn):
        for index in stand_in.skipped_outputs:
            node.outputs[stand_in.outputs[index].value_index].size = 0
    node.cost = device.launch_seconds + device.moving(
        sum(v.size for v in (*node.inputs, *node.outputs))
    )
    node.cost += stand_in.request.pass_cost * (2 if stand_in.takes_gradient else 1)
    if stand_in.does_the_work:
        node.works_for, node.scratch = stand_in.request, stand_in.request.default.working_bytes


def _kind_of(op: tf.Operation, shapes: Shapes) -> Kind:
    if traits.is_view(op, shapes.of):
        return Kind.VIEW
    return next((kind for kind, own in _KINDS.items() if traits.has(op, own)), Kind.OTHER)


def is_swappable(value: Value) -> bool:
    """TensorFlow keeps some integers on the host anyway, and lists are not copied as they are."""
    tensor = value.tensor
    if value.held_for or tf.DeviceSpec.from_string(tensor.op.device).device_type == "CPU":
        return False
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype.is_bool


def _is_worth_repeating(op: tf.Operation) -> bool:
    """An op marked stateful runs wherever it stands, so a copy of it could not be put off."""
    is_free = op.op_def.is_stateful or traits.has(op, Trait.RESIDENT)
    return traits.is_repeatable(op.type) and not is_free and op.type != "XlaOptimizationBarrier"


def _is_gradient_sum(node: Node) -> bool:
    op = node.op
    has_edges_of_order = len(node.inputs) > len(op.inputs) or len(node.outputs) > 1
    is_free = node.recomputable and not node.anchored and not has_edges_of_order
    return op.type == "AddN" and node.gradient_call is not None and is_free


def _masks(nodes: Sequence[Node]) -> frozenset[Value]:
    """Those that could be drawn again. Stateful noise cannot, so only its mask is kept."""
    by_op = {node.op: node for node in nodes}
    masks: set[Value] = set()
    for node in nodes:
        chain = (
            [by_op[op] for op in masking.after_draw(node.op, by_op)]
            if table.is_random(node.op)
            else []
        )
        for own in chain if node.op.op_def.is_stateful else ():
            own.recomputable = False
        masks.update(own.outputs[0] for own in chain[-1:] if _can_be_packed(own.outputs[0]))
    return frozenset(masks)


def _can_be_packed(value: Value) -> bool:
    shape = value.tensor.shape
    if value.tensor.dtype != tf.bool or value.size < costs.SMALLEST_MASK_TO_PACK or not shape.rank:
        return False
    return shape.as_list().count(None) < 2 and math.prod(n or 1 for n in shape) % 8 == 0
