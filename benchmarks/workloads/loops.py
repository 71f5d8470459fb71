"""Loops that are no Keras layer: a simulator, and two probabilistic filters."""

import numpy as np
import tensorflow as tf

import tf_memsave as ms
from benchmarks.workloads.problem import Problem, normal

_TIME_STEP, _DAMPING = 0.01, 0.01
# The damping brings the mean of angle² + velocity² down to this in about 10,000 steps.
_AT_REST = 0.118


def simulator(variant, steps=None, pendulums=8192, **options):
    """Damped pendulums, run for `steps` steps or, for None, until they have slowed down."""
    rng = np.random.default_rng(0)
    stiffness = tf.Variable(rng.uniform(0.8, 1.2, pendulums), dtype=tf.float32)

    def advance(angle, velocity):
        velocity -= _TIME_STEP * (stiffness * tf.sin(angle) + _DAMPING * velocity)
        return angle + _TIME_STEP * velocity, velocity

    def motion(angle, velocity):
        return tf.reduce_mean(tf.square(angle) + tf.square(velocity))

    def loss(angle):
        state = (angle, tf.zeros_like(angle))
        if steps is None:
            loop = ms.while_loop if variant == "ours" else tf.while_loop
            state = loop(lambda *state: motion(*state) > _AT_REST, advance, state, **options)
        elif variant == "ours":
            state, _ = ms.scan(lambda s, _: (advance(*s), None), state, length=steps, **options)
        else:
            state = tf.while_loop(lambda *_: True, advance, state, maximum_iterations=steps)
        return motion(*state)

    return Problem(loss, (tf.constant(rng.uniform(-1, 1, pendulums), tf.float32),), [stiffness])


def hmm(variant, batch=16, steps=2048, states=64, **options):
    import tensorflow_probability as tfp

    tfd = tfp.distributions
    logits = tf.Variable(normal(states, states))
    means = tf.Variable(tf.linspace(-2.0, 2.0, states))

    def distribution():
        return tfd.HiddenMarkovModel(
            tfd.Categorical(logits=tf.zeros(states)),
            tfd.Categorical(logits=logits),
            tfd.Normal(means, 0.5),
            num_steps=steps,
        )

    return _likelihood(variant, distribution, normal(batch, steps), [logits, means], options)


def kalman(variant, steps=4096, seasons=52, **options):
    import tensorflow_probability as tfp

    drift, noise = tf.Variable(0.1), tf.Variable(0.5)

    def distribution():
        return tfp.sts.SeasonalStateSpaceModel(
            num_timesteps=steps,
            num_seasons=seasons,
            drift_scale=drift,
            observation_noise_scale=noise,
            initial_state_prior=tfp.distributions.MultivariateNormalDiag(
                scale_diag=tf.ones(seasons)
            ),
        )

    return _likelihood(variant, distribution, normal(steps, 1), [drift, noise], options)


def _likelihood(variant, distribution, observations, variables, options):
    def loss(observations):
        if variant == "ours":
            return -tf.reduce_mean(ms.probability.log_prob(distribution(), observations, **options))
        return -tf.reduce_mean(distribution().log_prob(observations))

    return Problem(loss, (observations,), variables)
