"""Gives every tensor of a traced step a definite shape, although some dimensions are unknown."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import twins
from tf_memsave._analysis.list_shapes import shape_read_by
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import BackwardStandIn, ForwardStandIn
from tf_memsave._loops.unknown_shapes import LoopSizes, layout_at
from tf_memsave._schedule import costs
from tf_memsave._schedule.loops.online import UNLIMITED
from tf_memsave._tf import operations, traits
from tf_memsave._tf.histories import NOMINAL_LENGTH
from tf_memsave._tf.traits import Trait

_LONGEST_SHAPE = 16


def holds_numbers(tensor: tf.Tensor) -> bool:
    return _item_bytes(tensor.dtype) > 0


def rough_bytes(tensor: tf.Tensor) -> int:
    """Enough to tell whether something is worth a closer look."""
    sizes = [None] if tensor.shape.rank is None else tensor.shape
    count = math.prod(NOMINAL_LENGTH if size is None else size for size in sizes)
    return count * tensor.dtype.size + costs.BYTES_PER_TENSOR


@functools.cache
def _item_bytes(dtype: tf.DType) -> int:
    return 0 if dtype in (tf.resource, tf.variant, tf.string) else dtype.size


class Shapes:
    """Infers shapes again, op by op, from definite shapes for the step's inputs.

    Attributes:
      inputs: What the step is given, or reads from a dataset, with an unknown dimension.
      from_data: By `id`, the other tensors whose shapes do not follow from those of the inputs.
      bounded: Those of them that are taken at their largest. The others are guessed.
      conflicts: How many ops cannot take the shapes that were assumed.
      loops: The sizes of the engine loops that were traced with unknown shapes.
      batch: Stands for the first unknown dimension of a tensor that inference cannot settle.
    """

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        assumed: Mapping[int, tuple[int, ...]],
        batch: int | None,
        stand_ins: Sequence[StandIn] = (),
    ) -> None:
        """`ops` are in running order. `assumed` are shapes to take, by `id` of the tensor."""
        self.inputs: list[tf.Tensor] = []
        self.from_data: set[int] = set()
        self.bounded: set[int] = set()
        self.conflicts = 0
        self.loops: dict[ForwardStandIn, LoopSizes] = {}
        self._assumed, self._ops = assumed, set(ops)
        sweeps = {stand_in.op: stand_in for stand_in in stand_ins}
        self._shapes: dict[int, tuple[int, ...]] = {}
        self.batch = batch
        self._values: dict[int, np.ndarray] = {}
        for op in ops:
            if op in sweeps:
                with leaving_alone(op):
                    self._size_sweep(sweeps[op])
            is_settled = all(map(self._is_settled, op.outputs))
            spells_shape = op.inputs and op.outputs and all(map(_spells_shape, op.outputs))
            if spells_shape or not is_settled:
                with leaving_alone(op):
                    if spells_shape:
                        self._compute(op)
                    if not is_settled and op.type in operations.BRANCHES:
                        self._size_branch(op)
                    elif not is_settled:
                        self._infer(op, None if op in sweeps else self._twin(op))

    @property
    def has_unknown_length(self) -> bool:
        return any(None in tensor.shape[1:] for tensor in self.inputs)

    def of(self, tensor: tf.Tensor) -> tuple[int, ...]:
        if id(tensor) not in self._shapes and not self._is_settled(tensor):
            self._settle(tensor, tensor.shape)
        return self._shapes[id(tensor)]

    def size(self, tensor: tf.Tensor) -> int:
        return math.prod(self.of(tensor)) * _item_bytes(tensor.dtype)

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """What a scalar or a small integer tensor holds, if that follows from shapes alone."""
        if id(tensor) not in self._values and tensor.op.type == "Const" and _spells_shape(tensor):
            self._values[id(tensor)] = np.asarray(tf.get_static_value(tensor))
        return self._values.get(id(tensor))

    def inside(self, op: tf.Operation, graph: tf.Graph) -> "Shapes":
        """The shapes in a graph that the loop or branch `op` runs."""
        pairs = zip(graph.inputs, operations.operands(op))
        given = {id(inner): self.of(outer) for inner, outer in pairs}
        return Shapes([own for own in graph.get_operations() if own.inputs], given, self.batch)

    def _compute(self, op: tf.Operation) -> None:
        """Shape inference reads the values of such tensors, and folds only a few ops itself."""
        if traits.has(op, Trait.SHAPE):
            shapes = [np.array(self.of(tensor), np.int64) for tensor in op.inputs]
            measure: Any = {"Size": np.prod, "Rank": len}.get(op.type, np.asarray)
            self._values.update(zip(map(id, op.outputs), map(np.asarray, map(measure, shapes))))
            return
        values = [value for value in map(self.value, op.inputs) if value is not None]
        if len(values) < len(op.inputs) or not traits.is_repeatable(op.type):
            return
        self._values.update(zip(map(id, op.outputs), twins.computed(op, values, _LONGEST_SHAPE)))

    def _is_settled(self, tensor: tf.Tensor) -> bool:
        if id(tensor) not in self._shapes:
            if id(tensor) in self._assumed:
                self._shapes[id(tensor)] = self._assumed[id(tensor)]
                if self._is_unknown_input(tensor):
                    self._note_input(tensor)
            elif not holds_numbers(tensor):
                self._shapes[id(tensor)] = ()
            elif tensor.shape.is_fully_defined():
                self._shapes[id(tensor)] = tuple(tensor.shape.as_list())
        return id(tensor) in self._shapes

    def _infer(self, op: tf.Operation, twin: twins.Inferred | None) -> None:
        for index, tensor in enumerate(op.outputs):
            shape = tensor.shape
            if twin is not None and shape.is_compatible_with(twin.shapes[index]):
                shape = shape.merge_with(twin.shapes[index])
            if (read := shape_read_by(op, self)) is not None and shape.is_compatible_with(read):
                shape = shape.merge_with(read)
            if twin is not None and not shape.is_fully_defined():
                largest = twin.largest
                if largest is not None and shape.rank in (None, len(largest)):
                    own = shape if shape.rank is not None else [None] * len(largest)
                    shape = tf.TensorShape([m if n is None else n for n, m in zip(own, largest)])
                    self.from_data.add(id(tensor))
                    self.bounded.add(id(tensor))
            if not self._is_settled(tensor):
                self._settle(tensor, shape)

    def _settle(self, tensor: tf.Tensor, shape: tf.TensorShape) -> None:
        op = tensor.op
        # A rank this high comes from the guessed length of a tensor that spells a shape.
        if shape.rank is None or shape.rank > _LONGEST_SHAPE:
            known = [self._shapes.get(id(source), ()) for source in op.inputs]
            dims = max(known, key=math.prod, default=()) if len(op.outputs) == 1 else ()
        else:
            first_unknown = next((i for i, n in enumerate(shape) if n is None), None)
            dims = tuple(
                n
                if n is not None
                else self._like_input(op, shape.rank, i)
                or (i == first_unknown and self.batch)
                or NOMINAL_LENGTH
                for i, n in enumerate(shape)
            )
        self._shapes[id(tensor)] = dims
        if self._is_unknown_input(tensor):
            self._note_input(tensor)
        elif not shape.is_fully_defined() and len(op.outputs) == 1:
            self.from_data.add(id(tensor))

    def _note_input(self, tensor: tf.Tensor) -> None:
        if tensor.shape[0] is None and not any(x.shape[0] is None for x in self.inputs):
            self.batch = self._shapes[id(tensor)][0]
        self.inputs.append(tensor)

    def _like_input(self, op: tf.Operation, rank: int, axis: int) -> int | None:
        """A loop cannot be inferred, but mostly passes unknown dimensions on."""
        alike = [
            source
            for source in op.inputs
            if id(source) in self._shapes and holds_numbers(source) and len(op.outputs) > 1
            if (source.shape.rank or 0) > axis and source.shape[axis] is None
        ]
        best = min(alike, key=lambda x: abs(x.shape.rank - rank), default=None)
        return None if best is None else self._shapes[id(best)][axis]

    def _is_unknown_input(self, tensor: tf.Tensor) -> bool:
        kind = tensor.op.type
        is_read = kind == "Placeholder" or "Iterator" in kind or "Optional" in kind
        is_unknown = tensor.shape.rank is not None and not tensor.shape.is_fully_defined()
        return is_unknown and (is_read or tensor.op not in self._ops)

    def _size_branch(self, op: tf.Operation) -> None:
        ways = [(graph, self.inside(op, graph)) for graph in operations.subgraphs(op)]
        for index, tensor in enumerate(op.outputs):
            if not self._is_settled(tensor):
                shapes = [inner.of(graph.outputs[index]) for graph, inner in ways]
                self._shapes[id(tensor)] = max(shapes, key=math.prod)
                if any(inner.from_data - inner.bounded for _, inner in ways):
                    self.from_data.add(id(tensor))

    def _size_sweep(self, stand_in: StandIn) -> None:
        """Settles the results of an engine loop, which inference cannot look into."""
        passed = [*zip(stand_in.op.outputs, stand_in.op.inputs)][stand_in.result_count :]
        self._shapes |= {id(y): self.of(x) for y, x in passed}
        if isinstance(stand_in, BackwardStandIn):
            pairs = zip(itertools.chain(*stand_in.results), itertools.chain(*stand_in.inputs))
            self._shapes |= {id(d): self.of(x) for d, x in pairs if tf.is_tensor(d)}
        if not isinstance(stand_in, ForwardStandIn):
            return
        inputs, order = stand_in.inputs, stand_in.loop.order
        self._shapes |= {id(y): self.of(x) for y, x in zip(stand_in.state, inputs.state)}
        steps = self.value(stand_in.steps) if tf.is_tensor(stand_in.steps) else stand_in.steps
        if stand_in.stops_on_data:
            self._size_outputs_at_most(stand_in.outputs, steps)
        if stand_in.has_known_sizes or stand_in.stops_on_data:
            return
        if steps is None and inputs.xs:
            steps = self.of(inputs.xs[0])[order.time_axis(inputs.xs[0].shape.rank)]
        if steps is None:
            return
        try:
            found = layout_at(stand_in, self.of)
        except ValueError:  # An assumed shape contradicts the loop's body.
            self.conflicts += 1
            return
        if found is not None:
            (sizes, shapes), step_cost = found
            self.loops[stand_in] = LoopSizes(int(steps), step_cost, *sizes)
            for output, shape in zip(stand_in.outputs, shapes):
                self._shapes[id(output)] = tuple(order.with_time(shape, int(steps)))

    def _size_outputs_at_most(self, outputs: Sequence[tf.Tensor], steps: Any) -> None:
        self.from_data.update(map(id, outputs))
        if steps is not None and steps < UNLIMITED:
            self.bounded.update(map(id, outputs))
            for output in outputs:
                self._settle(output, tf.TensorShape([int(steps), *output.shape[1:]]))

    def _twin(self, op: tf.Operation) -> twins.Inferred | None:
        is_plain = traits.is_repeatable(op.type) or "Random" in op.type or op.type == "Empty"
        if not is_plain or not all(map(holds_numbers, op.inputs)):
            return None
        given = [self.of(x) if (value := self.value(x)) is None else value for x in op.inputs]
        found = twins.inferred(op, given)
        if found is not None:
            return found
        # Assumed lengths may contradict each other. The values that spell a shape still tell it.
        self.conflicts += 1
        vague = [own if isinstance(own, np.ndarray) else (None,) * len(own) for own in given]
        return twins.inferred(op, vague)


def _spells_shape(tensor: tf.Tensor) -> bool:
    # The graph does not know how many axes a gradient sums over.
    size = tensor.shape.num_elements() if tensor.shape.rank != 1 else tensor.shape[0] or 0
    if tensor.dtype.is_floating:  # A range of positions may count in floats.
        return tensor.shape.rank == 0
    return tensor.dtype in (tf.int32, tf.int64) and size is not None and size <= _LONGEST_SHAPE
