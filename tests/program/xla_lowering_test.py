"""Each op that a loop may hand to XLA, against TensorFlow's own kernel at special values."""

import itertools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests.recurrent_support import in_mode
from tf_memsave._kernels.cells import activations
from tf_memsave._ops import traits
from tf_memsave._ops.record import Trait
from tf_memsave._program import compilable
from tf_memsave._program.program import trace
from tf_memsave._program.rule import specs_of
from tf_memsave._tf import internals
from tf_memsave._tf.traces import call_traced

COMPILED = set(traits.types_with(Trait.XLA | Trait.XLA_IF_STATIC))
VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -2.5, 3.0, 6.0, 200.0, -200.0]
INCOMING = [0.0, 1.0, np.inf, np.nan]
NOT_COMPILED = {
    tf.float16: {"Cumsum", "Prod"},
    tf.bfloat16: {"Cumsum", "Prod"},
    tf.float32: {"Prod"},
    tf.float64: {"Erf", "Prod"},
}
# Each is both the relative and the absolute tolerance.
TOLERANCES = {tf.float16: 4e-3, tf.bfloat16: 3e-2, tf.float32: 1e-4, tf.float64: 1e-9}


def pair(a, b):
    return tf.stack([a, b], 1)


def square(a, b):
    return tf.reshape(tf.stack([a, b, b, a], 1), [-1, 2, 2])


def on_shapes(a, b):
    shape = tf.broadcast_dynamic_shape(tf.shape(a), [1])
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=shape)
    offsets = tf.raw_ops.ConcatOffset(concat_dim=0, shape=[shape, shape])
    return tf.concat([axes, *offsets, tf.range(3), tf.math.invert_permutation([1, 0])], 0)


