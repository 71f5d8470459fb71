"""Finds what makes the update of one weight wait for the gradients of the others."""

from collections.abc import Set

import tensorflow as tf

from tf_memsave._schedule.steps.dataflow import Dataflow, Kind, Value
from tf_memsave._tf import operations


class Updates:
    """Follows the gradients of weights through the optimizer.

    Attributes:
      branches: The optimizer's own, as for gradient accumulation and loss scaling.
      are_scaled_together: Whether a scalar made of several gradients, such as their global norm,
        goes into an update.
    """

    def __init__(self, dataflow: Dataflow, of_weights: Set[int]) -> None:
        """`of_weights` are the tensors that are sized as weights, by `id`."""
        self.branches: set[tf.Operation] = set()
        self.are_scaled_together = False
        made_of: dict[Value, set[Value]] = {}
        for node in dataflow.nodes:
            results = [value for value in node.outputs if value.tensor is not None]
            weights = [value for value in results if id(value.tensor) in of_weights]
            read = [value for value in node.inputs if value in made_of]
            if node.gradient_call is not None:
                made_of |= {value: {value} for value in weights}
            elif node.kind is Kind.FORWARDING:
                made_of |= {y: made_of[x] for x, y in zip(node.inputs, results) if x in made_of}
            elif node.op.type in operations.BRANCHES and read:
                self.branches.add(node.op)
            elif read:
                made_of |= dict.fromkeys(results, set().union(*map(made_of.__getitem__, read)))
                scalars = (value for value in read if value.tensor.shape.rank == 0)
                if weights and any(len(made_of[value]) > 1 for value in scalars):
                    self.are_scaled_together = True
