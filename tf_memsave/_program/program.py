"""Traces user code once and splits it into a pure function and its contact with the world."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_memsave._ops import histories, traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import keras_effects, randomness, variables
from tf_memsave._program.emitter import SEED, Emitter, Slot, bind, closed_over_by_gradients
from tf_memsave._program.pure import PureProgram
from tf_memsave._program.rule import Rule, Specs, Tensors, detached_graph, placeholders, specs_of
from tf_memsave._tf import internals, operations, tables
from tf_memsave._tf.gradients import is_differentiable
from tf_memsave._tf.hooks import own_work


class CannotReplay(ValueError):
    """The traced function has an op that cannot be run a second time."""


def can_replay(op: tf.Operation) -> bool:
    """Whether a program can hold this plain op."""
    is_made_pure = op.type in variables.OPS or op.type in randomness.TWINS
    return is_made_pure or traits.has(op, Trait.EFFECT) or traits.can_repeat(op.type, op.get_attr)


def trace(fn: Callable[[list[tf.Tensor]], Tensors], specs: Specs, name: str = "fn") -> "Program":
    """Traces `fn`, from a flat list of tensors to another, as `tf.function` would.

    Raises:
        CannotReplay: the message calls `fn` by `name`.
    """

    loss_layers: list[keras.Layer] = []

    def traced(*args: tf.Tensor) -> list[tf.Tensor]:
        with keras_effects.no_stateless_updates(name), keras_effects.collected_losses() as added:
            outputs = [tf.convert_to_tensor(output) for output in converted(list(args))]
        graph = tf.compat.v1.get_default_graph()
        for tensor in closed_over_by_gradients(graph):
            graph.capture(tensor)
        loss_layers[:] = [layer for layer, _ in added]
        return outputs + [loss for _, loss in added]

    converted = internals.with_autograph(fn, always=True)
    unnamed = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    with own_work():
        function = tf.function(traced, autograph=False).get_concrete_function(*unnamed)
    return Program(function, name, loss_layers)


@dataclasses.dataclass
class _Variable:
    """A variable that the traced function uses."""

    handle: tf.Tensor
    spec: tf.TensorSpec
    owner: tf.Variable | None
    is_written: bool
    is_gathered: bool
    is_stopped: bool  # `tf.stop_gradient` reads a variable without showing it to a tape.

    @property
    def is_trained(self) -> bool:
        return (
            self.owner is not None and self.owner.trainable and is_differentiable(self.spec.dtype)
        )

    def read(self) -> tf.Tensor:
        if self.owner is not None and not self.is_stopped:
            internals.variable_accessed(self.owner)
        if self.is_gathered and not internals.in_xla_context():
            tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.spec.dtype)
        value.set_shape(self.spec.shape)
        return value


class Program:
    """User code as a pure function of its arguments, what it captures, and its state.

    `captured` holds the variables that it only reads and the tensors that it closes over.
    `state` holds the variables that it writes, then one seed for all its `tf.random.*` ops.

    Attributes:
        pure: the function alone, which keeps none of those alive.
        loss_specs: the last of `output_specs`, one for each loss that a Keras layer added.
        is_straight: it has no branch, loop, call or added loss, so one eager run shows all its ops.
        prints: it has a `tf.print`.
        reads_mutable_table: if so, `pure` repeats its results only while that table is unchanged.
    """

    def __init__(self, function: Any, name: str, loss_layers: Sequence[keras.Layer]) -> None:
        graph = function.graph
        outer = function.captured_inputs
        arg_count = len(graph.inputs) - len(outer)
        inner = graph.inputs[arg_count:]
        uses = _find_uses(graph, inner, name)
        self.reads_mutable_table = tables.mutable_lookup(graph.get_operations()) is not None
        leaves = (leaf for op in graph.get_operations() for leaf in operations.leaves(op))
        self.prints = any(leaf.type == "PrintV2" for leaf in leaves)
        self._is_random = SEED in uses
        self._op_seed = randomness.own_seed(uses[SEED][0]) if self._is_random else None

        owners = {id(variable.handle): variable for variable in graph.variables}
        self._captured: dict[Slot, tf.Tensor | _Variable] = {}
        self._written: dict[Slot, _Variable] = {}
        for i, (source, placeholder) in enumerate(zip(outer, inner)):
            slot = Slot(i)
            if slot in uses:
                types = {op.type for op in uses[slot]}
                variable = _Variable(
                    source,
                    internals.variable_specs(placeholder)[0],
                    owners.get(id(source)),
                    is_written=not types.isdisjoint(variables.WRITES),
                    is_gathered=not types.isdisjoint(variables.SPARSE_READS),
                    is_stopped=all(map(_is_stopped, uses[slot])),
                )
                if variable.is_written:
                    self._written[slot] = variable
                if not variable.is_written or variable.is_trained:
                    self._captured[slot] = variable
            elif source.dtype != tf.resource and not _is_fixed(source, placeholder):
                self._captured[slot] = source
        self.pure = self._purify(graph, arg_count, outer)
        self.output_specs = self.pure.output_specs
        self.captured_specs = self.pure.captured_specs
        self.state_specs = self.pure.state_specs
        self._loss_layers = list(loss_layers)
        self.is_straight = not loss_layers and not any(
            op.type in operations.COMPOUND for op in graph.get_operations()
        )
        self.loss_specs = self.output_specs[len(self.output_specs) - len(loss_layers) :]

    def __call__(
        self, args: Tensors, captured: Tensors, state: Tensors, first_run: bool = True
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        return self.pure(args, captured, state, first_run)

    @property
    def signature(self) -> Hashable:
        return self.pure.signature

    def differentiate(self, args: Sequence[bool], captured: Sequence[bool]) -> Rule:
        return self.pure.differentiate(args, captured)

    def read_captured(self) -> list[tf.Tensor]:
        """The present values. Their gradients flow on to the variables and tensors."""
        return [c.read() if isinstance(c, _Variable) else c for c in self._captured.values()]

    def read_state(self) -> list[tf.Tensor]:
        state = [tf.stop_gradient(variable.read()) for variable in self._written.values()]
        return [*state, randomness.fresh_seed(self._op_seed)] if self._is_random else state

    def write_state(self, state: Tensors) -> None:
        for variable, value in zip(self._written.values(), state):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    def add_losses(self, values: Tensors) -> None:
        """Hands each value, one for each of `loss_specs`, to the layer that added that loss."""
        for layer, value in zip(self._loss_layers, values):
            layer.add_loss(value)

    def _purify(self, graph: tf.Graph, arg_count: int, outer: Tensors) -> PureProgram:
        inner = graph.inputs[arg_count:]
        state_specs = {slot: variable.spec for slot, variable in self._written.items()}
        if self._is_random:
            state_specs[SEED] = randomness.SEED_SPEC
        pure_graph = detached_graph("pure")
        with pure_graph.as_default():
            args = placeholders(specs_of(graph.inputs[:arg_count]))
            captured = placeholders(
                [c.spec if isinstance(c, _Variable) else c for c in self._captured.values()]
            )
            state = placeholders(list(state_specs.values()))
            store = dict(zip(state_specs, state))
            stand_ins: dict[int, Any] = {slot.index: slot for slot in self._written}
            for (slot, source), value in zip(self._captured.items(), captured):
                if slot in self._written:
                    store[slot.trained] = value
                elif isinstance(source, _Variable):
                    store[slot], stand_ins[slot.index] = value, slot
                else:
                    stand_ins[slot.index] = value
            values = bind(graph.inputs, args)
            for i, (source, placeholder) in enumerate(zip(outer, inner)):
                if i not in stand_ins:
                    is_table = source.dtype == tf.resource
                    stand_ins[i] = source if is_table else tf.constant(tf.get_static_value(source))
                # A custom gradient may close over the outer tensor itself.
                values[id(placeholder)] = values[id(source)] = stand_ins[i]
            emitter = Emitter(values, store, effects=True)
            outputs = emitter.run(graph.get_operations(), graph.outputs)
            new_state = [emitter.store[slot] for slot in state_specs]
        engine_bytes = histories.of_engine_loops(graph).total
        return PureProgram(pure_graph, (args, captured, state), outputs, new_state, engine_bytes)


def _is_stopped(use: tf.Operation) -> bool:
    return {reader.type for y in use.outputs for reader in y.consumers()} == {"StopGradient"}


def _is_fixed(source: tf.Tensor, placeholder: tf.Tensor) -> bool:
    """Whether a captured tensor is a small constant that shapes or axes may depend on."""
    return source.dtype.is_integer and placeholder.op.type == "Const"


def _find_uses(graph: tf.Graph, captures: Tensors, name: str) -> dict[Slot, list[tf.Operation]]:
    """Returns the ops on each captured variable, and the random ops under `SEED`."""
    slots = bind(captures, map(Slot, range(len(captures))))
    uses: dict[Slot, list[tf.Operation]] = {}
    for op in graph.get_operations():
        for leaf, slot in operations.handle_users(op, slots):
            if leaf.type in variables.OPS and slot is not None:
                uses.setdefault(slot, []).append(leaf)
            elif leaf.type in randomness.TWINS:
                uses.setdefault(SEED, []).append(leaf)
            elif leaf.type in variables.OPS or not can_replay(leaf):
                raise CannotReplay(
                    f"{name} uses the op {leaf.type} ({leaf.name!r}), which cannot be run again "
                    f"safely in the backward pass. Move it out of {name} and pass its result in."
                )
    return uses
