"""A loop whose condition and body TensorFlow has traced, and which has no While op yet."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_memsave._tf import operations

# `tf.while_loop` puts these two before the user's loop variables. The limit is -1 if there is none.
STEP_NUMBER, MAXIMUM_ITERATIONS = 0, 1


class LeftAlone(Exception):
    """The loop stays a While op. The message says why, as a clause that can follow "because"."""


class TracedWhile:
    """The inputs of both graphs, the outputs of the body and `starts` share their positions.

    Attributes:
        starts: the loop variables before the first step, then the tensors that the graphs capture.
        invariants: the positions that the body hands on unchanged.
    """

    def __init__(
        self, name: str, starts: Sequence[tf.Tensor], cond: tf.Graph, body: tf.Graph
    ) -> None:
        self.name, self.starts, self.cond, self.body = name, list(starts), cond, body
        self._positions = {id(t): i for graph in (cond, body) for i, t in enumerate(graph.inputs)}
        self._operands: dict[int, tf.Tensor] = {}
        self.ops = [*self._with_branches(cond), *self._with_branches(body)]
        self.invariants = {i for i, t in enumerate(body.outputs) if self.position(t) == i}

    def origin(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor that `tensor` is a mere copy of, which may be outside its branch."""
        while True:
            if id(tensor) in self._operands:
                tensor = self._operands[id(tensor)]
            elif tensor.op.type == "Identity" and not operations.has_custom_gradient(tensor.op):
                tensor = tensor.op.inputs[0]
            else:
                return tensor

    def position(self, tensor: tf.Tensor) -> int | None:
        """Which input of the condition or the body `tensor` is a copy of, if any."""
        return self._positions.get(id(self.origin(tensor)))

    def leaves(self) -> Iterator[tf.Operation]:
        for graph in (self.cond, self.body):
            for op in graph.get_operations():
                yield from operations.leaves(op)

    def _with_branches(self, graph: tf.Graph) -> Iterator[tf.Operation]:
        for op in graph.get_operations():
            yield op
            for branch in operations.subgraphs(op) if op.type in operations.BRANCHES else ():
                self._operands.update(zip(map(id, branch.inputs), operations.operands(op)))
                yield from self._with_branches(branch)
