"""Puts the sweeps of a region in the place of its ops."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._analysis.lengths import Lengths, may_exceed_int32
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops.requests import StandIn, valueless
from tf_memsave._ops import extents
from tf_memsave._ops.products import untransposed
from tf_memsave._rewrite.chunks.body import ChunkSetting
from tf_memsave._rewrite.chunks.host_states import HostStates
from tf_memsave._rewrite.chunks.loop import Checkpoints, ChunkLoop
from tf_memsave._schedule.allocation import Allowance
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tiling.sweeps import ChunkSweep
from tf_memsave._tiling.tiling import Tile


class RegionRun:
    """What the sweeps of one region share.

    Attributes:
      holds: Whether the shapes have been as assumed in each of its sweeps so far.
      has_failed: Whether one of them could not be built, so that the rest must run whole too.
      host: The device that keeps the states of its recurrences, if the step swaps.
      replays: For each recurrence, the number of sweeps that read its states.
    """

    def __init__(self, tile: Tile, host: str | None) -> None:
        self.tile, self.graph = tile, tile.meter.graph
        self.checkpoints: Checkpoints = {}
        self.host = host
        self.on_host: dict[tf.Operation, HostStates] = {}
        self.replays: collections.Counter[tf.Operation] = collections.Counter()
        self.holds: Tensors = []
        self.has_failed = False
        self.tokens: dict[tf.Operation, tf.Tensor] = {}


class ChunkStandIn(StandIn):
    def __init__(
        self,
        run: RegionRun,
        sweep: ChunkSweep,
        lengths: Lengths,
        instead: Callable[[tf.Tensor], tf.Tensor],
    ) -> None:
        """`instead` gives what earlier sweeps have put in the place of a traced tensor."""
        self.run, self.sweep, self._lengths = run, sweep, lengths
        graph = run.graph
        self._is_recurrent = not graph.carriers.keys().isdisjoint(sweep.region.splits)
        self._traced = sweep.arguments(graph)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in sweep.results]
        # A token stands for the checkpoints, so that they are made before they are read.
        tokens = [run.tokens[op] for op in sweep.ops if op in run.tokens]
        token = tf.TensorSpec([], tf.bool) if sweep.first_runs else None
        # The plan knows only the last of these.
        arguments = lengths.tensors, tokens, [*map(instead, self._traced)]
        with tf.control_dependencies([c for op in sweep.ops for c in graph.control_inputs(op)]):
            super().__init__(run.tile.request, arguments, (specs, token))
        run.tokens.update(dict.fromkeys(sweep.first_runs, self.held))
        run.replays.update(sweep.replayed)
        # Not a method: the graph would then keep all that was planned for good.
        refuse = functools.partial(_refuse_gradient, self.result_count)
        internals.override_gradient(self.op, refuse)

    @property
    def held(self) -> tf.Tensor | None:
        return self.results[1]

    def _size(self, planned: Index) -> Index:
        """Where the other axes turn out longer than planned for, the chunks get shorter."""
        if tf.is_tensor(planned):  # It is chosen for the batch at hand.
            return tf.cast(planned, tf.int32)
        region = self.sweep.region
        dims = self.run.graph.known.assumed_dims(region.seed)
        cut = [own.axis for own in self.sweep.regions]
        others = extents.product(n for i, n in enumerate(dims) if i not in cut)
        # A kernel compiles for each length of span.
        if self._is_recurrent or others.static or not self._lengths.has(others):
            return planned
        shape = self.run.tile.meter.planned.of(region.seed)
        # One position of the assumed shape may be far more than a chunk should hold.
        positions = min(self.run.tile.sizes.ideal, 1) if planned == 1 else planned
        values = tf.constant(
            int(positions * math.prod(n for i, n in enumerate(shape) if i not in cut)), tf.int64
        )
        size = values // tf.maximum(self._lengths.assumed(others, tf.int64), 1)
        return tf.cast(tf.clip_by_value(size, 1, 2**30), tf.int32)

    def _sweep(self, allowance: Allowance) -> Any:
        run, sweep = self.run, self.sweep
        assert allowance.setting is not None
        holds, length = self._lengths.assumptions(), sweep.region.length.assumed
        if may_exceed_int32(length):  # The loop counts its positions in int32.
            holds.append(self._lengths.exact(length, tf.int64) <= tf.int32.max)
        lengths = (own.length.assumed for own in sweep.regions if sweep.region.has_windows)
        holds += [self._lengths.exact(own) > 0 for own in lengths if own.unknowns]
        if self._is_recurrent:  # A sweep that ran whole has left no checkpoints.
            holds = run.holds = [*run.holds, *holds]
        size = self._size(allowance.setting)

        def loop() -> ChunkLoop:
            given = dict(zip(map(id, self._traced), self.arguments[2]))
            for x in (x for op in sweep.ops for x in run.graph.inputs[op]):
                if id(x) not in given and id(untransposed(x)) in given and x.op not in sweep.ops:
                    given[id(x)] = tf.transpose(given[id(untransposed(x))], [1, 0])
            margins, bands = run.tile.meter.margins[sweep], run.tile.meter.bands[sweep]
            chunks = ChunkSetting(run.graph, sweep, margins, self._lengths, given, bands)
            return ChunkLoop(chunks, size, allowance.levels, run.on_host)

        if run.host and sweep.first_runs:  # Outside the branches, so that later sweeps see them.
            for op, first in zip(sweep.first_runs, loop().first_states()):
                made = HostStates.of(run.host, first, is_read_once=run.replays[op] == 1)
                run.on_host[op], run.checkpoints[op] = made
        built = None
        if not run.has_failed:
            with leaving_alone(sweep.region.seed.op):
                built = _if_all(
                    holds,
                    lambda: loop().in_chunks(run.checkpoints, run.tile.sizes.in_flight),
                    lambda: loop().whole(run.checkpoints),
                )
        run.has_failed = built is None
        results, checkpoints = built or loop().whole(run.checkpoints)
        run.checkpoints.update(zip(sweep.first_runs, checkpoints))
        for result, traced in zip(results, sweep.results):
            result.set_shape(traced.shape)
        return results, tf.constant(True) if sweep.first_runs else None


def _refuse_gradient(blanks: int, op: tf.Operation, *gradients: Any) -> Gradients:
    """Only a tape announces itself in time. This fails only if it is run."""
    message = (
        "tf.gradients cannot differentiate a step that runs in chunks from outside it. Put a "
        "tf.GradientTape around the step, or pass chunking=False to convert or "
        "checkpoint_gradients."
    )
    with tf.control_dependencies([tf.debugging.Assert(tf.constant(False), [message])]):
        # XLA drops the assertion, and names this op when it fails to compile it.
        name = "chunks_cannot_be_differentiated_from_outside_so_set_chunking_to_False"
        never = tf.reshape(valueless(tf.float32), [], name=name)
    return [
        tf.fill(tf.shape(x), tf.cast(never, x.dtype))
        if index >= blanks and x.dtype.is_floating
        else None
        for index, x in enumerate(op.inputs)
    ]


def _if_all(holds: Tensors, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if not holds:
        return then()
    if not internals.in_xla_context():
        return tf.cond(tf.reduce_all(holds), then, otherwise)
    # XLA knows the shapes. Of a `Case` it compiles only the branch taken, and of an `If` both.
    return tf.switch_case(tf.cast(tf.reduce_all(holds), tf.int32), [otherwise, then])
