"""Loops, `recompute`, the loss and whole steps on the stand-in GPU."""

import dataclasses

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.stand_in_gpu.device import on_stand_in, usage_of
from tests.stand_in_gpu.support import SMALL_BYTES, assert_close, gradients_of, right_padded
from tf_memsave._cli import command_line
from tf_memsave._schedule import devices

slow = pytest.mark.slow


def compare(plain, ours, *args, policy="float32"):
    """Both usages, once the results agree."""
    usages = [usage_of(step, *args) for step in (plain, ours)]
    assert_close(usages[1].result, usages[0].result, policy)
    return usages


def decorated(forward, weights, **options):
    plain = gradients_of(forward, weights, "eager")
    return tf.function(plain), ms.checkpoint_gradients(plain, **options)


@pytest.mark.parametrize("mode", ["graph", "eager"])
@on_stand_in
def test_recompute_drops_the_reserves_of_stock_lstms(mode):
    layers = [keras.layers.LSTM(16, return_sequences=True) for _ in range(6)]
    x = tf.random.normal([64, 8, 16])
    weights = keras.Sequential([keras.Input(x.shape[1:]), *layers]).trainable_weights

    def step(wrap):
        def forward(x):
            for layer in layers:
                x = wrap(layer)(x)
            return x

        return gradients_of(forward, weights, mode)

    plain, ours = compare(step(lambda layer: layer), step(ms.recompute), x)
    assert ours.peak_bytes < 0.6 * plain.peak_bytes
    assert ours.cudnn_calls <= 3 * len(layers)
    assert ours.largest_to_host <= max(SMALL_BYTES, plain.largest_to_host), ours.to_host


@slow
@pytest.mark.parametrize("mode", ["graph", "eager", "outside"])
@pytest.mark.parametrize("loop", ["scan", "while_loop"])
@on_stand_in
def test_loops_swap(loop, mode):
    weight, start = tf.Variable(tf.random.normal([32, 32]) / 6), tf.random.normal([32, 32])

    def step(library, **options):
        def forward():
            if loop == "scan":
                body, xs = lambda h, x: tf.tanh(h @ weight + x), tf.linspace(0.0, 1.0, 70)
                if library is tf:
                    return tf.foldl(body, xs, start)
                return ms.scan(lambda h, x: (body(h, x), None), start, xs, **options)[0]
            body = lambda i, h: (i + 1, tf.tanh(h @ weight + start))
            return library.while_loop(lambda i, _: i < 70, body, (0, start), **options)[1]

        return gradients_of(forward, [weight], mode)

    _, ours = compare(step(tf), step(ms, segment_length=7, swap_memory=True))
    assert sum(size for _, size in ours.to_host if size > SMALL_BYTES) == 10 * 32 * 32 * 4


@on_stand_in
def test_a_step_swaps_the_checkpoints_of_its_loops():
    layer, x = keras.layers.LSTM(64), tf.random.normal([64, 128, 1])
    layer.build(x.shape)
    _, ours = compare(*decorated(layer, layer.trainable_weights, swap_memory=True), x)
    # Two states for each of four spans.
    assert [size for _, size in ours.to_host] == [64 * 64 * 4] * 8
    model = keras.Sequential([keras.layers.SimpleRNN(1)])
    assert not ms.convert(model, swap_memory=True).supports_jit
    assert ms.convert(model).supports_jit


@slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@on_stand_in
def test_the_loss(policy):
    dtype = keras.DTypePolicy(policy).compute_dtype
    hidden, kernel = tf.random.normal([64, 16]), tf.Variable(tf.random.normal([16, 200]) / 4)
    labels = tf.range(64, dtype=tf.int64)

    def plain():
        logits = tf.cast(tf.cast(hidden, dtype) @ tf.cast(kernel, dtype), tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def ours():
        factors = tf.cast(hidden, dtype), tf.cast(kernel, dtype)
        return ms.losses.linear_cross_entropy(*factors, labels=labels, chunk_size=8)

    _, usage = compare(*(gradients_of(f, [kernel]) for f in (plain, ours)), policy=policy)
    assert usage.largest_to_host <= SMALL_BYTES, usage.to_host
    assert len(usage.to_host) < 8, "The host must not wait for each chunk."


def _language_model():
    recurrent = [keras.layers.LSTM(32, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input([250, 4]), recurrent[0]])
    # The CPU kernel behind the stand-in would sum a bias's gradient in bfloat16, and stall.
    head = keras.layers.Dense(2048, use_bias=False)
    recurrent[1].build((None, None, 32)), head.build((None, None, 32))
    mask = right_padded(16, 250)
    weights = [*model.weights, *recurrent[1].weights, *head.weights]
    forward = lambda x: tf.reduce_logsumexp(head(recurrent[1](model(x), mask=mask)), -1)
    return forward, [w for w in weights if w.trainable], tf.random.normal([16, 250, 4]), {}


def _attention():
    layer, x = keras.layers.MultiHeadAttention(2, 4, use_bias=False), tf.random.normal([2, 1024, 8])
    layer.build(x.shape, x.shape)
    return lambda x: layer(x, x, use_causal_mask=True), layer.trainable_weights, x, {}


def _dropout():
    weight, x = tf.Variable(tf.random.normal([8, 8]) / 3), tf.random.normal([4, 1024, 8])

    def forward(x):
        scores = tf.nn.softmax(tf.matmul(x @ weight, x, transpose_b=True))
        return keras.random.dropout(scores, 0.1, seed=1) @ x

    return forward, [weight], x, {}


def _deep():
    model = keras.Sequential(
        [keras.Input([16])] + [keras.layers.Dense(16, "tanh") for _ in range(24)]
    )
    return model, model.trainable_weights, tf.random.normal([2048, 16]), {"memory_budget": "40%"}


def _plain_loop():
    weight = tf.Variable(tf.random.normal([32, 32]) / 6)

    def forward(x):
        body = lambda i, h: (i + 1, tf.tanh(h @ weight + x))
        return tf.while_loop(lambda i, _: i < 500, body, (0, x))[1]

    return forward, [weight], tf.random.normal([256, 32]), {"memory_budget": "20%"}


_STEPS = {f.__name__: f for f in (_language_model, _attention, _dropout, _deep, _plain_loop)}


@slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("name", _STEPS)
@on_stand_in
def test_a_step_saves_device_memory_and_leaves_its_tensors_there(name, policy):
    keras.config.set_dtype_policy(policy)
    tf.random.set_seed(0)
    forward, weights, x, options = _STEPS[name]()
    plain, ours = compare(*decorated(forward, weights, **options), x, policy=policy)
    assert ours.peak_bytes < 0.6 * plain.peak_bytes
    assert ours.largest_to_host <= max(SMALL_BYTES, plain.largest_to_host), ours.to_host
    # A compiled span hands back the loop's int32 counters.
    assert len(ours.to_host) <= len(plain.to_host) + 4 + 2 * ours.ops["XLA"], ours.to_host


@on_stand_in
def test_a_large_weight_is_updated_in_rows_on_the_device():
    small = {"smallest_weight_for_rows": 2**20, "update_block_bytes": 2**16}
    devices.GPU = dataclasses.replace(devices.GPU, **small)  # This process ends with the test.

    def step(decorate):
        table, optimizer = tf.Variable(tf.ones([2**13, 32])), keras.optimizers.Adam(0.1)
        optimizer.build([table])

        def run(tokens):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table.read_value(), tokens) ** 2)
            optimizer.apply(tape.gradient(loss, [table]), [table])
            return [loss]

        return decorate(run)

    tokens = tf.range(64, dtype=tf.int64) * 100
    plain, ours = compare(step(tf.function), step(ms.checkpoint_gradients), tokens)
    assert ours.peak_bytes < 0.4 * plain.peak_bytes
    assert len(ours.to_host) <= len(plain.to_host) + 2, ours.to_host


@pytest.mark.slow
@on_stand_in
def test_the_check_command_passes():
    assert command_line.main(["check", "--steps", "70"]) == 0
