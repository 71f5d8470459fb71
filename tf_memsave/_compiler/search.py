"""Finds the best plan of a captured graph, with chunks or without. It touches no graph."""

import dataclasses
from collections.abc import Collection, Iterator

from tf_memsave._analysis.capture import Analysis
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._compiler.goals import Candidate, EveryBatch, Goal
from tf_memsave._compiler.options import StepOptions
from tf_memsave._compiler.outcome import guessed_size
from tf_memsave._compiler.suppositions import Suppositions
from tf_memsave._schedule import costs
from tf_memsave._tf import internals
from tf_memsave._tiling.crosses import Crossing
from tf_memsave._tiling.regions import Along, ChunkedRegion, RegionFinder
from tf_memsave._tiling.sweeps import Keeping
from tf_memsave._tiling.tiler import Tiler
from tf_memsave._tiling.tiling import Tiling


def search(analysis: Analysis, options: StepOptions) -> Candidate:
    first = analysis.capture({})
    as_seen = Goal(analysis, first, options)
    if not first.shapes.inputs:
        return _best(as_seen)
    supposed = Suppositions.of(first.shapes, analysis.notes)
    if options.budget and not any(guessed_size(first, flow) for flow in first.dataflows):
        return _for_every_batch(analysis, options, supposed)
    if not (first.shapes.has_unknown_length and options.may_chunk):
        return _best(as_seen)
    # A short batch is just one chunk. Without chunks, the shapes that were seen are the best guess.
    plain = as_seen.plan()
    found = _best(Goal(analysis, analysis.capture(supposed.at(supposed.planned)), options))
    return found if found.tiling else plain


def _for_every_batch(analysis: Analysis, options: StepOptions, large: Suppositions) -> Candidate:
    """A plan for large inputs leaves weights whole, which may be too much for those seen."""

    def best_for(supposed: Suppositions) -> Candidate:
        captured = analysis.capture(supposed.at(supposed.planned))
        return _best(EveryBatch(analysis, captured, options, supposed))

    found = best_for(large)
    if not large.are_seen or large.planned == 1 or all(own.fits(1) for own in found.budgets):
        return found
    other = best_for(large.as_seen())
    if other.need(large.at(large.likely)) < found.need(large.at(large.likely)):
        return other
    analysis.capture(large.at(large.planned))  # It sets the loops' requests again.
    return found


def _best(goal: Goal) -> Candidate:
    plain = goal.plan()
    # A tape around the step will differentiate it, and chunks have no gradient.
    if goal.options.may_chunk and not internals.is_any_tape_active() and plain.outcomes:
        with leaving_alone(f'the graph "{goal.analysis.notes.graph.name}"'):
            return _TileSearch(goal, plain).run() if goal.may_gain(plain) else plain
    return plain


