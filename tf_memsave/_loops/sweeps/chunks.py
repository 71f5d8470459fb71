"""The one loop over the chunks of an axis, for the chunk pass and for the loss."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._loops.sweeps.control import Carry, Control
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Index
from tf_memsave._tf.ordering import wait_for
from tf_memsave._tf.shapes import known, maximum, minimum


class Positions(NamedTuple):
    """Those of the chunk with this `number`: from `start` to `start + size`.

    `is_apart` says that it is the last chunk, and has ops of its own.
    """

    number: Index
    start: Index
    size: Index
    is_apart: bool = False


def chunk_count(length: Index, size: Index) -> Index:
    return (length - 1) // size + 1


def over_chunks(
    length: Index,
    size: Index,
    body: Callable[[Positions, Carry], Carry],
    carry: Carry,
    goes_back: bool = False,
    in_flight: int = 1,
    are_alike: bool = True,
) -> Carry:
    """Runs `carry = body(positions, carry)` on each chunk, `in_flight` of them at a time.

    Unless the chunks `are_alike`, the last one has other shapes even where it has the same size.
    """
    count = chunk_count(length, size)
    in_xla = internals.in_xla_context()
    is_even = known(length) is not None and known(size) is not None and length % size == 0
    is_even |= known(size) == 1 and not in_xla
    # XLA needs every shape when it compiles, so there a short last chunk has ops of its own.
    has_own_end = in_xla and not (is_even and are_alike)
    looped = maximum(count - 1, 0) if has_own_end else count

    def after(carry: Carry, start: Index) -> Index:
        """Otherwise the executor would read and draw for a chunk before the last one is done."""
        return start if in_xla else wait_for(carry, tf.convert_to_tensor(start))

    def in_loop(done: Index, carry: Carry) -> Carry:
        number = looped - 1 - done if goes_back else done
        start = number * size
        # XLA compiles the body even for no trips, so it must fit an axis shorter than a chunk.
        left = length if has_own_end else length - start
        own = size if is_even else minimum(size, left)
        return body(Positions(number, after(carry, start) if in_flight == 1 else start, own), carry)

    def at_end(carry: Carry) -> Carry:
        start, carry = looped * size, wait_for([], carry)
        positions = Positions(looped, after(carry, start), length - start, is_apart=True)
        return body(positions, carry)

    carry = at_end(carry) if has_own_end and goes_back else carry
    control = Control(unrolled=tf.executing_eagerly(), in_xla=in_xla)
    carry = control.repeat(looped, in_loop, carry, in_flight)
    return at_end(carry) if has_own_end and not goes_back else carry
