"""Plans a loop whose length is known before it starts."""

import dataclasses
import math

import numpy as np

from tf_memsave._schedule.arithmetic import NUMPY, Arithmetic, Number
from tf_memsave._schedule.plan import Plan, Sizes
from tf_memsave._schedule.revolve import CHOICES

# A segment this large repays the kernel's launch and makes its matrix products efficient.
_EFFICIENT_SEGMENT_BYTES = 6 * 2**20
# Below this, recomputing saves nothing that anyone would notice.
NEGLIGIBLE_BYTES = 4 * 2**20
NEVER = 1e300


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the plans for one loop. `steps` and `sizes` are float64 values of `xp`.

    Segment lengths are powers of two up to `longest_segment`, so a kernel compiles for few
    shapes. With `swapped`, the forward pass's checkpoints live on the host and cost nothing.
    """

    steps: Number
    sizes: Sizes
    longest_segment: int = 1
    swapped: bool = False
    xp: Arithmetic = NUMPY

    def by_default(self, lanes: int = 1) -> Plan:
        """One recomputation in square-root memory, or none where that would save little."""
        xp = self.xp
        # One lane may take the room of two.
        segment = self._efficient_segment(2 * _EFFICIENT_SEGMENT_BYTES / lanes)
        segments, reserve = self._segments(segment), self._reserve(segment)
        block = xp.maximum(xp.floor(xp.sqrt(segments * self._stored / lanes / reserve) + 0.5), 1.0)
        intervals = xp.ceil(segments / block)
        checkpointed = intervals * self._stored + block * reserve + self._working(segment)
        keep = self.without_checkpointing() <= xp.maximum(1.5 * checkpointed, NEGLIGIBLE_BYTES)
        kept, intervals = xp.where(keep, segments, 0.0), xp.where(keep, 0.0, intervals)
        plan = self._plan(segment, kept, intervals, xp.where(keep, 0.0, block), 0.0)
        return plan._replace(slots=0, lanes=lanes)

    def every(self, segment_length: int, lanes: int = 1) -> Plan:
        """A checkpoint each `segment_length` steps."""
        # One that no kernel can take whole is cut into equal segments, and rounded down.
        block = math.ceil(segment_length / self.longest_segment)
        segment = segment_length // block
        intervals = self.xp.whole(self.xp.ceil(self._segments(segment) / block))
        return Plan(self.xp.whole(self.steps), segment, 0, intervals, block, 0, block, 0, lanes)

    def within(self, budget: Number, lanes: int = 1) -> Plan:
        """The least recomputation that fits `budget`, which is at least `smallest_budget()`."""
        xp, segment = self.xp, self._segment_within(budget, lanes)
        segments, reserve = self._segments(segment), self._reserve(segment)
        spare = budget - lanes * self._working(segment)
        room = spare - lanes * (CHOICES.block * reserve + CHOICES.slots * self.sizes.checkpoint)
        # Within a choice the cost is linear in the kept reserves, so one of the ends is best.
        most_kept = self._most_kept(segments, reserve, room)
        keeping = self._cheapest(segments, reserve, room, most_kept)
        storing = self._cheapest(segments, reserve, room, 0 * room)
        _, *counts = (xp.where(keeping[0] <= storing[0], k, s) for k, s in zip(keeping, storing))
        all_fits = segments * reserve <= spare
        counts = [xp.where(all_fits, a, c) for a, c in zip((segments, 0.0, 0.0, 0.0), counts)]
        return self._plan(segment, *counts)._replace(lanes=lanes)

    def affords_two_lanes(self, budget: Number) -> Number:
        """Whether a second lane costs little, and does not cost the chance to keep everything."""
        extra, everything = self._working(self._efficient_segment()), self.without_checkpointing()
        roomy = budget >= 4 * extra + 2 * self.smallest_budget()
        return roomy & ((budget < everything) | (budget >= everything + extra))

    def without_checkpointing(self, lanes: int = 1) -> Number:
        segment = self._efficient_segment()
        return self._segments(segment) * self._reserve(segment) + lanes * self._working(segment)

    def smallest_budget(self) -> Number:
        """Memory logarithmic in the length. With less, time would grow as a power of it."""
        least = self.xp.minimum(
            self._reserve(1) + self._logarithmic(), self.steps * self._reserve(1)
        )
        return least + self._working(1)

    @property
    def _stored(self) -> Number:
        return 0.0 if self.swapped else self.sizes.checkpoint

    @property
    def _lengths(self) -> np.ndarray:
        return 2.0 ** np.arange(self.longest_segment.bit_length())

    def _segments(self, segment: Number) -> Number:
        return self.xp.ceil(self.steps / segment)

    def _reserve(self, segment: Number) -> Number:
        return segment * self.xp.maximum(self.sizes.reserve, 1.0)

    def _working(self, segment: Number) -> Number:
        return segment * self.sizes.working + self.sizes.fixed

    def _logarithmic(self) -> Number:
        """Room for log2(steps) checkpoints, half of them for each pass."""
        half = self.xp.ceil(self.xp.log(self.steps + 2) / math.log(4))
        return half * (self._stored + self.sizes.checkpoint)

    def _efficient_segment(self, room: float = _EFFICIENT_SEGMENT_BYTES) -> Number:
        xp, lengths = self.xp, self._lengths
        # Each segment also pays for the fixed temporaries, so it should outweigh them.
        most = xp.maximum(2 * self.sizes.fixed, room)
        small = lengths * (self.sizes.reserve + self.sizes.working) <= most
        # Its temporaries should stay well below the reserves of the whole loop.
        short = (lengths < 2 * self.steps) & (lengths <= xp.maximum(self.steps / 16, 32.0))
        return xp.max(xp.where(small & short, lengths, 1.0))

    def _segment_within(self, budget: Number, lanes: int) -> Number:
        xp, lengths = self.xp, self._lengths
        spare = budget - lanes * self._working(lengths)
        usable = lengths <= self._efficient_segment()
        checkpointed = usable & (lanes * (self._reserve(lengths) + self._logarithmic()) <= spare)
        whole = usable & (self._segments(lengths) * self._reserve(lengths) <= spare)
        longest = xp.max(xp.where(checkpointed, lengths, 1.0))
        longest_whole = xp.max(xp.where(whole, lengths, 0.0))
        return xp.where(longest_whole > 0, longest_whole, longest)

    def _most_kept(self, segments: Number, reserve: Number, room: Number) -> Number:
        """For each choice, the most reserves that leave room for the checkpoints before them."""
        xp, reach, stored = self.xp, CHOICES.reach, self._stored
        # Without the rounding of the number of intervals this is a linear equation. Rounding
        # that number down or up brackets the answer.
        slope = xp.maximum(reserve - stored / reach, 1e-9)
        estimate = xp.maximum((room - segments * stored / reach) / slope, 0.0)
        fewest = xp.maximum(xp.floor((segments - xp.minimum(estimate, segments)) / reach), 1.0)
        most = -1.0
        for intervals in (fewest, fewest + 1, xp.ceil(segments / reach)):
            kept = xp.minimum(xp.floor((room - intervals * stored) / reserve), segments - 1)
            most = xp.maximum(most, xp.where(intervals * reach >= segments - kept, kept, -1.0))
        return most

    def _cheapest(
        self, segments: Number, reserve: Number, room: Number, kept: Number
    ) -> list[Number]:
        """The (runs, kept, intervals, block, slots) of the best choice, given what each keeps."""
        xp, recomputed = self.xp, segments - kept
        intervals = xp.ceil(recomputed / CHOICES.block)
        if not self.swapped:
            affordable = xp.floor((room - kept * reserve) / xp.maximum(self._stored, 1.0))
            intervals = xp.minimum(intervals, affordable)
        fits = (kept >= 0) & (room >= kept * reserve) & (intervals * CHOICES.reach >= recomputed)
        applies = intervals * CHOICES.shortest < recomputed
        runs = (CHOICES.passes + 1) * recomputed - intervals * CHOICES.rebate
        runs = xp.where(fits & applies, runs, NEVER)
        best = xp.argmin(runs)
        return [xp.take(v, best) for v in (runs, kept, intervals, CHOICES.block, CHOICES.slots)]

    def _plan(
        self, segment: Number, kept: Number, intervals: Number, block: Number, slots: Number
    ) -> Plan:
        xp = self.xp
        recomputed = self._segments(segment) - kept
        stride = xp.floor(recomputed / xp.maximum(intervals, 1.0))
        longer = recomputed - stride * intervals
        counts = (self.steps, segment, kept, intervals, stride, longer, block, slots)
        return Plan(*(xp.whole(count) for count in counts))
