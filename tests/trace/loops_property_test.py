"""Random loops give what the plain step gives, and trip counts are those of running the loop."""

import itertools
import operator
import random
from unittest import mock

import pytest
import tensorflow as tf

from tests.trace.loops_support import STEPS, assert_taken
from tf_memsave._tf import internals
from tf_memsave._trace.loops.counters import Counters
from tf_memsave._trace.loops.traced_while import TracedWhile

_OPS = (
    lambda a, b, w: tf.tanh(a @ w + b),
    lambda a, b, w: tf.sin(a) * tf.cos(b),
    lambda a, b, w: tf.nn.softmax(a + b),
    lambda a, b, w: tf.nn.silu(a) / 2 - tf.stop_gradient(b) / 2,
    lambda a, b, w: tf.concat([a[:, 1:], b[:, :1]], 1),
    lambda a, b, w: a - tf.reduce_max(b, 1, keepdims=True),
    lambda a, b, w: tf.nn.dropout(a, 0.25) - b,
    lambda a, b, w: tf.gather(w, tf.argmax(a, 1)) + b,
    lambda a, b, w: tf.cond(a[0, 0] > b[0, 0], lambda: a @ w, lambda: -b),
)
_READS = (
    lambda x, items, t: x[t],
    lambda x, items, t: x[-1 - t],
    lambda x, items, t: tf.gather(x, STEPS - 1 - t),
    lambda x, items, t: items.read(t),
)


def random_loop(seed):
    rng = random.Random(seed)
    reads = rng.sample(_READS, 2)
    carries = rng.randint(1, 3)
    known = carries + len(reads)
    ops = [(rng.choice(_OPS), *rng.choices(range(known + i), k=2)) for i in range(6)]
    handed_on = rng.choices(range(known - 1, known + len(ops)), k=carries + 1)
    low, high, stride = rng.randint(0, 1), STEPS - rng.randint(0, 1), rng.choice([1, 2, -1, -2])
    stops_early, slope = rng.random() < 0.4, rng.choice([0, 1, 1, -1])

    @tf.autograph.experimental.do_not_convert
    def forward(x, w):
        items = tf.TensorArray(x.dtype, STEPS).unstack(x / 2)

        def goes_on(t, state, _):
            is_inside = t < high if stride > 0 else t >= low
            return is_inside & ((t != 3) | (state[0][0, 0] > 50)) if stops_early else is_inside

        def body(t, state, outputs):
            values = [*state, *(read(x, items, t) for read in reads)]
            for op, a, b in ops:
                values.append(op(values[a], values[b], w))
            *state, y = (values[i] for i in handed_on)
            return t + stride, state, outputs.write(slope * t + (slope < 1) * (STEPS - 1), y)

        outputs = tf.TensorArray(x.dtype, STEPS, element_shape=x.shape[1:])
        start = low if stride > 0 else high - 1, [x[i] for i in range(carries)], outputs
        t, state, outputs = tf.while_loop(goes_on, body, start, parallel_iterations=1)
        return t, state, outputs.stack()

    return forward


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.slow) for i in range(4, 8))]
)
def test_a_random_loop_gives_the_plain_results(seed):
    assert_taken(random_loop(seed))


def test_trip_counts_are_those_of_running_the_loop():
    tests = (operator.lt, operator.le, operator.gt, operator.ge)
    cases = [
        (test, stride, stop)
        for test, stride, stop in itertools.product(tests, (1, 3, -2), (-7, 2, 8))
        if (stride > 0) == (test in tests[:2])
    ]
    counts = []

    def count(starts, cond, body, name, **_):
        trips = Counters(TracedWhile(name, starts, cond, body)).trip_count()
        assert trips.is_exact
        counts.append(trips.most)
        return starts

    @tf.function(autograph=False)
    def all_counts(zero):
        for (test, stride, stop), unknown in itertools.product(cases, (0, zero)):
            tf.while_loop(
                lambda t, test=test, stop=stop + unknown: test(t, stop),
                lambda t, stride=stride: [t + stride],
                [2],
                maximum_iterations=6,
            )
        return counts

    with mock.patch.object(*internals.WHILE_OP_BUILDER, count):
        found = [int(n) for n in all_counts(tf.constant(0))]
    expected = [sum(test(2 + i * stride, stop) for i in range(6)) for test, stride, stop in cases]
    assert found[::2] == found[1::2] == expected
    assert all(isinstance(n, int) for n in counts[::2])
