"""Compares a step that has plain loops with and without `checkpoint_gradients`."""

import warnings
from unittest import mock

import keras
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal
from tf_memsave._schedule import costs
from tf_memsave._trace.loops.loop_pass import LoopPass

STEPS, BATCH, WIDTH = 7, 2, 3


def sequence(steps=STEPS, seed=0):
    return normal(steps, BATCH, WIDTH, seed=seed)


def weights(seed=1):
    return tf.Variable(0.5 * normal(WIDTH, WIDTH, seed=seed))


def step_around(forward):
    """`forward(x, w)` as a training step, which returns its results and their gradients."""
    w = weights()

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = forward(x, w)
            floats = [y for y in tf.nest.flatten(results) if y.dtype.is_floating]
            loss = tf.add_n([_uneven_sum(y) for y in floats])
        return results, tape.gradient(loss, [x, w])

    return step


def _uneven_sum(y):
    """A plain sum would not notice rows in the wrong order."""
    flat = tf.cast(tf.reshape(y, [-1]), tf.float32)
    return tf.reduce_sum(flat * tf.cos(tf.range(tf.size(flat), dtype=tf.float32)))


def compare(make_step, *args, calls=1, tolerance=1e-5, options=None, **function):
    """Checks that the results are the same. Returns what became of each loop, innermost first.

    That is None for a loop on the engine, and otherwise the sentence that says why not.
    """
    verdicts, run = [], LoopPass.run

    def spy(loop_pass, name, *rest):
        results = run(loop_pass, name, *rest)
        if results is not None or name in loop_pass.left_alone:
            verdicts.append(None if results is not None else loop_pass.left_alone[name])
        return results

    results = []
    for decorate in (lambda step: step, ms.checkpoint_gradients(**(options or {}))):
        keras.utils.set_random_seed(0)
        step = tf.function(decorate(make_step()), **function)
        with (
            mock.patch.object(LoopPass, "run", spy),
            # Tiny loops too are taken, and recomputed.
            mock.patch.multiple(costs, SMALLEST_LOOP_BYTES=0, NEGLIGIBLE_BYTES=0),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "No plan|The loop")
            warnings.filterwarnings("error", "tf_memsave cannot analyse")
            results.append([step(*args) for _ in range(calls)])
    for stock, ours in zip(*map(tf.nest.flatten, results)):
        assert isinstance(ours, tf.IndexedSlices) == isinstance(stock, tf.IndexedSlices)
        assert ours is None or isinstance(ours, tf.IndexedSlices) or ours.shape == stock.shape
    assert_close(results[1], results[0], tolerance)
    return verdicts


def assert_taken(forward, x=None, loops=1, **options):
    verdicts = compare(lambda: step_around(forward), sequence() if x is None else x, **options)
    assert verdicts == [None] * loops
