"""The recurrent layers against stock Keras: outputs, states and every gradient, in float64."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests import recurrent_support as support
from tests.recurrent_support import assert_same, compare, make_input, make_layer, scalar_loss
from tf_memsave._tf import traces

EVERYTHING = {
    "masked": True,
    "with_state": True,
    "return_sequences": True,
    "training": True,
    "dropout": 0.3,
    "recurrent_dropout": 0.2,
    "calls": 2,
}


def pair(kind, steps=7, **options):
    stock, ours = (make_layer(lib, kind, **options) for lib in (keras.layers, ms.layers))
    x = make_input(kind, steps, stock.variable_dtype)
    support.share_weights(stock, ours, x.shape)
    return stock, ours, x


class SameNumbersTest(parameterized.TestCase):
    @parameterized.product(kind=["LSTM", "GRU", "SimpleRNN"], mode=["eager", "graph", "xla"])
    def test_lengths(self, kind, mode):
        # One step, less than a segment, and a prime.
        # Under XLA each length compiles anew, so only the cheapest cell takes them all.
        for steps in (1, 3, 13) if mode != "xla" or kind == "SimpleRNN" else (13,):
            compare(kind, mode, steps, return_sequences=True)

    @parameterized.parameters(
        ("LSTM", "graph"),
        ("GRU", "eager"),
        ("SimpleRNN", "xla"),
        ("custom", "eager"),
        ("custom", "dynamic"),
    )
    def test_masks_states_and_dropout(self, kind, mode):
        # XLA draws other random numbers than TensorFlow, with us or without.
        compare(kind, mode, **EVERYTHING, stock_mode="xla" if mode == "xla" else "eager")

    @parameterized.parameters(
        ("stack", "dynamic"), ("mixed stack", "graph"), ("custom", "xla"), ("ConvLSTM2D", "dynamic")
    )
    @pytest.mark.slow
    def test_masks_states_and_dropout_of_large_cells(self, kind, mode):
        compare(kind, mode, **EVERYTHING, stock_mode="xla" if mode == "xla" else "eager")

    @parameterized.parameters(
        ("GRU", {"reset_after": False, **EVERYTHING}),
        ("subclass", {}),
        ("GRU", {"reset_after": False, "use_bias": False, "activation": "relu"}),
        ("GRU", {"use_bias": False, "dropout": 0.3, "training": True}),
        ("LSTM", {"activation": "softsign", "recurrent_activation": "hard_sigmoid"}),
        ("SimpleRNN", {"activation": "softmax", "masked": True}),
        ("SimpleRNN", {"activation": None, "go_backwards": True, "masked": True}),
        ("SimpleRNN", {"kernel_regularizer": "l2", "activity_regularizer": "l1"}),
        ("SimpleRNN", {"trainable": False, "dropout": 0.5}),
        ("ConvLSTM1D", {"padding": "same", "masked": np.arange(63).reshape(3, 7, 3) % 4 > 0}),
        ("ConvLSTM2D", {"strides": 2, "use_bias": False, "dropout": 0.3, "training": True}),
        ("ConvLSTM1D", {"dilation_rate": 2, "recurrent_dropout": 0.3, "training": True}),
        ("ConvLSTM1D", {"data_format": "channels_first", "padding": "same", "steps": 2}),
        ("SimpleRNN", {"stateful": True, "calls": 3}),
        ("ConvLSTM3D", {"padding": "same", "dtype": "float32", "tolerance": 1e-4, "steps": 3}),
    )
    def test_options(self, kind, options):
        compare(kind, "eager", **options)

    @parameterized.parameters(
        ("LSTM", "graph", {}),
        ("SimpleRNN", "xla", {"masked": True}),
        ("SimpleRNN", "graph", {"segment_length": None}),
        ("custom", "graph", EVERYTHING),
        (
            "SimpleRNN",
            "graph",
            {"masked": True, "go_backwards": True, "zero_output_for_mask": True},
        ),
    )
    def test_unrolled(self, kind, mode, options):
        compare(
            kind,
            mode,
            17 if "segment_length" in options else 5,
            unroll=True,
            **{"segment_length": 2, **options},
        )

    @parameterized.parameters(
        ("graph", "45%"),
        ("dynamic", "25%"),
        ("xla", "25%"),
        ("dynamic xla", "60%"),
        ("eager", "100%"),
    )
    def test_budgets(self, mode, budget):
        compare("SimpleRNN", mode, 97, memory_budget=budget, return_sequences=True)

    @parameterized.parameters(range(5))
    def test_drawn_options(self, seed):
        self.compare_drawn(seed)

    @parameterized.parameters(range(5, 10))
    @pytest.mark.slow
    def test_more_drawn_options(self, seed):
        self.compare_drawn(seed)

    def compare_drawn(self, seed):
        draw = random.Random(seed)
        flags = ("masked", "with_state", "go_backwards", "return_sequences", "return_state")
        options = {name: draw.random() < 0.5 for name in (*flags, "zero_output_for_mask")}
        compare(
            draw.choice(["LSTM", "GRU", "SimpleRNN", "SimpleRNN", "custom"]),
            draw.choice(["eager", "graph", "dynamic"]),
            draw.choice([1, 2, 4, 11, 17]),
            segment_length=draw.choice([None, 4, 4, 300]),
            **options,
        )

    @parameterized.parameters("mixed_float16", "mixed_bfloat16")
    def test_mixed_precision_sums_weight_gradients_in_float32(self, policy):
        # Thousands of equal terms: a half-precision sum would stall long before the end.
        layer = ms.layers.SimpleRNN(
            1, activation=None, return_sequences=True, segment_length=1, dtype=policy
        )
        layer.build((1, 3001, 1))
        layer.set_weights([np.ones([1, 1]), np.zeros([1, 1]), np.zeros([1])])
        with tf.GradientTape() as tape:
            y = layer(tf.ones([1, 3001, 1]))
        gradients = tape.gradient(y, layer.trainable_weights)
        self.assertEqual(y.dtype, layer.compute_dtype)
        self.assertEqual([g.numpy().item() for g in gradients], [3001, 3000, 3001])

    @parameterized.parameters("LSTM", "custom", "ConvLSTM1D")
    def test_mixed_precision_is_close_to_stock(self, kind):
        stock, ours, x = pair(kind, dtype="mixed_float16", segment_length=4)
        expected, actual = (support.results_and_gradients(m, "eager", x) for m in (stock, ours))
        assert_same(actual, expected, tolerance=2e-2)

    def test_bidirectional_keeps_the_options(self):
        inner = (
            make_layer(lib, "SimpleRNN", return_sequences=True, segment_length=4)
            for lib in (keras.layers, ms.layers)
        )
        stock, ours = (keras.layers.Bidirectional(layer, dtype="float64") for layer in inner)
        x = make_input("SimpleRNN", 7)
        support.share_weights(stock, ours, x.shape)
        self.assertEqual(ours.backward_layer.segment_length, 4)
        assert_same(
            *(
                support.results_and_gradients(layer, "eager", x, mask=support.make_mask(7))
                for layer in (ours, stock)
            )
        )

    def test_a_short_unrolled_layer_zeroes_the_right_steps(self):
        options = {"go_backwards": True, "zero_output_for_mask": True, "return_sequences": True}
        compare("SimpleRNN", steps=5, masked=True, unroll=True, segment_length=None, **options)

    @absltest.skipIf(keras.__version__.startswith("3.9."), "It refuses this rate.")
    def test_a_dropout_rate_of_one(self):
        compare("GRU", "eager", dropout=1.0, training=True)

    def test_relu_passes_on_a_nan_gradient(self):
        stock, ours, x = pair("SimpleRNN", activation="relu", segment_length=4)
        x = tf.tensor_scatter_nd_update(x, [[0, 3, 0]], [np.nan])

        def where_nan(layer):
            with tf.GradientTape() as tape:
                loss = layer(x) ** 2
            return [tf.math.is_nan(g) for g in tape.gradient(loss, layer.trainable_weights)]

        assert_same(where_nan(ours), where_nan(stock))

    @parameterized.parameters(("LSTM", False), ("GRU", True), ("custom", True))
    def test_a_mask_of_one_row_serves_the_whole_batch(self, kind, batch_is_unknown):
        stock, ours, x = pair(kind, return_sequences=True)
        mask = tf.constant([[True, False, True, True, False, True, False]])

        def run(layer, x):
            with tf.GradientTape() as tape:
                y = layer(x, mask=mask)
                loss = tf.reduce_sum(y**2)
            return y, tape.gradient(loss, layer.trainable_weights)

        spec = tf.TensorSpec([None if batch_is_unknown else len(x), *x.shape[1:]], x.dtype)
        assert_same(tf.function(lambda x: run(ours, x), [spec])(x), run(stock, x))

    def test_a_state_with_no_batch_axis(self):
        class Clock(keras.Layer):
            state_size = output_size = 2

            def get_initial_state(self, batch_size):
                return [tf.ones([1])]

            def call(self, x, states):
                return x * tf.reduce_sum(states[0]), [states[0] + 1]

        x = make_input("RNN", 5, "float32")
        assert_same(ms.layers.RNN(Clock())(x), keras.layers.RNN(Clock())(x), 1e-6)

    def test_a_loss_added_by_a_cell(self):
        def run(library):
            cell = keras.layers.SimpleRNNCell(2, activity_regularizer="l2", dtype="float64")
            layer, x = library.RNN(cell, dtype="float64"), make_input("RNN", 5)
            support.share_weights(layer, layer, x.shape)
            return support.results_and_gradients(layer, "eager", x)

        assert_same(run(ms.layers), run(keras.layers))


class GradientFormsTest(parameterized.TestCase):
    @parameterized.parameters(("LSTM", "eager", 7), ("custom", "graph", 7), ("SimpleRNN", "xla", 3))
    @pytest.mark.slow
    def test_gradient_penalty(self, kind, mode, steps):
        stock, ours, x = pair(kind, steps, segment_length=4, return_sequences=True)

        def penalty_gradients(layer):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    loss = scalar_loss(layer(x) ** 2)
                penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
            return outer.gradient(penalty, [x, layer.trainable_weights])

        actual = support.in_mode(mode, lambda: penalty_gradients(ours))()
        assert_same(actual, penalty_gradients(stock))

    @parameterized.parameters(False, True)
    def test_tape_outside_the_function(self, compiled):
        stock, ours, x = pair("SimpleRNN", segment_length=4, return_sequences=True)

        def gradients(layer, call, persistent):
            with tf.GradientTape(persistent=persistent) as tape:
                tape.watch(x)
                loss = scalar_loss(call(x))
            return [
                tape.gradient(loss, [x, layer.trainable_weights]) for _ in range(1 + persistent)
            ]

        call = tf.function(ours, jit_compile=compiled)
        for persistent in False, True:
            assert_same(gradients(ours, call, persistent), gradients(stock, stock, persistent))

    def test_an_unused_upper_layer_gets_no_gradient(self):
        stock, ours, x = pair("stack", segment_length=4, return_state=True)

        def gradients(layer):
            with tf.GradientTape() as tape:
                loss = scalar_loss(layer(x)[1])
            return tape.gradient(loss, layer.trainable_weights)

        assert_same(gradients(ours), gradients(stock))
        assert_same(*map(tf.function(gradients), (ours, stock)))  # There it gets zeros.

    def test_functions_run_eagerly(self):
        tf.config.run_functions_eagerly(True)
        self.addCleanup(tf.config.run_functions_eagerly, False)
        compare("SimpleRNN", "graph", activation="sigmoid")


class TracesTest(parameterized.TestCase):
    @parameterized.parameters("GRU", "custom")
    def test_new_lengths_trace_nothing_new(self, kind):
        layer = make_layer(ms.layers, kind, segment_length=4)

        def train(lengths):
            for steps in lengths:
                support.results_and_gradients(layer, "eager", make_input(kind, steps))
            return set(traces._traces)

        self.assertEqual(train([7, 9]), train([10, 15, 23, 42]))

    @parameterized.parameters((2, 512, False), (16, 8, False), (16, 512, True), (17, 8, True))
    def test_only_short_narrow_layers_keep_the_stock_loop(self, steps, units, uses_engine):
        traced = tf.function(ms.layers.SimpleRNN(units, recurrent_initializer="zeros"))
        graph = traced.get_concrete_function(tf.TensorSpec([None, steps, 1])).graph
        self.assertEqual(
            any("memsave_loop" in op.name for op in graph.get_operations()), uses_engine
        )

    def test_an_unrolled_layer_has_no_loop(self):
        def loops(unroll):
            layer = ms.layers.SimpleRNN(2, unroll=unroll, segment_length=2)
            graph = (
                tf.function(layer).get_concrete_function(tf.zeros([1, 5, 1])).graph.as_graph_def()
            )
            nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
            return [node for node in nodes if "While" in node.op]

        self.assertNotEmpty(loops(unroll=False))
        self.assertEmpty(loops(unroll=True))


if __name__ == "__main__":
    absltest.main()
