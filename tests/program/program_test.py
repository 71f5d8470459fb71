"""A traced program against the Python function that it came from."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import variables
from tf_memsave._program.program import trace
from tf_memsave._tf import gradients

X = np.linspace(-1.0, 2.0, 6, dtype="float32").reshape(2, 3)
SPEC = tf.TensorSpec([None, 3])


def weight():
    return tf.Variable(np.linspace(-0.5, 0.7, 9, dtype="float32").reshape(3, 3))


def dense():
    w, scale = weight(), tf.constant([1.0, 2.0, 3.0])
    return lambda x: tf.tanh(x @ w * scale + x[:1]), [w]


def keras_layers():
    model = keras.Sequential(
        [
            keras.Input([3]),
            keras.layers.Dense(3, kernel_initializer=keras.initializers.HeNormal(1)),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.4, seed=2),
        ]
    )
    return lambda x: model(x, training=True), [v.value for v in model.variables]


def generator():
    rng = tf.random.Generator.from_state([-300, 0, 5], "philox")  # The counter is about to wrap.
    return lambda x: x * x * rng.normal(tf.shape(x)) * rng.uniform([3]), [rng.state]


def control_flow():
    w, count = weight(), tf.Variable(0, trainable=False)

    @tf.function
    def inner(x):
        count.assign_add(1)
        return tf.sin(x @ w)

    def fn(x):
        def body(i, x):
            return [i + 1, tf.cond(i % 2 == 0, lambda: inner(x), lambda: x * x)]

        x = tf.while_loop(lambda i, _: i < 3, body, [0, x], maximum_iterations=3)[1]
        return x * tf.cast(count, x.dtype)

    return fn, [w, count]


def compiled_call():
    w = weight()
    return tf.function(lambda x: tf.sin(x @ w), jit_compile=True), [w]


def custom_gradient():
    w = weight()

    @tf.custom_gradient
    def odd(x):
        y = tf.sin(x)
        return y, lambda dy: 3.0 * dy * y * x

    return lambda x: tf.square(odd(x @ w)), [w]


def custom_gradient_in_a_loop():
    w = weight()

    def body(i, x):
        h = x @ w
        [y] = gradients.with_gradient([tf.sin(h)], [h], lambda dy, _: [dy[0] * h])
        return [i + 1, y]

    return lambda x: tf.while_loop(lambda i, _: i < 2, body, [0, x], maximum_iterations=2)[1], [w]


def embedding():
    table = weight()
    return lambda x: x * x * tf.gather(table, [2, 0]), [table]


def trained_and_written():
    w = weight()

    def fn(x):
        y = x @ w
        w.assign(w * 0.5)
        return tf.sin(y @ w)

    return fn, [w]


def scatters():
    v = tf.Variable(tf.ones([3, 3]), trainable=False)

    def fn(x):
        v.scatter_add(tf.IndexedSlices(x, [0, 2]))
        v.scatter_nd_update([[1, 1]], [5.0])
        v[0, 1:].assign([7.0, 8.0])
        return tf.sin(x @ v)

    return fn, [v]


def inner_tape():
    w = weight()

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(x @ w)
        return tape.gradient(y, x)

    return fn, [w]


CASES = [
    dense,
    keras_layers,
    generator,
    control_flow,
    compiled_call,
    custom_gradient,
    custom_gradient_in_a_loop,
    embedding,
    trained_and_written,
    scatters,
    inner_tape,
]


def program_of(fn):
    return trace(lambda args: [fn(*args)], [SPEC])


def emitted(program, x):
    [y], state = program([x], program.read_captured(), program.read_state())
    program.write_state(state)
    return y


def by_rule(program, x):
    captured, state = program.read_captured(), program.read_state()
    rule = program.differentiate([True], [True] * len(captured))
    outputs, new_state = program([x], captured, state)
    program.write_state(new_state)

    def backward(output_grads, wanted):
        *_, reserve = rule.forward([x], captured, state)
        arg_grads, captured_grads = rule.backward(reserve, captured, output_grads)
        return arg_grads + captured_grads

    return gradients.with_gradient(outputs, [x, *captured], backward)[0]


def results(fn, variables, jit_compile=False, order=1):
    @tf.function(jit_compile=jit_compile, input_signature=[SPEC], autograph=False)
    def step(x):
        sources = [x, *(v for v in variables if v.trainable)]
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = fn(x)
                loss = tf.reduce_sum(tf.sin(y))
            grads = [tf.convert_to_tensor(g) for g in tape.gradient(loss, sources)]
            penalty = tf.reduce_sum(tf.square(grads[0]))
        if order == 2:
            grads = [tf.convert_to_tensor(g) for g in outer.gradient(penalty, sources)]
        return [y, *grads]

    return [*step(X), *step(X), *(v.numpy() for v in variables)]


class ProgramTest(parameterized.TestCase):
    def check(self, case, run, **options):
        expected = results(*case(), **options)
        fn, variables = case()
        actual = results(lambda x: run(program_of(fn), x), variables, **options)
        for a, e in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, e, rtol=2e-4, atol=2e-5)

    @parameterized.parameters(dense, custom_gradient, custom_gradient_in_a_loop, embedding)
    def test_emitted_ops_match(self, case):
        self.check(case, emitted)

    @parameterized.parameters(CASES)
    def test_rule_matches(self, case):
        self.check(case, by_rule)

    @parameterized.parameters(dense, keras_layers, generator, embedding)
    def test_rule_matches_under_xla(self, case):
        self.check(case, by_rule, jit_compile=True)

    @parameterized.product(case=[dense, custom_gradient], run=[emitted, by_rule])
    def test_second_order(self, case, run):
        self.check(case, run, order=2)

    @parameterized.parameters(generator, custom_gradient)
    @pytest.mark.slow
    def test_a_program_inside_a_program(self, case):
        self.check(case, lambda inner, x: by_rule(program_of(lambda x: by_rule(inner, x)), x))

    @parameterized.named_parameters(
        ("uniform", lambda: tf.random.uniform([2, 3])),
        ("seeded", lambda: tf.random.normal([2, 3], seed=1)),
        ("integers", lambda: tf.cast(tf.random.uniform([2, 3], 0, 99, tf.int32), "float32")),
        ("truncated", lambda: tf.random.truncated_normal([2, 3])),
        ("gamma", lambda: tf.random.gamma([2], [1.0, 2.0, 3.0])),
        ("poisson", lambda: tf.random.poisson([2], [100.0, 200.0, 300.0])),
        ("categorical", lambda: tf.cast(tf.random.categorical(tf.ones([2, 99]), 3), "float32")),
        ("shuffle", lambda: tf.random.shuffle(tf.range(99.0))[:3]),
    )
    def test_backward_sees_the_draw_and_the_next_call_draws_afresh(self, draw):
        program = program_of(lambda x: x * draw())
        y1, g1, y2, g2 = results(lambda x: by_rule(program, x), [])
        np.testing.assert_allclose(g1, np.cos(y1) * y1 / X, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(g2, np.cos(y2) * y2 / X, rtol=1e-3, atol=1e-3)
        self.assertFalse(np.array_equal(y1, y2))

    def test_two_random_ops_differ(self):
        program = program_of(lambda x: tf.random.normal([3]) - tf.random.normal([3]))
        self.assertTrue(np.all(tf.function(lambda: emitted(program, tf.constant(X)))() != 0))

    def test_assertions_run_on_the_first_run_only(self):
        def fn(x):
            tf.debugging.assert_positive(x, message="went negative")
            return x

        program = program_of(fn)
        run = tf.function(lambda x, first_run: program([x], [], [], first_run)[0])
        np.testing.assert_array_equal(run(X, False), [X])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "went negative"):
            run(X, True)

    def test_python_control_flow_is_converted(self):
        def fn(args):
            if tf.reduce_sum(args[0]) > 0:
                return [args[0] * 2]
            return args

        program = trace(fn, [SPEC])
        np.testing.assert_array_equal(tf.function(lambda x: emitted(program, x))(X), 2 * X)

    def test_layer_builds_on_its_first_call(self):
        layer = keras.layers.Dense(2)
        program = program_of(layer)
        np.testing.assert_allclose(tf.function(lambda x: emitted(program, x))(X), layer(X), 1e-6)

    def test_lookup_table(self):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [4.0]), 2.0)
        program = program_of(lambda x: x * table.lookup(tf.cast(x, tf.int32)))
        y, grad, *_ = results(lambda x: by_rule(program, x), [])
        np.testing.assert_allclose(grad, np.cos(y) * np.where(X.astype(int) == 1, 4, 2), 1e-5)

    def test_refuses_an_op_that_cannot_be_replayed(self):
        with self.assertRaisesRegex(ValueError, "step uses the op EagerPyFunc"):
            trace(lambda args: [tf.py_function(abs, args, tf.float32)], [SPEC], name="step")

    def test_assignment_in_a_stateless_scope_is_refused_unless_symbolic(self):
        layer = keras.layers.Dropout(0.5)
        with keras.StatelessScope() as scope:
            with self.assertRaisesRegex(ValueError, "fn assigns a Keras variable"):
                program_of(lambda x: layer(x, training=True))
            with keras.SymbolicScope():
                program_of(lambda x: layer(x, training=True))
        self.assertEmpty(scope.state_mapping)

    def test_reserve_holds_only_what_varies_and_is_needed(self):
        w = weight()
        program = trace(lambda a: [tf.tanh(a[0] @ tf.exp(w) + 1.0)], [tf.TensorSpec([2, 3])])
        self.assertEqual(
            program.differentiate([True], [True]).reserve_specs, [tf.TensorSpec([2, 3])] * 2
        )

    def test_connections_and_sparse_gradients(self):
        table = weight()
        program = trace(lambda a: [a[0] * 2, tf.gather(table, [0]), a[1] > 0], [SPEC, SPEC])
        rule = program.differentiate([True, True], [True])
        self.assertEqual(rule.connections, [({0}, set()), (set(), {0}), (set(), set())])

        @tf.function
        def run(x):
            captured = program.read_captured()
            outputs, _, reserve = rule.forward([x, x], captured, [])
            return rule.backward(reserve, captured, [*outputs[:2], None])

        (_, unconnected), [sparse] = run(X)
        self.assertIsNone(unconnected)
        self.assertIsInstance(sparse, tf.IndexedSlices)

    def test_an_output_without_a_gradient_is_left_out(self):
        program = trace(lambda a: [a[0] * 2, tf.sqrt(a[0] * 0), *tf.unstack(a[0], 2)], [SPEC])
        rule = program.differentiate([True], [])

        @tf.function(input_signature=[SPEC])
        def run(x):
            outputs, _, reserve = rule.forward([x], [], [])
            alone = rule.backward(reserve, [], [outputs[0], None, None, None])[0][0]
            row = rule.backward(reserve, [], [None, outputs[1], outputs[2], None])[0][0]
            return alone, row

        alone, row = run(X)
        np.testing.assert_allclose(alone, 4 * X)
        self.assertEqual(row.shape, X.shape)

    def test_added_losses_become_outputs(self):
        layer = keras.layers.ActivityRegularization(l2=1.0)
        layer(X)
        [expected], original = layer.losses, keras.Layer.add_loss
        program = program_of(layer)
        self.assertIs(keras.Layer.add_loss, original)
        self.assertEqual(program.loss_specs, [tf.TensorSpec([])])
        program.add_losses(tf.function(lambda x: program([x], [], [])[0])(X)[1:])
        np.testing.assert_allclose(layer.losses, [expected], rtol=1e-6)

    def test_custom_gradient_learns_what_is_unused_and_unwanted(self):
        x, constant, seen = tf.Variable(2.0), tf.constant(1.0), []

        def backward(output_grads, wanted):
            seen.extend([output_grads[1], wanted])
            return [output_grads[0] * 7, None]

        with tf.GradientTape() as tape:
            value = x.read_value()
            y, _ = gradients.with_gradient([value + 1, value + 2], [value, constant], backward)
        self.assertEqual(tape.gradient(y, x), 7)
        self.assertEqual(seen, [None, [True, False]])

    @parameterized.parameters(dense, keras_layers, control_flow, custom_gradient)
    def test_equal_computations_have_equal_signatures(self, case):
        self.assertEqual(program_of(case()[0]).signature, program_of(case()[0]).signature)

    def test_signature_sees_python_values(self):
        def signature(forward=1.0, branch=1.0, backward=1.0):
            def fn(x):
                x = tf.cond(x[0, 0] > 0, lambda: x * branch, lambda: x) * forward
                return tf.custom_gradient(lambda x: (x, lambda dy: dy * backward))(x)

            return program_of(fn).signature

        changes = [{}, {"forward": 2.0}, {"branch": 2.0}, {"backward": 2.0}]
        self.assertLen({signature(**change) for change in changes}, 4)

    def test_pure_part_keeps_no_captured_tensor_alive(self):
        box = [tf.ones([100, 3])]
        reference = weakref.ref(box[0])
        pure = program_of(lambda x: x + box[0]).pure
        box.clear()
        gc.collect()
        self.assertIsNone(reference())
        self.assertEqual(pure.captured_specs, [tf.TensorSpec([100, 3])])


def test_every_write_that_has_a_record_can_be_made_pure():
    assert traits.types_with(Trait.WRITES_VARIABLE) == variables.WRITES.keys() - {"RngReadAndSkip"}


if __name__ == "__main__":
    absltest.main()
