"""Loops whose unknown sizes decide, at run time, whether the carry keeps its shape."""

import warnings
from unittest import mock

import pytest
import tensorflow as tf

import tf_memsave as ms
from tests import memory_probe
from tests.steps import normal
from tests.trace.loops_support import STEPS, WIDTH, compare, weights
from tf_memsave._trace.loops import sizes

SIGNATURE = [tf.TensorSpec([None, WIDTH]), tf.TensorSpec([STEPS, None, WIDTH])]


def step_around(forward):
    w = weights()

    def step(h, x):
        with tf.GradientTape() as tape:
            tape.watch([h, x])
            y = forward(h, x, w)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [h, x, w])

    return step


def scans(h, x, w):
    # The sum would differ if the carry had its full shape from the start.
    return tf.scan(lambda h, row: tf.tanh(h @ w + row + tf.reduce_sum(h)), x, h)


def stops_on_its_data(h, x, w):
    body = lambda t, h: (t + 1, tf.tanh(h @ w + x[t]))
    goes_on = lambda _, h: tf.reduce_sum(h) < 99
    return tf.while_loop(goes_on, body, (0, h), maximum_iterations=STEPS)[1]


def widens_in_a_late_branch(h, x, w):
    for t in tf.range(STEPS):
        h = tf.tanh(h @ w)
        if t > 3:
            h += x[t]
    return h


def draws(h, x, w):
    step = lambda h, row: tf.nn.dropout(h @ w, 0.3) + row
    return tf.foldl(step, x, h, parallel_iterations=1)


def nests(h, x, w):
    return tf.foldl(lambda h, row: scans(h, x * row, w)[-1], x, h)


@pytest.mark.parametrize(
    "forward",
    [
        scans,
        stops_on_its_data,
        widens_in_a_late_branch,
        draws,
        pytest.param(nests, marks=pytest.mark.slow),
    ],
)
def test_a_carry_may_be_broadcast_at_run_time(forward):
    def make_step():
        step = step_around(forward)
        # The size comes from a variable, so that one trace serves both cases.
        rows = tf.Variable(1)
        return lambda h, x: step(h[: rows.assign_add(1) // 3 + 1], x)

    h, x = normal(2, WIDTH), normal(STEPS, 2, WIDTH)
    # Seeded ops have one generator on the engine and another in the While op.
    calls = 1 if forward is draws else 2
    verdicts = compare(make_step, h, x, calls=calls, input_signature=SIGNATURE)
    assert verdicts[0] is None


def wide_step(checkpointed):
    """Nothing but a run shows that its two inputs have the same batch size."""
    w = normal(64, 64) / 16

    def cell(h, row):
        for _ in range(4):
            h = tf.tanh(h @ w + row)
        return h

    def gradient(h, x):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_sum(tf.foldl(cell, tf.transpose(x, [1, 0, 2]), h))
        return tape.gradient(loss, w)

    signature = [tf.TensorSpec([None, 64]), tf.TensorSpec([None, 60, 1])]
    step = tf.function(ms.checkpoint_gradients(gradient) if checkpointed else gradient, signature)
    h, x = normal(2048, 64), normal(2048, 60, 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The loop|tf_memsave cannot analyse")
        step.get_concrete_function()
    return lambda: step(h, x)


@pytest.mark.slow
def test_memory_is_saved_where_the_sizes_agree():
    plain, ours = (memory_probe.peak_mib(wide_step, checkpointed=x) for x in (False, True))
    assert ours < plain / 3


def starts_from_zeros(_, x, w):
    return scans(tf.zeros([tf.shape(x)[1], WIDTH]), tf.sin(x @ w), w)


def attends(memory, x, w):
    step = lambda h, row: tf.nn.softmax((h + row) @ tf.transpose(memory @ w)) @ memory
    return tf.scan(step, x, x[0])


def attends_from_its_own_start(h, x, w):
    keys, values = (tf.boolean_mask(h, h[:, 0] < limit) for limit in (98, 99))
    step = lambda h, row: tf.nn.softmax((h + row) @ tf.transpose(keys @ w)) @ values
    return tf.scan(step, x, tf.boolean_mask(x[0], x[0, :, 0] < 99))


def transposes(h, x, w):
    return tf.foldl(lambda h, _: tf.sin(tf.transpose(h)), x, x[0] @ w @ tf.transpose(h))


def slices(h, x, w):
    rows = tf.shape(x)[1]
    return tf.foldl(lambda h, _: tf.tanh(h @ w)[:rows], x, h)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (starts_from_zeros, None),
        (attends, None),
        (attends_from_its_own_start, 1),
        (transposes, 0),
        (slices, 0),
    ],
)
@pytest.mark.slow
def test_only_the_sizes_that_matter_and_may_differ_are_checked(forward, expected):
    checks, run_time_check = [], sizes.run_time_check

    def spy(*arguments):
        checks.append(run_time_check(*arguments))
        return checks[-1]

    def make_step():
        step = step_around(forward)

        def checked(h, x):
            results = step(h, x)
            if checks and expected is not None:
                tf.debugging.assert_equal(checks[0], expected)
            return results

        return checked

    h, x = normal(5, WIDTH), normal(STEPS, 2, WIDTH)
    with mock.patch.object(sizes, "run_time_check", spy):
        assert compare(make_step, h, x, input_signature=SIGNATURE) == [None]
    assert [check is None for check in checks] == [expected is None]
