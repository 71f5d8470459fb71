"""Expressions in unknown lengths, against the same arithmetic on numbers."""

import itertools
import operator
import random

import pytest
import tensorflow as tf

from tf_memsave._analysis.lengths import Lengths
from tf_memsave._ops import extents
from tf_memsave._ops.extents import Extent

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (extents.longest, max),
    (extents.shortest, min),
]


def drawn(rng, unknowns, depth):
    """An extent, and a function that gives its value."""
    if not depth or rng.random() < 0.15:
        index, number = rng.randrange(len(unknowns) + 1), rng.randint(-3, 6)
        if index == len(unknowns):
            return Extent(number), lambda _: number
        return unknowns[index], lambda lengths: lengths[index]
    a, value_a = drawn(rng, unknowns, depth - 1)
    if rng.random() < 0.35:
        divisor = rng.randint(1, 6)
        return a // divisor, lambda lengths: value_a(lengths) // divisor
    (b, value_b), (on_extents, on_numbers) = drawn(rng, unknowns, depth - 1), rng.choice(OPERATIONS)
    return on_extents(a, b), lambda lengths: on_numbers(value_a(lengths), value_b(lengths))


def evaluated(extent, values):
    def value(own):
        return (
            values.get(own)
            if own.tensor is not None
            else own.computed([evaluated(p, values) for p in own.parts])
        )

    return extent.substituted(lambda own: Extent(value(own))).static


@pytest.mark.parametrize("seed", range(4))
def test_an_expression_has_its_value_and_keeps_its_bounds(seed):
    rng = random.Random(seed)
    unknowns = [extents.of_axis(tf.zeros([n, 0]), 0) for n in (7, 12)]
    for trial in range(150):
        extent, value = drawn(rng, unknowns, 4)
        low, high = extents.bounds(extent)
        for lengths in itertools.product([0, 1, 5, 18], repeat=2):
            values = {own.unknowns[0]: n for own, n in zip(unknowns, lengths)}
            assert low <= evaluated(extent, values) == value(lengths) <= high
        if trial < 20:
            assert int(Lengths([extent], {}).exact(extent)) == value((7, 12))


def test_equal_expressions_are_seen_to_be_equal():
    n = extents.of_axis(tf.zeros([7]), 0)
    assert (n - 3) // 2 + 2 == (n + 1) // 2
    assert n // 2 // 3 == n // 6
    padding = -n - (-n // 4) * 4
    assert extents.bounds(padding) == (0, 3)
    assert (n + padding) // 4 * 4 - padding == n


@pytest.mark.parametrize(("length", "holds"), [(6, True), (7, False)])
def test_what_is_assumed_is_checked(length, holds):
    n = extents.of_axis(tf.zeros([length]), 0)
    assert extents.assume_equal(n // 2 * 2, n) and not extents.assume_equal(n + 1, n)
    assert bool(tf.reduce_all(Lengths([n // 2 * 2], {}).assumptions())) is holds
