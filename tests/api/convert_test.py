"""A converted model trains and saves like the stock one."""

import os
import tempfile
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests.replicas import two_replicas
from tests.steps import assert_close, gradient_step, mlp, normal, recomputed_ops

X, Y = (np.asarray(normal(320, 8, seed=seed)) for seed in range(2))


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = mlp(8)

    def call(self, x):
        return self.body(x)

    @tf.function
    def train_step(self, data):
        self.optimizer.apply(gradient_step(self)(data[0]), self.trainable_weights)
        return {"own": tf.constant(7.0)}


def functional():
    x = keras.Input((8,))
    return keras.Model(x, mlp(8)(x) + x)


def fit(model, batch_size=256):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="No plan|memory_budget")
        history = model.fit(X, Y, batch_size=batch_size, shuffle=False, verbose=0).history
    return history, model.get_weights()


class ConvertTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("sequential", lambda: mlp(8), {"steps_per_execution": 2}),
        ("functional", functional, {"jit_compile": True}),
        ("subclassed", OwnStep, {}),
    )
    def test_fit_gives_the_same_model(self, make_model, options):
        stock, ours = make_model(), make_model()
        self.assertIs(ms.convert(ours), ours)
        for model in (stock, ours):
            model.compile("sgd", "mse", **options)
        assert_close(fit(ours, 160), fit(stock, 160))
        self.assertNotEmpty(recomputed_ops(tf.function(ours.train_step), (X, Y)))

    def test_after_training_it_keeps_the_optimizers_state(self):
        stock, ours = mlp(8), mlp(8)
        for model in (stock, ours):
            model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
            fit(model, 320)
        with self.assertRaisesRegex(ValueError, "smallest budget"):
            fit(ms.convert(ours, memory_budget="1KiB"), 320)
        assert_close(fit(ms.convert(ours, memory_budget="90KiB"), 320), fit(stock, 320))

    @absltest.skipIf(keras.__version__.startswith("3.9."), "It traces only for any batch size.")
    def test_a_budget_outlasts_a_short_last_batch(self):
        stock, ours = mlp(8), ms.convert(mlp(8), memory_budget="72KiB")
        for model in (stock, ours):
            model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
        assert_close(fit(ours), fit(stock))

    @parameterized.parameters(False, True)
    def test_a_share_that_a_small_first_batch_cannot_reach_is_forgiven(self, jit_compile):
        model = ms.convert(mlp(1), memory_budget="1%")
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(X[:4], Y[:4], verbose=0)

    def test_a_share_is_refused_only_for_a_large_batch_of_known_size(self):
        model = mlp(2)
        step = tf.function(
            ms.checkpoint_gradients(gradient_step(model), memory_budget="1%", chunking=False)
        )
        with self.assertRaisesRegex(ValueError, "too small"):
            step.get_concrete_function(tf.TensorSpec([2**20, 8]))
        unknown = step.get_concrete_function(tf.TensorSpec([None, 8]))
        assert_close(unknown(tf.constant(X[:3])), gradient_step(model)(X[:3]))

    def test_a_budget_that_short_batches_fit_does_not_leave_longer_ones_unplanned(self):
        model = keras.Sequential([keras.Input((None, 8)), *mlp(8).layers])
        step = tf.function(ms.checkpoint_gradients(gradient_step(model), memory_budget="4MiB"))
        self.assertEmpty(recomputed_ops(step, tf.TensorSpec([4, 16, 8])))
        self.assertNotEmpty(recomputed_ops(step, tf.TensorSpec([4, None, 8])))

    def test_under_a_mirrored_strategy(self):
        results = []
        for prepare in (lambda model: model, ms.convert):
            with two_replicas().scope():
                model = prepare(mlp(8))
                model.compile("sgd", "mse")
            results.append(fit(model, 320))
        assert_close(*results)

    def test_saved_files_are_the_stock_model(self):
        model = ms.convert(mlp(2))
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := os.path.join(folder, "model.keras"))
            loaded = keras.saving.load_model(path)
        self.assertIs(loaded.train_step.__func__, keras.Sequential.train_step)
        assert_close(loaded(X), model(X))

    def test_run_eagerly_is_obeyed_with_a_warning(self):
        model = ms.convert(mlp(2))
        model.compile("sgd", "mse", run_eagerly=True)
        with self.assertWarnsRegex(UserWarning, "run_eagerly=True"):
            model.fit(X, Y, batch_size=320, verbose=0)

    def test_bad_arguments_change_nothing(self):
        with self.assertRaisesRegex(TypeError, "not a keras.Model"):
            ms.convert(keras.layers.Dense(2))
        model = mlp(2)
        with self.assertRaisesRegex(ValueError, "memory_budget='lots'"):
            ms.convert(model, memory_budget="lots")
        self.assertNotIn("train_step", vars(model))


if __name__ == "__main__":
    absltest.main()
