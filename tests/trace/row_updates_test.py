"""A large weight is updated a block of rows at a time, with the numbers of the whole update."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import tf_memsave as ms
from tests import memory_probe
from tests.steps import assert_close
from tf_memsave import _target

ROWS, WIDTH = 53, 12


class Centred(optimizers.SGD):
    """Its rows meet, in the mean of what it has just written."""

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, 2 * learning_rate * tf.convert_to_tensor(gradient))
        self.assign(variable, variable - 0.5 * tf.reduce_mean(variable, 0))


class Normalised(optimizers.SGD):
    """Its rows meet only in the gradient, and it reads the weight again after a write."""

    def update_step(self, gradient, variable, learning_rate):
        gradient = tf.convert_to_tensor(gradient)
        before = tf.convert_to_tensor(variable)
        self.assign_sub(variable, learning_rate * gradient / tf.norm(tf.abs(gradient) + 1, axis=0))
        self.assign(variable, 0.75 * variable + 0.125 * before)


# With each, how many loops the table and the kernel get together.
OPTIMIZERS = {
    "adam": (lambda: optimizers.Adam(0.1, amsgrad=True), 2),
    "adamw_ema": (lambda: optimizers.AdamW(0.1, 0.5, global_clipnorm=0.1, use_ema=True), 4),
    "nadam": (lambda: optimizers.Nadam(0.1), 2),
    "momentum": (lambda: optimizers.SGD(0.5, momentum=0.9, nesterov=True), 2),
    "rmsprop": (lambda: optimizers.RMSprop(0.1), 1),
    "loss_scale": (lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1)), 2),
    "accumulation": (lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2), 2),
    "normalised": (lambda: Normalised(0.5), 2),
    "sgd": (lambda: optimizers.SGD(0.5), 0),
    "lamb": (lambda: optimizers.Lamb(0.1), 0),
    "centred": (lambda: Centred(0.5), 0),
}


def trained(decorate, make_optimizer, tokens):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(ROWS, WIDTH), keras.layers.Dense(ROWS, use_bias=False)]
    model, optimizer = keras.Sequential([keras.Input((), dtype="int32"), *layers]), make_optimizer()
    optimizer.build(model.trainable_weights)

    @tf.function
    @decorate
    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, model(tokens))
            scaled = optimizer.scale_loss(tf.reduce_mean(loss))
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        return loss, tf.reduce_sum(model.weights[0])

    results = [step(tf.roll(tokens, shift, 0) * shift % ROWS) for shift in (1, 2, 3, 4)]
    return step, [results, [v.numpy() for v in (*model.weights, *optimizer.variables)]]


def count_of_loops(step, tokens):
    graph = step.get_concrete_function(tokens).graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return len({n.name for n in nodes if n.op == "While" and "update_in_rows" in n.name})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_and_the_state_are_those_of_the_whole_update(name, monkeypatch):
    small = dataclasses.replace(
        _target.device(), smallest_weight_for_rows=1024, update_block_bytes=1000
    )
    monkeypatch.setattr(_target, "device", lambda: small)
    make, loops = OPTIMIZERS[name]
    # Some rows come twice and some never, and there are as many tokens as rows.
    tokens = tf.constant(np.random.default_rng(0).integers(ROWS, size=ROWS), tf.int32)
    step, ours = trained(ms.checkpoint_gradients, make, tokens)
    assert count_of_loops(step, tokens) == loops
    assert_close(ours, trained(lambda step: step, make, tokens)[1], 1e-5)


def table_step(optimizer, **options):
    """A table of 32 MiB, of which a batch reads a few rows."""
    layers = [keras.layers.Embedding(2**17, 64), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers, keras.layers.Dense(1)])
    ms.convert(model, **options).compile(optimizer, "mse")
    x, y = np.arange(64).reshape(16, 4) * 1000, np.ones([16, 1])

    def train_and_evaluate():
        model.train_on_batch(x, y)
        model.test_on_batch(x, y)

    return train_and_evaluate


def with_adam():
    return table_step("adam")


def with_adamw_under_a_share():
    return table_step("adamw", memory_budget="10%")


@pytest.mark.slow
@pytest.mark.parametrize("step", [with_adam, with_adamw_under_a_share])
def test_neither_the_update_nor_a_later_read_copies_the_table(step):
    assert memory_probe.peak_mib(step) < 6.4
