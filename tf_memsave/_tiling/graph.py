"""A traced step as the pass sees it: who reads what, and what must wait for what."""

import collections
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_memsave._analysis import extents
from tf_memsave._analysis.axes import Cut, Split, reshaped, restacked
from tf_memsave._analysis.extents import Extent
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.variable_uses import VariableUses
from tf_memsave._schedule.steps.dataflow import Node
from tf_memsave._tf import internals, traits
from tf_memsave._tf.traits import Trait


class StepGraph:
    """Looks through the ops that would hold a tensor without needing its values.

    Attributes:
      nodes: The other ops, in an order in which they can run.
      forwarders: The `IdentityN`s that custom gradients leave behind.
      hidden: The ops that serve only a chain for which its last op stands.
      measures: The ops that read only a shape, and that extents can stand in for.
      patterns: Those of them that slice a tensor, for readers that want only the slice's shape.
    """

    def __init__(
        self, nodes: Sequence[Node], known: Inference, results: Sequence[tf.Tensor]
    ) -> None:
        self.known = known
        self.forwarders = {node.op: None for node in nodes if known.forwards(node.op)}
        self.hidden = _inside_chains([node.op for node in nodes], known, results)
        skipped = {*self.forwarders, *self.hidden}
        self.nodes = {node.op: node for node in nodes if node.op not in skipped}
        self.measures = {
            op: [extent for output in op.outputs for extent in known.value(output)]
            for op in self.nodes
            if traits.has(op, Trait.SHAPE)
            and all(known.known_value(output) is not None for output in op.outputs)
        }
        kept = {self.source(tensor).op for tensor in results}
        self.patterns = [op for op in self.nodes if op not in kept and _is_pattern(op, known)]
        self.measures |= {op: list(known.dims(op.outputs[0])) for op in self.patterns}
        self.inputs = {op: [*map(self.source, known.inputs(op))] for op in self.nodes}
        self.readers: dict[int, list[tuple[tf.Operation, int]]] = collections.defaultdict(list)
        for op, inputs in self.inputs.items():
            for index, tensor in enumerate(() if op in self.measures else inputs):
                self.readers[id(tensor)].append((op, index))
        self._earlier = _order_of_state([node.op for node in nodes])
        self._described = {node.op: node for node in nodes}
        self._unsplit = {other for op in self._described for other in self.control_inputs(op)}
        self._unsplit.update(self.hidden, self.patterns)
        # The step's caller holds these very tensors, so no others can take their place.
        self._unsplit.update(kept)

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
        """All that splitting `op` relies on."""
        known, axes = self.known, self.known.axes[op]
        data = [*(known.inputs(op)[i] for i in axes.inputs), *(op.outputs[i] for i in axes.outputs)]
        found = [extent for tensor in data for extent in known.dims(tensor)]
        for tensor in known.inputs(op):
            compares = tensor.op.type == "BroadcastGradientArgs"
            for value in map(known.known_value, tensor.op.inputs if compares else [tensor]):
                found += [] if value is None else value.flat
        return extents.with_assumed(found)

    def can_split(self, ops: Sequence[tf.Operation]) -> bool:
        return all(op in self.known.axes and op not in self._unsplit for op in ops)

    def split_by_input(
        self, op: tf.Operation, index: int, cut: Cut, length: Extent
    ) -> Split | None:
        axes = self.known.axes.get(op)
        if axes is None or index not in axes.inputs or op in self._unsplit:
            return None
        if axes.blocks:
            after = restacked(cut, *axes.blocks)
        elif axes.reshapes:
            after = reshaped(
                cut, length, *map(self.known.assumed_dims, (op.inputs[0], op.outputs[0]))
            )
        else:
            return self._with_kept(op, axes.split(axes.inputs[index], cut), length)
        return None if after is None else Split(None, {0: cut}, {0: after})

    def split_by_output(self, tensor: tf.Tensor, cut: Cut, length: Extent) -> Split | None:
        op, axes = tensor.op, self.known.axes.get(tensor.op)
        if axes is None or tensor.value_index not in axes.outputs or op in self._unsplit:
            return None
        if axes.blocks:
            before = restacked(cut, *axes.blocks[::-1])
        elif axes.reshapes:
            before = reshaped(cut, length, *map(self.known.assumed_dims, (tensor, op.inputs[0])))
        else:
            return self._with_kept(op, axes.split(axes.outputs[tensor.value_index], cut), length)
        return None if before is None else Split(None, {0: before}, {0: cut})

    def split_by_window(
        self, op: tf.Operation, index: int | None, cut: Cut, length: Extent
    ) -> Split | None:
        """The split in which an input, or with no `index` the output, has `cut`."""
        axes = self.known.axes.get(op)
        if axes is None or op in self._unsplit or (window := axes.windows.get(cut.axis)) is None:
            return None
        rows = window.output if index is None else window.inputs.get(index)
        if rows is None or (split := window.split(cut, rows)) is None:
            return None
        sides = (op.inputs, split.inputs), (op.outputs, split.outputs)
        fits = (
            self.known.assumed_dims(tensors[i])[cut.axis] == length * own.inner
            for tensors, cuts in sides
            for i, own in cuts.items()
        )
        return split if all(fits) else None

    def _with_kept(self, op: tf.Operation, split: Split | None, length: Extent) -> Split | None:
        """Notes which side of a slice, or of its gradient, has fewer than `length` positions."""
        if split is None or split.label not in self.known.axes[op].shortened:
            return split
        if not (split.inputs and split.outputs):
            return None
        [(index, before)], [after] = split.inputs.items(), split.outputs.values()
        pairs = (op.inputs[index], before), (op.outputs[0], after)
        own = [self.known.assumed_dims(tensor)[cut.axis] for tensor, cut in pairs]
        is_slice = op.type == "StridedSlice"
        whole, part = own if is_slice else own[::-1]
        if whole != length or part == length:
            return None
        skipped = self.known.axes[op].shortened[split.label]
        before, after = (
            cut._replace(kept=part, skipped=skipped) if is_short else Cut(*cut[:3])
            for cut, is_short in ((before, not is_slice), (after, is_slice))
        )
        return Split(split.label, {index: before}, {0: after})


def _is_pattern(op: tf.Operation, known: Inference) -> bool:
    """A recurrent layer makes its dropout mask in the shape of its first step's input."""
    if op.type != "StridedSlice" or op not in known.axes or not op.get_attr("shrink_axis_mask"):
        return False
    return known.exact_dims(op.outputs[0]) is not None and all(
        traits.has(reader, Trait.SHAPE) or reader.type in ("OnesLike", "ZerosLike")
        for reader in op.outputs[0].consumers()
    )


def _inside_chains(
    ops: Sequence[tf.Operation], known: Inference, results: Sequence[tf.Tensor]
) -> list[tf.Operation]:
    needed = {tensor.op for tensor in results}
    hidden = []
    for op in reversed(ops):
        if op in needed or internals.must_run(op):
            needed.update([*(tensor.op for tensor in known.inputs(op)), *op.control_inputs])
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
