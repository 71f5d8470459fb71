"""A budget under XLA, against the buffers that XLA assigns to the function that the user calls."""

import random
import re
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.compiler.xla.service import hlo_pb2

import tf_memsave as ms
from tf_memsave._budget.xla.trial import Trial
from tf_memsave._schedule.budget import parse_budget
from tf_memsave._tf import internals

_ROWS, _WIDTH, _DEPTH = 2048, 32, 6
_TENSOR = _ROWS * _WIDTH * 4


def _inputs(rows=_ROWS):
    return tf.constant(np.random.default_rng(0).standard_normal((rows, _WIDTH), np.float32))


def _model(built=True):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(_WIDTH, "tanh") for _ in range(_DEPTH)]
    return keras.Sequential([keras.Input((_WIDTH,))] * built + layers)


def _step_of(model):
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        return tape.gradient(loss, model.trainable_weights)

    return gradients


def _compiled(step, budget=None, **options):
    if budget is not None:
        step = ms.checkpoint_gradients(step, memory_budget=budget)
    return tf.function(step, jit_compile=True, **options)


def _allocated(function, *args):
    """By TensorFlow's public means, from the real trace."""
    serialized = function.experimental_get_compiler_ir(*args)("optimized_hlo_proto_serialized")
    buffers = hlo_pb2.HloProto.FromString(serialized).buffer_assignment.buffer_allocations
    resting = lambda b: b.is_entry_computation_parameter or b.is_constant or b.is_thread_local
    return sum(b.size for b in buffers if not resting(b))


def _counting_compilations():
    return mock.patch.object(internals, "xla_program", wraps=internals.xla_program)


def _with_xla_taking(factor):
    """Lets the search meet a large overshoot, whatever this release of XLA does."""

    def compile(trial):
        return int(factor * trial.outcome.plan.peak)

    return mock.patch.object(Trial, "compile", autospec=True, side_effect=compile)


