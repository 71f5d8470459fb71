"""Finds the extents of every tensor of a graph, and how each op relates the axes of its tensors."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_memsave._analysis.lists import Lists
from tf_memsave._analysis.shape_values import ShapeValues
from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._loops.requests import StandIn
from tf_memsave._loops.stand_ins import BackwardStandIn, ForwardStandIn
from tf_memsave._ops import extents, traits
from tf_memsave._ops.axes import Axes, Dims, NoRule
from tf_memsave._ops.extents import ONE, Extent
from tf_memsave._ops.record import Trait
from tf_memsave._ops.table import record_of
from tf_memsave._tf import operations


class Inference:
    """Takes the ops in an order in which they can run.

    Attributes:
      inputs: What the graph is given, or reads from a dataset, with an unknown dimension.
      opaque: The ops whose results have lengths that no rule gives, and the stand-ins.
    """

    def __init__(
        self,
        ops: Iterable[tf.Operation],
        stand_ins: Iterable[StandIn] = (),
        given: Mapping[int, Dims | None] | None = None,
        values: ShapeValues | None = None,
        lists: Lists | None = None,
    ) -> None:
        """`given`, `values` and `lists` have what is known of the graph's inputs."""
        self.stand_ins = {stand_in.op: stand_in for stand_in in stand_ins}
        self.inputs: list[tf.Tensor] = []
        self.opaque: list[tf.Operation] = []
        self.lists, self._values = lists or Lists(), values or ShapeValues()
        self._ops, self._dims = dict.fromkeys(ops), dict(given or {})
        self._axes: dict[tf.Operation, Axes | None] = {}
        self._inside: dict[tuple[tf.Operation, tf.Graph], Inference] = {}
        for op in self._ops:
            if op in self.stand_ins or not all(map(_is_static, (*op.inputs, *op.outputs))):
                blanks = self.stand_ins[op].result_count if op in self.stand_ins else 0
                self._note_inputs(op.inputs[blanks:])
                with leaving_alone(op), contextlib.suppress(NoRule):
                    self._infer(op)
                self._note_inputs(op.outputs)
                if any(map(self._is_measured, op.outputs)) or op in self.stand_ins:
                    self.opaque.append(op)

    def forwards(self, op: tf.Operation) -> bool:
        """Whether `op` only hands on its inputs, as the one that has a custom gradient does."""
        return op.type == "IdentityN" and op not in self.stand_ins and not op.control_inputs

    def supposed_dims(self, tensor: tf.Tensor) -> Dims | None:
        """Its extents. They are exact, except that an unknown rank may be assumed."""
        if id(tensor) not in self._dims:
            self._set(tensor, None)
        return self._dims[id(tensor)]

    def exact_dims(self, tensor: tf.Tensor) -> Dims | None:
        return None if tensor.shape.rank is None else self.supposed_dims(tensor)

    def dims(self, tensor: tf.Tensor) -> Dims:
        if (dims := self.supposed_dims(tensor)) is None:
            raise NoRule
        return dims

    def assumed_dims(self, tensor: tf.Tensor) -> Dims:
        return tuple(extent.assumed for extent in self.dims(tensor))

    def rank(self, tensor: tf.Tensor) -> int:
        return len(self.dims(tensor))

    def known_value(self, tensor: tf.Tensor) -> np.ndarray | None:
        """The extents that a small integer tensor holds."""
        return self._values.of(tensor, self.exact_dims)

    def value(self, tensor: tf.Tensor) -> Dims:
        if (value := self.known_value(tensor)) is None:
            raise NoRule
        return tuple(value.flat)

    def ints(self, tensor: tf.Tensor) -> list[int]:
        value = [extent.static for extent in self.value(tensor)]
        if None in value:
            raise NoRule
        return value  # type: ignore[return-value]

    def axes_of(self, op: tf.Operation) -> Axes | None:
        """None if it can only run whole."""
        if op not in self._axes:
            self._axes[op] = None
            if (rule := record_of(op).axes) is not None:
                with contextlib.suppress(NoRule):
                    self._axes[op] = self.related(op, rule(op, self), op.inputs)
        return self._axes[op]

    def related(self, op: tf.Operation, axes: Axes, inputs: Sequence[tf.Tensor]) -> Axes:
        """`axes`, once the axes that share a label are assumed to be equally long."""
        extent_of = self._label_extents(axes, inputs)
        equal: list[tuple[Extent, Extent | None]] = []
        for index, labels in axes.outputs.items():
            if op.outputs[index].shape.rank not in (None, len(labels)):
                raise NoRule
            labelled = [extent_of.get(label) for label in labels]
            found = [own or other for own, other in zip(axes.dims or labelled, labelled)]
            if id(op.outputs[index]) not in self._dims:
                self._set(op.outputs[index], found)
            dims = self.dims(op.outputs[index])
            equal += zip(dims, found)
            equal += [(own, n) for own, n in zip(dims, labelled) if n and n.assumed != ONE]
        tensors = [*(inputs[i] for i in axes.inputs), *(op.outputs[i] for i in axes.outputs)]
        is_empty = not all(n.factor for tensor in tensors for n in self.dims(tensor))
        # Where only the whole result can tell a length, the op must run whole.
        if is_empty or any(self._is_measured(op.outputs[index]) for index in axes.outputs):
            raise NoRule
        if not all(other is None or extents.assume_equal(own, other) for own, other in equal):
            raise NoRule
        return axes

    def inside(self, op: tf.Operation, graph: tf.Graph) -> "Inference":
        """The same for a graph that the call, branch or loop `op` runs. A loop's first trip."""
        if (op, graph) not in self._inside:
            pairs = list(zip(graph.inputs, operations.operands(op)))
            given = {id(x): self.supposed_dims(outer) for x, outer in pairs if not _is_static(x)}
            is_loop, values = op.type in operations.LOOPS, ShapeValues()
            for (inner, outer), last in zip(pairs, itertools.chain(graph.outputs, graph.inputs)):
                if not is_loop or last is inner:
                    values.give(inner, self.known_value(outer))
            ops = [own for own in graph.get_operations() if own.inputs]
            self._inside[op, graph] = Inference(ops, (), given, values, self.lists.passed_to(pairs))
        return self._inside[op, graph]

    def _note_inputs(self, tensors: Iterable[tf.Tensor]) -> None:
        for tensor in (x for x in tensors if id(x) not in self._dims):
            kind = tensor.op.type
            is_read = kind == "Placeholder" or "Iterator" in kind or "Optional" in kind
            is_unknown = self.supposed_dims(tensor) and not _is_static(tensor)
            if is_unknown and (is_read or tensor.op not in self._ops):
                self.inputs.append(tensor)

    def _is_measured(self, tensor: tf.Tensor) -> bool:
        if (dims := self.supposed_dims(tensor)) is None:
            return operations.is_dense(tensor)
        return any(own.tensor is tensor for extent in dims for own in extent.unknowns)

    def _set(
        self,
        tensor: tf.Tensor,
        exact: Sequence[Extent | None] | None,
        likely: Iterable[Sequence[Extent | None] | None] = (),
    ) -> None:
        """Gives `tensor` its static lengths, then those in `exact`, and else new unknowns."""
        shape = tensor.shape if tensor.shape.rank is not None else None
        if shape is None and exact is not None:
            shape = [None] * len(exact)
        if shape is None or not operations.is_dense(tensor):
            self._dims[id(tensor)] = None
            return
        alike = [own for own in likely if own is not None and len(own) == len(shape)]
        self._dims[id(tensor)] = tuple(
            Extent(n)
            if n is not None
            else known or extents.of_axis(tensor, axis, filter(None, (own[axis] for own in alike)))
            for axis, (n, known) in enumerate(zip(shape, [*(exact or ()), *[None] * len(shape)]))
        )

    def _infer(self, op: tf.Operation) -> None:
        if op in self.stand_ins:
            self._infer_sweep(self.stand_ins[op])
        elif op.type in operations.COMPOUND:
            self._infer_from_inside(op)
        elif traits.has(op, Trait.FORWARDS):
            self._set_like(zip(op.outputs, op.inputs))
        elif (read := self.lists.read_by(op, self)) is not None:
            self._set(op.outputs[-1], None, [read])
        elif self.axes_of(op) is None and op.outputs and id(op.outputs[0]) not in self._dims:
            self._infer_whole(op)

    def _infer_whole(self, op: tf.Operation) -> None:
        if (rule := record_of(op).shape) is not None and op.outputs[0].shape.rank is not None:
            self._set(op.outputs[0], rule(op, self))
        for output in op.outputs:
            if (value := self.known_value(output)) is not None and id(output) not in self._dims:
                # The axes that a gradient sums over are assumed, and so is their number.
                self._set(output, None, [[*map(Extent, value.shape)]])

    def _set_like(self, pairs: Iterable[tuple[tf.Tensor, tf.Tensor]]) -> None:
        for result, source in pairs:
            self._set(result, self.supposed_dims(source))
            self.lists.hand_on(source, result, self.lists)

    def _infer_from_inside(self, op: tf.Operation) -> None:
        if all(_is_static(y) or not y.consumers() for y in op.outputs):
            return
        is_loop = op.type in operations.LOOPS
        graphs = [
            own for own in operations.subgraphs(op)[is_loop:] if len(own.outputs) >= len(op.outputs)
        ]
        for index, output in enumerate(op.outputs):
            ends = [(self.inside(op, graph), graph.outputs[index]) for graph in graphs]
            likely = [inner.supposed_dims(end) for inner, end in ends]
            self._set(
                output, None, [self.supposed_dims(op.inputs[index]), *likely] if is_loop else likely
            )
            for inner, end in ends[:1]:
                self.lists.hand_on(end, output, inner.lists)

    def _infer_sweep(self, stand_in: StandIn) -> None:
        self._set_like([*zip(stand_in.op.outputs, stand_in.op.inputs)][stand_in.result_count :])
        if isinstance(stand_in, BackwardStandIn):
            pairs = zip(itertools.chain(*stand_in.results), itertools.chain(*stand_in.inputs))
            self._set_like((d, x) for d, x in pairs if tf.is_tensor(d))
        if not isinstance(stand_in, ForwardStandIn):
            return
        inputs, steps = stand_in.inputs, stand_in.steps
        self._set_like(zip(stand_in.state, inputs.state))
        count = self.known_value(steps) if tf.is_tensor(steps) else np.array(Extent(int(steps)))
        for output in () if stand_in.stops_on_data else stand_in.outputs:
            time = stand_in.loop.order.time_axis(output.shape.rank)
            rows = self.dims(inputs.xs[0])[:time] if inputs.xs else [None] * time
            self._set(output, [*rows, None if count is None else count.item()])

    def _label_extents(self, axes: Axes, inputs: Sequence[tf.Tensor]) -> dict[object, Extent]:
        """Also takes its label from each axis that is broadcast."""
        extent_of: dict[object, Extent] = {}
        for index, labels in axes.inputs.items():
            dims = self.dims(inputs[index])
            if len(dims) != len(labels):
                raise NoRule
            for label, extent in zip(labels, dims):
                if label is not None and label not in axes.windows:
                    if (both := extents.broadcast(extent_of.get(label, extent), extent)) is None:
                        raise NoRule
                    extent_of[label] = both
            axes.inputs[index] = [
                None if extent.assumed == ONE and label not in axes.windows else label
                for label, extent in zip(labels, dims)
            ]
        return extent_of


def _is_static(tensor: tf.Tensor) -> bool:
    return tensor.dtype != tf.variant and tensor.shape.is_fully_defined()
