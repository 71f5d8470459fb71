"""`swap_memory=True` on a step: what waits for the backward pass does so on the host."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.stand_in_gpu.device import on_stand_in, usage_of
from tests.stand_in_gpu.support import SMALL_BYTES, assert_close, gradients_of
from tests.tiling.chunks_support import forced_chunks

layers = keras.layers


def usages(forward, weights, x, signature=None, **options):
    """Of the stock step, and of the one that swaps."""
    step = gradients_of(forward, weights, "eager")
    swapping = ms.checkpoint_gradients(step, swap_memory=True, **options)
    found = [usage_of(tf.function(f, input_signature=signature), x) for f in (step, swapping)]
    assert_close(found[1].result, found[0].result)
    return found


def large(copies):
    return [size for _, size in copies if size > SMALL_BYTES]


def stack(depth):
    weights = [tf.Variable(tf.random.normal([8, 8], seed=n) / 9) for n in range(depth)]

    def forward(h):
        for weight in weights:
            # The backward pass reads some checkpoints through a view.
            h += tf.reshape(tf.tanh(tf.reshape(h, [-1, 8]) @ weight), tf.shape(h)) / 4
        return h

    return forward, weights


@on_stand_in
def test_a_stack_ten_times_as_deep_takes_hardly_more():
    x = tf.random.normal([32, 256, 8])
    (_, shallow), (stock, deep) = (usages(*stack(n), x, chunking=False) for n in (12, 120))
    # A finished copy may hold its tensor a moment longer, and the weights' gradients grow.
    assert deep.peak_bytes < shallow.peak_bytes + 1.25 * 32 * 256 * 8 * 4
    assert deep.peak_bytes < stock.peak_bytes / 15
    # Each checkpoint crosses once in each direction.
    assert large(deep.to_host) == large(deep.to_device) != []


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None, None, 8])]], ids=str)
@on_stand_in
def test_a_budget_counts_only_what_is_on_the_device(signature):
    x, budget = tf.random.normal([32, 256, 8]), 10 * 32 * 256 * 8 * 4
    options = {"memory_budget": budget, "chunking": False, "checkpoints": "speed"}
    with pytest.raises(ValueError, match="too small"):
        ms.inspect(gradients_of(*stack(24), "eager"), (x,), **options)
    report = ms.inspect(gradients_of(*stack(24), "eager"), (x,), swap_memory=True, **options)
    assert "waits in host memory" in str(report)
    _, ours = usages(*stack(24), x, signature, **options)
    assert ours.peak_bytes <= budget


@pytest.mark.parametrize("length", [32, None])
@on_stand_in
def test_a_chunked_recurrence_keeps_its_states_on_the_host(length):
    recurrent = [layers.LSTM(8, return_sequences=True), layers.GRU(8, return_sequences=True)]
    model = keras.Sequential([keras.Input((None, 2)), *recurrent, layers.Dense(8)])
    x, signature = tf.random.normal([16, 32, 2]), [tf.TensorSpec([None, length, 2])]
    with forced_chunks(4):
        _, ours = usages(model, model.trainable_weights, x, signature)
    # Three states at the start of each of eight chunks, and the rows that stand for no chunk.
    for copies in (ours.to_host, ours.to_device):
        assert 3 * 8 <= large(copies).count(16 * 8 * 4) <= 3 * 9


@on_stand_in
def test_fit_gives_the_same_weights():
    def trained(convert):
        keras.utils.set_random_seed(0)
        h = images = keras.Input((16, 16, 4))
        for _ in range(6):
            y = layers.BatchNormalization()(layers.Dense(4, use_bias=False)(h))
            h += layers.Dropout(0.1)(layers.MaxPooling2D(2, 1, "same")(y))
        model = convert(keras.Model(images, layers.GlobalAveragePooling2D()(h)))
        model.compile(keras.optimizers.SGD(1e-3), "mse", jit_compile=False, steps_per_execution=2)
        x = np.random.default_rng(0).normal(size=(70, 16, 16, 4))
        fit = lambda: model.fit(x, x[:, 0, 0], 16, shuffle=False, verbose=0)
        return usage_of(fit), model.get_weights()

    stock, expected = trained(lambda model: model)
    ours, found = trained(lambda model: ms.convert(model, swap_memory=True))
    assert_close(found, expected)
    assert sum(large(ours.to_host)) > sum(large(stock.to_host))
    assert ours.peak_bytes < stock.peak_bytes / 2
