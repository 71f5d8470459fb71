"""Each weight is updated as soon as it can be, with the numbers of the plain step."""

import keras
import pytest
import tensorflow as tf
from keras import optimizers

import tf_memsave as ms
from tests import memory_probe
from tests.replicas import two_replicas
from tests.steps import assert_close, mlp, normal, recomputed_ops

WIDTH = 16
# Rates so large that a gradient taken at an updated weight would be far off.
OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.5, momentum=0.9),
    "adamw_ema_clipnorm": lambda: optimizers.AdamW(
        0.1, weight_decay=2.0, epsilon=1e-3, clipnorm=0.05, use_ema=True, ema_overwrite_frequency=2
    ),
    "global_clipnorm": lambda: optimizers.Adam(0.1, epsilon=1e-3, global_clipnorm=0.05),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.5, weight_decay=0.5)),
    "accumulation": lambda: optimizers.SGD(0.5, weight_decay=0.5, gradient_accumulation_steps=2),
}


class Tied(keras.Model):
    """Uses its table and one layer at both ends, and a loop that reads its weight late."""

    def __init__(self, with_loop):
        super().__init__()
        self.table = self.add_weight(shape=(WIDTH, WIDTH), initializer="glorot_uniform")
        self.shared, self.hidden = keras.layers.Dense(WIDTH, "tanh"), mlp(3, WIDTH)
        self.with_loop = with_loop

    def call(self, tokens):
        h = self.shared(tf.gather(self.table.value, tokens))
        if self.with_loop:
            cell = lambda state, x: (tf.tanh(state @ self.shared.kernel + x),) * 2
            _, h = ms.scan(cell, tf.zeros([32, WIDTH]), tf.reshape(h, [-1, 32, WIDTH]))
        h = self.shared(self.hidden(tf.reshape(h, [-1, WIDTH])))
        return tf.matmul(h, self.table, transpose_b=True)


def training_step(model, optimizer, metric=None):
    def step(tokens):
        with tf.GradientTape() as tape:
            logits = model(tokens)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        if metric is not None:
            metric.update_state(tokens, logits)
        return loss

    return step


def trained(decorate, make_optimizer, with_loop=False, strategy=None):
    strategy, tokens = strategy or tf.distribute.get_strategy(), tf.range(256) * 7 % WIDTH
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model, optimizer = Tied(with_loop), make_optimizer()
        metric = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
        model(tokens)
        optimizer.build(model.trainable_weights)
    step = decorate(training_step(model, optimizer, metric))
    run = tf.function(lambda: strategy.experimental_local_results(strategy.run(step, (tokens,))))
    losses = [run() for _ in range(3)]
    state = [variable.numpy() for variable in (*model.weights, *optimizer.variables)]
    return run, [losses, state, metric.result()]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_recomputation_sees_the_weights_from_before_the_update(name):
    run, ours = trained(ms.checkpoint_gradients, OPTIMIZERS[name])
    assert "MatMul" in recomputed_ops(run)
    assert_close(ours, trained(lambda step: step, OPTIMIZERS[name])[1], 1e-4)


def test_a_loop_sees_the_weights_from_before_the_update():
    make = OPTIMIZERS["adamw_ema_clipnorm"]
    _, ours = trained(ms.checkpoint_gradients(memory_budget="60%"), make, with_loop=True)
    assert_close(ours, trained(lambda step: step, make, with_loop=True)[1], 1e-4)


def test_replicas_sum_their_gradients_before_any_update():
    def make():
        return optimizers.SGD(0.25, momentum=0.9, weight_decay=0.5)

    _, ours = trained(ms.checkpoint_gradients, make, strategy=two_replicas())
    assert_close(ours, trained(lambda step: step, make, strategy=two_replicas())[1], 1e-4)


def heavy_step(width, **options):
    """Twelve square matrices and a batch of eight, so that the weights dominate."""
    model, optimizer = mlp(12, width), optimizers.AdamW(**options)
    optimizer.build(model.trainable_weights)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step, normal(8, width)


@pytest.mark.parametrize(("options", "matrices"), [({}, 2), ({"global_clipnorm": 1.0}, 13)])
def test_a_gradient_is_freed_once_it_is_applied(options, matrices):
    step, x = heavy_step(256, **options)
    report = ms.inspect(step, (x,))
    assert report.peak_bytes_after / (256 * 256 * 4) == pytest.approx(matrices, abs=0.6)


def decorated_heavy_step():
    step, x = heavy_step(1024)
    step = ms.checkpoint_gradients(step, memory_budget="9MiB")
    return lambda: step(x)


def one_product():
    x, kernel = normal(8, 1024), normal(1024, 1024)
    return lambda: tf.matmul(x, kernel, transpose_b=True)


@pytest.mark.slow
@pytest.mark.parametrize("onednn", "01")
def test_the_updates_of_48_mib_of_weights_stay_within_a_budget(onednn):
    env = {"TF_ENABLE_ONEDNN_OPTS": onednn}
    # Without oneDNN a product packs its operands into blocks, which no budget counts.
    packed = memory_probe.peak_mib(one_product, env=env) if onednn == "0" else 0
    assert packed < 2.5, "It would hide a third matrix."
    assert memory_probe.peak_mib(decorated_heavy_step, env=env) <= 9 * 1.05 + packed
