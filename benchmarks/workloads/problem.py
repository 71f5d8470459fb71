"""What a workload hands to the harness."""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf


@dataclasses.dataclass
class Problem:
    """A loss to differentiate with respect to `variables`, and the Keras model behind it."""

    loss: Callable[..., tf.Tensor]
    inputs: tuple
    variables: Sequence
    model: keras.Model | None = None


@dataclasses.dataclass
class Training:
    """A model, the arguments of its `train_on_batch`, and those of `compile` but the optimizer."""

    model: keras.Model
    batch: tuple
    settings: dict


def normal(*shape):
    return tf.constant(np.random.default_rng(0).standard_normal(shape, np.float32))


def squared_error(outputs):
    # Against a constant, the error of a normalised output would not depend on the model.
    outputs = tf.cast(outputs, tf.float32)
    return tf.reduce_mean(tf.square(outputs - tf.linspace(-0.5, 0.5, outputs.shape[-1])))


def regression(layers, x):
    """A chain of `layers` in training mode, with a squared error on its output."""
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *layers])
    return Problem(
        lambda x: squared_error(model(x, training=True)), (x,), model.trainable_weights, model
    )
