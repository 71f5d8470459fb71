"""A loop that the user did not hand to us is compiled only where it saves more than XLA takes."""

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal
from tf_memsave._schedule.costs import XLA_RESIDENT_BYTES


@pytest.fixture(autouse=True)
def small_loops_are_compiled():
    """Replaces the fixture of that name, so that the default holds."""


def plain_scan(x):
    return tf.scan(lambda h, row: tf.tanh(h + row), tf.transpose(x, [1, 0, 2]))


def our_scan(x):
    return ms.scan(lambda h, row: (tf.tanh(h + row),) * 2, x[:, 0], tf.transpose(x, [1, 0, 2]))[1]


def gradient_of(forward):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = forward(x)
        return tape.gradient(y, x)

    return step


def is_compiled(forward, batch):
    step = tf.function(ms.checkpoint_gradients(gradient_of(forward)))
    graph = step.get_concrete_function(tf.TensorSpec([batch, 128, 64])).graph.as_graph_def()
    calls = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return any("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b for node in calls)


def custom_cell():
    layer = keras.layers.SimpleRNN(64, activation="softsign", return_sequences=True)
    layer.build((None, None, 64))
    return layer


@pytest.mark.parametrize("make", [lambda: plain_scan, custom_cell], ids=["loop", "cell"])
def test_only_a_large_one_is_compiled(make):
    forward, x = make(), normal(16, 128, 64)
    assert is_compiled(forward, XLA_RESIDENT_BYTES // (128 * 64 * 4))
    assert not is_compiled(forward, 16)
    step = gradient_of(forward)
    assert_close(ms.checkpoint_gradients(step)(x), tf.function(step)(x), 1e-5)


def test_our_own_loop_is_compiled_at_any_size():
    assert is_compiled(our_scan, 16)
