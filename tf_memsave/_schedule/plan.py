"""A checkpoint plan for one loop, and the sizes that it is made from."""

from typing import NamedTuple

from tf_memsave._schedule.arithmetic import Number


class Sizes(NamedTuple):
    """What a loop's kernel needs, in bytes."""

    checkpoint: Number  # One copy of the state.
    reserve: Number  # What the backward needs from the forward, for each step.
    working: Number  # Temporaries of the segment being run, for each step.
    fixed: Number  # Temporaries that do not grow with the segment.


class Plan(NamedTuple):
    """How to run `steps` steps forward and back. Every count after `segment` is in segments.

    The forward pass keeps the reserves of the last `kept` segments. It cuts those before into
    `intervals` and stores a checkpoint at the start of each. The backward pass takes the intervals
    last to first. It halves one, roughly, with up to `slots` more checkpoints until a piece is at
    most `block` long, replays that piece with its reserves, and runs it backward.
    """

    steps: Number
    segment: Number  # Steps in one call of the kernel.
    kept: Number
    intervals: Number
    stride: Number  # The length of an interval...
    longer: Number  # ...and how many of the first ones have one segment more.
    block: Number
    slots: Number
    lanes: int = 1  # Segments in flight: a second one keeps another core busy.

    @property
    def segments(self) -> Number:
        return (self.steps + self.segment - 1) // self.segment

    @property
    def recomputed(self) -> Number:
        """How many segments have no reserve after the forward pass."""
        return self.segments - self.kept

    def evened(self) -> "Plan":
        """As many segments, as short as they can be: a short last one is padded to full work."""
        return self._replace(segment=-(-self.steps // self.segments)) if self.steps else self

    def held_bytes(self, sizes: Sizes) -> Number:
        """What stays alive from the forward pass until the backward pass ends.

        None of it is counted on as free any earlier: a tape, the caller of a `tf.function` and XLA
        each hold it to the end.
        """
        return self.intervals * sizes.checkpoint + self.kept * self.segment * sizes.reserve

    def working_bytes(self, sizes: Sizes) -> Number:
        """What the backward pass needs on top of `held_bytes`."""
        replay = self.block * self.segment * sizes.reserve + self.slots * sizes.checkpoint
        return self.lanes * (replay + self.segment * sizes.working + sizes.fixed)
