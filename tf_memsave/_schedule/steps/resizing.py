"""The memory of a schedule if its tensors and its loops had other sizes."""

import collections
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from tf_memsave._schedule.allocation import Moment, Request
from tf_memsave._schedule.steps.dataflow import Node, Value
from tf_memsave._schedule.steps.memory import Usage

AS_PLANNED = np.ones(1)


class ResizableUsage:
    """The memory of a schedule apart from some of its `loops`, for any factors on its sizes."""

    def __init__(
        self,
        usage: Usage,
        loops: Container[Request | None],
        row_of: Callable[[Value | Node], int] = lambda part: 0,
    ) -> None:
        """`row_of` says which factor a value's size takes, or a node's scratch."""
        nodes = usage.nodes
        holding: list[list[Request]] = [[] for _ in nodes]
        parts, of_loops = [], []
        shared = [taken - node.scratch for taken, node in zip(usage.allocated, nodes)]
        for value, own in usage.buffers.items():
            if own.value is not value:
                continue
            shared[own.first] -= value.size
            if value.held_for is not None and value.held_for in loops:
                of_loops.append((own.first, own.last, value.size, 0))
                for at in range(own.first, own.last + 1):
                    holding[at].append(value.held_for)
            elif value.size:
                parts.append((own.first, own.last, value.size, row_of(value)))
        self._positions = collections.defaultdict(list)
        for at, node in enumerate(nodes):
            working = node.works_for if node.works_for in loops else None
            self._positions[frozenset(holding[at]), working].append(at)
            if node.scratch:
                (of_loops if working else parts).append((at, at, node.scratch, row_of(node)))
            if shared[at] < 0:  # It writes its result over an input.
                parts.append((at, at, shared[at], row_of(node.outputs[0])))
        self._length, self._parts = len(nodes), _columns(parts)
        # What no tensor explains, such as the copy of a variable, does not grow.
        self._rest = usage.levels - self._levels(*_columns([*parts, *of_loops])[:3])

    def moments(self, factors: np.ndarray = AS_PLANNED) -> list[Moment]:
        """The fullest moment for each combination of what the loops do."""
        first, last, sizes, rows = self._parts
        levels = self._rest + self._levels(first, last, sizes * factors[rows])
        return [Moment(int(levels[own].max()), *key) for key, own in self._positions.items()]

    def _levels(self, first: np.ndarray, last: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        taken = np.bincount(first, sizes, self._length + 1)
        return np.cumsum(taken - np.bincount(last + 1, sizes, self._length + 1))[:-1]


def peak_with(usage: Usage, size_of: Callable[[Any], int]) -> int:
    """The peak of a schedule without loops, if its tensors have the sizes that `size_of` gives."""
    factors = [1.0]

    def row_of(part: Value | Node) -> int:
        value = part if isinstance(part, Value) else next(iter(part.outputs), Value())
        if not value.size or value.tensor is None:
            return 0
        factors.append(size_of(value.tensor) / value.size)
        return len(factors) - 1

    resizable = ResizableUsage(usage, (), row_of)
    moments = resizable.moments(np.array(factors))
    return max((moment.other_bytes for moment in moments), default=0)


def _columns(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """The first position, the last one, the size and the row of the factor of each part."""
    return np.array(rows, np.int64).reshape(-1, 4).T
