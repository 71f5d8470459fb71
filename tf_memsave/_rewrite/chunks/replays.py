"""Gets a recurrence's state at each chunk of a backward sweep, from those that were stored."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_memsave._loops.planning import TENSORFLOW
from tf_memsave._loops.sweeps.control import Control
from tf_memsave._loops.sweeps.stores import set_row
from tf_memsave._schedule.loops import revolve
from tf_memsave._tf import placement
from tf_memsave._tf.aliases import Index, Tensors
from tf_memsave._tiling.levels import Levels

# For each recurrence the parts of its state, or for each part a buffer with a row for each state.
States: TypeAlias = list[Tensors]


class Stack(NamedTuple):
    """The states that are yet to be used within one stretch, with the chunk that each starts."""

    top: Index
    chunks: tf.Tensor
    buffers: States


def states_at(
    levels: Levels,
    chunk: Index,
    stored: States,
    stack: Stack | None,
    advance: Callable[[Index, States], States],
) -> tuple[States, Stack | None]:
    """The states before `chunk`, and the `stack` for the chunk before it."""
    first = _rows(stored, chunk // levels.stride)
    if stack is None:
        return first, None

    def pushed(stack: Stack, top: Index, at: Index, states: States) -> Stack:
        chunks = tf.where(tf.equal(tf.range(levels.slots + 1), top), at, stack.chunks)
        return Stack(top, chunks, with_row(stack.buffers, top, states))

    def descend(carry: Any) -> Any:
        stack, states = carry
        start = stack.chunks[stack.top]
        with placement.on(placement.host()):
            ahead = revolve.split(chunk + 1 - start, 1, levels.slots - stack.top, TENSORFLOW)
        states = Control().repeat(ahead, lambda done, own: advance(start + done, own), states)
        return pushed(stack, stack.top + 1, start + ahead, states), states

    top = tf.maximum(stack.top, 0)
    stack = pushed(stack, 0, chunk // levels.stride * levels.stride, first)._replace(top=top)
    stack, states = Control().loop(
        lambda own: own[0].chunks[own[0].top] < chunk, descend, (stack, _rows(stack.buffers, top))
    )
    return states, stack._replace(top=stack.top - 1)


def with_row(buffers: States, row: Index, states: States) -> States:
    return tf.nest.map_structure(
        lambda own, x: own if own is None else set_row(own, row, x), buffers, states
    )


def _rows(buffers: States, row: Index) -> States:
    return tf.nest.map_structure(lambda own: own if own is None else tf.gather(own, row), buffers)
