"""Small training steps, and ways to compare them with and without `checkpoint_gradients`."""

import warnings

import keras
import numpy as np
import tensorflow as tf

import tf_memsave as ms


def normal(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).standard_normal(shape, np.float32))


def mlp(depth=12, width=8, between=lambda: []):
    keras.utils.set_random_seed(0)
    blocks = [[keras.layers.Dense(width, "tanh"), *between()] for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *(layer for b in blocks for layer in b)])


def gradient_step(model):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - 0.5))
        return tape.gradient(loss, model.trainable_weights)

    return step


def recomputed_ops(function, *args):
    """The types of the clones in the trace of `function`, inner graphs included."""
    graph = function.get_concrete_function(*args).graph.as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    return [node.op for node in nodes if node.name.startswith("recomputed/")]


def assert_close(actual, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(actual, expected)
    for ours, stock in zip(tf.nest.flatten(actual), tf.nest.flatten(expected)):
        if stock is None:
            assert ours is None
            continue
        ours, stock = (np.asarray(tf.convert_to_tensor(t), np.float64) for t in (ours, stock))
        np.testing.assert_allclose(ours, stock, atol=tolerance * np.abs(stock).max(), rtol=0)


def assert_same_when_rewritten(make_step, *args, tolerance=1e-5, function=None, **options):
    """Runs two fresh steps twice each, and checks that the decorated one does recompute."""
    results = []
    for decorate in (lambda step: step, ms.checkpoint_gradients(**options)):
        keras.utils.set_random_seed(0)
        step = tf.function(decorate(make_step()), **(function or {}))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="No plan")
            results.append([step(*args), step(*args)])
    assert_close(results[1], results[0], tolerance)
    clones = recomputed_ops(step, *args)
    assert clones
    return clones
