"""Custom cells that run as scripts, against the same cells in stock Keras."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_memsave as ms
from tests import recurrent_support as support
from tf_memsave._kernels.native import library
from tf_memsave._kernels.scripts import ops, portability
from tf_memsave._kernels.scripts.script import Buffer, Extent, Instruction, Op, Role, Script, Value
from tf_memsave._loops.kernel import Span
from tf_memsave.layers import _general_path

LIBRARY = library.load()
pytestmark = pytest.mark.skipif(isinstance(LIBRARY, str), reason=str(LIBRARY))
K = keras.ops


class Cell(keras.Layer):
    """`step(cell, x, h, c)` gives the output and the two new states."""

    def __init__(self, step, units):
        super().__init__()
        self.step, self.state_size, self.output_size = step, [units, units], units
        self.norm, self.dropout = (
            keras.layers.LayerNormalization(),
            keras.layers.Dropout(0.3, seed=1),
        )
        self.seeds = keras.random.SeedGenerator(2)

    def build(self, shape):
        units = self.output_size
        self.w = self.add_weight(shape=(shape[-1] + units, 2 * units))
        self.u, self.b = self.add_weight(shape=(units, units)), self.add_weight(shape=(units,))
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.norm.build((None, units))

    def call(self, x, states):
        y, *new_states = self.step(self, x, *states)
        return y, new_states

    def halves(self, x, h):
        return tf.split(tf.concat([x, h], -1) @ self.w, 2, axis=1)


def gated(cell, x, h, c):
    gate, candidate = cell.halves(x, h)
    c = tf.sigmoid(gate + cell.b) * c + K.hard_sigmoid(4 * gate) * tf.tanh(candidate)
    h = tf.tanh(cell.norm(c)) * cell.gain
    return h, h, c


def noisy(cell, x, h, c):
    a, b = cell.halves(x, cell.dropout(h, training=True))
    noise = keras.random.normal(tf.shape(c), seed=cell.seeds)
    return a + noise * cell.b, tf.tanh(a), tf.nn.leaky_relu(b) * tf.exp(-(c**2))


def dropped(cell, x, h, c):
    """It draws twice from one generator, and its seeds need no loop."""
    a, b = cell.halves(cell.dropout(x, training=True), cell.dropout(h, training=True))
    return a, tf.tanh(b), c + keras.random.uniform(tf.shape(c), -1, 1, seed=cell.seeds)


def dropped_for_all(cell, x, h, c):
    mask = keras.random.dropout(tf.ones([1, 1]), 0.5, seed=cell.seeds)
    return h, tf.tanh(cell.halves(x, h)[0]) * mask, c


def sliced(cell, x, h, c):
    """It takes slices of a weight and of a product, uses a matrix twice, and swaps its states."""
    units = cell.output_size
    z = x @ cell.w[:-units] + h @ tf.sin(cell.w[-units:])
    y = tf.nn.relu(z[:, 1 : units + 1] @ cell.u) @ cell.u * z[..., 0, None]
    y /= tf.sqrt(tf.reduce_sum(y * y, 1) + 1)[:, None]
    return y + tf.zeros_like(h), c, tf.clip_by_value(y - tf.stop_gradient(h), -0.3, 0.3)


def at_the_edges(cell, x, h, c):
    """Its gradient passes a root of zero, and its exponentials overflow and vanish."""
    a, b = cell.halves(x, h)
    root = tf.where(a > 0, tf.sqrt(tf.maximum(a, 0.0)), tf.cast(b < a, tf.float32))
    return root, tf.minimum(tf.stop_gradient(tf.exp(1e5 * b)), 1.0), c


def centred_over_the_batch(cell, x, h, c):
    h = tf.tanh(cell.halves(x, h)[0])
    return h, h - tf.reduce_mean(h, 0, keepdims=True), c


def with_rows_reversed(cell, x, h, c):
    h = tf.tanh(cell.halves(x, h)[0])
    return h, h[::-1], c


def with_clipped_gradient(cell, x, h, c):
    clip = tf.custom_gradient(lambda u: (u, lambda d: tf.clip_by_value(d, -0.1, 0.1)))
    h = tf.tanh(cell.halves(x, h)[0] @ clip(tf.convert_to_tensor(cell.u)))
    return h, h, c


@pytest.fixture
def is_scripted(monkeypatch):
    """For each call of a custom cell so far."""
    choices, scripted = [], _general_path.scripted

    def noting(single):
        choices.append(scripted(single) is not None)
        return scripted(single)

    monkeypatch.setattr(_general_path, "scripted", noting)
    return choices


def pair(step, shape, units=5, **options):
    options |= {"return_state": True}
    stock = keras.layers.RNN(Cell(step, units), **options)
    ours = ms.layers.RNN(Cell(step, units), segment_length=4, **options)
    support.share_weights(stock, ours, shape)
    return stock, ours, tf.random.stateless_normal(shape, [0, 1])


def assert_same(stock, ours, mode, x, **options):
    expected = support.results_and_gradients(stock, "eager", x, **options)
    support.assert_same(support.results_and_gradients(ours, mode, x, **options), expected, 1e-4)
    support.assert_same(ours.variables, stock.variables)


@pytest.mark.parametrize(
    ("step", "mode", "options"),
    [
        (gated, "eager", {"go_backwards": True, "return_sequences": True}),
        (noisy, "dynamic", {"return_sequences": True}),
        (dropped, "dynamic", {"return_sequences": True}),
        (dropped_for_all, "graph", {}),
        (noisy, "graph", {"unroll": True}),
        (sliced, "dynamic", {}),
        (at_the_edges, "graph", {"return_sequences": True, "zero_output_for_mask": True}),
    ],
)
def test_a_script_matches_keras(step, mode, options, is_scripted):
    stock, ours, x = pair(step, (support.BATCH, 7, 2), **options)
    state = [x[:, :5, 0], x[:, :5, 1]]
    assert_same(stock, ours, mode, x, state=state, mask=support.make_mask(7), calls=2)
    assert is_scripted and all(is_scripted)


@pytest.mark.parametrize(
    "step", [centred_over_the_batch, with_rows_reversed, with_clipped_gradient]
)
def test_what_a_script_would_get_wrong_is_not_one(step, is_scripted):
    _, ours, x = pair(step, (2, 3, 2))
    tf.function(ours).get_concrete_function(x)
    assert is_scripted == [False]


def test_a_subclass_with_masks_for_each_member(is_scripted):
    rates = {"dropout": 0.3, "recurrent_dropout": 0.3}
    support.compare("subclass", "dynamic", training=True, dtype="float32", tolerance=2e-5, **rates)
    assert is_scripted == [True]


def test_one_trace_serves_every_batch_size_and_compiles_nothing():
    stock, ours, x = pair(gated, (4, 6, 2))
    trace = tf.function(ours).get_concrete_function(tf.TensorSpec([None, None, 2]))
    functions = trace.graph.as_graph_def().library.function
    assert not any(function.attr["_XlaMustCompile"].b for function in functions)
    for batch in (4, 1, 0):
        support.assert_same(trace(x[:batch]), stock(x[:batch]), 1e-5)


def test_a_saved_gradient_loads_without_the_op(tmp_path):
    def step(layer, x):
        found = support.results_and_gradients(layer, "eager", x)
        return {str(i): y for i, y in enumerate(tf.nest.flatten(found)) if y is not None}

    stock, ours, x = pair(sliced, (2, 6, 2))
    module, function = tf.Module(), tf.function(functools.partial(step, ours))
    module.weights = [variable.value for variable in ours.variables]
    tf.saved_model.save(module, str(tmp_path), function.get_concrete_function(x))
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    assert ops.NAME not in {
        op.name for op in saved.meta_graphs[0].meta_info_def.stripped_op_list.op
    }
    served = tf.saved_model.load(str(tmp_path))
    support.assert_same(served.signatures["serving_default"](x), step(stock, x), 1e-4)


def script_with_every_op(width):
    """Each op has an output. The last operands are a column, a shared row and a matrix."""
    buffers = [Buffer(Role.INPUT, Extent.SPAN, width + 1), Buffer(Role.INPUT, Extent.SHARED, width)]
    buffers += [Buffer(Role.INPUT, Extent.MATRIX, width, width)]
    buffers += [Buffer(Role.SCRATCH, Extent.SPAN, width + 1)]
    x, column, shared = Value(0, 1, width), Value(0, 0, 1), Value(1, 0, width)
    matrix, kept = Value(2, 0, width), Value(3, 1, width)
    code = [Instruction(Op.COPY, kept, x, x, x)]
    seconds = {Op.PRODUCT: matrix, Op.TRANSPOSED_PRODUCT: matrix, Op.MATRIX_GRADIENT: kept}
    for op in Op:
        extent = Extent.MATRIX if op == Op.MATRIX_GRADIENT else Extent.SPAN
        buffers.append(Buffer(Role.OUTPUT, extent, 1 if op == Op.SUM else width, width))
        result = Value(len(buffers) - 1, 0, buffers[-1].width)
        first = Value(0, 0, 2) if op == Op.UNIFORM else x
        code.append(Instruction(op, result, first, seconds.get(op, shared), column))
    return Script(tuple(buffers), tuple(code), reverses=True)


def run(script, batch, values=None, function=ops.run, **settings):
    rng = np.random.default_rng(0)
    shapes = [ops.shape_of(script.buffers[i], 3, batch) for i in script.inputs]
    inputs = [
        tf.constant(rng.choice(values, s) if values else rng.normal(size=s), "float32")
        for s in shapes
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "settings", functools.partial(dict, library.settings(), **settings))
        return function(script, inputs, Span([], 3, tf.range(3)), batch)


@pytest.mark.parametrize(("batch", "width"), [(1, 1), (7, 19), (131, 70), (3, 270)])
def test_every_op_on_every_instruction_set_and_any_number_of_threads(batch, width):
    script = script_with_every_op(width)
    expected = run(script, batch, function=portability.run)
    for instructions in LIBRARY.instruction_sets:
        alone, shared = (run(script, batch, instructions=instructions, threads=n) for n in (1, 5))
        for op, a, b, e in zip(Op, alone, shared, expected, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=op.name)
            scale = np.nanmax(np.abs(e), initial=0)
            np.testing.assert_allclose(
                a, e, rtol=0, atol=2e-6 * scale * (op != Op.UNIFORM), err_msg=op.name
            )


def test_pointwise_ops_at_zero_infinity_and_nan():
    script, values = script_with_every_op(64), [0, 1, -1, 88.6, 89, -80, np.inf, -np.inf, np.nan]
    expected = run(script, 8, values, portability.run)
    for instructions in LIBRARY.instruction_sets:
        actual = run(script, 8, values, instructions=instructions)
        for op, a, e in zip(list(Op)[: Op.SUM], actual, expected):
            np.testing.assert_allclose(a, e, rtol=1e-6, atol=1e-30, err_msg=op.name)


@pytest.mark.parametrize(
    "wrong",
    [
        {"a": Value(0, 2, 4)},
        {"a": Value(99, 0, 4)},
        {"b": Value(0, 0, 3)},
        {"result": Value(0, 0, 4)},
        {"op": Op.PRODUCT},
        {"op": Op.UNIFORM},
        {"op": Op.MATRIX_GRADIENT},
        {"op": len(Op)},
    ],
)
def test_a_wrong_instruction_is_refused(wrong):
    script = script_with_every_op(4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Instruction 0 of the script"):
        run(script._replace(code=(script.code[0]._replace(**wrong),)), 2)
