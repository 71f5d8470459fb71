"""Memory at other shapes, against a simulation of the schedule at those shapes."""

import random

import numpy as np
import pytest

from tf_memsave._schedule.steps import memory
from tf_memsave._schedule.steps.dataflow import Kind, Node, Value
from tf_memsave._schedule.steps.resizing import ResizableUsage

SIZES = [
    lambda batch, length: 4096,
    lambda batch, length: 64 * batch,
    lambda batch, length: 8 * batch * (length - 2),
    lambda batch, length: batch * (length // 4),
    lambda batch, length: length * length,
    lambda batch, length: 2 * batch * length * length,
    lambda batch, length: batch * batch,
]


def random_schedule(seed, shape):
    """A value's `tensor`, and a node's `op`, is the index of its size in `SIZES`."""
    rng, nodes, values = random.Random(seed), [], []
    for _ in range(40):
        inputs = rng.sample(values[-8:], min(len(values), 2))
        kind = rng.choice([Kind.OTHER, Kind.ELEMENTWISE, Kind.VIEW]) if inputs else Kind.OTHER
        row = rng.randrange(len(SIZES)) if kind is Kind.OTHER else inputs[0].tensor
        values.append(Value(SIZES[row](*shape), row))
        own = rng.randrange(len(SIZES))
        scratch = SIZES[own](*shape) * (rng.random() < 0.2)
        nodes.append(Node(own, tuple(inputs), (values[-1],), kind, scratch=scratch))
    return memory.simulate(nodes, values[-1:])


@pytest.mark.parametrize("seed", range(10))
def test_the_peak_at_another_shape_is_that_of_a_simulation_there(seed):
    def row_of(part):
        return part.op if isinstance(part, Node) else part.tensor

    usage = ResizableUsage(random_schedule(seed, (8, 1024)), (), row_of)
    for shape in [(3, 20), (40, 5000)]:
        [moment] = usage.moments(np.array([size(*shape) / size(8, 1024) for size in SIZES]))
        assert moment.other_bytes == pytest.approx(random_schedule(seed, shape).peak, abs=2)
