"""The decorated step gives the plain step's numbers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests import steps
from tests.steps import assert_same_when_rewritten, gradient_step, mlp, normal, recomputed_ops

X = (256, 8)


def training_step(model, optimizer):
    optimizer.build(model.trainable_weights)

    def step(x):
        optimizer.apply(gradient_step(model)(x), model.trainable_weights)
        return [tf.convert_to_tensor(v) for v in model.variables]

    return step


class SameNumbersTest(parameterized.TestCase):
    @parameterized.parameters({}, {"memory_budget": "50%"}, {"function": {"jit_compile": True}})
    def test_dropout_and_batch_normalisation_with_an_optimizer(self, **options):
        def between():
            return [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]

        assert_same_when_rewritten(
            lambda: training_step(mlp(4, between=between), keras.optimizers.SGD(0.1, 0.9)),
            normal(*X),
            tolerance=1e-4,
            **options,
        )

    def test_stateful_noise_is_drawn_once(self):
        def between():
            return [keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.3), output_shape=lambda s: s)]

        clones = assert_same_when_rewritten(lambda: gradient_step(mlp(between=between)), normal(*X))
        self.assertNoCommonElements(clones, ["RandomUniform", "GreaterEqual"])

    def test_an_op_that_is_random_without_being_stateful_is_not_repeated(self):
        def make_step():
            kernels = [tf.Variable(normal(1, 1, 4, 4, seed=i) / 2) for i in range(24)]

            def step(x):
                with tf.GradientTape() as tape:
                    x = tf.nn.conv2d(x, kernels[0], 1, "SAME")
                    x = tf.nn.fractional_max_pool(x, [1, 1.4, 1.4, 1], seed=1)[0]
                    for kernel in kernels[1:]:
                        x = tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME"))
                return tape.gradient(x, kernels)

            return step

        clones = assert_same_when_rewritten(make_step, normal(8, 12, 12, 4), tolerance=1e-4)
        self.assertNotIn("FractionalMaxPool", clones)

    @parameterized.parameters("mixed_float16", "mixed_bfloat16")
    def test_mixed_precision(self, policy):
        keras.config.set_dtype_policy(policy)
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        assert_same_when_rewritten(lambda: gradient_step(mlp()), normal(*X), tolerance=2e-2)

    def test_sparse_gradients_stay_sparse(self):
        def make_step():
            model = keras.Sequential([keras.layers.Embedding(50, 8), mlp()])
            model.build((None,))
            return gradient_step(model)

        tokens = tf.range(256) % 7
        assert_same_when_rewritten(make_step, tokens)
        self.assertIsInstance(ms.checkpoint_gradients(make_step())(tokens)[0], tf.IndexedSlices)

    def test_custom_gradients(self):
        @tf.custom_gradient
        def halved_gradient(x):
            y = tf.sin(x)
            return y, lambda dy: 0.5 * dy * y

        def between():
            return [keras.layers.Lambda(halved_gradient), keras.layers.Activation(tf.nn.silu)]

        assert_same_when_rewritten(lambda: gradient_step(mlp(6, between=between)), normal(*X))

    def test_two_tapes_over_one_forward_pass(self):
        def make_step():
            generator, critic = mlp(8), mlp(6)

            def step(x):
                with tf.GradientTape() as first, tf.GradientTape() as second:
                    fake = critic(generator(x))
                    losses = tf.reduce_mean(fake), tf.reduce_mean(critic(x) ** 2 - fake)
                return (
                    first.gradient(losses[0], generator.trainable_weights),
                    second.gradient(losses[1], critic.trainable_weights),
                )

            return step

        assert_same_when_rewritten(make_step, normal(*X))

    def test_a_weight_updated_between_two_gradients_of_one_tape(self):
        def make_step():
            model = mlp()

            def step(x):
                with tf.GradientTape(persistent=True) as tape:
                    y = model(x)
                    squares = y**2
                weights = model.trainable_weights
                for weight, gradient in zip(weights, tape.gradient(y, weights)):
                    weight.assign_sub(1e-3 * gradient)
                return tape.gradient(squares, weights, output_gradients=x)

            return step

        assert_same_when_rewritten(make_step, normal(*X), tolerance=1e-4)

    def test_gradient_penalty(self):
        def make_step():
            critic = mlp(8)

            def step(x):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(critic(2 * x)) - tf.reduce_mean(critic(-x))
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        score = critic(x)
                    loss += tf.reduce_mean((tf.norm(inner.gradient(score, x), axis=1) - 1) ** 2)
                return tape.gradient(loss, critic.trainable_weights)

            return step

        assert_same_when_rewritten(make_step, normal(*X))

    @parameterized.parameters(range, tf.range)
    def test_gradient_accumulation(self, counter):
        def make_step():
            model = mlp()

            def step(batches):
                totals = [tf.zeros_like(weight) for weight in model.trainable_weights]
                for index in counter(3):
                    gradients = gradient_step(model)(batches[index])
                    totals = [total + g for total, g in zip(totals, gradients)]
                return totals

            return step

        assert_same_when_rewritten(make_step, normal(3, *X))

    def test_the_step_can_be_differentiated_from_outside(self):
        model, x = mlp(), normal(*X)
        results = []
        for step in (gradient_step(model), ms.checkpoint_gradients(gradient_step(model))):
            with tf.GradientTape() as tape:
                norm = tf.linalg.global_norm(tf.function(step)(x))
            results.append(tape.gradient(norm, model.trainable_weights))
        steps.assert_close(*results, tolerance=1e-4)

    def test_unknown_batch_size(self):
        model = mlp(between=lambda: [keras.layers.Reshape((2, 4)), keras.layers.Flatten()])
        plain = gradient_step(model)
        ours = tf.function(ms.checkpoint_gradients(plain), [tf.TensorSpec([None, 8])])
        self.assertNotEmpty(recomputed_ops(ours))
        for batch in (1, 5, 64):
            steps.assert_close(ours(normal(batch, 8)), plain(normal(batch, 8)))

    def test_this_packages_own_layers(self):
        def make_step():
            layers = [
                ms.layers.GRU(8, return_sequences=True),
                *(keras.layers.Dense(64, "tanh") for _ in range(12)),
                ms.layers.Recompute(keras.layers.Dense(8, "tanh")),
            ]
            return gradient_step(keras.Sequential([keras.Input((6, 3)), *layers]))

        assert_same_when_rewritten(make_step, normal(64, 6, 3))

    @parameterized.named_parameters(
        ("lstm", lambda: keras.layers.LSTM(4, dropout=0.2)),
        ("unrolled", lambda: keras.layers.GRU(4, unroll=True, go_backwards=True)),
        ("cells", lambda: keras.layers.Bidirectional(keras.layers.RNN(keras.layers.GRUCell(4)))),
    )
    def test_stock_recurrent_layers_get_the_loop_engine(self, make_layer):
        results, x = [], normal(3, 17, 2)
        for decorate in (lambda step: step, ms.checkpoint_gradients):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((17, 2)), make_layer()])
            step = tf.function(decorate(gradient_step(model)))
            results.append(step(x))
        steps.assert_close(*results)
        ops = step.get_concrete_function(x).graph.get_operations()
        self.assertTrue(any("memsave_loop" in op.name for op in ops))

    @parameterized.parameters(
        (2, {}), (17, {"unroll": True, "go_backwards": True, "zero_output_for_mask": True})
    )
    def test_stock_layers_that_keep_their_loop(self, length, options):
        layer = keras.layers.SimpleRNN(2, return_sequences=True, **options)
        model = keras.Sequential([keras.Input((length, 2)), keras.layers.Masking(), layer])
        x = normal(3, length, 2) * tf.sequence_mask([1, 2, 9], length, tf.float32)[..., None]
        step = tf.function(ms.checkpoint_gradients(gradient_step(model)))
        steps.assert_close(step(x), gradient_step(model)(x))
        # Keras' own While op may still be taken, as any other is.
        self.assertNotIn("SimpleRNN", str(ms.inspect(step, (x,)).loops))

    def test_a_recurrent_layer_with_a_loop_of_its_own_keeps_it(self):
        class Own(keras.layers.SimpleRNN):
            def inner_loop(self, sequences, *args, **kwargs):
                return super().inner_loop(2 * sequences, *args, **kwargs)

        model, x = keras.Sequential([keras.Input((17, 2)), Own(4)]), normal(3, 17, 2)
        step = gradient_step(model)
        steps.assert_close(ms.checkpoint_gradients(step)(x), step(x))
        self.assertNotIn("Own", str(ms.inspect(step, (x,)).loops))


class RandomGraphTest(parameterized.TestCase):
    """Graphs with branches, skips, shared weights, views, randomness and state."""

    @parameterized.parameters(range(8))
    def test_gradients_are_those_of_the_plain_step(self, seed):
        self.compare(seed)

    @parameterized.parameters(range(8, 16))
    @pytest.mark.slow
    def test_more_of_them(self, seed):
        self.compare(seed)

    def compare(self, seed):
        strategy = [
            {},
            {"memory_budget": "75%"},
            {"checkpoints": "marked"},
            {"checkpoints": "speed"},
        ][seed % 4]
        assert_same_when_rewritten(
            lambda: self.random_step(seed),
            normal(256, 4),
            function={"autograph": False},
            tolerance=1e-4,
            **strategy,
        )

    def random_step(self, seed):
        weights = [tf.Variable(0.5 * normal(4, 4, seed=i)) for i in range(3)]
        counter = tf.Variable(0.0)
        moves = [
            lambda a, b, w: tf.tanh(a @ w),
            lambda a, b, w: tf.nn.gelu(a @ w) + b,
            lambda a, b, w: a * tf.sigmoid(b),
            lambda a, b, w: tf.nn.dropout(a, 0.1),
            lambda a, b, w: a + 0.1 * b * tf.random.stateless_normal(a.shape, [seed, 1]),
            lambda a, b, w: tf.reshape(tf.sin(tf.reshape(a, [-1, 2, 2])), a.shape),
            lambda a, b, w: tf.add_n([tf.cos(t) for t in tf.unstack(tf.stack([a, b, a @ w]))]) / 3,
            lambda a, b, w: tf.concat(tf.split(tf.tanh(a), 2, axis=1)[::-1], axis=1) * w[0],
            lambda a, b, w: (a - tf.reduce_mean(a, axis=0)) * tf.cos(counter.assign_add(0.01)),
        ]

        def step(x):
            random = np.random.default_rng(seed)
            with tf.GradientTape() as tape:
                made = [x @ weights[0]]
                for index in range(36):
                    skip = made[-min(len(made), random.geometric(0.3))]
                    move, weight = moves[random.integers(len(moves))], weights[random.integers(3)]
                    made.append(move(made[-1], skip, weight))
                    if index % 6 == 5:
                        ms.mark(made[-1])
                loss = tf.reduce_mean(made[-1] ** 2 + made[random.integers(len(made))])
            return loss, tape.gradient(loss, weights), tf.identity(counter)

        return step


if __name__ == "__main__":
    absltest.main()
