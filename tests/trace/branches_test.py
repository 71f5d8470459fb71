"""Under a budget a `tf.cond` is run again for its gradient, and gives the plain step's numbers."""

from unittest import mock

import keras
import pytest
import tensorflow as tf
from keras import layers

import tf_memsave as ms
from tests import memory_probe
from tests.steps import assert_close, mlp, normal
from tf_memsave._trace.branches import ReplayedCond

X = normal(2048, 8)


def gradient_step(forward, weights):
    def step(x, is_taken):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(tf.square(forward(x, is_taken) - 0.5))
        return loss, tape.gradient(loss, [x, *weights])

    return step


def noisy_and_normalised():
    model = mlp(6, between=lambda: [layers.Dropout(0.3), layers.BatchNormalization(center=False)])

    def forward(x, is_taken):
        return tf.cond(is_taken, lambda: model(x, training=True), lambda: 2 * x)

    return forward, model.trainable_weights, model.variables


def two_models_and_unused_parts():
    first, second, unused, stopped = (mlp(5) for _ in range(4))

    def forward(x, is_taken):
        h = tf.tanh(x)
        found = tf.cond(
            is_taken,
            lambda: {"y": first(h) * x, "other": unused(x), "count": 1, "none": None},
            lambda: {
                "y": second(h) + tf.stop_gradient(stopped(x)),
                "other": h,
                "count": 2,
                "none": None,
            },
        )
        return found["y"] * tf.cast(found["count"], tf.float32)

    return forward, [w for model in (first, second, unused, stopped) for w in model.weights], []


def nested_with_a_custom_gradient():
    model = mlp(6)

    @tf.custom_gradient
    def reversed_gradient(h):
        return tf.identity(h), lambda d: -tf.reduce_mean(tf.abs(h)) * d

    def forward(x, is_taken):
        def inner():
            return tf.cond(x[0, 0] > -9, lambda: reversed_gradient(model(x)), lambda: x)

        return tf.cond(is_taken, lambda: model(inner()), lambda: x)

    return forward, model.weights, []


def with_an_inner_derivative():
    model = mlp(6)

    def forward(x, is_taken):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(is_taken, lambda: model(x), lambda: x * x)
        return tape.gradient(y, x)

    return forward, model.weights, []


def results(make, decorate, **options):
    keras.utils.set_random_seed(0)
    forward, weights, state = make()
    step = tf.function(decorate(gradient_step(forward, weights)), **options)
    found = [step(X, tf.constant(is_taken)) for is_taken in (True, False, True)]
    return [found, [variable.numpy() for variable in state]]


def replays():
    return mock.patch.object(ReplayedCond, "run", autospec=True, side_effect=ReplayedCond.run)


def budgeted(step):
    return ms.checkpoint_gradients(step, memory_budget="64MiB")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (noisy_and_normalised, {}),
        (
            noisy_and_normalised,
            {"input_signature": [tf.TensorSpec([None, 8]), tf.TensorSpec([], bool)]},
        ),
        (two_models_and_unused_parts, {}),
        (two_models_and_unused_parts, {"jit_compile": True}),
        (nested_with_a_custom_gradient, {}),
        (with_an_inner_derivative, {}),
    ],
)
def test_the_gradients_and_the_state_are_the_plain_steps(make, options, monkeypatch):
    monkeypatch.setattr("tf_memsave._schedule.costs.MUCH_BYTES", 1024)
    with replays() as run:
        ours = results(make, budgeted, **options)
    assert run.called
    assert_close(ours, results(make, lambda step: step, **options), 1e-3)


def stateful_noise():
    model = mlp(6)

    def forward(x, is_taken):
        return tf.cond(is_taken, lambda: model(x * tf.random.normal(x.shape, seed=1)), lambda: x)

    return forward, model.weights, []


def gathered():
    model, table = mlp(6), tf.Variable(normal(5, 8))

    def forward(x, is_taken):
        return tf.cond(is_taken, lambda: model(x + tf.gather(table, [3])), lambda: x)

    return forward, [table], []


@pytest.mark.parametrize("make", [stateful_noise, gathered])
def test_a_branch_that_cannot_be_run_again_is_left_alone(make):
    with replays() as run:
        ours = results(make, budgeted)
    assert not run.called
    assert_close(ours, results(make, lambda step: step))


def deep_branch(budget, rows=8192, batch=8192):
    model, x = mlp(24, 64), normal(rows, 64)
    step = gradient_step(lambda x, b: tf.cond(b, lambda: model(x), lambda: x), model.weights)
    signature = [tf.TensorSpec([batch, 64]), tf.TensorSpec([], bool)]
    ours = tf.function(ms.checkpoint_gradients(step, memory_budget=budget), signature)
    return lambda: ours(x, True)


@pytest.mark.slow
def test_what_the_gradient_of_a_branch_takes_counts():
    with pytest.raises(ValueError, match="too small"):
        deep_branch("1MiB", 512, 512)()
    deep_branch("2MiB", 512, 512)()
    with pytest.warns(UserWarning, match=r"too small for a batch with inputs of \(2048, 64\)"):
        deep_branch("2MiB", 2048, None)()


@pytest.mark.slow
@pytest.mark.parametrize("batch", [8192, None])
def test_the_budget_holds_inside_a_branch(batch):
    assert memory_probe.peak_mib(deep_branch, budget="28MiB", batch=batch) <= 1.05 * 28 + 4
