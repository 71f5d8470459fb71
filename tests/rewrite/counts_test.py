"""Chunks let a tensor have more values than an int32 counts, and the numbers stay right."""

import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms

# Just over 2**31 values, in chunks that stay in the cache.
ROWS, LENGTH = 2, 32_800


def means(x, w):
    """Each is the mean of a matrix that is the square of `w` all over."""
    scores = tf.square(w * x[:, :, None] * x[:, None, :])
    rows, length = tf.unstack(tf.shape(x))
    total, counts = tf.reduce_sum(scores), [rows * length * length, tf.size(scores)]
    total = tf.where(tf.size(scores) > 0, total, 0.0)
    if x.shape[1] is None:  # At a known shape TensorFlow itself refuses such a length.
        scores = tf.reshape(scores, [-1])
        counts += [tf.shape(scores)[0]]
    return [tf.reduce_mean(scores), *(total / tf.cast(count, tf.float32) for count in counts)]


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, LENGTH])
def test_means_and_their_gradients(length):
    w = tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec([ROWS, length])])
    @ms.checkpoint_gradients
    def step(x):
        with tf.GradientTape() as tape:
            each = means(x, w)
            loss = tf.add_n(each) / len(each)
        return each, tape.gradient(loss, w)

    each, gradient = step(tf.ones([ROWS, LENGTH]))
    np.testing.assert_allclose(each, 9.0, 1e-3)
    np.testing.assert_allclose(gradient, 6.0, 1e-3)


@pytest.mark.slow
def test_values_picked_from_each_row():
    """The gradient of the gather numbers all the logits."""
    classes = LENGTH
    w = tf.Variable(tf.ones([classes]))

    @tf.function(input_signature=[tf.TensorSpec([ROWS, None], t) for t in (tf.float32, tf.int32)])
    @ms.checkpoint_gradients
    def step(x, labels):
        with tf.GradientTape() as tape:
            logits = tf.square(x[..., None] * w)
            loss = tf.reduce_sum(tf.gather(logits, labels[..., None], batch_dims=2))
        return tape.gradient(loss, w)

    rng = np.random.default_rng(0)
    x, labels = rng.random((ROWS, LENGTH), np.float32), rng.integers(0, classes, (ROWS, LENGTH))
    expected = np.bincount(labels.ravel(), 2 * x.ravel() ** 2, classes)
    np.testing.assert_allclose(step(x, labels.astype(np.int32)), expected, 1e-5)


def test_arithmetic_on_data_still_wraps_around():
    def step(x, seed):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(x)) * tf.cast(seed * tf.size(x) * 1_664_525, tf.float32)
        return tape.gradient(loss, x)

    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([], tf.int32)]
    ours, stock = (tf.function(f, specs) for f in (ms.checkpoint_gradients(step), step))
    args = tf.ones([2, 3]), 99_999
    np.testing.assert_array_equal(ours(*args), stock(*args))
