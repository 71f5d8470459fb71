"""Where the decorator may stand, what its options do, and what it says."""

import tempfile
import threading
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests.replicas import two_replicas
from tests.steps import (
    assert_close,
    assert_same_when_rewritten,
    gradient_step,
    mlp,
    normal,
    recomputed_ops,
)
from tf_memsave._loops import requests
from tf_memsave._tf import internals

X = (256, 8)


def marked_step(model):
    def step(x):
        with tf.GradientTape() as tape:
            for index, layer in enumerate(model.layers, start=1):
                x = layer(x)
                if index % 4 == 0:
                    x = ms.mark(x, name=f"block{index}")
        return tape.gradient(x, model.trainable_weights)

    return step


def patchable():
    recurrent = [vars(c)["inner_loop"] for c in (keras.layers.RNN, keras.layers.LSTM)]
    tracer = internals.func_graph_module.func_graph_from_py_func
    collectors = list(requests._collectors)
    return [tf.GradientTape.gradient, internals.Function.__call__, tracer, recurrent, collectors]


class PlacementTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("below", lambda step: tf.function(ms.checkpoint_gradients(step))),
        ("above", lambda step: ms.checkpoint_gradients(tf.function(step))),
        ("above_xla", lambda step: ms.checkpoint_gradients()(tf.function(step, jit_compile=True))),
        ("twice", lambda step: ms.checkpoint_gradients(ms.checkpoint_gradients(tf.function(step)))),
    )
    def test_with_tf_function(self, decorate):
        plain, x = gradient_step(mlp()), normal(*X)
        ours = decorate(plain)
        assert_close(ours(x), plain(x))
        self.assertNotEmpty(recomputed_ops(ours, x))

    def test_alone_it_traces_once_with_autograph(self):
        plain, traces = gradient_step(mlp()), []

        @ms.checkpoint_gradients
        def step(x, *, scale):
            traces.append(tf.inside_function())
            if tf.reduce_sum(x) > 1e9:
                x = -x
            return plain(scale * x)

        for seed in range(2):
            assert_close(step(normal(*X, seed=seed), scale=2), plain(2 * normal(*X, seed=seed)))
        self.assertEqual(traces, [True])

    @parameterized.named_parameters(
        ("alone", ms.checkpoint_gradients),
        ("above", lambda method: ms.checkpoint_gradients(tf.function(method))),
        ("below", lambda method: tf.function(ms.checkpoint_gradients(method))),
    )
    def test_on_a_method_each_instance_may_create_variables(self, decorate):
        class Trainer:
            def __init__(self):
                self.model, self.calls = mlp(), None

            @decorate
            def train_step(self, x):
                if self.calls is None:
                    self.calls = tf.Variable(0)
                self.calls.assign_add(1)
                return gradient_step(self.model)(x)

        for trainer in (Trainer(), Trainer()):
            assert_close(trainer.train_step(normal(*X)), gradient_step(trainer.model)(normal(*X)))
            self.assertEqual(int(trainer.calls), 1)

    def test_sees_through_nested_functions_that_were_traced_before(self):
        def make_step():
            model = mlp()

            @tf.function(input_signature=[tf.TensorSpec([None, 8]), tf.TensorSpec([])])
            def forward(x, scale):
                return scale * model(x) if scale > 0 else x, 1

            @tf.function
            def backward(x):
                with tf.GradientTape() as tape:
                    y, one = forward(model(x), scale=2)
                return tape.gradient(y, model.trainable_weights), one.dtype.size

            backward(normal(*X))
            return lambda x: backward(x)

        self.assertIn("MatMul", assert_same_when_rewritten(make_step, normal(*X)))

    def test_a_nested_function_draws_the_random_numbers_it_would_have(self):
        def make_step():
            plain = gradient_step(mlp())
            noise = tf.function(lambda: tf.random.normal(X))
            return lambda x: (tf.random.normal([2]), plain(x + noise() + 2 * noise()))

        assert_same_when_rewritten(make_step, normal(*X))

    def test_a_nested_function_passes_on_no_keras_mask(self):
        def make_step():
            embed, model = keras.layers.Embedding(5, 8, mask_zero=True), mlp()
            pool = keras.layers.GlobalAveragePooling1D()
            embedded, pooled = tf.function(lambda i: embed(i)), tf.function(lambda h: pool(h))
            return lambda i: gradient_step(model)(pool(embedded(i)) + pooled(embed(i)))

        assert_same_when_rewritten(make_step, tf.constant([[1, 2, 0, 0]] * 256))

    def test_a_tape_tells_apart_the_tensors_of_a_nested_function(self):
        @tf.function
        def partial_derivative(a, b):
            with tf.GradientTape() as tape:
                tape.watch(a)
                product = a * b
            return tape.gradient(product, a)

        def make_step():
            model = mlp()

            def step(x):
                with tf.GradientTape() as tape:
                    h = model(x)
                    same = tf.function(lambda: h)()
                    loss = h * h + same
                return tape.gradient(loss, [same, model.weights]), partial_derivative(x, x)

            return step

        assert_same_when_rewritten(make_step, normal(*X))

    def test_a_nested_function_returns_a_variables_value(self):
        def make_step():
            plain, count = gradient_step(mlp()), keras.Variable(1.0)
            read = tf.function(lambda: count)

            def step(x):
                before = read()
                count.assign_add(1.0)
                return plain(x * before)

            return step

        assert_same_when_rewritten(make_step, normal(*X))

    def test_a_loaded_function_keeps_its_defaults(self):
        module = tf.Module()
        module.scaled = tf.function(lambda x, scale=2: scale * x)
        module.scaled(normal(*X))
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            loaded = tf.saved_model.load(folder)
        plain = gradient_step(mlp())
        assert_same_when_rewritten(lambda: lambda x: plain(loaded.scaled(x)), normal(*X))

    def test_a_nested_compiled_step_is_rewritten_without_changing_it_for_others(self):
        plain, x = gradient_step(mlp()), normal(*X)
        compiled = tf.function(plain, jit_compile=True)
        ours = tf.function(ms.checkpoint_gradients(lambda x: compiled(x)))
        assert_close(ours(x), plain(x))
        self.assertNotEmpty(recomputed_ops(ours, x))
        self.assertEmpty(recomputed_ops(compiled, x))

    def test_run_functions_eagerly_is_obeyed_with_a_warning(self):
        plain = gradient_step(mlp(2))
        tf.config.run_functions_eagerly(True)
        self.addCleanup(tf.config.run_functions_eagerly, False)
        with self.assertWarnsRegex(UserWarning, "runs eagerly"):
            assert_close(ms.checkpoint_gradients(plain)(normal(*X)), plain(normal(*X)))


