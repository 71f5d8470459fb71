"""What is noted about a graph while a step is traced into it."""

import dataclasses
import itertools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_memsave._loops.requests import StandIn
from tf_memsave._schedule.steps.memory import Usage
from tf_memsave._tf import operations

_SEEDING = ("Const", "Fill", "Shape")


@dataclasses.dataclass(frozen=True)
class GradientCall:
    """One call of `GradientTape.gradient`.

    Attributes:
      start: How many ops the graph had before it.
      ops: The ops of its backward pass.
      device: The device of the replica that called it. None where there is only one replica.
      given: The caller's `output_gradients`.
      targets: What it differentiates.
    """

    start: int
    ops: list[tf.Operation]
    device: str | None
    given: Sequence[tf.Tensor]
    targets: Sequence[tf.Tensor] = ()


@dataclasses.dataclass
class GraphNotes:
    """The step's share of one graph.

    Attributes:
      start: How many ops the graph had before the step.
      is_rewritten: False if the graph is only inspected.
      is_compiled: Whether XLA compiles it. The graph itself tells only while it is traced.
      infers: Whether the step takes no gradient, and no tape around it will.
      never_runs: Whether TensorFlow is going to drop this trace for another.
      host: The device on which tensors may wait for the backward pass, if the step swaps.
      replicas: The device of each replica that is inside the step, if there are several.
      assumed_shapes: Shapes to assume for inputs, by `id`.
      is_fit: Whether Keras feeds it, so that only a short last batch differs in its size.
      batch: The batch size to assume, if one has been seen.
      stand_ins: The sweeps of the engine loops, which are built last.
      branch_usages: The planned memory of each branch that takes the gradient of a `tf.cond`.
      loops_left_alone: Why each While op is not on the loop engine, by its name.
      graphs_with_engine_loops: The step's graphs in which a plain loop is on the loop engine.
      layer_scopes: The Keras layer that was called in each name scope.
    """

    graph: tf.Graph
    start: int = 0
    is_rewritten: bool = True
    is_compiled: bool = False
    infers: bool = False
    never_runs: bool = False
    host: str | None = None
    replicas: set[str] = dataclasses.field(default_factory=set)
    calls: list[GradientCall] = dataclasses.field(default_factory=list)
    marked: list[tf.Tensor] = dataclasses.field(default_factory=list)
    assumed_shapes: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    is_fit: bool = False
    batch: int | None = None
    stand_ins: list[StandIn] = dataclasses.field(default_factory=list)
    branch_usages: dict[tf.Graph, Usage] = dataclasses.field(default_factory=dict)
    loops_left_alone: dict[str, str] = dataclasses.field(default_factory=dict)
    graphs_with_engine_loops: set[tf.Graph] = dataclasses.field(default_factory=set)
    layer_scopes: dict[str, keras.Layer] = dataclasses.field(default_factory=dict)

    def new_ops(self) -> list[tf.Operation]:
        return self.graph.get_operations()[self.start :]

    @property
    def is_planned(self) -> bool:
        return (self.infers or bool(self.calls)) and not self.never_runs

    def replica_devices(self) -> list[str]:
        if self.infers:
            return sorted(self.replicas)
        return sorted({call.device for call in self.calls if call.device is not None})

    def gradient_ops(
        self, ops: Sequence[tf.Operation]
    ) -> tuple[dict[tf.Operation, int], set[tf.Operation]]:
        """The call that made each backward op, and the ops that seed gradients.

        `ops` are the live ones, in an order in which they can run.
        """
        call_of: dict[tf.Operation, int] = {}
        seeds: set[tf.Operation] = set()
        for index, call in enumerate(self.calls):
            call_of.update(dict.fromkeys(call.ops, index))
            opening = itertools.takewhile(lambda op: op.type in _SEEDING, call.ops)
            seeds.update(op for op in opening if not op.outputs[0].dtype.is_integer)
            seeds.update(op for tensor in call.given for op in tensor.consumers())
        # The gradient of a loop or a call hands the forward op new inputs. They are forward too.
        age = {op: at for at, op in enumerate(self.graph.get_operations())}
        late = set()
        for op in reversed(ops):
            is_given_inputs = op.type in operations.COMPOUND or op in late
            for source in (tensor.op for tensor in op.inputs):
                if (
                    is_given_inputs
                    and source in call_of
                    and age[op] < self.calls[call_of[source]].start
                ):
                    del call_of[source]
                    age[source] = age[op]
                    late.add(source)
        return call_of, seeds
