"""Keeps a recurrence's state at only some chunks, and runs the chunks between them again."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._loops.sweeps.control import Control
from tf_memsave._loops.sweeps.stores import set_row
from tf_memsave._tf.aliases import Index, Tensors

# For each recurrence the parts of its state, or for each part a buffer with a row for each state.
States: TypeAlias = list[Tensors]


class Level(NamedTuple):
    """The states of the stretch that starts at the chunk `first`."""

    first: Index
    buffers: States


class Levels(NamedTuple):
    """The forward sweep stores a state every `stride` chunks, which is the top level.

    On the way back, each lower level cuts one stretch of the level above it into `fan` parts, and
    stores a state for each. The parts of the lowest are single chunks.
    """

    depth: int = 1
    fan: int = 1

    @classmethod
    def for_chunks(cls, chunks: int, depth: int) -> "Levels":
        return cls(depth, max(round(chunks ** (1 / depth)), 2) if depth > 1 else 1)

    @property
    def stride(self) -> int:
        return self.fan ** (self.depth - 1)

    def top_rows(self, chunks: Index) -> Index:
        return self.row_for(chunks - 1) + 1

    @property
    def lower_rows(self) -> int:
        """Those of all lower levels, and the state that is being advanced."""
        return (self.depth - 1) * self.fan + (self.depth > 1)

    def row_for(self, chunk: Index) -> Index:
        """Where the forward sweep writes a chunk's state. A row's own chunk is its last writer."""
        return _ceiling(chunk, self.stride)

    def states_at(
        self,
        chunk: Index,
        top: States,
        lower: list[Level],
        advance: Callable[[Index, States], States],
    ) -> tuple[States, list[Level]]:
        """The states before `chunk` in a sweep from the last to the first, and `lower` after it."""
        states, length, refilled = _rows(top, chunk // self.stride), self.stride, []
        for level in lower:
            part, first = length // self.fan, chunk // length * length
            row = (chunk - first) // part
            steps = tf.where(tf.equal(first, level.first), 0, row * part)

            def step(done: Index, carry: list[States], at: tuple = (first, part)) -> list[States]:
                following = advance(at[0] + done, carry[0])
                return [following, with_row(carry[1], _ceiling(done + 1, at[1]), following)]

            _, buffers = Control().repeat(steps, step, [states, with_row(level.buffers, 0, states)])
            states, length = _rows(buffers, row), part
            refilled.append(Level(first, buffers))
        return states, refilled


def with_row(buffers: States, row: Index, states: States) -> States:
    return tf.nest.map_structure(lambda buffer, x: set_row(buffer, row, x), buffers, states)


def _rows(buffers: States, row: Index) -> States:
    return tf.nest.map_structure(lambda buffer: tf.gather(buffer, row), buffers)


def _ceiling(number: Index, divisor: int) -> Index:
    return number if divisor == 1 else (number + divisor - 1) // divisor
