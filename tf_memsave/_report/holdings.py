"""Lists what a plan holds in memory: each tensor with its layer, and the kind of thing it is."""

import collections
import enum
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_memsave._compiler.outcome import Outcome
from tf_memsave._ops import histories, traits
from tf_memsave._ops.record import Trait
from tf_memsave._ops.table import is_random
from tf_memsave._report import owners
from tf_memsave._report.updates import Updates
from tf_memsave._schedule.allocation import Request
from tf_memsave._schedule.steps.dataflow import Kind, Node, Origin, Value
from tf_memsave._schedule.steps.memory import Buffer, Usage
from tf_memsave._tf import internals, operations
from tf_memsave._tiling.sweeps import ChunkSweep

Shape: TypeAlias = tuple[int | None, ...] | None


class Role(enum.Enum):
    """Each calls for other advice."""

    ACTIVATION = enum.auto()  # Or the gradient of one.
    WEIGHT = enum.auto()  # A weight's gradient, its update, or a copy of it.
    METRIC = enum.auto()
    NOISE = enum.auto()  # Made of a stateful random draw.
    LOOP = enum.auto()  # The checkpoints or the working memory of an engine loop.
    CHUNKS = enum.auto()  # The same of a chunked region.
    PLAIN_LOOP = enum.auto()
    CALL = enum.auto()  # What a compiled or loaded function, or a branch, leaves.


class Holding(NamedTuple):
    """One tensor, or with no `tensor` memory that none shows. `label` is for the table's "op"."""

    size: int
    role: Role
    layer: str
    label: str
    op: tf.Operation
    tensor: tf.Tensor | None = None
    request: Request | None = None

    @property
    def shape(self) -> Shape:
        tensor = self.tensor
        if tensor is None or tensor.dtype == tf.variant or tensor.shape.rank is None:
            return None
        return tuple(tensor.shape.as_list())


def shape_text(shape: Shape) -> str:
    if shape is None:
        return ""
    return "x".join("?" if length is None else str(length) for length in shape) or "scalar"


class Holdings:
    """Reads the usages of one outcome's plans."""

    def __init__(self, outcome: Outcome) -> None:
        traced = outcome.as_traced.dataflow
        self.owners = owners.Owners(outcome.notes, traced)
        self._nodes = {node.op: node for node in traced.nodes}
        self._loops = {stand_in.op for stand_in in outcome.notes.stand_ins}
        self._of_weights = _sized_as_weights(outcome)
        self.updates = Updates(traced, self._of_weights)

    def at_peak(self, usage: Usage) -> list[Holding]:
        """They add up to the peak."""
        if not usage.levels:
            return []
        at = int(np.argmax(usage.levels))
        node, alive = usage.nodes[at], usage.alive_at(at)
        # A result that is written over an operand is alive beside it, in the same memory.
        shared = sum(buffer.value.size for buffer in alive) + node.scratch - usage.peak
        if donors := [b for b in alive if b.first < at == b.last and b.value.size == shared]:
            alive.remove(donors[0])
        found = self._of_buffers(usage, alive)
        rest = usage.peak - sum(holding.size for holding in found)
        return [*found, self._working_memory(node, rest)] if rest > 0 else found

    def kept(self, usage: Usage) -> list[Holding]:
        """What the forward pass hands over to the backward pass."""
        is_forward = [n.gradient_call is None and n.origin is Origin.TRACED for n in usage.nodes]
        buffers = (buffer for value, buffer in usage.buffers.items() if buffer.value is value)
        handed_over = (b for b in buffers if is_forward[b.first] and not is_forward[b.last])
        return self._of_buffers(usage, handed_over)

    def label(self, op: tf.Operation) -> str:
        return "loop" if op in self._loops else op.type

    def _of_buffers(self, usage: Usage, buffers: Iterable[Buffer]) -> list[Holding]:
        return [self._of_value(b.value, usage.nodes[b.first].op) for b in buffers if b.value.size]

    def _of_value(self, value: Value, maker: tf.Operation | ChunkSweep) -> Holding:
        if value.held_for is not None:
            return self._of_loop(maker, value.held_for, "checkpoints", value.size)
        tensor, op = value.tensor, value.tensor.op
        role = self._role(op, tensor)
        return Holding(value.size, role, self.owners.name(op), self.label(op), op, tensor)

    def _working_memory(self, node: Node, size: int) -> Holding:
        op = node.op
        if node.works_for is not None:
            return self._of_loop(op, node.works_for, "working memory", size)
        # The first result of a branch or a loop says nothing of what happens inside.
        # Nor does a filter's gradient say anything of the images that are unfolded for it.
        is_told_by_result = op.type not in operations.COMPOUND and (
            node.outputs and size <= 2 * node.outputs[0].size
        )
        role = self._role(op, op.outputs[0] if op.outputs and is_told_by_result else None)
        return Holding(size, role, self.owners.name(op), f"{self.label(op)} working memory", op)

    def _of_loop(
        self, op: tf.Operation | ChunkSweep, request: Request, label: str, size: int
    ) -> Holding:
        if not isinstance(op, ChunkSweep):
            return Holding(size, Role.LOOP, self.owners.name(op), label, op, request=request)
        region = op.region
        forward = (own for own, node in self._nodes.items() if node.gradient_call is None)
        inside = [own for own in forward if own in region.splits and self.owners.layers(own)]
        ends = map(self.owners.name, [inside[0], inside[-1]] if inside else [region.seed.op])
        layers = " to ".join(dict.fromkeys(ends))
        return Holding(size, Role.CHUNKS, layers, f"chunks' {label}", region.seed.op, None, request)

    def _role(self, op: tf.Operation, tensor: tf.Tensor | None) -> Role:
        node = self._nodes.get(op)
        if (
            id(tensor) in self._of_weights
            or op in self.updates.branches
            or op in histories.updates_in_rows
        ):
            return Role.WEIGHT
        if self.owners.metric(op) is not None:
            return Role.METRIC
        if node is None or node.gradient_call is not None:
            return Role.ACTIVATION
        if op.type in operations.LOOPS:
            return Role.PLAIN_LOOP
        if op.type in operations.COMPOUND:
            return Role.CALL
        is_drawn = is_random(op) and op.op_def.is_stateful
        is_mask = node.kind is Kind.ELEMENTWISE and not node.recomputable
        return Role.NOISE if is_drawn or is_mask else Role.ACTIVATION


def _sized_as_weights(outcome: Outcome) -> set[int]:
    """The tensors, by `id`, that have a weight's shape and are made of gradients or of weights."""
    dataflow = outcome.as_traced.dataflow
    variables = internals.variables_used(outcome.notes.graph)
    shapes = {_unordered(variable.shape) for variable in variables} - {None}
    found = owners.after_gradients(dataflow)
    of_weights: set[Value] = set()
    for node in dataflow.nodes:
        data = [v for v in node.inputs if v.tensor is not None and v.tensor.op.type != "Const"]
        is_read = traits.has(node.op, Trait.READS_VARIABLE) and traits.has(node.op, Trait.RESIDENT)
        if is_read or (data and of_weights.issuperset(data)):
            of_weights.update(node.outputs)
    tensors = (value.tensor for value in found | of_weights if value.tensor is not None)
    return {id(tensor) for tensor in tensors if _unordered(tensor.shape) in shapes}


def _unordered(shape: tf.TensorShape) -> frozenset[tuple[int, int]] | None:
    """Equal for a shape and its transposes."""
    if not shape.is_fully_defined():
        return None
    return frozenset(collections.Counter(n for n in shape.as_list() if n != 1).items())