class OptionsTest(parameterized.TestCase):
    def test_speed_repeats_no_product(self):
        def between():
            return [keras.layers.LayerNormalization(), keras.layers.Activation("gelu")]

        clones = assert_same_when_rewritten(
            lambda: gradient_step(mlp(4, between=between)), normal(*X), checkpoints="speed"
        )
        self.assertNotIn("MatMul", clones)

    @parameterized.parameters(("marked", 6), (["block8"], 7), (("block4", "block12"), 3))
    def test_marks_choose_what_is_recomputed(self, checkpoints, products):
        clones = assert_same_when_rewritten(
            lambda: marked_step(mlp(12)), normal(*X), checkpoints=checkpoints
        )
        self.assertEqual(clones.count("MatMul"), products)

    def test_a_tighter_budget_recomputes_more_and_a_loose_one_nothing(self):
        plain, x = gradient_step(mlp(24)), normal(1024, 8)
        counts = []
        for budget in ("100%", "70%", "45%", "25%"):
            ours = tf.function(ms.checkpoint_gradients(plain, memory_budget=budget))
            counts.append(recomputed_ops(ours, x).count("MatMul"))
        self.assertEqual(counts, sorted(set(counts)))
        self.assertEqual(counts[0], 0)
        self.assertGreater(counts[-1], 24)
        assert_close(ours(x), plain(x))

    @parameterized.parameters("memory", "marked")
    def test_a_budget_out_of_reach_names_one_that_works(self, checkpoints):
        plain, x = marked_step(mlp(12)), normal(*X)
        with self.assertRaisesRegex(ValueError, 'memory_budget="1KiB" is too small') as raised:
            ms.checkpoint_gradients(plain, checkpoints=checkpoints, memory_budget="1KiB")(x)
        smallest = str(raised.exception).split("works is ")[1].split(". ")[0]
        ours = ms.checkpoint_gradients(plain, checkpoints=checkpoints, memory_budget=smallest)
        assert_close(ours(x), plain(x))

    @parameterized.parameters("fast", [[]], [[3]], [None])
    def test_bad_checkpoints(self, checkpoints):
        with self.assertRaisesRegex(ValueError, 'checkpoints=.*Give "memory"'):
            ms.checkpoint_gradients(checkpoints=checkpoints)

    def test_an_option_in_the_place_of_the_step(self):
        with self.assertRaisesRegex(TypeError, "Options go by keyword"):
            ms.checkpoint_gradients("speed")

    def test_bad_marks(self):
        with self.assertRaisesRegex(TypeError, "KerasTensor"):
            ms.mark(keras.Input((2,)))
        with self.assertRaisesRegex(TypeError, "name=3"):
            ms.mark(tf.ones([2]), 3)


