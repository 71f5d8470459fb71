"""Deep feed-forward workloads."""

import keras
import tensorflow as tf

import tf_memsave as ms
from benchmarks.workloads.problem import normal, regression


class ResidualBlock(keras.layers.Layer):
    def __init__(self, width):
        super().__init__()
        self.hidden = keras.layers.Dense(width, activation="relu")
        small = keras.initializers.RandomNormal(stddev=0.02)
        self.output_layer = keras.layers.Dense(width, kernel_initializer=small)

    def build(self, input_shape):
        self.hidden.build(input_shape)
        self.output_layer.build(input_shape)

    def call(self, x):
        return x + self.output_layer(self.hidden(x))


class EncoderBlock(keras.layers.Layer):
    def __init__(self, width, heads, feed_forward, dropout):
        super().__init__()
        self.attention = keras.layers.MultiHeadAttention(heads, width // heads, dropout=dropout)
        self.expand = keras.layers.Dense(feed_forward, activation="gelu")
        self.project = keras.layers.Dense(width)
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.dropouts = [keras.layers.Dropout(dropout) for _ in range(2)]

    def build(self, input_shape):
        self.attention.build(input_shape, input_shape)
        self.project.build((*input_shape[:-1], self.expand.units))
        for layer in (self.expand, *self.norms):
            layer.build(input_shape)

    def call(self, x, training=None):
        attended = self.attention(x, x, training=training)
        x = self.norms[0](x + self.dropouts[0](attended, training=training))
        mixed = self.project(self.expand(x))
        return self.norms[1](x + self.dropouts[1](mixed, training=training))


class RecomputeGrad(keras.layers.Wrapper):
    """TensorFlow's own `tf.recompute_grad` around a layer in training mode."""

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        return tf.recompute_grad(lambda x: self.layer(x, training=True))(x)


def mlp(variant, batch=8192, blocks=64, width=64, group=8):
    groups = [[ResidualBlock(width) for _ in range(group)] for _ in range(blocks // group)]
    return _wrapped(variant, groups, normal(batch, width))


def transformer(variant, batch=2, steps=512, blocks=8, width=64):
    groups = [[EncoderBlock(width, 4, 4 * width, dropout=0.1)] for _ in range(blocks)]
    return _wrapped(variant, groups, normal(batch, steps, width))


def resnet50(variant, batch=16, size=160):
    del variant  # Only the decorator applies, and it takes the stock model.
    model = keras.applications.ResNet50(
        weights=None, include_top=False, input_shape=(size, size, 3)
    )
    return regression([model], normal(batch, size, size, 3))


def _wrapped(variant, groups, x):
    # Built before they are wrapped, so that every variant draws the same weights.
    layers = [keras.Sequential([keras.Input(x.shape[1:]), *group]) for group in groups]
    if variant == "ours":
        layers = [ms.layers.Recompute(layer) for layer in layers]
    elif variant == "recompute_grad":
        layers = [RecomputeGrad(layer) for layer in layers]
    return regression(layers, x)
