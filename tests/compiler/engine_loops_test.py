"""Engine loops inside a step: they wait as stand-ins, and are built when the step is planned."""

import re

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.replicas import two_replicas
from tests.steps import assert_close, gradient_step, mlp, normal
from tests.tiling.chunks_support import forced_chunks

W = tf.Variable(0.3 * normal(4, 4))
TABLE = tf.Variable(normal(9, 4, seed=1))
XS = normal(6, 3, 4, seed=2)


def plain_scan(fn, carry, xs):
    ys = []
    for x in tf.unstack(xs):
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, tf.stack(ys)


def cell(h, x):
    h = tf.tanh(h @ W + x)
    return h, h * x


def loss_of(scan, xs, fn=cell):
    h, ys = scan(fn, xs[0], xs)
    return tf.reduce_sum(h) + tf.reduce_sum(ys**2)


def gradient_of(loss, weights=W):
    with tf.GradientTape() as tape:
        value = loss()
    return value, tape.gradient(value, weights)


def simple(scan, xs):
    return gradient_of(lambda: loss_of(scan, xs))


def only_the_gradient(scan, xs):
    return gradient_of(lambda: tf.reduce_sum(scan(cell, xs[0], xs)[0]))[1]


def assertions_inside_and_after(scan, xs):
    def checked(h, x):
        tf.debugging.assert_less(h, 100.0)
        return cell(h, x)

    value, gradient = gradient_of(lambda: loss_of(scan, xs, checked))
    tf.debugging.assert_less(value + gradient, 1e9)
    return value, gradient


def sparse(scan, xs):
    def lookup(h, x):
        return cell(h, tf.gather(TABLE, tf.argmax(x, axis=1)))

    return gradient_of(lambda: loss_of(scan, xs, lookup), [W, TABLE])


def second_order(scan, xs):
    return gradient_of(lambda: tf.reduce_sum(simple(scan, xs)[1] ** 2))


def loop_in_a_branch(scan, xs):
    return gradient_of(lambda: tf.cond(xs[0, 0, 0] < 99, lambda: loss_of(scan, xs), lambda: 0.0))


def whole_step_in_a_branch(scan, xs):
    return tf.cond(xs[0, 0, 0] < 99, lambda: simple(scan, xs)[1], lambda: tf.zeros_like(W))


def gradient_in_a_branch(scan, xs):
    with tf.GradientTape() as tape:
        loss = loss_of(scan, xs)
    return tf.cond(loss < 1e9, lambda: tape.gradient(loss, W), lambda: tf.zeros_like(W))


def jacobian(scan, xs):
    with tf.GradientTape() as tape:
        h = scan(cell, xs[0], xs)[0]
    return tape.jacobian(h, W)


def recomputed(scan, xs):
    return gradient_of(lambda: ms.recompute(lambda xs: loss_of(scan, tf.sin(xs)))(xs))


@pytest.mark.parametrize(
    "step",
    [
        only_the_gradient,
        assertions_inside_and_after,
        sparse,
        second_order,
        loop_in_a_branch,
        whole_step_in_a_branch,
        gradient_in_a_branch,
        jacobian,
        recomputed,
    ],
)
def test_a_scan_gives_the_numbers_of_a_python_loop(step):
    ours = ms.checkpoint_gradients(lambda xs: step(ms.scan, xs))(XS)
    expected = tf.function(lambda xs: step(plain_scan, xs))(XS)
    ours, expected = (tf.nest.map_structure(tf.convert_to_tensor, r) for r in (ours, expected))
    assert_close(ours, expected)


@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"input_signature": [tf.TensorSpec([None, None, 4])]}]
)
def test_under_xla_and_with_unknown_shapes(options):
    step = tf.function(ms.checkpoint_gradients(lambda xs: simple(ms.scan, xs)), **options)
    assert_close(step(XS), simple(plain_scan, XS))


def test_an_assertion_in_a_loop_still_fires():
    step = ms.checkpoint_gradients(lambda xs: assertions_inside_and_after(ms.scan, xs))
    with pytest.raises(tf.errors.InvalidArgumentError, match="x < y"):
        step(XS * 1000)


def test_a_tape_around_the_whole_step():
    def penalty(step):
        return gradient_of(lambda: tf.reduce_sum(step(XS)[1] ** 2))

    ours = ms.checkpoint_gradients(lambda xs: simple(ms.scan, xs))
    expected = penalty(lambda xs: simple(plain_scan, xs))
    assert_close(penalty(ours), expected)
    assert_close(tf.function(lambda: penalty(ours))(), expected)


