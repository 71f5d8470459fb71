"""What each chunk costs a GPU in launches and in copies to the host."""

from unittest import mock

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.stand_in_gpu.device import on_stand_in, usage_of
from tests.stand_in_gpu.support import assert_close, gradients_of
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._ops import philox


def noise_of(dtype, is_compiled, length, wrap):
    """The usage of a step whose gradient is the very noise that it draws."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            noise = tf.random.stateless_uniform(tf.shape(x), [3, 4], dtype=dtype)
            # Each row of the last axis but one meets all the others, so only that one can be cut.
            mixed = tf.reduce_logsumexp(x * tf.cast(noise, x.dtype), [0, 1, 3])
            loss = tf.reduce_sum(tf.sin(mixed))
        return noise, tape.gradient(loss, x)

    signature = [tf.TensorSpec([5, 8, length, 7])]
    function = tf.function(wrap(step), input_signature=signature, jit_compile=is_compiled)
    return usage_of(function, tf.ones([5, 8, 33, 7]))


@pytest.mark.parametrize("length", [33, None])
@on_stand_in
def test_a_chunk_draws_the_whole_op_s_noise_in_one_launch(length):
    for dtype in (tf.float32, tf.float16, tf.bfloat16):
        for is_compiled in (False, True):
            stock = noise_of(dtype, is_compiled, length, lambda step: step)
            with forced_chunks(11), mock.patch.object(philox, "_words", wraps=philox._words) as spy:
                ours = noise_of(dtype, is_compiled, length, ms.checkpoint_gradients)
            assert spy.called or not is_compiled
            tf.debugging.assert_equal(ours.result[0], stock.result[0])
            assert_close(ours.result[1], stock.result[1])
            assert ours.ops["StatelessRandomUniformV2"] == 0
            assert 0 < ours.ops["XLA"] <= 2 * 3


@on_stand_in
def test_dropout_adds_few_launches_to_chunked_attention():
    def launches(rate):
        layer, x = keras.layers.MultiHeadAttention(8, 2, dropout=rate), tf.ones([8, 32, 16])
        layer.build(x.shape, x.shape)
        forward = lambda x: layer(x, x, training=True, use_causal_mask=True)
        step = ms.checkpoint_gradients(gradients_of(forward, layer.trainable_weights, "eager"))
        with forced_chunks(2):
            return usage_of(step, x).ops.total()

    assert launches(0.1) < 1.5 * launches(0.0)


@on_stand_in
def test_under_op_determinism_no_chunk_scatters():
    """A GPU would then hand each scatter to the host, with all of its operand."""
    table, kernel = (tf.Variable(tf.random.normal(shape) / 4) for shape in ([50, 8], [8, 200]))
    tokens = tf.random.uniform([70, 4], maxval=50, dtype=tf.int32)

    def forward(tokens, scan, loss):
        body = lambda h, ids: tf.tanh(h + tf.gather(table, ids) + table[0])
        return loss(tf.reshape(scan(body, tokens), [-1, 8]), tf.reshape(tokens, [-1]))

    def plain(tokens):
        loss = lambda h, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, h @ kernel)
        scan = lambda body, xs: tf.scan(body, xs, tf.zeros([4, 8]))
        return forward(tokens, scan, lambda h, y: tf.reduce_mean(loss(h, y)))

    def ours(tokens):
        loss = lambda h, y: ms.losses.linear_cross_entropy(h, kernel, labels=y, chunk_size=8)
        scan = lambda body, xs: ms.scan(lambda *a: (body(*a),) * 2, tf.zeros([4, 8]), xs)[1]
        return forward(tokens, scan, loss)

    def scatters():
        usage = usage_of(gradients_of(ours, [table, kernel]), tokens)
        assert_close(usage.result, expected)
        return sum(count for op, count in usage.ops.items() if "Scatter" in op)

    expected = gradients_of(plain, [table, kernel])(tokens)
    assert scatters() >= 35
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    assert scatters() == 0
