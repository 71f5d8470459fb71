"""The one `MirroredStrategy` of a test process: the collectives of two would share their keys."""

import functools

import tensorflow as tf


@functools.cache
def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
