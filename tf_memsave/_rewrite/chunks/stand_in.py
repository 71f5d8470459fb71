"""Puts the sweeps of a region in the place of its ops."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.capture import Capture
from tf_memsave._analysis.extents import Extent, Lengths
from tf_memsave._analysis.rules.arithmetic import untransposed
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops.requests import StandIn, valueless
from tf_memsave._rewrite.chunks.host_states import HostStates
from tf_memsave._rewrite.chunks.loop import Checkpoints, ChunkLoop
from tf_memsave._schedule.allocation import Allowance, Request
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Gradients, Index, Tensors
from tf_memsave._tiling.carriers.carrier import Carrier
from tf_memsave._tiling.graph import StepGraph
from tf_memsave._tiling.sizing import ChunkSizes
from tf_memsave._tiling.sweeps import ChunkSweep


class RegionRun:
    """What the sweeps of one region share.

    Attributes:
      sizes: Its sizes at the shapes that it is planned for.
      sizes_at: Its sizes in a capture of the graph as it was traced.
      holds: Whether the shapes have been as assumed in each of its sweeps so far.
      has_failed: Whether one of them could not be built, so that the rest must run whole too.
      host: The device that keeps the states of its recurrences, if the step swaps.
      replays: For each recurrence, the number of sweeps that read its states.
    """

    def __init__(
        self,
        graph: StepGraph,
        shapes: Shapes,
        carriers: Mapping[tf.Operation, Carrier],
        request: Request,
        sizes: ChunkSizes,
        sizes_at: Callable[[Capture], ChunkSizes | None],
        host: str | None,
    ) -> None:
        self.graph, self.shapes, self.carriers = graph, shapes, carriers
        self.request, self.sizes, self.sizes_at = request, sizes, sizes_at
        self.checkpoints: Checkpoints = {}
        self.host = host
        self.on_host: dict[tf.Operation, HostStates] = {}
        self.replays: collections.Counter[tf.Operation] = collections.Counter()
        self.holds: Tensors = []
        self.has_failed = False
        self.tokens: dict[tf.Operation, tf.Tensor] = {}
        self.measured: extents.Measured = {}


class ChunkStandIn(StandIn):
    def __init__(
        self, run: RegionRun, sweep: ChunkSweep, replaced: Mapping[int, tf.Tensor]
    ) -> None:
        """`replaced` has what earlier sweeps give for their results, by `id` of the traced ones."""
        self.run, self.sweep = run, sweep
        graph, region = run.graph, sweep.region
        needed = [extent for op in sweep.ops for extent in graph.extents_of(op)]
        self._seed_dims = graph.known.assumed_dims(region.seed)
        self._is_recurrent = not run.carriers.keys().isdisjoint(region.splits)
        needed += [region.length, *(() if self._is_recurrent else self._own_seed_dims(needed))]
        self._lengths = Lengths(needed, run.measured)
        self._inputs = {id(tensor): tensor for tensor in _inputs_of(sweep, graph, run.carriers)}
        self._turned = _transposed_operands(sweep, graph)
        read = [untransposed(x) if key in self._turned else x for key, x in self._inputs.items()]
        arguments = [replaced.get(id(tensor), tensor) for tensor in read]
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in sweep.results]
        # A token stands for the checkpoints, so that the planner sees who holds them for whom.
        tokens = [run.tokens[op] for op in sweep.ops if op in run.tokens]
        token = tf.TensorSpec([], tf.bool) if sweep.first_runs else None
        with tf.control_dependencies([c for op in sweep.ops for c in graph.control_inputs(op)]):
            super().__init__(
                run.request, (arguments, self._lengths.tensors, tokens), (specs, token)
            )
        run.tokens.update(dict.fromkeys(sweep.first_runs, self.held))
        run.replays.update(sweep.replayed(graph))
        # Not a method: the graph would then keep all that was planned for good.
        refuse = functools.partial(_refuse_gradient, self.result_count)
        internals.override_gradient(self.op, refuse)

    @property
    def held(self) -> tf.Tensor | None:
        return self.results[1]

    def _own_seed_dims(self, needed: Sequence[Extent]) -> Sequence[Extent]:
        """The shape that the chunks are sized by, if this sweep can know it."""
        if set(extents.unknowns_in(self._seed_dims)) - set(extents.unknowns_in(needed)):
            self._seed_dims = ()
        return self._seed_dims

    def _size(self, planned: Index) -> Index:
        """Where the other axes turn out longer than planned for, the chunks get shorter."""
        if tf.is_tensor(planned):  # It is chosen for the batch at hand.
            return tf.cast(planned, tf.int32)
        region = self.sweep.region
        others = extents.product(n for i, n in enumerate(self._seed_dims) if i != region.axis)
        if self._is_recurrent or others.static:  # A kernel compiles for each length of span.
            return planned
        shape = self.run.shapes.of(region.seed)
        # One position of the assumed shape may be far more than a chunk should hold.
        positions = min(self.run.sizes.ideal, 1) if planned == 1 else planned
        values = tf.constant(int(positions * math.prod(shape) / shape[region.axis]), tf.int64)
        size = values // tf.maximum(self._lengths.assumed(others, tf.int64), 1)
        return tf.cast(tf.clip_by_value(size, 1, 2**30), tf.int32)

    def _sweep(self, allowance: Allowance) -> Any:
        run, sweep = self.run, self.sweep
        assert allowance.setting is not None
        holds, length = self._lengths.assumptions(), sweep.region.length.assumed
        if extents.may_exceed_int32(length):  # The loop counts its positions in int32.
            holds.append(self._lengths.exact(length, tf.int64) <= tf.int32.max)
        tail, head = sweep.dropped_ends(self._lengths)
        if head and (is_long := self._lengths.assumed(length) - tail > head + 1) is not True:
            holds.append(tf.convert_to_tensor(is_long))
        if self._is_recurrent:  # A sweep that ran whole has left no checkpoints.
            holds = run.holds = [*run.holds, *holds]
        size = self._size(allowance.setting)

        def loop() -> ChunkLoop:
            pairs = zip(self._inputs, self.arguments[0])
            given = {key: tf.transpose(x, [1, 0]) if key in self._turned else x for key, x in pairs}
            arguments = self._lengths, given, size, allowance.levels, run.on_host
            return ChunkLoop(run.graph, sweep, run.carriers, *arguments)

        if run.host and sweep.first_runs:  # Outside the branches, so that later sweeps see them.
            for op, first in zip(sweep.first_runs, loop().first_states()):
                made = HostStates.of(run.host, first, is_read_once=run.replays[op] == 1)
                run.on_host[op], run.checkpoints[op] = made
        built = None
        if not run.has_failed:
            with leaving_alone(sweep.region.seed.op):
                built = _if_all(
                    holds,
                    lambda: loop().in_chunks(run.checkpoints, run.sizes.in_flight),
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


def _transposed_operands(sweep: ChunkSweep, graph: StepGraph) -> set[int]:
    """The transposes of variables that `sweep` only multiplies by, by `id`."""
    found: dict[int, bool] = {}
    for op in sweep.ops:
        for index, tensor in enumerate(graph.inputs[op]):
            is_weight = (
                tensor.op.type == "Transpose" and untransposed(tensor).op.type == "ReadVariableOp"
            )
            is_operand = op.type == "MatMul" and index not in sweep.region.splits[op].inputs
            found[id(tensor)] = is_weight and is_operand and found.get(id(tensor), True)
    return {key for key, is_turned in found.items() if is_turned}


def _inputs_of(
    sweep: ChunkSweep, graph: StepGraph, carriers: Mapping[tf.Operation, Carrier]
) -> Tensors:
    inputs = []
    for op in sweep.ops:
        skipped = carriers[op].blanks(op) if op in carriers else 0
        own = enumerate(graph.inputs[op])
        inputs += [x for index, x in own if index >= skipped and (op, index) not in sweep.inner]
    return inputs