def test_a_result_that_leaves_the_step_through_python():
    aside = []

    @ms.checkpoint_gradients
    def step(xs):
        aside.append(ms.scan(cell, xs[0], xs)[0])
        return gradient_of(lambda: tf.reduce_sum(W**2))

    ours = tf.function(lambda xs: (step(xs), aside[-1]))(XS)[1]
    assert_close(ours, plain_scan(cell, XS[0], XS)[0])


def test_a_loop_that_chunks_have_replaced_is_never_built():
    model = keras.Sequential(
        [keras.Input((40, 4)), *(keras.layers.GRU(8, return_sequences=True) for _ in range(2))]
    )
    step, x = gradient_step(model), normal(2, 40, 4)
    with forced_chunks() as found:
        assert_close(ms.checkpoint_gradients(step)(x), step(x))
    loops = found[0].tiling.graph.known.stand_ins.values()
    assert len(loops) == 4 and not any(own.is_built for own in loops)


def test_a_loop_that_stops_on_its_data():
    def step(loop):
        def loss():
            go_on, body = lambda i, h: i < 5, lambda i, h: (i + 1, tf.tanh(h @ W))
            return tf.reduce_sum(loop(go_on, body, (0, XS[0]), maximum_iterations=50)[1])

        return gradient_of(loss)

    assert_close(ms.checkpoint_gradients(lambda: step(ms.while_loop))(), step(tf.while_loop))
    assert len(ms.inspect(lambda: step(ms.while_loop)).loops) == 1


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_loss(reduction):
    hidden, labels = normal(40, 4), tf.range(40) % 4

    def ours():
        return tf.reduce_sum(ms.losses.linear_cross_entropy(hidden, W, labels, reduction=reduction))

    def stock():
        return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ W))

    assert_close(ms.checkpoint_gradients(lambda: gradient_of(ours))(), gradient_of(stock))
    assert ms.inspect(lambda: gradient_of(ours)).loops == ["linear_cross_entropy"]


def test_each_replica_builds_its_loop_on_its_own_device():
    strategy = two_replicas()

    def step(scan, xs):
        context = tf.distribute.get_replica_context()
        xs *= 1 + tf.cast(context.replica_id_in_sync_group, tf.float32)
        return context.all_reduce("sum", simple(scan, xs)[1])

    ours = tf.function(lambda xs: strategy.run(ms.checkpoint_gradients(step), (ms.scan, xs)))
    expected = simple(plain_scan, XS)[1] + simple(plain_scan, 2 * XS)[1]
    assert_close(strategy.experimental_local_results(ours(XS)), (expected, expected))
    ops = ours.get_concrete_function(XS).graph.get_operations()
    devices = [op.device[-5:] for op in ops if op.type.endswith("PartitionedCall")]
    assert sorted(devices) == ["CPU:0", "CPU:0", "CPU:1", "CPU:1"]


def test_a_stock_recurrent_layer_inside_recompute_reaches_the_engine():
    layer = ms.layers.Recompute(keras.layers.GRU(4, name="inner"))
    step, x = gradient_step(keras.Sequential([keras.Input((20, 2)), layer])), normal(3, 20, 2)
    [name] = ms.inspect(step, (x,)).loops
    assert "inner" in name
    assert_close(ms.checkpoint_gradients(step)(x), step(x))


def test_a_budget_shrinks_the_loops_before_it_is_refused():
    layers = [keras.Input((256, 2)), keras.layers.SimpleRNN(8), mlp(depth=2)]
    step, x = gradient_step(keras.Sequential(layers)), normal(16, 256, 2)
    unshrunk = ms.inspect(step, (x,)).peak_bytes_after
    with pytest.raises(ValueError, match="smallest budget that works") as refusal:
        ms.checkpoint_gradients(step, memory_budget=1)(x)
    [smallest] = re.findall(r"works is ([\d.]+\w+)", str(refusal.value))
    assert smallest.endswith("KiB") and float(smallest[:-3]) * 1024 < unshrunk / 4
    for budget in (smallest, unshrunk // 2):
        assert_close(ms.checkpoint_gradients(step, memory_budget=budget)(x), step(x), 1e-4)


def test_a_layers_own_budget_is_refused_where_the_layer_is_called():
    layer, reached = ms.layers.SimpleRNN(8, memory_budget=1), []
    layer.build((16, 256, 2))

    def step(x):
        layer(x)
        reached.append(True)

    with pytest.raises(ValueError, match="memory_budget=1 is too small"):
        ms.checkpoint_gradients(step)(normal(16, 256, 2))
    assert not reached