# Each maps two vectors to a result with a row for each of their elements, unless it is an int.
# Pointwise ops that are not here are called on the vectors themselves.
CASES = {
    "AddN": lambda a, b: tf.add_n([a, b]),
    "All": lambda a, b: tf.reduce_all(pair(a, b) > 0, 1),
    "Any": lambda a, b: tf.reduce_any(pair(a, b) > 0, 1),
    "BatchMatMul": lambda a, b: tf.raw_ops.BatchMatMul(x=square(a, b), y=square(b, a)),
    "BatchMatMulV2": lambda a, b: square(a, b) @ square(b, a),
    "BatchMatMulV3": lambda a, b: tf.raw_ops.BatchMatMulV3(
        x=square(a, b), y=square(b, a), Tout=a.dtype
    ),
    "BiasAdd": lambda a, b: tf.nn.bias_add(a[None], b)[0],
    "BiasAddGrad": lambda a, b: tf.raw_ops.BiasAddGrad(out_backprop=tf.stack([a, b])),
    "BroadcastArgs BroadcastGradientArgs ConcatOffset InvertPermutation Range": on_shapes,
    "BroadcastTo": lambda a, b: tf.broadcast_to(a[:, None], [a.shape[0], 2]),
    "Cast": lambda a, b: tf.cast(tf.cast(a, "half"), a.dtype) * tf.cast(tf.cast(b, bool), a.dtype),
    "ConcatV2 ExpandDims Const Placeholder": lambda a, b: tf.concat([tf.expand_dims(a, 1)] * 2, 1),
    "Cumsum": lambda a, b: tf.cumsum(pair(a, b), 1),
    "DynamicStitch": lambda a, b: tf.transpose(tf.dynamic_stitch([1, 0], [a, b])),
    "Einsum": lambda a, b: tf.einsum("ij,ij->i", pair(a, b), pair(b, a)),
    "EnsureShape Reshape Squeeze": lambda a, b: tf.ensure_shape(
        tf.squeeze(tf.reshape(a, [-1, 1])), a.shape
    ),
    "Fill NoOp": lambda a, b: (tf.no_op(), tf.fill(a.shape, b[0]))[1],
    "GatherV2": lambda a, b: tf.gather(pair(a, b), [1, 1, 0], axis=1),
    "IdentityN": lambda a, b: tf.identity_n([a, b])[1],
    "LogSoftmax": lambda a, b: tf.nn.log_softmax(pair(a, b)),
    "LogicalAnd LogicalNot LogicalOr": lambda a, b: ((a > 0) & ~(b > 0)) | (a < b),
    "MatMul": lambda a, b: pair(a, b) @ tf.constant([[0, 1], [2, 0]], a.dtype),
    "MatrixBandPart": lambda a, b: tf.linalg.band_part(square(a, b), 0, -1),
    "MatrixDiagPartV3": lambda a, b: tf.linalg.diag_part(square(a, b)),
    "MatrixDiagV3": lambda a, b: tf.linalg.diag(pair(a, b)),
    "MatrixSetDiagV3": lambda a, b: tf.linalg.set_diag(square(a, b), pair(b, a)),
    "Max": lambda a, b: tf.reduce_max(pair(a, b), 1),
    "Mean": lambda a, b: tf.reduce_mean(pair(a, b), 1),
    "Min": lambda a, b: tf.reduce_min(pair(a, b), 1),
    "Pack Unpack": lambda a, b: tf.unstack(pair(a, b), axis=1)[1],
    "Pad": lambda a, b: tf.pad(pair(a, b), [[0, 0], [1, 0]]),
    "Prod": lambda a, b: tf.reduce_prod(pair(a, b), 1),
    "ReverseV2": lambda a, b: tf.reverse(pair(a, b), [1]),
    "Roll": lambda a, b: tf.roll(pair(a, b), 1, 1),
    "Select": lambda a, b: tf.raw_ops.Select(condition=a > 0, x=a, y=b),
    "SelectV2": lambda a, b: tf.where(a > 0, a, b),
    "Slice": lambda a, b: tf.slice(pair(a, b), [0, 1], [-1, 1]),
    "Softmax": lambda a, b: tf.nn.softmax(pair(a, b)),
    "Split": lambda a, b: tf.split(pair(a, b), 2, 1)[0],
    "SplitV": lambda a, b: tf.split(pair(a, b), [1, 1], 1)[1],
    "StridedSlice": lambda a, b: pair(a, b)[:, ::-1],
    "StridedSliceGrad": lambda a, b: tf.raw_ops.StridedSliceGrad(
        shape=[a.shape[0], 2], begin=[0, 1], end=[a.shape[0], 2], strides=[1, 1], dy=a[:, None]
    ),
    "Sum": lambda a, b: tf.reduce_sum(pair(a, b), 1),
    "Tile": lambda a, b: tf.tile(pair(a, b), [1, 2]),
    "Transpose": lambda a, b: tf.transpose(square(a, b), [0, 2, 1]),
}


def pointwise(op_type):
    names = [arg.name for arg in internals.op_def_of(op_type).input_arg]
    return lambda *inputs: getattr(tf.raw_ops, op_type)(**dict(zip(names, inputs)))


for _name in sorted(COMPILED - set(" ".join(CASES).split())):
    if _name in traits.types_with(Trait.POINTWISE):
        CASES[_name] = pointwise(_name)


