"""Stores a recurrence's state at only some chunks. `revolve` runs those between them again."""

import math
from typing import NamedTuple


class Levels(NamedTuple):
    """The forward sweep stores a state every `stride` chunks. The backward one has `slots` more."""

    stride: int = 1
    slots: int = 0

    @classmethod
    def for_chunks(cls, chunks: int, depth: int) -> "Levels":
        """The fewest states with which no chunk runs more than `depth` - 1 further times."""
        slots = range(1, math.isqrt(chunks) + 2) if depth > 1 else ()
        options = (cls(math.comb(n + depth - 1, n), n) for n in slots)
        return min(options, key=lambda own: own.stored(chunks) + own.slots, default=cls())

    def stored(self, chunks: int) -> int:
        return self.row_for(chunks - 1) + 1

    @property
    def working(self) -> int:
        """The slots, the state that their stretch starts from, and the one that is advanced."""
        return self.slots and self.slots + 2

    def row_for(self, chunk: int) -> int:
        """Where the forward sweep writes a chunk's state. A row's own chunk is its last writer."""
        return chunk if self.stride == 1 else (chunk + (self.stride - 1)) // self.stride
