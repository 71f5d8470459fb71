"""Each way to write a loop runs on the engine, and gives what the plain step gives."""

import keras
import pytest
import tensorflow as tf

from tests.trace.loops_support import STEPS, WIDTH, assert_taken, sequence


def cell(h, x, w):
    return tf.tanh(h @ w + x)


def scan(x, w):
    return tf.scan(lambda h, row: cell(h, row, w), x, tf.zeros_like(x[0]))


def reversed_scan_from_the_first_row(x, w):
    return tf.scan(lambda h, row: cell(h, row, w), x, reverse=True)


def scan_with_an_unused_output(x, w):
    def step(carry, row):
        h = cell(carry[0], row, w)
        return h, tf.reduce_sum(h, 1)

    return tf.scan(step, x, (x[0], x[0, :, 0]))[1]


def map_fn(x, w):
    signature = (tf.float32, tf.int64)
    return tf.map_fn(lambda row: (tf.sin(row @ w), tf.argmax(row, 1)), x, signature)


def folds(x, w):
    return tf.foldl(lambda h, row: cell(h, row, w), x, tf.foldr(lambda h, row: h * tf.sin(row), x))


def keras_scan(x, w):
    return keras.ops.scan(lambda h, row: (cell(h, row, w), h * row), x[0], x, reverse=True)


def keras_fori_loop(x, w):
    return keras.ops.fori_loop(1, STEPS, lambda t, h: cell(h, tf.gather(x, t), w), x[0])


def keras_while_loop(x, w):
    def body(total, h):
        return total + tf.reduce_sum(tf.abs(h)), tf.sin(h @ w + 1)

    return keras.ops.while_loop(lambda total, h: total < 20, body, (0.0, x[0]))


def for_over_a_range(x, w):
    h, rows = x[0], tf.transpose(x, [1, 0, 2])
    outputs = tf.TensorArray(x.dtype, tf.shape(x)[0])
    for t in tf.range(tf.shape(x)[0]):
        h = cell(h, rows[:, t] + rows[..., -1 - t, :1], w)
        outputs = outputs.write(t, h)
    return outputs.stack()


def for_over_a_tensor_that_appends(x, w):
    h, outputs = x[0], tf.TensorArray(x.dtype, 0, dynamic_size=True).write(0, x[1])
    for row in x:
        h = cell(h, row, w)
        outputs = outputs.write(outputs.size(), h)
    return outputs.stack()


def strides_and_windows(x, w):
    h, outputs = x[0], tf.TensorArray(x.dtype, STEPS, element_shape=x.shape[1:])
    for t in tf.range(STEPS - 1, 0, -2):
        h = cell(h, tf.reshape(x[t - 1 : t], h.shape), w)
        outputs = outputs.write(STEPS - t, h)
    return outputs.stack()


def rereads_its_last_write(x, w):
    states = tf.TensorArray(x.dtype, STEPS).write(0, x[0])
    for t in tf.range(1, STEPS):
        states = states.write(t, cell(states.read(t - 1), x[t], w))
    return states.stack()


def breaks(x, w):
    h, total, rows = x[0], 0.0, tf.transpose(x, [1, 0, 2])
    outputs = tf.TensorArray(x.dtype, STEPS, element_shape=x.shape[1:])
    for t in tf.range(STEPS):
        h = cell(h, rows[:, t], w)
        outputs = outputs.write(t, h)
        total += tf.reduce_sum(tf.abs(h))
        if total > 15:
            break
    return outputs.stack(), total


def writes_inside_branches(x, w):
    h, inputs = x[0], tf.TensorArray(x.dtype, STEPS).unstack(x)
    outputs = tf.TensorArray(x.dtype, STEPS).unstack(2 * x)
    for t in tf.range(STEPS):
        if t == STEPS - 2:
            break
        h = cell(h, inputs.read(t), w)
        if t % 2 == 0:
            outputs = outputs.write(t + 1, h)
    return outputs.stack()


def embeds_its_own_choice(x, w):
    h = x[0]
    for t in tf.range(STEPS):
        h = tf.tanh(tf.gather(w, tf.argmax(h, 1)) + h + x[tf.argmax(h[0])] * x[t])
    return h


def branches(x, w):
    h = x[0]
    for t in tf.range(STEPS):
        h = cell(h, x[t - 1], w) if t > 1 else h * 2
    return h


def nested(x, w):
    def inner(h, row):
        return tf.foldl(lambda h, column: cell(h, column[:, None], w), tf.transpose(row), h)

    return tf.scan(inner, x, x[0])


def inside_a_branch(x, w):
    return tf.cond(x[0, 0, 0] < 100, lambda: scan(x, w), lambda: x)


def inside_a_function(x, w):
    return tf.function(lambda x: scan(x, w))(x)


def custom_gradient(x, w):
    only_for_the_gradient = tf.random.uniform([]) + x[0, 0, 0]

    @tf.custom_gradient
    def sine(h):
        return tf.sin(h), lambda d: d * h * only_for_the_gradient

    return tf.scan(lambda h, row: sine(h @ w + row), x)


def never_starts(x, w):
    count = tf.cast(x[0, 0, 0] > 100, tf.int32)
    h, outputs = x[0], tf.TensorArray(x.dtype, STEPS).unstack(x)
    for t in tf.range(count):
        h = cell(h, x[t + 1], w)
        outputs = outputs.write(0, 2 * h)
    return h, outputs.stack()


_TWO_LOOPS = (folds, nested)
_ONE_LOOP = (
    scan,
    reversed_scan_from_the_first_row,
    scan_with_an_unused_output,
    map_fn,
    keras_scan,
    keras_fori_loop,
    keras_while_loop,
    for_over_a_range,
    for_over_a_tensor_that_appends,
    strides_and_windows,
    rereads_its_last_write,
    breaks,
    writes_inside_branches,
    embeds_its_own_choice,
    branches,
    inside_a_branch,
    inside_a_function,
    custom_gradient,
    never_starts,
)


@pytest.mark.parametrize("forward", [*_ONE_LOOP, *_TWO_LOOPS])
def test_a_loop_gives_the_plain_results(forward):
    assert_taken(forward, loops=2 if forward in _TWO_LOOPS else 1)


@pytest.mark.parametrize("forward", [reversed_scan_from_the_first_row, for_over_a_range])
@pytest.mark.slow
def test_length_and_batch_may_be_unknown(forward):
    assert_taken(forward, input_signature=[tf.TensorSpec([None, None, WIDTH])])


@pytest.mark.parametrize("forward", [reversed_scan_from_the_first_row, breaks])
@pytest.mark.slow
def test_under_xla(forward):
    assert_taken(forward, jit_compile=True)


def test_a_long_loop_is_compiled():
    assert_taken(scan_with_an_unused_output, sequence(70), tolerance=1e-4)


def test_a_read_that_nothing_uses_may_be_out_of_range():
    def forward(x, w):
        h = x[0]
        for t in tf.range(70):
            row, _ = x[t], x[t + 1]
            h = cell(h, row, w)
        return h

    assert_taken(forward, sequence(70), tolerance=1e-4)


def test_xla_reads_the_last_row_for_those_past_the_end():
    def forward(x, w):
        def step(t, h):
            return t + 1, cell(h, x[t] + 2 * x[t + 1] + 3 * tf.gather(x, t + 2), w)

        limit = STEPS + 1
        return tf.while_loop(lambda t, _: t < limit, step, (0, x[0]), maximum_iterations=limit)

    assert_taken(forward, 0.2 * sequence(), jit_compile=True)
