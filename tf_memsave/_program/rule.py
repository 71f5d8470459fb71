"""Splits a program into a forward half and its gradient, joined by the activations to keep.

Those activations are called the reserve.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program.emitter import Emitter, bind
from tf_memsave._tf import internals, operations
from tf_memsave._tf.gradients import Gradient, is_differentiable
from tf_memsave._tf.ordering import wait_for

Tensors = Sequence[tf.Tensor]
Specs = Sequence[tf.TensorSpec]


def specs_of(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def placeholders(specs: Specs) -> list[tf.Tensor]:
    return [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]


def detached_graph(name: str) -> tf.Graph:
    """A graph that inherits no device from the caller's, and does not keep it alive."""
    with tf.init_scope():
        return internals.FuncGraph(name)


@dataclasses.dataclass
class _Backward:
    """The ops that take the gradients of some outputs to the inputs.

    Attributes:
        kept: by `id`, the forward tensors whose values they need.
        measured: by `id`, the forward tensors of which they need only the shape.
        compared: the forward ops, such as `Max`, whose result they test for equality with its
            input. XLA may compute that input twice, with other last bits, and then no element
            would be equal. So the result is never kept, but taken again from one copy of the input.
    """

    ops: list[tf.Operation]
    input_grads: list[Gradient]
    kept: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)
    measured: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)
    compared: set[tf.Operation] = dataclasses.field(default_factory=set)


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
        self._wanted = wanted
        self._graph = detached_graph("rule")
        with self._graph.as_default():
            self._args, self._captured, self._state = map(placeholders, specs)
            outputs, self._new_state = function(self._args, self._captured, self._state)
            # An output that is also an input, or another output, needs a gradient of its own.
            self._outputs = [tf.identity(output) for output in outputs]
            self._forward_ops = self._graph.get_operations()
            self._seeds = [
                tf.compat.v1.placeholder(y.dtype, y.shape) if is_differentiable(y.dtype) else None
                for y in self._outputs
            ]
            self._backwards: dict[tuple[bool, ...], _Backward] = {}
            self._full = self._backward_for(self._seeds)
            for output, seed in zip(self._outputs, self._seeds):
                if seed is not None and not output.shape.is_fully_defined():
                    self._full.measured[id(output)] = output
            empties = map(_empty_like, self._full.measured.values())
            self._reserve = [*self._full.kept.values(), *empties]
        self.reserve_specs = specs_of(self._reserve)
        self.connections = self._find_connections()

    def forward(
        self, args: Tensors, captured: Tensors, state: Tensors, first_run: bool = False
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
        """Returns the outputs, the new state and the reserve. Asserts and prints if `first_run`."""
        inputs = [*self._args, *self._captured, *self._state]
        emitter = Emitter(bind(inputs, [*args, *captured, *state]), effects=first_run)
        groups = [self._outputs, self._new_state, self._reserve]
        results = emitter.run(self._forward_ops, tf.nest.flatten(groups))
        outputs, new_state, reserve = tf.nest.pack_sequence_as(groups, results)
        return outputs, new_state, reserve

    def backward(
        self, reserve: Tensors, captured: Tensors, output_grads: Sequence[Gradient]
    ) -> tuple[list[Gradient], list[Gradient]]:
        """Returns the gradients of the arguments and of the captured tensors.

        An output whose gradient is None is left out, and what only it depends on gets None.
        """
        kept = dict(zip(self._full.kept, reserve))
        shaped = dict(zip(self._full.measured, reserve[len(kept) :]))
        values = kept | bind(self._captured, captured)
        for seed, gradient in zip(self._seeds, output_grads):
            if seed is not None and gradient is not None:
                values[id(seed)] = tf.convert_to_tensor(gradient)
        backward = self._backward_for([s if id(s) in values else None for s in self._seeds])
        if backward.kept.keys() - kept.keys() or backward.measured.keys() - {*kept, *shaped}:
            # The zeros that stand in for the missing gradients need a tensor that was not kept.
            backward = self._full
            for seed, output in zip(self._seeds, self._outputs):
                if seed is not None and id(seed) not in values:
                    is_static = output.shape.is_fully_defined()
                    shape = output.shape if is_static else tf.shape(shaped[id(output)])[:-1]
                    values[id(seed)] = tf.zeros(shape, output.dtype)
        for key, tensor in backward.measured.items():
            shape = tf.shape(kept[key]) if key in kept else tf.shape(shaped[key])[:-1]
            for op in tensor.consumers():
                for source, output in zip(op.inputs, op.outputs):
                    if traits.has(op, Trait.SHAPE) and source is tensor:
                        values[id(output)] = _measure(op.type, shape, tensor, output.dtype)
        emitter = Emitter(values, effects=True)
        for op in self._forward_ops if internals.in_xla_context() else ():
            if op in backward.compared:
                emitter.values[id(op.inputs[0])] = wait_for([], emitter.value(op.inputs[0]))
        gradients = emitter.run_nested(backward.ops, backward.input_grads)
        return gradients[: len(self._args)], gradients[len(self._args) :]

    def _backward_for(self, seeds: Sequence[tf.Tensor | None]) -> _Backward:
        key = tuple(seed is not None for seed in seeds)
        if key not in self._backwards:
            start = len(self._graph.get_operations())
            with self._graph.as_default():
                input_grads = self._differentiate(seeds)
            backward = _Backward(self._graph.get_operations()[start:], input_grads)
            self._choose_reserve(backward)
            self._backwards[key] = backward
        return self._backwards[key]

    def _differentiate(self, seeds: Sequence[tf.Tensor | None]) -> list[Gradient]:
        inputs = [*self._args, *self._captured]
        chosen = [i for i, x in enumerate(inputs) if self._wanted[i] and is_differentiable(x.dtype)]
        targets = [y for y, seed in zip(self._outputs, seeds) if seed is not None]
        found = {}
        if chosen and targets:
            given = [seed for seed in seeds if seed is not None]
            with internals.resume_recording():  # A custom gradient may use a tape.
                gradients = tf.gradients(targets, [inputs[i] for i in chosen], given)
            found = dict(zip(chosen, gradients))
        return [found.get(i) for i in range(len(inputs))]

    def _choose_reserve(self, backward: _Backward) -> None:
        """Keeps what changes from step to step. What comes from captured tensors is recomputed."""
        forward_ops = set(self._forward_ops)
        varying = {id(t) for t in self._varying() if t.op in forward_ops}
        pending = _components(backward.input_grads)
        for op in backward.ops:
            if any(traits.has(leaf, Trait.EFFECT) for leaf in operations.leaves(op)):
                pending.extend(op.inputs)
        seen = set()
        while pending:
            tensor = pending.pop()
            op = tensor.op
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            source = op.inputs[tensor.value_index] if traits.has(op, Trait.SHAPE) else None
            if id(source) in varying and operations.is_dense(source):
                backward.measured[id(source)] = source
            elif traits.has(op, Trait.COMPARES_IN_GRADIENT) and tensor.dtype.is_floating:
                backward.compared.add(op)
                pending.extend(op.inputs)
            elif id(tensor) not in varying or op.type == "Identity":
                pending.extend(op.inputs)
            elif operations.is_dense(tensor):
                backward.kept[id(tensor)] = tensor
            elif op.type == "Placeholder":
                raise TypeError(f"A {tensor.dtype.name} tensor cannot be kept for the gradient.")
            else:
                pending.extend(op.inputs)

    def _varying(self) -> list[tf.Tensor]:
        """The tensors that depend on the values of arguments or state, not just their shapes."""
        pending = [*self._args, *self._state]
        varying = {}
        while pending:
            tensor = pending.pop()
            if id(tensor) not in varying:
                varying[id(tensor)] = tensor
                for op in tensor.consumers():
                    if not (traits.has(op, Trait.SHAPE) and operations.is_dense(tensor)):
                        pending.extend(op.outputs)
        return list(varying.values())

    def _find_connections(self) -> list[tuple[frozenset[int], frozenset[int]]]:
        count = len(self._args)
        needs = [
            Emitter({}).ancestors(t.op for t in _components([gradient]))
            for gradient in self._full.input_grads
        ]
        connections = []
        for seed in self._seeds:
            reached = [i for i, ops in enumerate(needs) if seed is not None and seed.op in ops]
            args = frozenset(i for i in reached if i < count)
            connections.append((args, frozenset(i - count for i in reached if i >= count)))
        return connections


def _components(gradients: Sequence[Gradient]) -> list[tf.Tensor]:
    return [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]


def _empty_like(tensor: tf.Tensor) -> tf.Tensor:
    """An empty tensor of the shape `[*tensor.shape, 0]`. XLA knows shapes when it compiles."""
    empty = tf.zeros(tf.concat([tf.shape(tensor), [0]], axis=0))
    empty.set_shape(tensor.shape.concatenate([0]))
    return empty


def _measure(op_type: str, shape: tf.Tensor, of: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    shape = tf.cast(tf.ensure_shape(shape, [of.shape.rank]), dtype)
    if op_type == "Size":
        return tf.reduce_prod(shape)
    return tf.size(shape) if op_type == "Rank" else shape
