"""Cuts a program's gradient into a forward half, a reserve and a backward half."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_memsave import _internals_replay as _internals
from tf_memsave._replay import operations
from tf_memsave._replay.emitter import Emitter, bind
from tf_memsave._replay.gradients import Gradient, is_differentiable

Tensors = Sequence[tf.Tensor]
Specs = Sequence[tf.TensorSpec]

_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def specs_of(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def placeholders(specs: Specs) -> list[tf.Tensor]:
    return [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]


def detached_graph(name: str) -> tf.Graph:
    """A graph that inherits no device from the caller's, and does not keep it alive."""
    with tf.init_scope():
        return _internals.FuncGraph(name)


class Rule:
    """The vector-Jacobian product of a pure function, traced once and emitted in two halves.

    Attributes:
        reserve_specs: what `forward` hands to `backward`.
        connections: for each output, the indices of the arguments and of the captured tensors
            that its gradient reaches.
    """

    def __init__(
        self,
        function: Callable[..., tuple[list[tf.Tensor], list[tf.Tensor]]],
        specs: tuple[Specs, Specs, Specs],
        wanted: Sequence[bool],
    ) -> None:
        self._graph = detached_graph("rule")
        with self._graph.as_default():
            self._args, self._captured, self._state = map(placeholders, specs)
            outputs, self._new_state = function(self._args, self._captured, self._state)
            # An output that is also an input, or another output, needs a gradient of its own.
            self._outputs = [tf.identity(output) for output in outputs]
            forward_count = len(self._graph.get_operations())
            self._output_grads = [
                tf.compat.v1.placeholder(y.dtype, y.shape) if is_differentiable(y.dtype) else None
                for y in self._outputs
            ]
            self._input_grads = self._differentiate(wanted)
            self._backward_ops = self._graph.get_operations()[forward_count:]
            self._kept, self._measured = self._choose_reserve()
            self._reserve = self._kept + [_empty_like(tensor) for tensor in self._measured]
        self.reserve_specs = specs_of(self._reserve)
        self.connections = self._find_connections()

    def forward(
        self, args: Tensors, captured: Tensors, state: Tensors
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
        """Replays the function. Returns its outputs, its new state and the reserve."""
        inputs = [*self._args, *self._captured, *self._state]
        emitter = Emitter(bind(inputs, [*args, *captured, *state]))
        groups = self._outputs, self._new_state, self._reserve
        emitter.run(self._graph.get_operations(), [t for group in groups for t in group])
        outputs, new_state, reserve = ([emitter.value(t) for t in group] for group in groups)
        return outputs, new_state, reserve

    def backward(
        self, reserve: Tensors, captured: Tensors, output_grads: Sequence[Gradient]
    ) -> tuple[list[Gradient], list[Gradient]]:
        """Returns the gradients of the arguments and of the captured tensors."""
        values = bind([*self._kept, *self._captured], [*reserve[: len(self._kept)], *captured])
        for placeholder, gradient in zip(self._output_grads, output_grads):
            if placeholder is not None:
                values[id(placeholder)] = tf.convert_to_tensor(gradient)
        for tensor, empty in zip(self._measured, reserve[len(self._kept) :]):
            for op in tensor.consumers():
                for source, output in zip(op.inputs, op.outputs):
                    if op.type in _SHAPE_OPS and source is tensor:
                        values[id(output)] = _measure(op.type, tf.shape(empty, output.dtype)[:-1])
        emitter = Emitter(values, effects=True)
        emitter.run(self._backward_ops, [])
        flat = tf.nest.flatten(self._input_grads, expand_composites=True)
        copies = iter(emitter.run([], [t for t in flat if t is not None]))
        flat = [None if t is None else next(copies) for t in flat]
        gradients = tf.nest.pack_sequence_as(self._input_grads, flat, expand_composites=True)
        return gradients[: len(self._args)], gradients[len(self._args) :]

    def _differentiate(self, wanted: Sequence[bool]) -> list[Gradient]:
        inputs = [*self._args, *self._captured]
        chosen = [i for i, x in enumerate(inputs) if wanted[i] and is_differentiable(x.dtype)]
        targets = [y for y in self._outputs if is_differentiable(y.dtype)]
        found = {}
        if chosen and targets:
            seeds = [g for g in self._output_grads if g is not None]
            found = dict(zip(chosen, tf.gradients(targets, [inputs[i] for i in chosen], seeds)))
        return [found.get(i) for i in range(len(inputs))]

    def _choose_reserve(self) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the forward tensors whose value the backward needs, and whose shape alone."""
        varying = self._varying()
        backward = set(self._backward_ops)
        free = {id(t) for t in [*self._captured, *self._output_grads]}
        pending = _components(self._input_grads)
        for op in self._backward_ops:
            if any(leaf.type in operations.EFFECTS for leaf in operations.leaves(op)):
                pending.extend(op.inputs)
        kept, measured, seen = {}, {}, set()
        while pending:
            tensor = pending.pop()
            op = tensor.op
            if id(tensor) in seen or id(tensor) in free:
                continue
            seen.add(id(tensor))
            if op.type in _SHAPE_OPS and _is_dense(source := op.inputs[tensor.value_index]):
                if id(source) in varying and source.op not in backward:
                    measured[id(source)] = source
                    continue
            is_forward_value = id(tensor) in varying and op not in backward
            if is_forward_value and _is_dense(tensor) and op.type != "Identity":
                kept[id(tensor)] = tensor
            elif is_forward_value and op.type == "Placeholder":
                raise TypeError(f"A {tensor.dtype.name} tensor cannot be kept for the gradient.")
            else:
                pending.extend(op.inputs)
        return list(kept.values()), list(measured.values())

    def _varying(self) -> set[int]:
        """The tensors that depend on the values of arguments or state, not just their shapes."""
        pending = [*self._args, *self._state]
        varying = set()
        while pending:
            tensor = pending.pop()
            if id(tensor) not in varying:
                varying.add(id(tensor))
                for op in tensor.consumers():
                    if not (op.type in _SHAPE_OPS and _is_dense(tensor)):
                        pending.extend(op.outputs)
        return varying

    def _find_connections(self) -> list[tuple[frozenset[int], frozenset[int]]]:
        count = len(self._args)
        needs = [
            Emitter({}).ancestors(t.op for t in _components([gradient]))
            for gradient in self._input_grads
        ]
        connections = []
        for seed in self._output_grads:
            reached = [i for i, ops in enumerate(needs) if seed is not None and seed.op in ops]
            args = frozenset(i for i in reached if i < count)
            connections.append((args, frozenset(i - count for i in reached if i >= count)))
        return connections


def _components(gradients: Sequence[Gradient]) -> list[tf.Tensor]:
    return [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]


def _is_dense(tensor: tf.Tensor) -> bool:
    return tensor.dtype not in (tf.variant, tf.resource)


def _empty_like(tensor: tf.Tensor) -> tf.Tensor:
    """Carries a shape as a shape, which XLA knows when it compiles, and in no memory."""
    empty = tf.zeros(tf.concat([tf.shape(tensor), [0]], axis=0))
    empty.set_shape(tensor.shape.concatenate([0]))
    return empty


def _measure(op_type: str, shape: tf.Tensor) -> tf.Tensor:
    if op_type == "Size":
        return tf.reduce_prod(shape)
    return tf.size(shape) if op_type == "Rank" else shape
