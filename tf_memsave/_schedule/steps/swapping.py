"""Has the tensors that wait for the backward pass do so in host memory.

A copy runs beside the step's own work. So a tensor's place on the device is given up some time
after it is made, and is taken again some time before it is read.
"""

import collections
import dataclasses
from collections.abc import Container, Mapping, Sequence

import numpy as np

from tf_memsave._schedule import costs
from tf_memsave._schedule.steps.dataflow import Node, Origin, Schedule, Value, total_cost
from tf_memsave._schedule.steps.rounds import Round


def swapped(round_: Round, swappable: Container[Value]) -> Round:
    """The round with a copy to the host and back for each tensor that waits long enough."""
    needed_later = round_.owners(round_.results)
    first_read: dict[Value, int] = {}
    for at, node in enumerate(round_.backward):
        for value in (round_.owner[v] for v in node.inputs if v in round_.owner):
            if value in swappable and value.size > round_.negligible and value not in needed_later:
                first_read.setdefault(value, at)
    last = len(round_.backward) - 1
    leaving = _copy_ends(round_, round_.forward, {v: round_.position[v] for v in first_read})
    returning = _copy_ends(
        round_, round_.backward[::-1], {v: last - at for v, at in first_read.items()}
    )

    sent_after, fetched_before = collections.defaultdict(list), collections.defaultdict(list)
    copies: dict[Value, Value] = {}
    for value in (v for v in first_read if v in leaving and v in returning):
        op = round_.forward[round_.position[value]].op
        on_host, copies[value] = Value(0, value.tensor), Value(value.size, value.tensor)
        sent_after[leaving[value]].append(Node(op, (value,), (on_host,), origin=Origin.TO_HOST))
        fetch = Node(op, (on_host,), (copies[value],), origin=Origin.FROM_HOST)
        fetched_before[last - returning[value]].append(fetch)

    forward = [own for at, node in enumerate(round_.forward) for own in (node, *sent_after[at])]
    backward: list[Node] = []

    def copy_of(value: Value) -> Value:
        if value not in copies and round_.owner.get(value) in copies:  # It is a view.
            view = round_.forward[round_.position[value]]
            backward.append(clone := view.clone(map(copy_of, view.inputs)))
            copies.update(zip(view.outputs, clone.outputs))
        return copies.get(value, value)

    for at, node in enumerate(round_.backward):
        backward += fetched_before[at]
        backward.append(node.reading([*map(copy_of, node.inputs)]))
    _count_lingering_copy([node for node in (*forward, *backward) if node.origin.is_copy])
    return dataclasses.replace(round_, forward=forward, backward=backward)


def _count_lingering_copy(copies: Sequence[Node]) -> None:
    """The thread that has copied a tensor lets go of it only after the next op may have started."""
    if copies:
        largest = max((node.inputs[0] for node in copies), key=lambda value: value.size)
        lingering = Value(largest.size, largest.tensor)
        copies[0].outputs += (lingering,)
        copies[-1].inputs += (lingering,)


def waiting_cost(round_: Round) -> float:
    """The time for which each pass outlasts its own work, because the copies are not done."""

    def excess(nodes: Schedule) -> float:
        copies = (node for node in nodes if node.origin.is_copy)
        moved = sum(node.inputs[0].size + node.outputs[0].size for node in copies)
        return max(round_.device.moving(moved * costs.HOST_COPY_PASSES) - total_cost(nodes), 0)

    return excess(round_.forward) + excess(round_.backward)


def _copy_ends(round_: Round, nodes: Schedule, starts: Mapping[Value, int]) -> dict[Value, int]:
    """Where the copy of each tensor should be done, if it starts after the node at `starts`.

    That is when it has had its time, or sooner if further tensors pile up behind it. A tensor
    whose copy would outlast `nodes` is left out.
    """
    progress = np.array([node.cost for node in nodes], float) / round_.device.moving(
        costs.HOST_COPY_PASSES
    )
    for value, at in starts.items():
        progress[at] += value.size / costs.COPIES_IN_FLIGHT
    progress = np.cumsum(progress)
    ends = {v: int(np.searchsorted(progress, progress[at] + v.size)) for v, at in starts.items()}
    return {value: at for value, at in ends.items() if at < len(nodes)}
