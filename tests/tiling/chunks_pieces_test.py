"""A chunk's product takes a large weight in pieces, and gives the numbers of the whole product."""

from unittest import mock

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests import memory_probe, processes
from tests.steps import assert_close, normal
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._schedule import costs
from tf_memsave._tiling import pieces

PRODUCTS = {
    "batched": ((11, 67), tf.matmul),
    "adjoint": ((67, 11), lambda x, w: tf.matmul(x, w, adjoint_b=True)),
    "tied": ((67, 11), lambda x, w: tf.reshape(x, [-1, 11]) @ tf.transpose(w)),
    "weight_first": ((67, 11), lambda x, w: tf.einsum("vd,btd->btv", w, x)),
    "heads": ((11, 3, 23), lambda x, w: tf.einsum("...d,dhk->...hk", x, w)),
}


@pytest.mark.parametrize("length", [30, None])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_numbers_are_those_of_the_whole_product(name, length, monkeypatch):
    monkeypatch.setattr(costs, "SMALLEST_OPERAND_FOR_PIECES", 2000)
    monkeypatch.setattr(costs, "PIECE_BYTES", 700)
    monkeypatch.setattr(pieces, "are_due", lambda *_: True)
    shape, product = PRODUCTS[name]
    w, x = tf.Variable(normal(*shape, seed=1)), normal(1, 30, 11)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            logits = product(tf.tanh(x), w)
            loss = tf.reduce_sum(tf.reduce_logsumexp(logits, -1) * logits[..., 0])
        return loss, tape.gradient(loss, [x, w])

    ours = tf.function(ms.checkpoint_gradients(step), [tf.TensorSpec([1, length, 11])])
    with forced_chunks(), mock.patch.object(pieces, "wait_for", wraps=pieces.wait_for) as waits:
        assert_close(ours(x), step(x))
    assert waits.call_count >= 5


def wide_head(dtype, **options):
    head = keras.layers.Dense(16_000, use_bias=False, trainable=False, dtype=dtype)
    model = keras.Sequential([keras.Input((256, 512)), keras.layers.Dense(512), head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    ms.convert(model, **options).compile("sgd", loss)
    return lambda: model.train_on_batch(tf.ones((1, 256, 512)), tf.ones((1, 256), "int32"))


def measured_peak():
    return ms.measure(wide_head("float32", memory_budget="20MiB")).peak_bytes


@pytest.mark.slow
def test_a_budget_below_the_size_of_a_frozen_weight_is_held():
    assert processes.call(measured_peak) < 21 * 2**20
    assert memory_probe.peak_mib(wide_head, dtype="bfloat16", memory_budget="20MiB") < 21
