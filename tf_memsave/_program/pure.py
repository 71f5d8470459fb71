"""A traced function with no state and no captures, ready to be emitted any number of times."""

import functools
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_memsave._ops import histories, timing
from tf_memsave._program import signature
from tf_memsave._program.emitter import Emitter, bind
from tf_memsave._program.rule import Rule, Tensors, specs_of
from tf_memsave._schedule.devices import Device


class PureProgram:
    """`(args, captured, state) -> (outputs, state)`, as a graph of stateless ops.

    Attributes:
        ops: those of the graph, which has the tensors `inputs`, `outputs` and `new_state`.
        engine_bytes: what the engine loops inside it take while their gradients are taken.
    """

    def __init__(
        self,
        graph: tf.Graph,
        inputs: tuple[Tensors, Tensors, Tensors],
        outputs: Tensors,
        new_state: Tensors,
        engine_bytes: int = 0,
    ) -> None:
        self._graph, self.engine_bytes = graph, engine_bytes
        self.ops = graph.get_operations()
        self.inputs, self.outputs, self.new_state = inputs, outputs, new_state
        self._inputs = [tensor for group in inputs for tensor in group]
        self._results = [*outputs, *new_state]
        self.arg_specs, self.captured_specs, self.state_specs = map(specs_of, inputs)
        self.output_specs = specs_of(outputs)
        self._rules: dict[Hashable, Rule] = {}

    def __call__(
        self, args: Tensors, captured: Tensors, state: Tensors, first_run: bool = True
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Emits the ops into the default graph, with assertions and prints if `first_run`."""
        emitter = Emitter(bind(self._inputs, [*args, *captured, *state]), effects=first_run)
        results = emitter.run(self.ops, self._results)
        count = len(self.output_specs)
        return results[:count], [tf.stop_gradient(value) for value in results[count:]]

    @property
    def op_types(self) -> tuple[str, ...]:
        return tuple(op.type for op in self.ops)

    def seconds(self, device: Device) -> float:
        """The time of one run, with nominal lengths for any that are unknown."""
        return timing.seconds_of(self.ops, histories.AsTraced(), device)

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for two programs only if they are the same computation."""
        counts = len(self.arg_specs), len(self.captured_specs), len(self.output_specs)
        return counts, signature.of_graph(self._graph, self._inputs, self._results)

    def differentiate(self, args: Sequence[bool], captured: Sequence[bool]) -> Rule:
        """The forward and backward halves of the gradient with respect to the chosen inputs."""
        key = tuple(args), tuple(captured)
        if key not in self._rules:
            specs = self.arg_specs, self.captured_specs, self.state_specs
            self._rules[key] = Rule(self, specs, [*args, *captured])
        return self._rules[key]
