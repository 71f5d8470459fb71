"""State, randomness and tapes mean the same with a loop on the engine, and what is left alone."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, gradient_step, normal
from tests.trace.loops_forms_test import cell, scan, scan_with_an_unused_output
from tests.trace.loops_support import (
    STEPS,
    WIDTH,
    assert_taken,
    compare,
    sequence,
    step_around,
    weights,
)
from tf_memsave._trace.loops import replace


def test_variables_are_read_and_assigned_in_program_order():
    def make_step():
        norm, dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.4, seed=1)
        norm.build((None, WIDTH))
        count = tf.Variable(0.0, trainable=False)

        def forward(x, w):
            count.assign_add(0.5)
            h = x[0]
            for row in x:
                h = dropout(norm(cell(h, row, w), training=True), training=True) + count
                count.assign_add(0.25)
            count.assign(count / 2)
            return h, *(tf.identity(v.value) for v in norm.non_trainable_weights), count + 0

        return step_around(forward)

    assert compare(make_step, normal(STEPS, 5, WIDTH), calls=2, tolerance=1e-4) == [None]


def seeded_dropout(x, w):
    def step(h, row):
        return tf.nn.dropout(cell(h, row, w), 0.3) + tf.random.normal(tf.shape(h), seed=3)

    # Several steps in flight could take their turns at a generator in any order.
    return tf.scan(step, x, parallel_iterations=1)


def samples_until_done(x, w):
    def step(total, h):
        choice = tf.random.categorical(h, 1)[:, 0]
        return total + tf.reduce_sum(choice), cell(h, tf.gather(w, choice), w)

    return tf.while_loop(lambda total, _: total < 12, step, (np.int64(0), x[0]))


@pytest.mark.parametrize("forward", [seeded_dropout, samples_until_done])
def test_seeded_draws_are_those_of_the_plain_step(forward):
    assert_taken(forward, calls=2, input_signature=[tf.TensorSpec([STEPS, None, WIDTH])])


def test_the_gradient_of_unseeded_dropout_uses_the_masks_of_the_forward_pass():
    tf.random.set_seed(None)

    @tf.function
    @ms.checkpoint_gradients
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.map_fn(lambda row: tf.nn.dropout(row, 0.5), x)
        return y, tape.gradient(y, x)

    x = tf.ones([40, 4096])
    (y, gradient), (other, _) = step(x), step(x)
    assert "memsave_loop" in str(step.get_concrete_function(x).graph.get_operations())
    np.testing.assert_array_equal(gradient, y)
    assert np.any(y[0] != y[1]) and np.any(y != other)


def test_the_body_runs_once():
    runs = []
    assert_taken(lambda x, w: tf.scan(lambda h, row: runs.append(0) or cell(h, row, w), x))
    assert len(runs) == 2  # Once for each side.


def test_unconnected_and_unwatched_inputs_get_what_a_while_op_gives():
    def make_step():
        w, stopped, frozen = weights(), weights(2), tf.Variable(1.0, trainable=False)

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                unread, paused = 2 * x[0], x[1]
                with tape.stop_recording():
                    rows = tf.TensorArray(x.dtype, STEPS).unstack(x)
                    ignored = scan(x, w)

                def body(t, h, other):
                    h = cell(h, rows.read(t), w + tf.stop_gradient(stopped)) * frozen
                    return t + 1, h + paused, other + unread

                _, h, _ = tf.while_loop(lambda t, *_: t < STEPS, body, (0, x[0], x[2]))
                loss = h + ignored[-1]
            return tape.gradient(loss, [x, w, stopped, frozen, unread])

        return step

    assert compare(make_step, sequence()) == [None]


def second_order(x, w):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = scan(x, w)
        penalty = tf.square(inner.gradient(y, x))
    return outer.gradient(penalty, w)


def jacobian(x, w):
    with tf.GradientTape() as tape:
        last = scan(x, w)[-1, 0]
    return tape.jacobian(last, w)


def tapes_that_saw_different_ops(x, w):
    with tf.GradientTape() as early:
        early.watch(x)
        rows = tf.TensorArray(x.dtype, STEPS).unstack(x)
        with tf.GradientTape(watch_accessed_variables=False) as late:
            late.watch([x, w])
            h = keras.ops.fori_loop(0, STEPS, lambda t, h: cell(h, rows.read(t), w), x[0])
    return late.gradient(h, [x, w]), early.gradient(h, [x, w])


def tape_inside_a_loop(x, w):
    total = tf.zeros_like(w)
    for scale in tf.range(1.0, 3.0):
        with tf.GradientTape() as tape:
            y = scan(scale * x, w)
        total += tape.gradient(y, w)
    return total


@pytest.mark.parametrize(
    "step", [second_order, jacobian, tapes_that_saw_different_ops, tape_inside_a_loop]
)
def test_tapes(step):
    w = weights()
    assert compare(lambda: lambda x: step(x, w), sequence()) == [None]


@pytest.mark.parametrize(
    "check",
    [lambda h: tf.debugging.assert_less(h, 1e3), lambda h: tf.debugging.check_numerics(h, "h")],
)
def test_a_check_in_the_body_fires(check):
    def checked(h, row):
        check(row)
        return h * row

    step = ms.checkpoint_gradients(step_around(lambda x, w: tf.foldl(checked, x, w[:1, :1] * x[0])))
    step, x = tf.function(step), np.ones([40, 4096, 1], np.float32)
    step(x)
    assert "memsave_loop" in str(step.get_concrete_function(x).graph.get_operations())
    x[20] = np.inf
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(x)


@pytest.mark.slow
def test_an_output_that_the_step_does_not_use_takes_no_memory_yet_stays_right():
    w, x, leaked = tf.Variable(normal(64, 64) / 8), normal(512, 64, 64), []
    layers = [keras.layers.Dense(64, "tanh") for _ in range(8)]

    def step(x):
        with tf.GradientTape() as tape:
            start = tf.zeros([64, 64, 8]), x[0]
            states, y = tf.scan(advance, x, start)
            leaked[:] = [states]
            y = y[-1]
            for layer in layers:
                y = layer(y)
        return tape.gradient(y, w)

    def advance(carry, row):
        state = tf.tanh(carry[0] + (row @ w)[..., None])
        return state, tf.reduce_mean(state, 2)

    def with_leak(step):
        return tf.function(lambda x: (step(x), leaked[0][100]))

    ours = ms.checkpoint_gradients(step)
    assert_close(with_leak(ours)(x), with_leak(step)(x), 1e-4)
    assert ms.inspect(step, (x,)).peak_bytes_after < 512 * 64 * 64 * 8 * 4


def test_a_tape_around_the_step_differentiates_it_again():
    results, x = [], sequence()
    for decorate in (lambda step: step, ms.checkpoint_gradients):
        step = tf.function(
            decorate(step_around(scan_with_an_unused_output)),
            input_signature=[tf.TensorSpec([STEPS, None, WIDTH])],
        )
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, (_, gradient) = step(x)
            loss = tf.reduce_sum(y) + tf.reduce_sum(gradient**2)
        results.append(tape.gradient(loss, x))
    assert_close(*results)


def test_replicas():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        step = step_around(scan)
    shards = strategy.experimental_distribute_values_from_function(
        lambda context: sequence(seed=context.replica_id_in_sync_group)
    )

    def make_step():
        return lambda x: strategy.experimental_local_results(strategy.run(step, (x,)))

    assert compare(make_step, shards) == [None, None]


@pytest.mark.slow
def test_a_keras_2_layer_with_a_mask_and_dropout():
    tf_keras = pytest.importorskip("tf_keras")

    def make_step():
        tf_keras.utils.set_random_seed(0)
        layers = [tf_keras.layers.Masking(), tf_keras.layers.GRU(4, go_backwards=True, dropout=0.2)]
        return gradient_step(tf_keras.Sequential([tf_keras.Input((STEPS, WIDTH)), *layers]))

    x = normal(2, STEPS, WIDTH) * tf.sequence_mask([4, STEPS], dtype=tf.float32)[..., None]
    assert compare(make_step, x) == [None]


def test_a_call_whose_loop_is_on_the_engine_is_not_named_as_unhandled():
    # Keras 2 wraps its LSTM and GRU in such a function, which must stay a call.
    wrapped = tf.function(scan, experimental_attributes={"api_implements": "scan"})
    report = ms.inspect(step_around(wrapped), (tf.TensorSpec([32, 8192, WIDTH]),))
    assert not any("The call" in remark for remark in report.unhandled)


def test_a_budget_shrinks_a_plain_loop():
    w = tf.Variable(normal(256, 256) / 16)

    def step(h):
        with tf.GradientTape() as tape:
            h = keras.ops.fori_loop(0, 4096, lambda _, h: tf.tanh(h @ w), h)
        return tape.gradient(h, w)

    arguments = (tf.TensorSpec([256, 256]),)
    free = ms.inspect(step, arguments)
    assert free.peak_bytes_after < free.peak_bytes_before / 8
    budget = free.peak_bytes_after // 2
    assert ms.inspect(step, arguments, memory_budget=budget).peak_bytes_after <= budget


def grows(x, w):
    h = x[0]
    for row in x:
        h = tf.concat([h, tf.tanh(row @ w)], 0)
    return h


def draws_more_at_each_step(x, w):
    h = x[0]
    for t in tf.range(1, STEPS):
        # Steps in parallel would race for the seeded draws.
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        h = cell(h, tf.reduce_sum(tf.nn.dropout(x[:t], 0.5), 0), w)
    return h


def calls_python(x, w):
    def step(h, row):
        return cell(h, row, w) + tf.reshape(tf.py_function(lambda: 1.0, [], tf.float32), [])

    return tf.scan(step, x)


def draws_in_a_branch(x, w):
    def step(h, row):
        return cell(h, tf.cond(row[0, 0] > 0, lambda: tf.nn.dropout(row, 0.5), lambda: row), w)

    return tf.scan(step, x, parallel_iterations=1)


def reads_far_back(x, w):
    states = tf.TensorArray(x.dtype, STEPS).unstack(x)
    for t in tf.range(2, STEPS):
        states = states.write(t, cell(states.read(t - 2), x[t], w))
    return states.stack()


def vectorized(x, w):
    def times_a_power(row):
        return row @ keras.ops.fori_loop(0, 3, lambda _, power: power @ matrix, matrix)

    matrix = tf.identity(w)
    return tf.vectorized_map(times_a_power, x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (grows, "shape"),
        (draws_more_at_each_step, "shape"),
        (calls_python, "EagerPyFunc"),
        (draws_in_a_branch, "seeded RandomUniform"),
        (reads_far_back, "item of the step before"),
        (vectorized, "vectorized map"),
    ],
)
def test_a_loop_that_cannot_be_taken_is_left_alone(forward, reason):
    shape = [STEPS, None if forward is grows else 2, WIDTH]
    verdicts = compare(
        lambda: step_around(forward), sequence(), input_signature=[tf.TensorSpec(shape)]
    )
    assert verdicts and all(reason in verdict for verdict in verdicts)


def test_the_report_names_the_loops_that_are_taken_and_says_why_others_are_not():
    def forward(x, w):
        tiny = tf.map_fn(tf.sin, x[:3], name="tiny")
        return tiny, tf.scan(lambda h, row: cell(h, row, w), x, name="long")

    report = ms.inspect(step_around(forward), (tf.TensorSpec([4096, 256, WIDTH]),))
    assert report.loops == ['the loop "long/while"']
    assert (
        'The loop "tiny/while" is left alone, because it holds too little to gain.'
        in report.unhandled
    )


def test_a_failure_in_the_pass_leaves_the_loop_alone_with_one_warning(monkeypatch):
    monkeypatch.setattr(replace, "run_loop", lambda *_: {}["unheard of"])
    x = normal(64, 512, WIDTH)
    with pytest.warns(UserWarning) as caught:
        ours = ms.checkpoint_gradients(step_around(scan))(x)
    assert_close(ours, tf.function(step_around(scan))(x))
    [message] = [str(w.message) for w in caught if "cannot analyse" in str(w.message)]
    assert message.startswith('tf_memsave cannot analyse the op "scan/while"')


def test_a_gathered_variable_gets_the_kind_of_gradient_that_a_while_op_gives():
    # Some optimizers update only the rows that a sparse gradient names. `compare` checks the kind.
    assert_taken(lambda x, w: tf.map_fn(lambda row: row * tf.gather(w, tf.argmax(row, 1)), x))


@pytest.mark.parametrize("slow_step", ["before", "inside"])
def test_prints_keep_their_order(slow_step, tmp_path):
    def zero(place):
        def compute():
            time.sleep(0.2 * (place == slow_step))
            return np.float32(0)

        return tf.reshape(tf.numpy_function(compute, [], tf.float32, stateful=False), [])

    def say(word, value=0):
        tf.print(word, value, output_stream=f"file://{tmp_path}/said")

    def step(x):
        say("before", zero("before"))
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = x[0] + zero("inside")
            for row in x:
                say("inside")
                h = tf.tanh(h + row)
        say("after")
        return tape.gradient(h, x)

    x = normal(8, 64, 256)
    assert ms.inspect(step, (x,)).loops
    ms.checkpoint_gradients(step)(x)
    said = (tmp_path / "said").read_text().split()[::2]
    assert said == ["before", *["inside"] * 8, "after"]


def test_second_order_under_xla_of_a_loop_that_stops_on_its_data():
    def make_step():
        w = weights()

        def body(size, h, seen):
            h = cell(h, h, w)
            return size + 1 + tf.reduce_mean(h) ** 2, h, seen + h

        def step(x):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    start = 0.0, x[0], x[1]
                    y = tf.while_loop(lambda size, *_: size < 4, body, start, maximum_iterations=9)
                penalty = tf.square(inner.gradient(y[2], x))
            return penalty, outer.gradient(penalty, w)

        return step

    assert compare(make_step, sequence(), tolerance=1e-4, jit_compile=True) == [None]


def test_tf_gradients_of_the_gradient_of_an_embedding():
    table, w = tf.Variable(normal(50, WIDTH)), weights()

    def advance(h, row):
        return cell(h, tf.gather(table, tf.argmax(row, -1)), w)

    def step(x):
        with tf.GradientTape():
            h = tf.foldl(advance, x, x[0])
        return tf.gradients(tf.square(tf.gradients(h, table)[0]), w)

    assert compare(lambda: step, sequence()) == [None]

    @tf.function
    def of_each_slice(x):  # Only our own loops give slices.
        h, _ = ms.scan(lambda h, row: (advance(h, row), None), x[0], x)
        return tf.gradients(tf.square(tf.gradients(h, table)[0].values), w)

    with pytest.raises(tf.errors.InvalidArgumentError, match="only as a whole"):
        of_each_slice(sequence())
