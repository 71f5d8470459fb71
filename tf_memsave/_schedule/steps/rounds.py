"""Splits a step into rounds: each a forward pass and the backward pass that follows it."""

import collections
import dataclasses
import functools
from collections.abc import Iterable

from tf_memsave._schedule import costs
from tf_memsave._schedule.devices import Device
from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Node, Schedule, Value


@dataclasses.dataclass(frozen=True)
class Round:
    """A forward pass and its backward pass.

    Attributes:
      results: Values that are needed after the round.
      negligible: The largest size that is not worth planning for.
      carried: Bytes that earlier rounds hold during this one.
    """

    forward: Schedule
    backward: Schedule
    results: frozenset[Value]
    negligible: int
    carried: int
    device: Device

    @property
    def nodes(self) -> list[Node]:
        return [*self.forward, *self.backward]

    @functools.cached_property
    def position(self) -> dict[Value, int]:
        """Where the forward pass makes each of its values."""
        return {value: at for at, node in enumerate(self.forward) for value in node.outputs}

    @functools.cached_property
    def owner(self) -> dict[Value, Value]:
        """For each value of the forward pass, the one whose memory it is or views."""
        owner: dict[Value, Value] = {}
        for node in self.forward:
            viewed = owner.get(node.inputs[0]) if node.kind is Kind.VIEW else None
            for value in node.outputs:
                is_view = viewed is not None and node.recomputable and value.tensor is not None
                owner[value] = viewed if viewed is not None and is_view else value
        return owner

    @functools.cached_property
    def droppable(self) -> set[Value]:
        """The values with memory of their own that may be dropped and computed again."""
        needed_later = self.owners(self.results)
        return {
            value
            for node in self.forward
            if node.recomputable
            for value in node.outputs
            if value.size > self.negligible
            and self.owner[value] is value
            and value not in needed_later
        }

    @functools.cached_property
    def saved(self) -> set[Value]:
        """The values whose memory the backward pass reads, directly or through a view."""
        return self.owners(value for node in self.backward for value in node.inputs)

    @functools.cached_property
    def last_forward_use(self) -> dict[Value, int]:
        last = dict(self.position)
        for at, node in enumerate(self.forward):
            for owner in self.owners(node.inputs):
                last[owner] = at
        return last

    def owners(self, values: Iterable[Value]) -> set[Value]:
        owner = self.owner
        return {owner[value] for value in values if value in owner}

    def droppable_inputs(self, node: Node) -> set[Value]:
        return self.owners(node.inputs) & self.droppable


def split_into_rounds(dataflow: Dataflow) -> tuple[list[Round], Schedule]:
    """Returns the rounds, and the nodes that follow the last one."""
    nodes = dataflow.nodes
    last_read = {value: at for at, node in enumerate(nodes) for value in node.inputs}
    last_read.update(dict.fromkeys(dataflow.results, len(nodes)))
    rounds: list[Round] = []
    carried: set[Value] = set()
    start = 0
    for end in _round_ends(nodes):
        forward, backward = _separate(nodes[start:end])
        results = frozenset(
            v for node in nodes[start:end] for v in node.outputs if last_read.get(v, -1) >= end
        )
        held = sum(value.size for value in carried)
        everything = Round(forward, backward, results, 0, held, dataflow.device)
        rounds.append(dataclasses.replace(everything, negligible=_negligible_size(everything)))
        carried = {value for value in carried | results if last_read[value] >= end}
        start = end
    return rounds, nodes[start:]


def _round_ends(nodes: Schedule) -> list[int]:
    """A round ends with a gradient call, unless a later call differentiates the same work.

    A step that takes no gradient is one round with no backward pass.
    """
    made_at = {value: at for at, node in enumerate(nodes) for value in node.outputs}
    call_end: dict[int, int] = {}
    reads: dict[int, set[Value]] = collections.defaultdict(set)
    for at, node in enumerate(nodes):
        if node.gradient_call is None:
            continue
        call_end[node.gradient_call] = at + 1
        reads[node.gradient_call].update(
            value
            for value in node.inputs
            if value in made_at and nodes[made_at[value]].gradient_call != node.gradient_call
        )
    ends: list[int] = []
    for call in sorted(call_end, key=call_end.__getitem__):
        noticeable = costs.SHARE_THAT_JOINS_ROUNDS * sum(value.size for value in reads[call])
        while ends and sum(v.size for v in reads[call] if made_at[v] < ends[-1]) > noticeable:
            ends.pop()
        ends.append(call_end[call])
    return ends or [len(nodes)]


def _separate(nodes: Schedule) -> tuple[list[Node], list[Node]]:
    """Tells forward from backward. A gradient that is differentiated again is forward."""
    differentiated = _calls_that_feed_others(nodes)
    forward: list[Node] = []
    backward: list[Node] = []
    backward_values: set[Value] = set()
    early_shapes: dict[Value, list[Node]] = collections.defaultdict(list)
    forward_values: set[Value] = set()
    anchored_in_backward = False
    for node in nodes:
        follows_backward = not backward_values.isdisjoint(node.inputs) or (
            node.anchored and anchored_in_backward
        )
        is_gradient = node.gradient_call is not None and node.gradient_call not in differentiated
        if not follows_backward and _is_movable_shape(node) and node.inputs[0] in forward_values:
            # Left in the backward pass, it would hold a whole tensor for the sake of its shape.
            early_shapes[node.inputs[0]].append(node)
        elif is_gradient or follows_backward:
            backward.append(node)
            backward_values.update(node.outputs)
            anchored_in_backward |= node.anchored
        else:
            forward.append(node)
            forward_values.update(node.outputs)
    with_shapes = []
    for node in forward:
        with_shapes.append(node)
        with_shapes.extend(shape for v in node.outputs for shape in early_shapes.get(v, ()))
    return with_shapes, backward


def _is_movable_shape(node: Node) -> bool:
    return node.kind is Kind.SHAPE and len(node.inputs) == 1 and not node.anchored


def _calls_that_feed_others(nodes: Schedule) -> set[int]:
    upstream: dict[Value, frozenset[int]] = {}
    feeding: set[int] = set()
    for node in nodes:
        calls = frozenset().union(*(upstream[v] for v in node.inputs if v in upstream))
        if node.gradient_call is not None:
            feeding |= calls - {node.gradient_call}
            calls |= {node.gradient_call}
        if calls:
            upstream.update(dict.fromkeys(node.outputs, calls))
    return feeding


def _negligible_size(round_: Round) -> int:
    allowance = costs.NEGLIGIBLE_SHARE * sum(value.size for value in round_.saved)
    negligible = 0
    for size, count in sorted(collections.Counter(v.size for v in round_.droppable).items()):
        allowance -= size * count
        if allowance < 0:
            break
        negligible = size
    return negligible