def grid(dtype=tf.float32, values=VALUES):
    """Every combination of two operands and an incoming gradient, in whole SIMD packets."""
    rows = np.array(list(itertools.product(values, values, INCOMING)))
    rows = np.resize(rows, [-(-len(rows) // 64) * 64, 3])
    return [tf.cast(column, dtype) for column in rows.T]


def extremes(dtype):
    """Numbers whose squares overflow or underflow, and those around the limits of `exp`."""
    largest = float(dtype.max)
    sizes = [largest**0.6, largest**-0.6, 0.95 * np.log(largest), 1.05 * np.log(largest)]
    return [*sizes, *(-size for size in sizes)]


def is_compiled(fn, inputs):
    traced = tf.function(fn, autograph=False).get_concrete_function(*inputs[:2])
    return compilable.is_safe(traced.graph.get_operations())


def seed_for(y, incoming):
    return tf.broadcast_to(tf.reshape(incoming, [-1] + [1] * (y.shape.rank - 1)), y.shape)


def by_kernel(fn, a, b, incoming):
    """The result, and each gradient that there is."""
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        y = fn(a, b)
    try:
        gradients = tape.gradient(y, [a, b], seed_for(y, incoming)) if y.dtype.is_floating else []
    except (LookupError, NotImplementedError):
        gradients = []
    return [y, *gradients]


def by_xla(cases, inputs):
    """The same for each of `cases`, emitted as a compiled loop emits its step."""
    rules = {}
    for name, (fn, has_gradient) in cases.items():
        flat_fn = tf.autograph.experimental.do_not_convert(lambda x, fn=fn: [fn(*x)])
        rules[name] = trace(flat_fn, specs_of(inputs[:2])).differentiate([has_gradient] * 2, [])

    def emit(rule, has_gradient, a, b, incoming):
        [y], _, reserve = rule.forward([a, b], [], [])
        return [y, *rule.backward(reserve, [], [seed_for(y, incoming)])[0]] if has_gradient else [y]

    def emit_all(*inputs):
        return {name: emit(rule, cases[name][1], *inputs) for name, rule in rules.items()}

    return call_traced(emit_all, emit_all, *inputs, shape_of=lambda x: x.shape, compiled=True)


def differences(name, found, expected, inputs):
    tolerance = TOLERANCES[inputs[0].dtype]
    for part, x, y in zip(("value", "gradient of a", "gradient of b"), found, expected):
        if x is None and y is None:
            continue
        x, y = (tf.cast(tf.convert_to_tensor(t), tf.float64).numpy() for t in (x, y))
        # With oneDNN, whether a NaN operand fills its row depends on the SIMD lane that it is in.
        if (name, part) == ("Softmax", "value") and internals.uses_onednn():
            is_filled = tf.math.is_nan(pair(*inputs[:2])).numpy().any(-1) & np.isnan(y).all(-1)
            x = np.where((is_filled & np.isnan(x).any(-1))[:, None], np.nan, x)
        # TensorFlow's own releases disagree on this slope at NaN. We follow the newest.
        if name.startswith("Selu") and internals.RELEASE < (2, 22):
            x = np.where(np.isnan(inputs[0]) | np.isnan(inputs[1]), y, x)
        for i in np.nonzero(~np.isclose(x, y, tolerance, tolerance, equal_nan=True))[0][:1]:
            at = [float(t[i]) for t in inputs]
            yield f"{name}, {part} at (a, b, incoming) = {at}: XLA {x[i]}, TensorFlow {y[i]}"


class XlaLoweringTest(parameterized.TestCase):
    def test_every_compiled_op_has_a_case(self):
        made = set()
        for names, fn in CASES.items():
            traced = tf.function(fn, autograph=False).get_concrete_function(*grid()[:2])
            made |= set(names.split()) & {op.type for op in traced.graph.get_operations()}
        self.assertEqual(COMPILED - made, set())

    @parameterized.parameters(*TOLERANCES)
    @pytest.mark.slow
    def test_values_and_gradients(self, dtype):
        inputs = grid(dtype, VALUES + extremes(dtype))
        cases = {name: fn for name, fn in CASES.items() if is_compiled(fn, inputs)}
        self.assertEqual(CASES.keys() - cases.keys(), NOT_COMPILED[dtype])
        if dtype == tf.float16:
            del cases["BatchMatMulV3"]  # TensorFlow has no kernel to compare it with.
        expected = {name: by_kernel(fn, *inputs) for name, fn in cases.items()}
        found = by_xla({n: (CASES[n], len(y) > 1) for n, y in expected.items()}, inputs)
        wrong = [d for n in cases for d in differences(n, found[n], expected[n], inputs)]
        self.assertEmpty(wrong, "\n".join(wrong))

    @parameterized.parameters((tf.float16, 2**-20), (tf.float32, 2**127))
    def test_a_division_by_a_scalar_whose_reciprocal_is_out_of_range(self, dtype, divisor):
        b = tf.constant(float(divisor), dtype)
        # One at a time, since XLA leaves a divisor alone if several ops share it.
        for f in tf.divide, tf.math.divide_no_nan, tf.math.floordiv, tf.math.xdivy:
            [found] = by_xla({"f": (f, False)}, [b * [0, 0.5, 1, 1.5], b, b])["f"]
            expected = [0, 0, 1, 1] if f is tf.math.floordiv else [0, 0.5, 1, 1.5]
            np.testing.assert_array_equal(found, expected, f.__name__)

    @parameterized.parameters(tf.int32, tf.int64)
    def test_a_cast_out_of_range_gives_what_tensorflow_gives(self, dtype):
        x = tf.constant([[1e30, -1e30, np.inf, np.nan, 3e9, -2.5, 0, 7]] * 64)
        step = lambda carry, row: (carry, tf.cast(row, dtype))
        np.testing.assert_array_equal(ms.scan(step, tf.zeros([]), x)[1], tf.cast(x, dtype))

    @parameterized.parameters(False, True)
    def test_the_activations_of_the_tuned_cells(self, under_xla):
        def stock(*inputs):
            return [by_kernel(lambda a, _, f=f: f(a), *inputs)[:2] for f in functions]

        def by_hand(a, _, incoming):
            results = [(known, known.apply(a)) for known in map(activations.recognise, functions)]
            return [[y, known.backward(y, incoming)] for known, y in results]

        functions, inputs = [names[0] for _, names in activations._KNOWN], grid()
        if not under_xla:  # The layer chooses outside the function that it compiles.
            chosen = {f: activations.recognise(f) for f in functions}
            self.enter_context(mock.patch.object(activations, "recognise", chosen.get))
        found = in_mode("xla", by_hand)(*inputs)
        expected = in_mode("xla" if under_xla else "eager", stock)(*inputs)
        for f, ours, plain in zip(functions, found, expected):
            self.assertEmpty(list(differences(f.__name__, ours, plain, inputs)))

    @parameterized.parameters(("graph", [True, False]), ("xla", [False, True]))
    def test_a_scan_is_finite_where_the_plain_loop_is(self, mode, are_finite):
        def step(carry, _):
            masked_root = tf.sqrt(carry[0] * carry[0]) * [0.0, 1.0]
            return (masked_root, tf.sqrt(tf.nn.relu(carry[1]))), None

        def gradients(loop):
            start = (tf.constant([0.0, 2.0]), tf.constant([-1.0, 1.0]))
            with tf.GradientTape() as tape:
                tape.watch(start)
                last = loop(start)
            return tape.gradient(last, start)

        def plain(start):
            body = lambda carry: [step(carry, None)[0]]
            return tf.while_loop(lambda _: True, body, [start], maximum_iterations=64)

        ours = lambda start: ms.scan(step, start, length=64)[0]
        found, expected = (in_mode(mode, lambda f=f: gradients(f))() for f in (ours, plain))
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        self.assertEqual(np.isfinite(found).all(axis=1).tolist(), are_finite)

    @parameterized.parameters(tf.reduce_max, tf.reduce_min)
    def test_a_gradient_compares_an_extreme_with_the_input_it_came_from(self, extreme):
        x = tf.constant([[1.0, 3.0, 2.0]])
        program = trace(lambda args: [extreme(2 * args[0], 1)], specs_of([x]))
        rule = program.differentiate([True], [])

        def gradient(x):
            _, _, reserve = rule.forward([x], [], [])
            # As if XLA had rounded each stored tensor in its own way.
            nudged = [t * (1 + 1e-6 * (i + 1)) for i, t in enumerate(reserve)]
            return rule.backward(nudged, [], [tf.ones([1])])[0][0]

        np.testing.assert_array_equal(in_mode("xla", gradient)(x), 2 * (x == extreme(x)).numpy())


if __name__ == "__main__":
    absltest.main()
