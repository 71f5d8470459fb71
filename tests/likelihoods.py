"""Compares `ms.probability.log_prob` with a distribution's own."""

import numpy as np
import tensorflow as tf

import tf_memsave as ms


def normal(*shape, seed=0, dtype=tf.float64):
    return tf.constant(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def own_log_prob(distribution, observations, mask=None, **_):
    return distribution.log_prob(observations, mask=mask)


def value_and_gradients(log_prob, make_model, parameters, observations, **options):
    """The log-likelihoods, then the gradients of the parameters and of float observations."""
    sources = [*parameters, observations] if observations.dtype.is_floating else parameters
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = log_prob(make_model(*parameters), observations, **options)
        objective = tf.square(value)  # Gives each member of a batch its own upstream gradient.
    return [value, *map(tf.convert_to_tensor, tape.gradient(objective, sources))]


def assert_all_close(actual, expected, tolerance=1e-9):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_equal(ours.shape, theirs.shape)
        error = tolerance * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error, equal_nan=False)


def assert_matches_tfp(*problem, tolerance=1e-9, **options):
    options = {"segment_length": 2} | options
    assert_all_close(
        value_and_gradients(ms.probability.log_prob, *problem, **options),
        value_and_gradients(own_log_prob, *problem, **options),
        tolerance,
    )