class _TileSearch:
    def __init__(self, goal: Goal, plain: Candidate) -> None:
        self._goal, self._plain, self._best = goal, plain, plain
        self._tiler = Tiler(goal.analysis, goal.captured, goal.options.budget is not None)
        self._best_in_strips: Candidate | None = None

    def run(self) -> Candidate:
        reasons, tried = [], set()
        for finder in self._finders():
            regions = finder.regions(self._tiler.seeds)
            key = (
                frozenset((own.axis, *own.splits) for own in regions),
                finder.count_large(self._tiler.seeds),
            )
            if key not in tried:
                tried.add(key)
                ways = self._tiler.ways_to_keep(finder, regions)
                reasons += [self._try(self._tiling(finder, regions, keeping)) for keeping in ways]
        self._try_keeping_nothing()
        self._try_tiles()
        self._try_without_bands()
        if self._best.tiling or not reasons:
            return self._best
        outcomes = [
            dataclasses.replace(own, why_no_chunks=reasons[0]) for own in self._plain.outcomes
        ]
        return self._plain._replace(outcomes=outcomes)

    def _finders(self) -> Iterator[RegionFinder]:
        """Each is asked for only if the best so far leaves something to gain."""
        goal, tiler = self._goal, self._tiler
        attempts = [(share, Along.ANY) for share in costs.LARGE_SHARES]
        attempts += [(share, Along.BATCH) for share in costs.BATCH_SHARES]
        attempts += [(share, Along.SIDES) for share in costs.STRIP_SHARES]
        tried = set()
        for share, along in attempts if tiler.seeds else ():
            if not goal.may_gain(self._best):
                return
            is_needed = goal.needs_less(self._best) or goal.is_slow(self._best)
            if along is Along.SIDES and not (is_needed or tiler.has_large_rows):
                continue
            finder = tiler.finder(share, along)
            if (key := (finder.count_large(tiler.seeds), along)) not in tried:
                tried.add(key)
                yield finder

    def _try_keeping_nothing(self) -> None:
        """Strips through a few reductions can afford to start from the input for each."""
        tiling = self._best_in_strips and self._best_in_strips.tiling
        is_shallow = tiling and len(tiling.sweeps) <= costs.MOST_SWEEPS_KEEPING_NOTHING
        if tiling and is_shallow and tiling.kept_bytes() and self._goal.needs_less(self._best):
            self._try(self._tiling(tiling.finder, tiling.tiles, Keeping.NOTHING))

    def _try_tiles(self) -> None:
        """Cuts the best strips along other axes too, into ever smaller tiles."""
        goal, strips = self._goal, self._best_in_strips
        if strips is None or (first := strips.tiling) is None:
            return
        if not (strips is self._best or goal.needs_less(self._best) or self._tiler.has_large_rows):
            return
        tried, tiling = {_tile_sizes(first)}, first
        for width in costs.TILE_WIDTHS if goal.options.budget else costs.DEFAULT_TILE_WIDTHS:
            # The batch is cut for its speed, and the sides only to save memory.
            if goal.may_gain(self._best) and not (width and tiling.has_negligible_chunks):
                tiling = self._tiling(first.finder, first.tiles, first.keeping, Crossing(width))
                if _tile_sizes(tiling) not in tried:
                    tried.add(_tile_sizes(tiling))
                    self._try(tiling, Crossing(width))

    def _try_without_bands(self) -> None:
        """To skip masked keys, a chunk copies the others."""
        tiling = self._best.tiling
        if tiling and tiling.has_bands and self._goal.is_missed(self._best):
            unskipped = self._tiling(tiling.finder, tiling.tiles, tiling.keeping, may_skip=False)
            self._try(unskipped, may_skip=False)

    def _tiling(
        self,
        finder: RegionFinder,
        regions: Collection[ChunkedRegion],
        keeping: Keeping,
        crossing: Crossing | None = None,
        may_skip: bool = True,
    ) -> Tiling:
        offers_whole = self._goal.may_leave_regions_whole
        return self._tiler.tiling(finder, regions, keeping, crossing, offers_whole, may_skip)

    def _try(
        self, tiling: Tiling, crossing: Crossing | None = None, may_skip: bool = True
    ) -> str | None:
        """Returns why it is passed over, if it is."""
        goal, tiler = self._goal, self._tiler
        if objection := tiler.objection(tiling, self._best.peak, goal.needs_less(self._best)):
            return objection
        found = goal.plan(tiling, self._plain)
        chosen = {r: a for outcome in found.outcomes for r, a in outcome.allowances.items()}
        tiles = tiling.tiles.items()
        chunked = [r for r, (*_, own) in tiles if chosen.get(own, own.default).setting is not None]
        if len(chunked) < len(tiles):  # The others are faster whole, and there is room for that.
            tiling = tiler.tiling(
                tiling.finder, chunked, tiling.keeping, crossing, may_skip=may_skip
            )
            found = goal.plan(tiling, self._plain) if tiling.sweeps else self._plain
        has_strips = any(region.has_strips for region in chunked)
        if has_strips and (not self._best_in_strips or goal.prefers(found, self._best_in_strips)):
            self._best_in_strips = found
        if not goal.prefers(found, self._best):
            return "they would save too little for the time that they take"
        self._best = found
        return None


def _tile_sizes(tiling: Tiling) -> tuple[tuple[tuple[int, int], ...], ...]:
    crosses = (sweep.crosses.items() for sweep in tiling.sweeps)
    return tuple(tuple((region.axis, size) for region, size in own) for own in crosses)
