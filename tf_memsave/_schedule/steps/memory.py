"""Predicts the memory in use at each node of a schedule."""

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterable

from tf_memsave._schedule.steps.dataflow import Kind, Node, Schedule, Value

_SHARING = (Kind.VIEW, Kind.FORWARDING)
_OVERWRITING = (Kind.ELEMENTWISE, Kind.SUM)
_AN_INSTANT = 1e-9


@dataclasses.dataclass(slots=True)
class Buffer:
    """An allocation, and the first and last position at which it is needed."""

    value: Value
    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class Usage:
    """Memory over a schedule.

    Attributes:
      nodes: The nodes in the order in which they are expected to run.
      levels: Bytes in use while each of them runs.
      allocated: Bytes that each of them newly takes.
    """

    nodes: Schedule
    levels: list[int]
    allocated: list[int]
    buffers: dict[Value, Buffer]

    @property
    def peak(self) -> int:
        return max(self.levels, default=0)

    def alive_at(self, position: int) -> list[Buffer]:
        return [
            buffer
            for value, buffer in self.buffers.items()
            if buffer.value is value and value.size and buffer.first <= position <= buffer.last
        ]


def simulate(schedule: Schedule, results: Iterable[Value], ignored: Container[Value] = ()) -> Usage:
    """Follows TensorFlow's executor: a buffer is freed, or written over, at its last use."""
    nodes = _in_running_order(schedule)
    buffers = lifetimes(nodes, results)
    allocated = [node.scratch for node in nodes]
    freed = allocated.copy()
    overwritten: set[Value] = set()
    for value, buffer in buffers.items():
        if buffer.value is not value or not value.size or value in ignored:
            continue
        freed[buffer.last] += value.size
        node = nodes[buffer.first]
        donors = node.inputs if node.kind in _OVERWRITING else ()
        for donor in map(buffers.__getitem__, donors):
            if (
                donor.last == buffer.first
                and donor.value.size == value.size
                and donor.value not in overwritten
                and donor.value not in ignored
            ):
                overwritten.add(donor.value)
                freed[buffer.first] -= value.size
                break
        else:
            allocated[buffer.first] += value.size
    for position, node in enumerate(nodes):
        if node.overwrites:
            last = max((buffers[v].last for v in node.overwrites if v in buffers), default=0)
            if last > position:  # The old values stay, beside a copy that takes the new ones.
                allocated[position] += node.overwrites[0].shown_bytes
                freed[last] += node.overwrites[0].shown_bytes
    changes = (taken - given_back for taken, given_back in zip(allocated, [0, *freed]))
    return Usage(nodes, list(itertools.accumulate(changes)), allocated, buffers)


def peak_side_by_side(nodes: Schedule) -> int:
    """The peak if no node waits for a core, as where nothing but their inputs orders them."""
    buffers = lifetimes(nodes, ())
    ready: dict[Value, float] = {}
    spans: list[tuple[float, float]] = []
    read_until: dict[Value, dict[Node, float]] = collections.defaultdict(dict)
    for node in nodes:
        start = max((ready.get(value, 0.0) for value in node.inputs), default=0.0)
        spans.append((start, end := start + node.cost + _AN_INSTANT))
        ready.update(dict.fromkeys(node.outputs, end))
        for value in (*node.inputs, *node.outputs):
            read_until[buffers[value].value][node] = end
    changes: list[tuple[float, int]] = []
    for node, (start, end) in zip(nodes, spans):
        changes += [(start, node.scratch), (end, -node.scratch)]
        donors = [buffers[v].value for v in node.inputs] if node.kind in _OVERWRITING else []
        for value in (own for own in node.outputs if own.size and buffers[own].value is own):
            is_in_place = any(
                donor.size == value.size
                and all(at <= start for own, at in read_until[donor].items() if own is not node)
                for donor in donors
            )
            last = max(read_until[value].values())
            changes += [(end if is_in_place else start, value.size), (last, -value.size)]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def lifetimes(nodes: Schedule, results: Iterable[Value]) -> dict[Value, Buffer]:
    buffers: dict[Value, Buffer] = {}
    for position, node in enumerate(nodes):
        for value in node.inputs:
            if value in buffers:
                buffers[value].last = position
            else:  # It was made before the schedule, and is not counted.
                buffers[value] = Buffer(Value(), position, position)
        shares = node.kind in _SHARING
        for index, value in enumerate(node.outputs):
            if shares and value.tensor is not None:
                buffers[value] = buffers[node.inputs[0 if node.kind is Kind.VIEW else index]]
            else:
                buffers[value] = Buffer(value, position, position)
    for value in buffers.keys() & results:
        buffers[value].last = len(nodes) - 1
    return buffers


def _in_running_order(schedule: Schedule) -> list[Node]:
    """Moves each floating node up to the last node that it waits for."""
    if not any(node.floating for node in schedule):
        return list(schedule)
    ready: dict[Value, int] = {}
    times: dict[Node, int] = {}
    for position, node in enumerate(schedule):
        time = position
        if node.floating:
            time = max((ready.get(value, -1) for value in node.inputs), default=-1)
        times[node] = time
        for value in node.outputs:
            ready[value] = time
    return sorted(schedule, key=times.__getitem__)
