"""Makes the chunk pass take tiny steps, which it would leave alone."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

from tf_memsave import _target
from tf_memsave._compiler import choice
from tf_memsave._schedule import costs
from tf_memsave._tiling import regions, sizing


@contextlib.contextmanager
def forced_chunks(size=None, large_share=1 / 5, seed=None, in_strips=False):
    """Yields a list that gets each chunked region. With a `seed`, the axes are picked at random.

    With no `size` there are about three chunks, the last one short.
    """
    found, rng = [], random.Random(seed)
    chunked = choice._Chunker.with_chunks

    def noting(*args):
        outcomes = chunked(*args)
        found.extend(chunks for outcome in outcomes for chunks in outcome.chunks)
        return outcomes

    def any_axis(finder, region):
        return (rng.random() if region.splits else math.inf), 0

    limits = {
        "SMALLEST_PEAK_TO_CHUNK": 0,
        "SMALLEST_TENSOR_TO_CHUNK": 16,
        "CHUNKED_PEAK_SHARE": math.inf,
        "WIDEST_MARGIN": math.inf,
        "MOST_CHUNKED_SHARE_REPEATED": math.inf,
        "LARGE_SHARES": () if in_strips else (large_share,),
        "STRIP_SHARES": (large_share,) if in_strips else (),
    }
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(costs, **limits),
            _target.planning_for(dataclasses.replace(_target.device(), chunk_tensor_bytes=1)),
            mock.patch.object(
                sizing.ChunkSizes, "_default", lambda own: size or own.positions * 2 // 5 or 1
            ),
            mock.patch.object(choice._Chunker, "_kept_bytes", lambda *_: 0),
            mock.patch.object(choice._Chunker, "with_chunks", noting),
            *[mock.patch.object(regions.RegionFinder, "_score", any_axis)] * (seed is not None),
        ):
            stack.enter_context(patch)
        yield found
