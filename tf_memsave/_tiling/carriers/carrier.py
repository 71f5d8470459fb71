"""What the pass asks of a forward op that carries a state, and of the ops of its gradient."""

import abc
from collections.abc import Hashable, Mapping
from typing import TypeAlias

import tensorflow as tf

from tf_memsave._analysis.inference import Inference
from tf_memsave._analysis.lengths import Lengths
from tf_memsave._analysis.shapes import Shapes
from tf_memsave._ops.axes import Axes, Labels
from tf_memsave._schedule.loops.plan import Sizes
from tf_memsave._tf.aliases import Gradients, Index, Tensors

TIME = "time"
Outputs: TypeAlias = dict[int, tf.Tensor]


class Carrier(abc.ABC):
    """Its ops run in chunks together or not at all. `inputs` always stand for those of one op.

    Attributes:
      ops: The forward op, and then the backward ones.
      reads: For an op that stands for a chain of ops, the inputs of that chain.
      state_key: Carriers that have the same one have the same state, as a gate and its value do.
    """

    ops: list[tf.Operation]
    reads: Mapping[tf.Operation, Tensors] = {}
    state_key: Hashable = None

    @abc.abstractmethod
    def rule(self, op: tf.Operation, known: Inference) -> Axes: ...

    @abc.abstractmethod
    def sizes(self, shapes: Shapes) -> Sizes | None:
        """What it needs at the shapes that the step is planned for, if that can be told."""

    @abc.abstractmethod
    def first_state(self, op: tf.Operation, inputs: Tensors, lengths: Lengths) -> Gradients:
        """What `op` carries into its first chunk. Inputs that come in chunks may be None."""

    @abc.abstractmethod
    def run_forward(
        self, inputs: Tensors, state: Tensors, span: Index | None, saves: bool
    ) -> tuple[Outputs, Tensors, Tensors]:
        """Returns the outputs, the next state, and the reserve if it `saves`.

        `span` is the length of a whole chunk, where this one may be shorter.
        """

    @abc.abstractmethod
    def run_backward(
        self,
        op: tf.Operation,
        inputs: Tensors,
        reserve: Tensors,
        d_state: Gradients,
        span: Index | None,
        is_replay: bool = False,
    ) -> tuple[Outputs, Gradients]:
        """Returns the outputs, and the gradient of the state before the chunk.

        If it `is_replay`, the weights have had their gradients.
        """

    def last_outputs(self, op: tf.Operation, state: Gradients) -> Outputs:
        """The outputs of `op` that come from its last state."""
        return {}

    def blanks(self, op: tf.Operation) -> int:
        """How many of the first inputs of `op` have no value."""
        return 0

    def _axes(
        self, op: tf.Operation, inputs: dict[int, Labels], outputs: dict[int, Labels]
    ) -> Axes:
        is_forward = op is self.ops[0]
        return Axes(
            inputs,
            outputs,
            fixed={label for own in (*inputs.values(), *outputs.values()) for label in own}
            - {TIME},
            sums=True,
            positional={TIME},
            direction=1 if is_forward else -1,
            forward=None if is_forward else self.ops[0],
            partners=self.ops,
        )
