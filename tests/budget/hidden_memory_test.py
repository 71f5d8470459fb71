"""What no tensor of the step's own graph shows: branches, inner loops and slices of a gradient."""

import re
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from benchmarks import peak
from tests import memory_probe, processes
from tests.steps import assert_close, normal
from tf_memsave._ops import table
from tf_memsave._schedule import devices

W = tf.Variable(0.9)
START = normal(256, 256)
STATE_BYTES = 256 * 256 * 4


def gradient_of(function, weight=W):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(function())
        return tape.gradient(loss, weight)

    return step


def smallest_budget(run):
    with pytest.raises(ValueError, match="smallest budget that works") as refusal:
        run()
    amount, unit = re.search(r"works is ([\d.]+)(\w+)", str(refusal.value)).groups()
    return float(amount) * {"KiB": 2**10, "MiB": 2**20}[unit]


def looked_up(loop, table, rows, steps):
    def step(h):
        return tf.tanh(h + tf.reduce_mean(tf.gather(table, rows), 0))

    if loop is ms.scan:
        return ms.scan(lambda h, _: (step(h), None), tf.zeros(32), length=steps)[0]
    return loop(lambda i, _: i < steps, lambda i, h: (i + 1, step(h)), (0, tf.zeros(32)))[1]


@pytest.mark.parametrize(("steps", "slices"), [(3, 12), (40, 3)])
@pytest.mark.parametrize("loop", [ms.scan, ms.while_loop])
def test_slices_are_added_up_where_they_would_outgrow_the_table(loop, steps, slices):
    table, rows = tf.Variable(0.1 * normal(16, 32)), tf.constant([9, 2, 9, 5])
    ours = tf.function(gradient_of(lambda: looked_up(loop, table, rows, steps), table))()
    assert len(ours.indices) == slices and set(ours.indices.numpy()) == {2, 5, 9}
    assert_close(ours, gradient_of(lambda: looked_up(tf.while_loop, table, rows, steps), table)())


def many_lookups():
    table, rows = tf.Variable(normal(512, 32)), tf.range(4096) % 512
    return tf.function(gradient_of(lambda: looked_up(ms.scan, table, rows, 200), table))


@pytest.mark.slow
def test_100_mib_of_slices_do_not_pile_up():
    assert memory_probe.peak_mib(many_lookups) < 6


def plain_loop(h, steps):
    return tf.while_loop(lambda i, _: i < steps, lambda i, h: (i + 1, tf.tanh(h * W)), (0, h))[1]


def engine_loop(h, steps):
    return ms.scan(lambda h, _: (tf.tanh(h * W), None), h, length=steps, segment_length=1)[0]


def layers(h, steps):
    for _ in range(steps):
        h = tf.tanh(h * W)
    return h


def in_a_branch(function):
    return lambda h, steps: tf.cond(h[0, 0] < 9, lambda: function(h, steps), lambda: h)


@pytest.mark.parametrize("inner", [plain_loop, engine_loop, in_a_branch(layers)])
def test_a_loops_budget_counts_what_its_body_holds_inside(inner):
    def outer():
        return ms.scan(lambda h, _: (inner(h, 40), None), START, length=3, memory_budget=1)[0]

    # Every inner step keeps its state, and a branch the product as well.
    assert 40 <= smallest_budget(tf.function(gradient_of(outer))) / STATE_BYTES <= 95


def test_a_steps_budget_counts_what_a_branch_holds():
    step = gradient_of(lambda: in_a_branch(engine_loop)(START, 40))
    least = smallest_budget(ms.checkpoint_gradients(step, memory_budget=1))
    assert 40 <= least / STATE_BYTES <= 60
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="The budget leaves out")
        assert_close(ms.checkpoint_gradients(step, memory_budget=int(least))(), step(), 1e-4)


def endless_loop(steps=1000):
    go_on, body = lambda i, _: i < tf.identity(steps), lambda i, h: (i + 1, tf.sin(h * W + 0.1))
    return gradient_of(lambda: ms.while_loop(go_on, body, (0, START))[1])


def test_a_loop_with_no_limit_gets_a_share_of_the_budget():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="The budget leaves out")
        ours = ms.checkpoint_gradients(endless_loop(40), memory_budget="8MiB")()
    np.testing.assert_allclose(ours, endless_loop(40)(), rtol=1e-4)


def endless_loop_in_8_mib():
    return ms.checkpoint_gradients(endless_loop(), memory_budget="8MiB")


@pytest.mark.slow
def test_a_loop_with_no_limit_stays_within_the_budget():
    assert memory_probe.peak_mib(endless_loop_in_8_mib) <= 8 * 1.05


def convolution_step(of_filter):
    shape = (2, 4, 4, 512) if of_filter else (4, 16, 16, 512)
    kernel, images = tf.Variable(normal(3, 3, 512, 512)), tf.Variable(normal(*shape))
    wanted = kernel if of_filter else images
    return gradient_of(lambda: tf.nn.conv2d(images, kernel, 1, "SAME") ** 2, wanted)


def traced_convolution_step(of_filter):
    return tf.function(convolution_step(of_filter))


def predicted_mib(of_filter):
    return ms.inspect(convolution_step(of_filter)).peak_bytes_before / 2**20


@pytest.mark.slow
@pytest.mark.parametrize(("onednn", "of_filter"), [("1", True), ("0", True), ("0", False)])
def test_the_prediction_counts_what_a_convolution_copies(onednn, of_filter):
    env = {**peak.EAGER_RELEASE_ENVIRONMENT, "TF_ENABLE_ONEDNN_OPTS": onednn}
    measured = memory_probe.peak_mib(traced_convolution_step, env=env, of_filter=of_filter)
    assert processes.call(predicted_mib, of_filter, env=env) == pytest.approx(measured, rel=0.1)


KERNELS = {
    "cumsum": lambda x: tf.cumsum(x, 1),
    "alternating_axes": lambda x: tf.reduce_mean(x, [1, -1]),
    "adjacent_axes": lambda x: tf.reduce_mean(x, [1, 2]),
    "axes_around_one_of_size_1": lambda x: tf.reduce_mean(tf.reshape(x, [64, 64, 1, -1]), [1, 3]),
    "mirror_padding": lambda x: tf.raw_ops.MirrorPadGrad(
        input=x, paddings=[[0, 0], [1, 1], [1, 1], [0, 0]], mode="REFLECT"
    ),
    "cross_entropy": lambda x: tf.raw_ops.SoftmaxCrossEntropyWithLogits(
        features=(rows := tf.reshape(x, [-1, 1024])), labels=rows
    ),
}


def kernel_call(name):
    x = normal(16, 64, 64, 64)
    return lambda: KERNELS[name](x)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_the_copy_that_a_kernel_works_in_is_counted(name):
    graph = tf.function(kernel_call(name)).get_concrete_function().graph
    op = graph.outputs[0].op.inputs[0].op
    results = sum(4 * tensor.shape.num_elements() for tensor in op.outputs)
    predicted = (results + table.scratch_of(op, lambda x: tuple(x.shape), devices.CPU)) / 2**20
    assert predicted == pytest.approx(memory_probe.peak_mib(kernel_call, name=name), abs=2)
