"""The extents of a graph's tensors as numbers, at supposed shapes of its inputs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_memsave._analysis import twins
from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.shape_values import spells_shape
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops.stand_ins import ForwardStandIn
from tf_memsave._loops.unknown_shapes import LoopSizes, layout_at
from tf_memsave._ops import extents, traits
from tf_memsave._ops.extents import Extent, Unknown
from tf_memsave._ops.histories import NOMINAL_LENGTH
from tf_memsave._ops.record import Trait, each
from tf_memsave._ops.table import is_random
from tf_memsave._schedule import costs
from tf_memsave._schedule.loops.online import UNLIMITED
from tf_memsave._tf import operations

# By `id` of the input.
InputShapes: TypeAlias = Mapping[int, tuple[int, ...]]
_HIGHEST_RANK = 16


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


def spelled(shapes: InputShapes) -> str:
    return " and ".join(map(str, dict.fromkeys(shapes.values())))


class Shapes:
    """A length that no rule gives is asked of TensorFlow, and failing that bounded or guessed.

    Attributes:
      from_data: By `id`, the tensors whose own lengths do not follow from those of the inputs.
      bounded: Those of them that are taken at their largest. The others are guessed.
      loops: The sizes of the engine loops that were traced with unknown shapes.
      batch: Stands for the first unknown dimension of a tensor that nothing settles.
    """

    def __init__(
        self, known: Inference, given: InputShapes, batch: int | None, outer: "Shapes | None" = None
    ) -> None:
        self.known, self.batch = known, batch
        self.from_data: set[int] = outer.from_data if outer else set()
        self.bounded: set[int] = outer.bounded if outer else set()
        self.loops: dict[ForwardStandIn, LoopSizes] = {}
        self._measured: dict[int, tuple[int, ...]] = outer._measured if outer else dict(given)
        self._lengths: dict[Unknown, int] = outer._lengths if outer else {}
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._computed: dict[tf.Operation, list[np.ndarray]] = {}
        self._inside: dict[tuple[tf.Operation, tf.Graph], Shapes] = {}
        if first := [x for x in known.inputs if x.shape[0] is None][:1]:
            self.batch = self._measured_shape(first[0])[0]
        inputs = set(map(id, known.inputs))
        for op in known.opaque:
            if inputs.isdisjoint(map(id, op.outputs)):
                with leaving_alone(op):
                    self._measure(op)

    @property
    def inputs(self) -> list[tf.Tensor]:
        return self.known.inputs

    @property
    def has_unknown_length(self) -> bool:
        return any(None in tensor.shape[1:] for tensor in self.inputs)

    def length(self, extent: Extent) -> int:
        for own in extent.unknowns:
            if own in self._lengths:
                continue
            if own.tensor is None:
                self._lengths[own] = own.computed([*map(self.length, own.parts)])
            else:
                self._lengths[own] = [*self._measured_shape(own.tensor), *[1] * _HIGHEST_RANK][
                    own.axis or 0
                ]
        return extent.factor * math.prod(map(self._lengths.__getitem__, extent.unknowns))

    def of(self, tensor: tf.Tensor) -> tuple[int, ...]:
        if id(tensor) not in self._shapes:
            if (dims := self.known.supposed_dims(tensor)) is not None:
                self._shapes[id(tensor)] = tuple(max(self.length(n), 0) for n in dims)
            else:
                self._shapes[id(tensor)] = self._measured_shape(tensor)
        return self._shapes[id(tensor)]

    def size(self, tensor: tf.Tensor) -> int:
        return math.prod(self.of(tensor)) * _item_bytes(tensor.dtype)

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """What a scalar or a small integer tensor holds, if that follows from shapes alone."""
        if (value := self.known.known_value(tensor)) is not None:
            return each(self.length, value).astype(np.int64)
        # A range of positions, or the size of an image, may be worked out in floats.
        is_small = tensor.dtype.is_floating and (tensor.shape.num_elements() or math.inf) <= 2
        if not (is_small or spells_shape(tensor)):
            return None
        if tensor.op not in self._computed:
            self._computed[tensor.op] = self._compute(tensor.op)
        return next(iter(self._computed[tensor.op][tensor.value_index :]), None)

    def inside(self, op: tf.Operation, graph: tf.Graph) -> "Shapes":
        """The shapes in a graph that the call, branch or loop `op` runs."""
        if (op, graph) not in self._inside:
            pairs = zip(graph.inputs, operations.operands(op))
            self._measured |= {id(inner): self.of(outer) for inner, outer in pairs}
            self._inside[op, graph] = Shapes(self.known.inside(op, graph), {}, self.batch, self)
        return self._inside[op, graph]

    def _compute(self, op: tf.Operation) -> list[np.ndarray]:
        if op.type == "Const":
            return [np.asarray(tf.get_static_value(op.outputs[0]))]
        if traits.has(op, Trait.SHAPE):
            measure: Any = {"Size": np.prod, "Rank": len}.get(op.type, np.asarray)
            return [np.asarray(measure(self.of(x)), np.int64) for x in op.inputs]
        if not op.inputs or not traits.is_repeatable(op.type):
            return []
        values = [value for value in map(self.value, op.inputs) if value is not None]
        return twins.computed(op, values) if len(values) == len(op.inputs) else []

    def _measured_shape(self, tensor: tf.Tensor) -> tuple[int, ...]:
        if id(tensor) not in self._measured:
            self._measured[id(tensor)] = self._guessed(tensor, tensor.shape)
        return self._measured[id(tensor)]

    def _measure(self, op: tf.Operation) -> None:
        if isinstance(stand_in := self.known.stand_ins.get(op), ForwardStandIn):
            self._measure_loop(stand_in)
        if op.type in operations.COMPOUND:
            for graph in operations.subgraphs(op)[op.type in operations.LOOPS :]:
                self.inside(op, graph)
        twin = functools.cache(self._twin)
        for index, tensor in enumerate(op.outputs):
            if id(tensor) in self._measured or not operations.is_dense(tensor):
                continue
            shape = self._as_far_as_known(tensor)
            if not shape.is_fully_defined() and not stand_in and (found := twin(op)):
                if shape.is_compatible_with(found.shapes[index]):
                    shape = shape.merge_with(found.shapes[index])
                shape = self._at_most(tensor, shape, found.largest)
            if not shape.is_fully_defined() and len(op.outputs) == 1:
                self.from_data.add(id(tensor))
            self._measured[id(tensor)] = self._guessed(tensor, shape)

    def _as_far_as_known(self, tensor: tf.Tensor) -> tf.TensorShape:
        if (dims := self.known.supposed_dims(tensor)) is None:
            return tensor.shape
        lengths = []
        for extent in dims:
            is_own = any(own.tensor is tensor for own in extent.unknowns)
            likely = extent.unknowns[0].likely if is_own else [extent]
            lengths.append(max((max(self.length(n), 0) for n in likely), default=None))
            sources = {*map(id, extents.sources_of(likely))} if is_own else set()
            if not sources.isdisjoint(self.from_data - self.bounded):
                self.from_data.add(id(tensor))
        return tf.TensorShape(lengths)

    def _at_most(
        self, tensor: tf.Tensor, shape: tf.TensorShape, largest: Sequence[int] | None
    ) -> tf.TensorShape:
        if largest is None or shape.is_fully_defined() or shape.rank not in (None, len(largest)):
            return shape
        self.from_data.add(id(tensor))
        self.bounded.add(id(tensor))
        own = shape if shape.rank is not None else [None] * len(largest)
        return tf.TensorShape([most if n is None else n for n, most in zip(own, largest)])

    def _guessed(self, tensor: tf.Tensor, shape: tf.TensorShape) -> tuple[int, ...]:
        op = tensor.op
        if not operations.is_dense(tensor):
            return ()
        # A rank this high comes from the guessed length of a tensor that spells a shape.
        if shape.rank is None or shape.rank > _HIGHEST_RANK:
            return (
                max(map(self.of, op.inputs), key=math.prod, default=())
                if len(op.outputs) == 1
                else ()
            )
        first_unknown = next((i for i, n in enumerate(shape) if n is None), None)
        return tuple(
            n
            if n is not None
            else self._like_input(op, shape.rank, i)
            or (i == first_unknown and self.batch)
            or NOMINAL_LENGTH
            for i, n in enumerate(shape)
        )

    def _like_input(self, op: tf.Operation, rank: int, axis: int) -> int | None:
        """An op with several results, such as the CTC loss, mostly passes unknown lengths on."""
        alike = [
            source
            for source in op.inputs
            if holds_numbers(source) and len(op.outputs) > 1
            if (source.shape.rank or 0) > axis and source.shape[axis] is None
        ]
        best = min(alike, key=lambda x: abs(x.shape.rank - rank), default=None)
        return None if best is None else self.of(best)[axis]

    def _measure_loop(self, forward: ForwardStandIn) -> None:
        inputs, order = forward.inputs, forward.loop.order
        steps: Any = self.value(forward.steps) if tf.is_tensor(forward.steps) else forward.steps
        if forward.stops_on_data:
            self.from_data.update(map(id, forward.outputs))
            for output in forward.outputs if steps is not None and steps < UNLIMITED else ():
                self.bounded.add(id(output))
                most = tf.TensorShape([int(steps), *output.shape[1:]])
                self._measured[id(output)] = self._guessed(output, most)
        if forward.has_known_sizes or forward.stops_on_data:
            return
        if steps is None and inputs.xs:
            steps = self.of(inputs.xs[0])[order.time_axis(inputs.xs[0].shape.rank)]
        try:
            found = None if steps is None else layout_at(forward, self.of)
        except ValueError:  # A supposed shape contradicts the loop's body.
            return
        if found is not None:
            (sizes, shapes), step_cost = found
            self.loops[forward] = LoopSizes(int(steps), step_cost, *sizes)
            for output, shape in zip(forward.outputs, shapes):
                self._measured[id(output)] = tuple(order.with_time(shape, int(steps)))

    def _twin(self, op: tf.Operation) -> twins.Inferred | None:
        is_plain = traits.is_repeatable(op.type) or is_random(op)
        if not is_plain or not all(map(holds_numbers, op.inputs)):
            return None
        given = [self.of(x) if (value := self.value(x)) is None else value for x in op.inputs]
        # Supposed lengths may contradict each other. The values that spell a shape still tell it.
        vague = [own if isinstance(own, np.ndarray) else (None,) * len(own) for own in given]
        return twins.inferred(op, given) or twins.inferred(op, vague)
