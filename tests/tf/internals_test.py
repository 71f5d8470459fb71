"""Names the private symbol that has moved, when one does."""

import tempfile
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest

from tf_memsave._tf import internals


class InternalsTest(absltest.TestCase):
    def test_seconds_spent_tracing(self):
        function = tf.function(tf.square)
        at_start = internals.seconds_spent_tracing()
        function(tf.ones([]))
        after_trace = internals.seconds_spent_tracing()
        function(tf.zeros([]))
        self.assertGreater(after_trace, at_start)
        self.assertEqual(internals.seconds_spent_tracing(), after_trace)

    def test_get_keras_mask(self):
        embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
        self.assertEqual(internals.get_keras_mask(embedded).numpy().tolist(), [[True, False]])
        self.assertIsNone(internals.get_keras_mask(tf.zeros([1])))

    def test_conv_lstm_cell(self):
        self.assertIs(type(keras.layers.ConvLSTM2D(1, 1).cell), internals.ConvLSTMCell)

    def test_dynamic_update_slice(self):
        update = tf.function(internals.dynamic_update_slice, jit_compile=True)
        self.assertEqual(
            update(tf.zeros([3]), tf.ones([1]), tf.constant([1])).numpy().tolist(), [0, 1, 0]
        )

    def test_in_save_context(self):
        module = tf.Module()
        module.ask = tf.function(lambda: tf.constant(internals.in_save_context()), [])
        self.assertFalse(module.ask())
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            self.assertTrue(tf.saved_model.load(folder).ask())

    def test_saved_graph_check(self):
        module = tf.Module()
        module.run = tf.function(lambda x: x + x, [tf.TensorSpec([])])

        def multiply_instead(graph_def, *_):
            for function in graph_def.library.function:
                for node in function.node_def:
                    node.op = "Mul" if node.op == "AddV2" else node.op

        with tempfile.TemporaryDirectory() as folder:
            with mock.patch.object(*internals.SAVED_GRAPH_CHECK, multiply_instead):
                tf.saved_model.save(module, folder)
            self.assertEqual(tf.saved_model.load(folder).run(3.0), 9)

    def test_trace_lookup(self):
        traces = []
        function = tf.function(lambda: traces.append(None))
        function()
        function()
        with mock.patch.object(*internals.TRACE_LOOKUP, return_value=None):
            function()
        self.assertEqual(len(traces), 2)

    def test_autocast_scope(self):
        weight = keras.Variable(1.0)
        with internals.AutocastScope("float16"):
            self.assertEqual(weight.value.dtype, tf.float16)
            with internals.AutocastScope(None):
                self.assertEqual(weight.value.dtype, tf.float32)

    def test_resume_recording(self):
        x = tf.Variable(3.0)
        with internals.stop_recording():
            with internals.resume_recording(), tf.GradientTape() as resumed:
                square = x * x
            with tf.GradientTape() as stopped:
                cube = x * x * x
        self.assertEqual(resumed.gradient(square, x), 6)
        self.assertIsNone(stopped.gradient(cube, x))

    def test_forget_last_call(self):
        layer, inputs = keras.layers.Dense(1), keras.Input([1])
        layer(keras.Input([1]))
        internals.forget_last_call(layer)
        layer(inputs)
        self.assertIs(layer.input, inputs)

    def test_attributes_of_ops(self):
        @tf.function
        def function(x):
            x = tf.custom_gradient(lambda x: (x, tf.negative))(x)
            x = tf.function(tf.sin, jit_compile=True)(x)
            return tf.while_loop(lambda x: x < 1, lambda x: [x + 1], [x])

        ops = function.get_concrete_function(tf.ones([])).graph.get_operations()
        for holds, op_type in (
            (internals.has_mapped_gradient, "IdentityN"),
            (internals.is_compiled_call, "PartitionedCall"),
            (internals.is_made_by_while_loop, "StatelessWhile"),
        ):
            self.assertEqual([op.type for op in ops if holds(op)], [op_type])

    def test_tfp_density_methods(self):
        import tensorflow_probability as tfp

        kinds = tfp.distributions.HiddenMarkovModel, tfp.distributions.LinearGaussianStateSpaceModel
        for name in internals.TFP_DENSITY_METHODS:
            self.assertTrue(any(hasattr(kind, name) for kind in kinds), name)

    def test_record_module(self):
        with mock.patch.object(internals.record_module, "record_operation") as record:
            tf.custom_gradient(lambda x: (x, lambda d: -d))(tf.ones([]))
        _, _, _, backward = record.call_args.args
        self.assertEqual(float(backward(tf.ones([]))[0]), -1)

    def test_watching_ops(self):
        ops, x = [], tf.ones([1])
        with internals.watching_ops(ops.append):
            y = tf.nn.leaky_relu(x, alpha=0.5)
        tf.sin(x)
        [(op_type, [given], attributes, [result])] = ops
        self.assertEqual(op_type, "LeakyRelu")
        self.assertIs(given, x)
        self.assertIs(result, y)
        self.assertIn(0.5, attributes)

    def test_eager_device(self):
        with tf.device("/CPU:0"):
            self.assertEndsWith(internals.eager_device(), "CPU:0")

    def test_variables_used(self):
        variable, found = tf.Variable(1.0), []

        @tf.function
        def outer():
            tf.function(lambda: variable.assign_add(1.0))()
            found.extend(internals.variables_used(tf.compat.v1.get_default_graph()))

        outer.get_concrete_function()
        self.assertIn(id(variable), list(map(id, found)))

    def test_allocator_limit(self):
        self.assertEqual(internals.allocator_limit("/CPU:0"), 256 * 2**20)  # A nominal figure.
        self.assertEqual(internals.allocator_limit("/CPU:99"), 0)

    def test_is_autograph_on(self):
        for autograph in (True, False):
            function = tf.function(lambda: internals.is_autograph_on(), autograph=autograph)
            self.assertEqual(bool(function()), autograph)

    def test_xla_program(self):
        function = tf.function(tf.tanh, jit_compile=True)
        concrete = function.get_concrete_function(tf.TensorSpec([None]))
        found = internals.xla_program(concrete, [tf.TensorSpec([100])], [], tf.ones([]).device)
        large = [each for each in found.buffer_assignment.buffer_allocations if each.size == 400]
        self.assertCountEqual(
            [each.is_entry_computation_parameter for each in large], [True, False]
        )

    def test_op_builders(self):
        def flow(x):
            x = tf.cond(x > 0, lambda: x, lambda: -x)
            return tf.while_loop(lambda x: x < 9, lambda x: [x + 1], [x])

        for place in (internals.IF_OP_BUILDER, internals.WHILE_OP_BUILDER):
            with mock.patch.object(*place, wraps=getattr(*place)) as builder:
                tf.function(flow).get_concrete_function(tf.TensorSpec([]))
            builder.assert_called_once()

    def test_takes_training(self):
        self.assertTrue(internals.takes_training(keras.layers.GRUCell(1)))
        self.assertFalse(internals.takes_training(keras.layers.Flatten()))

    def test_with_paths(self):
        self.assertEqual(internals.with_paths({"a": [7]}), [(("a", 0), 7)])

    def test_reset_dropout_masks(self):
        layer = keras.layers.SimpleRNN(1, dropout=0.5)
        layer.cell.get_dropout_mask(tf.ones([1, 1]))
        internals.reset_dropout_masks(layer)
        self.assertEqual(layer.cell.get_dropout_mask(tf.ones([2, 1])).shape, (2, 1))


if __name__ == "__main__":
    absltest.main()
