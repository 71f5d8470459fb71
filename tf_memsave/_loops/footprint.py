"""Tells whoever is analysing a trace how much memory the loops in it will take."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Footprint(NamedTuple):
    """The bytes are beyond inputs, outputs and their gradients; None if a shape is unknown."""

    name: str
    scope: str  # The name scope of the loop's ops, in both passes.
    held_bytes: int | None  # From the forward pass to the end of the backward pass.
    working_bytes: int | None  # While the backward pass runs, on top of that.
    unchecked_bytes: int | None  # Both together, if nothing were recomputed.


# Process-wide, since replicas trace on threads of their own. Each is called on the tracing thread.
_listeners: list[Callable[[Footprint], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Footprint], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report(footprint: Footprint) -> None:
    for listener in set(_listeners):  # Each replica adds the same one.
        listener(footprint)
