"""Makes the compiler chunk tiny steps, which it would leave alone."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

from tf_memsave import _target
from tf_memsave._compiler import goals, pipeline
from tf_memsave._schedule import costs
from tf_memsave._tiling import crosses, regions, sizing, tiler, tiling


@contextlib.contextmanager
def forced_chunks(size=None, large_share=1 / 5, seed=None, in_strips=False, across=None):
    """Yields a list that gets each chunked region. With a `seed`, the axes are picked at random.

    With no `size` there are about three chunks, the last one short. `across` is the size of a
    tile along each further axis that strips can have.
    """
    found, rng, search = [], random.Random(seed), pipeline.search

    def noting(*args):
        best = search(*args)
        found.extend(chunks for outcome in best.outcomes for chunks in outcome.chunks)
        return best

    def any_axis(finder, region):
        return (rng.random() if region.splits else math.inf), 0

    def may_gain(goal, best):
        return not best.tiling or goals.Goal.may_gain(goal, best)

    def prefers(goal, other, best, otherwise=goals.EveryBatch.prefers):
        return not best.tiling or otherwise(goal, other, best)

    def crossed(self, finder, found, keeping, _=None, *rest, plain=tiler.Tiler.tiling):
        return plain(self, finder, found, keeping, crosses.Crossing(1), *rest)

    limits = {
        "SMALLEST_PEAK_TO_CHUNK": 0,
        "SMALLEST_TENSOR_TO_CHUNK": 16,
        "CHUNKED_BURDEN_SHARE": math.inf,
        "MOST_CHUNKED_SHARE_REPEATED": math.inf,
        "LARGE_SHARES": () if in_strips else (large_share,),
        "STRIP_SHARES": (large_share,) if in_strips else (),
        "BATCH_SHARES": (),
        "FEWEST_KEYS_TO_SKIP": 0,
    }
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(costs, **limits),
            _target.planning_for(dataclasses.replace(_target.device(), chunk_tensor_bytes=1)),
            mock.patch.object(
                sizing.ChunkSizes, "_default", lambda own: size or own.positions * 2 // 5 or 1
            ),
            mock.patch.object(tiling.Tiling, "kept_bytes", lambda *_: 0),
            mock.patch.object(pipeline, "search", noting),
            # A tiny batch would hold any share of its peak, which counts as 4 MiB at least.
            mock.patch.multiple(goals.EveryBatch, may_gain=may_gain, prefers=prefers),
            *[mock.patch.object(regions.RegionFinder, "_score", any_axis)] * (seed is not None),
            mock.patch.object(crosses.Crossing, "_size", lambda *_: across),
            *[mock.patch.object(tiler.Tiler, "tiling", crossed)] * bool(across),
        ):
            stack.enter_context(patch)
        yield found
