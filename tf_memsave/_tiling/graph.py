"""A traced step as the pass sees it: who reads what, and what must wait for what."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.variable_uses import VariableUses
from tf_memsave._ops import extents, traits
from tf_memsave._ops.axes import Cut, NoRule, Split, reshaped, restacked
from tf_memsave._ops.extents import Extent
from tf_memsave._ops.record import Trait
from tf_memsave._schedule.steps.dataflow import Node
from tf_memsave._tf import internals
from tf_memsave._tiling.carriers.carrier import Carrier


class StepGraph:
    """Looks through the ops that would hold a tensor without needing its values.

    Attributes:
      nodes: The other ops, in an order in which they can run.
      axes: Those of them that can be split in some way.
      forwarders: The `IdentityN`s that custom gradients leave behind.
      hidden: The ops that serve only a chain for which its last op stands.
      measures: The ops that read only a shape, and that extents can stand in for.
      patterns: Those of them that slice a tensor, for readers that want only the slice's shape.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        known: Inference,
        results: Sequence[tf.Tensor],
        carriers: Iterable[Carrier] = (),
    ) -> None:
        self.known, ops = known, [node.op for node in nodes]
        self.axes = {op: axes for op in ops if (axes := known.axes_of(op)) is not None}
        self.carriers: dict[tf.Operation, Carrier] = {}
        reads = {op: op.inputs for op in ops}
        for carrier in carriers:
            own = {op: carrier.reads.get(op, op.inputs) for op in carrier.ops}
            with contextlib.suppress(NoRule):
                self.axes |= {op: known.related(op, carrier.rule(op, known), own[op]) for op in own}
                self.carriers |= dict.fromkeys(own, carrier)
                reads |= own
        self.forwarders = dict.fromkeys(filter(known.forwards, ops))
        self.hidden = _inside_chains(reads, results)
        skipped = {*self.forwarders, *self.hidden}
        self.nodes = {node.op: node for node in nodes if node.op not in skipped}
        self.measures = {
            op: [extent for output in op.outputs for extent in known.value(output)]
            for op in self.nodes
            if traits.has(op, Trait.SHAPE)
            and all(known.known_value(output) is not None for output in op.outputs)
        }
        kept = {self.source(tensor).op for tensor in results}
        self.patterns = [op for op in self.nodes if op not in kept and self._is_pattern(op)]
        self.measures |= {op: list(known.dims(op.outputs[0])) for op in self.patterns}
        self.inputs = {op: [*map(self.source, reads[op])] for op in self.nodes}
        self.readers: dict[int, list[tuple[tf.Operation, int]]] = collections.defaultdict(list)
        for op, inputs in self.inputs.items():
            for index, tensor in enumerate(() if op in self.measures else inputs):
                self.readers[id(tensor)].append((op, index))
        self._earlier = _order_of_state(ops)
        self._described = {node.op: node for node in nodes}
        self._extents: dict[tf.Operation, list[Extent]] = {}
        self._unsplit = {other for op in self._described for other in self.control_inputs(op)}
        self._unsplit.update(self.hidden, self.patterns)
        # The step's caller holds these very tensors, so no others can take their place.
        self._unsplit.update(kept)

    @functools.cached_property
    def has_slides(self) -> bool:
        windows = (window for axes in self.axes.values() for window in axes.windows.values())
        return not all(window.only_moves for window in windows)

    def source(self, tensor: tf.Tensor) -> tf.Tensor:
        while tensor.op in self.forwarders:
            tensor = tensor.op.inputs[tensor.value_index]
        return tensor

    def reads(self, op: tf.Operation) -> list[tf.Tensor]:
        if op in self.measures:
            return [*map(self.source, extents.sources_of(self.measures[op]))]
        return self.inputs[op]

    def control_inputs(self, op: tf.Operation) -> list[tf.Operation]:
        """Without the edges by which a gradient function merely puts off its cheap ops."""
        if self._described[op].gradient_call is None or not traits.is_repeatable(op.type):
            return op.control_inputs
        return [other for other in op.control_inputs if not traits.is_repeatable(other.type)]

    def waits_for(self, op: tf.Operation) -> list[tf.Operation]:
        """The ops that must run before `op`, although it reads nothing of them."""
        return [*self.control_inputs(op), *self._earlier.get(op, ())]

    def extents_of(self, op: tf.Operation) -> list[Extent]:
        """All that splitting `op` relies on, as it is and as it is assumed to be."""
        if op not in self._extents:
            known, axes, inputs = self.known, self.axes[op], self.inputs[op]
            data = [*(inputs[i] for i in axes.inputs), *(op.outputs[i] for i in axes.outputs)]
            found = [extent for tensor in data for extent in known.dims(tensor)]
            for tensor in inputs:
                compares = tensor.op.type == "BroadcastGradientArgs"
                for value in map(known.known_value, tensor.op.inputs if compares else [tensor]):
                    found += [] if value is None else value.flat
            unknown = [extent for extent in dict.fromkeys(found) if extent.unknowns]
            self._extents[op] = [*unknown, *(extent.assumed for extent in unknown)]
        return self._extents[op]

    def carries_forward(self, op: tf.Operation) -> bool:
        """Whether it is the forward pass of a carrier."""
        return op in self.carriers and self.axes[op].forward is None

    def can_split(self, ops: Sequence[tf.Operation]) -> bool:
        return all(op in self.axes and op not in self._unsplit for op in ops)

    def split(self, op: tf.Operation, index: int, is_output: bool, cut: Cut) -> Split | None:
        """The split in which the input or output of this `index` has `cut`."""
        axes = self.axes.get(op)
        if axes is None or op in self._unsplit:
            return None
        if index not in (axes.outputs if is_output else axes.inputs):
            return None
        step = -1 if is_output else 1
        if axes.blocks and not cut.axis:
            other = restacked(cut, *axes.blocks[::step])
        elif axes.reshapes:
            dims = [*map(self.known.assumed_dims, (op.inputs[0], op.outputs[0]))]
            other = reshaped(cut, *dims[::step])
        else:
            return axes.split(index, is_output, cut)
        return other and Split(None, *({0: own} for own in (cut, other)[::step]))  # type: ignore[arg-type]

    def cuts(self, op: tf.Operation, split: Split) -> list[tuple[tf.Tensor, Cut]]:
        """The inputs and outputs of `op` that come in chunks."""
        sides = (self.inputs[op], split.inputs), (op.outputs, split.outputs)
        return [(tensors[i], cut) for tensors, cuts in sides for i, cut in cuts.items()]

    def _is_pattern(self, op: tf.Operation) -> bool:
        """A recurrent layer makes its dropout mask in the shape of its first step's input."""
        if op.type != "StridedSlice" or op not in self.axes or not op.get_attr("shrink_axis_mask"):
            return False
        return self.known.exact_dims(op.outputs[0]) is not None and all(
            traits.has(reader, Trait.SHAPE) or reader.type in ("OnesLike", "ZerosLike")
            for reader in op.outputs[0].consumers()
        )


def _inside_chains(
    reads: Mapping[tf.Operation, Sequence[tf.Tensor]], results: Sequence[tf.Tensor]
) -> list[tf.Operation]:
    needed = {tensor.op for tensor in results}
    hidden = []
    for op in reversed(list(reads)):
        if op in needed or internals.must_run(op):
            needed.update([*(tensor.op for tensor in reads[op]), *op.control_inputs])
        else:
            hidden.append(op)
    return hidden


def _order_of_state(ops: Sequence[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """The order that `tf.function` will give the stateful ops when the trace ends."""
    uses = VariableUses(set(ops))
    earlier = {op: uses.add(op) for op in ops}
    # Those that use no variable, such as assertions and draws, all follow one another.
    effects = (
        op
        for op in ops
        if internals.must_run(op) and all(x.dtype != tf.resource for x in op.inputs)
    )
    return earlier | {op: [before] for before, op in itertools.pairwise(effects)}
