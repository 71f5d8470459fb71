"""Places where a rewritten or inlined step could differ from the plain one without a word."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, mlp, normal
from tf_memsave._rewrite import rewrite

IDS = np.arange(256) // 64
EXTREMES = {
    "max": lambda h: tf.reduce_max(h, axis=0),
    "min_with_dims": lambda h: tf.reduce_min(h, axis=0, keepdims=True),
    "segment": lambda h: tf.math.segment_max(h, IDS),
    "unsorted_segment": lambda h: tf.math.unsorted_segment_min(h, IDS, 4),
    "nth": lambda h: tf.raw_ops.NthElement(input=tf.transpose(h), n=3),
    "pool": lambda h: tf.nn.max_pool2d(tf.reshape(h, [1, 16, 16, 8]), 16, 16, "VALID"),
    "by_hand": lambda h: h * tf.cast(h == tf.reduce_max(h, 0, keepdims=True), h.dtype),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_is_found_although_the_replay_differs_in_its_last_bits(name, monkeypatch):
    clone, nudged = rewrite.cloning.clone, []

    def inexact(op, inputs, name, **options):
        if op.type == "Tanh":
            nudged.append(op)
            inputs = [inputs[0] * (1 + 1e-6)]
        return clone(op, inputs, name, **options)

    monkeypatch.setattr(rewrite.cloning, "clone", inexact)
    layers = mlp().layers

    def step(h):
        with tf.GradientTape() as tape:
            loss = 0.0
            for layer in layers:
                h = layer(h)
                loss += tf.reduce_sum(EXTREMES[name](h))
        return tape.gradient(loss, [layer.kernel for layer in layers])

    x = normal(256, 8)
    assert_close(ms.checkpoint_gradients(step)(x), step(x), 1e-3)
    assert nudged


@pytest.mark.filterwarnings("ignore:No plan")
def test_a_nested_function_gives_zeros_and_none_where_a_call_does():
    used, unused, unconnected = weights = [keras.Variable(2.0) for _ in range(3)]

    @tf.function
    def heads(x):
        return {"used": x * used, "unused": x * unused, "count": tf.cast(unconnected, tf.int32)}

    def step(x):
        with tf.GradientTape() as tape:
            loss = heads(x)["used"]
        return tape.gradient(loss, weights)

    x = tf.constant(3.0)
    stock = tf.function(step)(x)
    assert stock[1] == 0
    assert_close(ms.checkpoint_gradients(step)(x), stock)
