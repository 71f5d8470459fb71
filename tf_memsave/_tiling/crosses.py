"""Cuts the strips of a region along its other sides and its batch too, which makes tiles.

A strip is as wide as the image, and so grows with it. A tile does not.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops.axes import Split
from tf_memsave._ops.extents import ONE, sources_of
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.margins import Margins
from tf_memsave._tiling.regions import ChunkedRegion, RegionFinder
from tf_memsave._tiling.sweeps import ChunkSweep
from tf_memsave._tiling.views import view_of

# How a sum runs on the terms of another, which no longer have the axis.
_ON_TERMS = Split(None, {}, {})


class Crossing(NamedTuple):
    """A tile has one sample, and on each further side `width` times its margin, if any."""

    width: float | None

    def sizes(
        self, finder: RegionFinder, sweeps: Sequence[ChunkSweep], shapes: Shapes
    ) -> dict[ChunkedRegion, int]:
        """The further axes of the region of `sweeps`, each with the positions of a tile."""
        graph, region = finder.graph, sweeps[0].region
        found: dict[ChunkedRegion, int] = {}
        axes = range(graph.known.rank(region.seed) if self.width else 1)
        for axis in axes if region.has_strips else ():
            other = None if axis == region.axis else finder.across(region, axis)
            if other is None or (axis and not other.has_strips):
                continue
            _add_sums_of_terms(graph, region, other)
            crossed = [dataclasses.replace(own, crosses=found | {other: 1}) for own in sweeps]
            if not all(_can_run(graph, own, other) for own in crossed):
                continue
            strips = (own[-1] for sweep in crossed for own in Margins(graph, sweep).of_op.values())
            margin = max(float(own.before + own.after) for own in strips)
            if size := self._size(margin, other.positions(shapes)):
                found[other] = size
        return found

    def _size(self, margin: float, positions: int) -> int | None:
        """None unless a tile is half the axis at most."""
        size = max(margin * (self.width or 0), 1)
        return (
            math.ceil(positions / round(positions / size))
            if 2 * (size + margin) <= positions
            else None
        )


def _add_sums_of_terms(graph: StepGraph, region: ChunkedRegion, other: ChunkedRegion) -> None:
    """A weight's gradient may be a product over one side, and then a sum over the rest."""
    for op in region.splits.keys() - other.splits.keys():
        if (
            op.type == "Sum"
            and (source := other.splits.get(graph.inputs[op][0].op))
            and not source.outputs
        ):
            other.splits[op] = _ON_TERMS


def _can_run(graph: StepGraph, sweep: ChunkSweep, newest: ChunkedRegion) -> bool:
    """Whether each tile needs nothing of the others, and its shapes are known in time."""
    at_hand = sources_of(dataclasses.replace(sweep, crosses={}).extents(graph))
    return (
        {*map(id, sources_of([newest.length, newest.length.assumed]))} <= {*map(id, at_hand)}
        and all(op in newest.splits and _takes_tiles(graph, sweep, op) for op in sweep.ops)
        and all(
            newest.hands_on(graph.inputs[op][i], op, i) or newest.splits[op] == _ON_TERMS
            for op, i in sweep.inner
        )
    )


def _takes_tiles(graph: StepGraph, sweep: ChunkSweep, op: tf.Operation) -> bool:
    axes, splits = graph.axes[op], [region.splits[op] for region in sweep.regions]
    read = [(x, sweep.input_cuts(op, index)) for index, x in enumerate(graph.inputs[op])]
    tensors = [
        (x, cuts) for x, cuts in [*read, *((y, sweep.cuts(y)) for y in op.outputs)] if any(cuts)
    ]
    are_merged = any(cut and cut.outer != ONE for _, cuts in tensors for cut in cuts)
    return not (
        axes.positional
        or axes.has_one_axis
        or (axes.pieces and any(own.inputs.keys() != splits[0].inputs.keys() for own in splits))
        or (axes.emit and not axes.inputs and are_merged)  # Noise follows the traced shape.
        or any(view_of(graph.known.assumed_dims(x), cuts) is None for x, cuts in tensors)
    )