class MessagesTest(parameterized.TestCase):
    def test_a_step_with_no_gradient(self):
        with self.assertWarnsRegex(UserWarning, "No plan"):
            self.assertEqual(ms.checkpoint_gradients(lambda x: x + 1)(tf.ones([])), 2)

    def test_unknown_and_missing_marks(self):
        with self.assertRaisesRegex(ValueError, r"no mark named 'block5'.*\['block4'\]"):
            ms.checkpoint_gradients(marked_step(mlp(4)), checkpoints=["block5"])(normal(*X))
        with self.assertRaisesRegex(ValueError, "has no marks"):
            ms.checkpoint_gradients(gradient_step(mlp(2)), checkpoints="marked")(normal(*X))

    def test_where_no_plan_helps_the_graph_is_left_alone(self):
        plain = gradient_step(mlp(1))
        with self.assertWarnsRegex(UserWarning, "left alone"):
            ours = tf.function(ms.checkpoint_gradients(plain)).get_concrete_function(normal(*X))

        def copying(x):  # The step hands out copies of its results.
            return [tf.identity(gradient) for gradient in plain(x)]

        stock = tf.function(copying).get_concrete_function(normal(*X))
        self.assertEqual(ours.graph.as_graph_def().node, stock.graph.as_graph_def().node)

    @parameterized.parameters((200, True), (2, False))
    def test_a_loop_that_is_left_alone_is_named_if_it_holds_much(self, iterations, is_named):
        weight = tf.Variable(normal(8, 8))

        def step(x):
            with tf.GradientTape() as tape:
                [_, x] = tf.while_loop(
                    lambda i, x: i < iterations,
                    lambda i, x: (i + 1, tf.tanh(x @ weight)),
                    (0, x),
                    name="simulation",
                )
            return tape.gradient(x, weight)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = ms.checkpoint_gradients(step, checkpoints="speed")
            tf.function(step).get_concrete_function(normal(*X))
        about_loops = [str(w.message) for w in caught if "The loop" in str(w.message)]
        self.assertLen(about_loops, int(is_named))
        for message in about_loops:
            self.assertRegex(message, r'"simulation" is left alone.*speed.*about 1\.6MiB')

    def test_a_loop_that_piles_nothing_up_is_not_named(self):
        model = mlp()

        def step(x, count):
            [_, x] = tf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, x / 2), (0, x))
            return gradient_step(model)(x)

        report = ms.inspect(step, (tf.TensorSpec([65536, 8]), tf.constant(3)))
        self.assertEmpty(report.unhandled)


class HooksTest(absltest.TestCase):
    def test_are_gone_after_a_trace_and_after_an_exception(self):
        before, plain = patchable(), gradient_step(mlp())

        def failing(x):
            self.assertNotEqual(patchable(), before)
            plain(x)
            raise ValueError("the user's own")

        with self.assertRaisesRegex(ValueError, "own"):
            ms.checkpoint_gradients(failing)(normal(*X))
        self.assertEqual(patchable(), before)
        ms.checkpoint_gradients(plain)(normal(*X))
        self.assertEqual(patchable(), before)

    def test_leave_a_trace_on_another_thread_alone(self):
        model = keras.Sequential([keras.Input((20, 8)), keras.layers.GRU(8), mlp()])
        nested = tf.function(gradient_step(model))
        plain, graphs = gradient_step(mlp()), []

        def trace_elsewhere():
            spec = tf.TensorSpec([256, 20, 8])
            graphs.append(tf.function(lambda x: nested(x)).get_concrete_function(spec).graph)

        def step(x):
            thread = threading.Thread(target=trace_elsewhere)
            thread.start()
            thread.join()
            return plain(x)

        ours = tf.function(ms.checkpoint_gradients(step), autograph=False)
        self.assertNotEmpty(recomputed_ops(ours, normal(*X)))
        self.assertIn("StatefulPartitionedCall", [op.type for op in graphs[0].get_operations()])
        self.assertNotRegex(str(graphs[0].as_graph_def()), "memsave/|memsave_loop|recomputed/")


class MirroredTest(parameterized.TestCase):
    def train(self, strategy, arrange):
        with strategy.scope():
            model = keras.Sequential(
                [mlp(5), keras.layers.BatchNormalization(synchronized=True), mlp(3)]
            )
            model.build((None, 8))
            optimizer = keras.optimizers.SGD(0.1)
            optimizer.build(model.trainable_weights)

        def replica_step(x):
            optimizer.apply(gradient_step(model)(x), model.trainable_weights)

        x = strategy.experimental_distribute_values_from_function(
            lambda context: normal(*X, seed=context.replica_id_in_sync_group)
        )
        step = arrange(lambda step: lambda x: strategy.run(step, args=(x,)), replica_step)
        step(x)
        step(x)
        return step, x, np.concatenate([np.ravel(weight) for weight in model.get_weights()])

    @pytest.mark.slow
    def test_outside_and_inside_run(self):
        strategy = two_replicas()
        *_, expected = self.train(strategy, lambda run, step: tf.function(run(step)))
        for name, arrange in {
            "outside": lambda run, step: tf.function(ms.checkpoint_gradients(run(step))),
            "inside": lambda run, step: tf.function(run(ms.checkpoint_gradients(step))),
            "eager run": lambda run, step: run(ms.checkpoint_gradients(step)),
        }.items():
            with self.subTest(name), warnings.catch_warnings():
                warnings.filterwarnings("error", message="No plan")
                step, x, weights = self.train(strategy, arrange)
                assert_close(weights, expected, tolerance=1e-6)
                if name != "eager run":
                    ops = step.get_concrete_function(x).graph.get_operations()
                    self.assertLen({op.device for op in ops if "recomputed/" in op.name}, 2)


if __name__ == "__main__":
    absltest.main()
