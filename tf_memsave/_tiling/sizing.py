"""Chooses how many positions a chunk has, and tells the step what that takes."""

import math
from typing import NamedTuple

from tf_memsave import _target
from tf_memsave._schedule import costs
from tf_memsave._schedule.allocation import Allowance
from tf_memsave._tiling.levels import Levels


class ChunkSizes(NamedTuple):
    """The bytes and the time of a region's sweeps, at one shape of the step's inputs."""

    positions: int  # The length of the axis.
    largest: float  # One position of the largest tensor.
    per_position: float  # All that one position of a chunk takes.
    fixed: float  # What a chunk takes whatever its length.
    checkpoint: float  # The states at the start of a chunk.
    moved: float  # The traffic of adding a chunk's terms to their sums.
    launches: int  # The kernels that a chunk starts.
    cost: float  # The time of all its ops, each run once and whole.
    busy_chunks: float  # The most chunks whose kernels still keep a GPU busy.
    repeated_cost: float  # The time of the ops that more than one sweep runs.
    efficient_share: float  # The share of the axis that makes a chunk's products efficient.
    recomputed: float = 0.0  # The bytes that they would otherwise leave for a later sweep.
    replay_cost: float = 0.0  # The time of one more level of checkpoints, if there can be one.
    margin_cost: float = 0.0  # The time that a strip spends beyond its own positions...
    margin: float = 0.0  # ...and how many of its own take as long.
    crossing_cost: float = 0.0  # The time that tiles spend on margins along their other axes.
    idle_chunks: float = 2  # The most that the step can afford to start, however small.
    in_turn_share: float = 1.0  # The share of a chunk's bytes that it takes op after op.
    in_flight: int = 1  # The chunks that run at the same time.
    is_exact: bool = True  # Whether a chunk should divide `positions`.

    def for_any_length(self) -> "ChunkSizes":
        """Its chunks are powers of two, so that a kernel compiles for few sizes."""
        return self._replace(
            positions=max(self.positions, 1),
            largest=max(self.largest, 1),
            per_position=max(self.per_position, 1),
            is_exact=False,
        )

    def overlapped(self) -> "ChunkSizes":
        """With two chunks in flight, if even two are small and neither waits for a state."""
        size, both = self._default(), self._replace(in_flight=2)
        are_many = self.positions >= costs.FEWEST_CHUNKS_TO_OVERLAP * size
        are_small = 2 * self._allowance(size).bytes <= costs.LARGE_CHUNK_BYTES
        return both if are_many and are_small and not self.checkpoint else self

    def choices(self) -> tuple[Allowance, ...]:
        """The default, and for a budget smaller chunks, and larger ones that are faster."""
        found = [self._allowance(self._default())]
        while (size := found[-1].setting or 1) > 1:
            smaller = self._allowance(self._evened(size // 2))
            if smaller.bytes > costs.WORTHWHILE_SHARE * found[-1].bytes:
                break
            found.append(smaller)
        fastest, count = found[0], math.ceil(self.positions / self._default())
        while count > 1:
            count = max(int(count * costs.NEXT_ALLOWANCE), 1)
            larger = self._allowance(self._evened(math.ceil(self.positions / count)))
            if larger.cost < fastest.cost - costs.LEAST_TIME_SAVED * self.cost:
                found.append(fastest := larger)
        return tuple(found)

    def whole(self) -> Allowance:
        """What its ops would take if they were left as they are."""
        return Allowance(int(self.recomputed), int(self.positions * self.per_position))

    def with_more_levels(self) -> tuple[Allowance, ...]:
        """For a tight budget: fewer states are stored, and the chunks between them run again."""
        sizes = [self._default()]
        while self.replay_cost and sizes[-1] > 1:
            sizes.append(self._evened(sizes[-1] // 2))
        depths = range(2, costs.MOST_LEVELS + 1) if self.replay_cost else ()
        return tuple(self._allowance(size, depth) for depth in depths for size in sizes)

    def margins_cost(self, size: int) -> float:
        """A strip is no longer than the axis."""
        share = min((self.positions - size) / self.margin, 1) if self.margin else 0
        along = math.ceil(self.positions / size) * self.margin_cost * max(share, 0)
        return along + self.crossing_cost

    def _default(self) -> int:
        return self._evened(min(self.ideal, math.ceil(self.positions / 2)))

    @property
    def ideal(self) -> float:
        """The positions of a chunk that is small and yet efficient. It may be less than one."""
        largest, device = self.largest, _target.device()
        fitting = min(device.chunk_tensor_bytes / largest, device.chunk_bytes / self.per_position)
        if device.is_gpu:
            fitting = min(fitting, self.positions / costs.FEWEST_LARGE_CHUNKS)
            fitting = max(fitting, self.positions / max(self.busy_chunks, self.idle_chunks, 2))
        large = (
            costs.LARGE_CHUNK_TENSOR_BYTES / largest,
            costs.LARGE_CHUNK_BYTES / self.per_position,
        )
        efficient = max(
            min(self.efficient_share * self.positions, *large),
            costs.SMALLEST_CHUNK_TENSOR_BYTES / largest,
            self.moved / 2 / self.per_position,
            self.margin / costs.MARGIN_SHARE,
            # As much for one chunk as for all checkpoints: both grow as a square root.
            math.sqrt(self.positions * self.checkpoint / self.per_position),
        )
        return max(fitting, efficient)

    def _evened(self, size: float) -> int:
        """Near `size`: a divisor of the length if there is one, so that all chunks are alike."""
        if self.margin:  # A short last strip would have the margins of a whole one.
            return math.ceil(self.positions / max(round(self.positions / max(size, 1)), 1))
        if not self.is_exact:
            return 2 ** round(math.log2(max(size, 1)))
        near = range(max(math.ceil(0.7 * size), 1), min(int(1.4 * size), self.positions - 1) + 1)
        divisors = [n for n in near if self.positions % n == 0]
        return min(divisors, key=lambda n: abs(n - size), default=max(int(size), 1))

    def _allowance(self, size: int, depth: int = 1) -> Allowance:
        count = math.ceil(self.positions / size)
        levels = Levels.for_chunks(count, depth)
        device = _target.device()
        launches = self.launches * (device.launch_seconds + device.fork_seconds)
        cost = self.repeated_cost + (count - 1) * (launches + device.moving(self.moved))
        cost += self.margins_cost(size)
        cost += (depth - 1) * (self.replay_cost + count * launches / 2)
        held = levels.stored(count) * self.checkpoint
        # The cores run either the branches of one chunk, or several chunks.
        copies = max(self.in_flight * self.in_turn_share, 1)
        working = copies * size * self.per_position + self.in_flight * self.fixed
        working += levels.working * self.checkpoint
        return Allowance(int(held), int(working), cost, size, levels=depth)