class FittingTest(parameterized.TestCase):
    def assert_close(self, found, expected):
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)

    def smallest_budget(self, step, x):
        with self.assertRaisesRegex(ValueError, "memory_budget=1 is too small.* as XLA") as caught:
            _compiled(step, 1)(x)
        return parse_budget(re.search(r"works is ([\d.]+\w+)", str(caught.exception))[1]).size

    def test_the_smallest_budget_that_is_named_holds(self):
        step, x = _step_of(_model()), _inputs()
        smallest = self.smallest_budget(step, x)
        function = _compiled(step, smallest)
        self.assertBetween(_allocated(function, x), 0.9 * smallest, 1.01 * smallest)
        self.assert_close(function(x), step(x))

    def test_a_share_is_of_the_plain_compiled_step(self):
        # Large enough that a share may not be raised.
        step, x = _step_of(_model()), _inputs(16 * _ROWS)
        plain = _allocated(_compiled(step), x)
        above = ms.checkpoint_gradients(_compiled(step), memory_budget="75%")
        self.assertLessEqual(_allocated(above, x), 0.75 * plain)
        self.assertEqual(_allocated(_compiled(step, "100%"), x), plain)

    def test_the_aim_falls_until_the_compiled_step_fits(self):
        step, budget = _step_of(_model()), 12 * _TENSOR
        with _with_xla_taking(2) as compile:
            _compiled(step, budget).get_concrete_function(_inputs())
        first, last = (call.args[0].outcome.plan.peak for call in compile.call_args_list)
        self.assertGreater(2 * first, budget)
        self.assertBetween(2 * last, 0.7 * budget, budget)

    def test_a_budget_that_only_the_planner_accepts_is_refused(self):
        with _with_xla_taking(10), self.assertRaisesRegex(ValueError, "as XLA compiles it"):
            _compiled(_step_of(_model()), 16 * _TENSOR)(_inputs())

    @parameterized.parameters((None, True, 0), ("1GiB", False, 0), ("1GiB", True, 1))
    def test_the_number_of_further_compilations(self, budget, xla, count):
        step = ms.checkpoint_gradients(_step_of(_model()), memory_budget=budget)
        with _counting_compilations() as compile:
            tf.function(step, jit_compile=xla).get_concrete_function(_inputs())
        self.assertEqual(compile.call_count, count)

    def test_variables_and_random_numbers_are_those_of_the_plain_step(self):
        def train(budget):
            model, optimizer = _model(built=False), keras.optimizers.SGD(0.1, momentum=0.9)

            def step(x):
                noisy = x + np.random.rand() + random.random()
                optimizer.apply(_step_of(model)(noisy), model.trainable_weights)

            # The planner refuses the first trial, which is the one that makes the variables.
            with _with_xla_taking(0):
                function = _compiled(step, budget)
                function(_inputs())
            later = [np.random.rand(), random.random(), tf.random.uniform([])]
            return [*model.get_weights(), *later]

        self.assert_close(train(1), train(None))

    def test_a_step_may_read_tensors_of_the_function_around_it(self):
        step, x = _step_of(_model()), _inputs()

        def outer(x):
            shift = tf.sin(x)
            return ms.checkpoint_gradients(lambda x: step(x + shift), memory_budget="1GiB")(x)

        with warnings.catch_warnings(), _counting_compilations() as compile:
            warnings.filterwarnings("error", "XLA cannot be asked")
            self.assert_close(_compiled(outer)(x), step(x + tf.sin(x)))
        self.assertEqual(compile.call_count, 1)

    @pytest.mark.slow
    def test_fit_with_a_short_last_batch(self):
        def weights(prepare):
            model, x = prepare(_model()), _inputs(2 * _ROWS + 100).numpy()
            model.compile("sgd", "mse", jit_compile=True)
            model.fit(x, x, batch_size=_ROWS, shuffle=False, verbose=0)
            return model.get_weights()

        found = weights(lambda model: ms.convert(model, memory_budget=8 * _TENSOR))
        self.assert_close(found, weights(lambda model: model))

    def test_an_unknown_batch_size_is_compiled_at_the_one_seen_before(self):
        function = _compiled(_step_of(_model()), "1GiB")
        function.get_concrete_function(_inputs())
        with _counting_compilations() as compile:
            function.get_concrete_function(tf.TensorSpec([None, _WIDTH]))
        self.assertEqual(compile.call_args.args[1], [tf.TensorSpec([_ROWS, _WIDTH])])

    def test_fit_asks_about_each_batch_beyond_those_that_have_fit(self):
        model = keras.Sequential([keras.Input((None, 2)), keras.layers.Dense(2)])
        ms.convert(model, memory_budget="1MiB").compile("sgd", "mse", jit_compile=True)
        lengths = tf.data.Dataset.from_tensor_slices([4, 8, 6, 16, 32])
        asked = []

        def peak_at(_, shapes):  # By the planner's estimate all of them fit with ease.
            asked.extend({shape[1] for shape in shapes.values()})
            return 2**21 * (16 in asked)

        with (
            mock.patch.object(Trial, "peak_at", peak_at),
            self.assertWarnsRegex(UserWarning, r"XLA .* \(1, 16, 2\).* for it is 2MiB"),
        ):
            model.fit(lengths.map(lambda n: (tf.ones([1, n, 2]),) * 2), shuffle=False, verbose=0)
        self.assertEqual(asked[-2:], [8, 16])

    def assert_says_once(self, why, function, *args):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [function(*args) for _ in range(2)]
        [said] = [str(w.message) for w in caught if "XLA cannot be asked" in str(w.message)]
        self.assertIn(why, said)
        return results[0]

    def test_an_argument_that_spells_an_axis_cannot_be_asked_about(self):
        step, x = _step_of(_model()), _inputs()
        function = _compiled(lambda x, axis: step(tf.cumsum(x, axis)), "1GiB")
        found = self.assert_says_once("from shapes alone", function, x, tf.constant(1))
        self.assert_close(found, step(tf.cumsum(x, 1)))

    def test_a_compiled_function_inside_the_step_cannot_be_asked_about(self):
        inner = _compiled(_step_of(_model()))
        step = ms.checkpoint_gradients(lambda x: inner(x), memory_budget="1GiB")
        self.assert_says_once("only a function that it calls", step, _inputs())


class InspectionTest(absltest.TestCase):
    def test_a_compiled_function_gets_the_figures_of_the_compiler(self):
        step, x = _step_of(_model()), _inputs()
        report = ms.inspect(_compiled(step), args=(x,))
        self.assertEqual(report.peak_bytes_before, _allocated(_compiled(step), x))
        checkpointed = _compiled(ms.checkpoint_gradients(step))
        self.assertEqual(report.peak_bytes_after, _allocated(checkpointed, x))
        self.assertNotIn("rough", str(report))
        self.assertIn("before XLA compiles it", report.advice)

    @pytest.mark.slow
    def test_a_compiled_model_reports_and_refuses_as_it_trains(self):
        model, x = ms.convert(_model(), memory_budget=1), _inputs()
        model.compile("sgd", "mse", jit_compile=True)
        with self.assertRaisesRegex(ValueError, "as XLA compiles it") as caught:
            ms.inspect(model.train_step, args=((x, x),))
        report = caught.exception.report
        self.assertEqual(report.budget_bytes, 1)
        ms.convert(model, memory_budget=report.peak_bytes_after)
        self.assertEqual(_allocated(_compiled(model.train_step), (x, x)), report.peak_bytes_after)


if __name__ == "__main__":
    absltest.main()
