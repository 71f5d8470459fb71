"""Custom cells that run as scripts, against the same cells in stock Keras."""

import functools

import keras
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_memsave as ms
from tests import recurrent_support as support
from tests import steps
from tests.kernels.native_layers_test import jacobian, second_order
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._kernels.native import library
from tf_memsave._kernels.scripts import ops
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
        self.kernel = self.add_weight(shape=(shape[-1] + units, 2 * units))
        self.u, self.b = self.add_weight(shape=(units, units)), self.add_weight(shape=(units,))
        self.gain = self.add_weight(shape=(), initializer="ones")
        self.norm.build((None, units))

    def call(self, x, states):
        y, *new_states = self.step(self, x, *states)
        return y, new_states

    def halves(self, x, h):
        return tf.split(tf.concat([x, h], -1) @ self.kernel, 2, axis=1)


def gated(cell, x, h, c):
    gate, candidate = cell.halves(x, h)
    c = tf.sigmoid(gate + cell.b) * c + K.hard_sigmoid(4 * gate) * tf.tanh(candidate)
    h = tf.tanh(cell.norm(c) @ cell.u) * cell.gain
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
    z = x @ cell.kernel[:-units] + h @ tf.sin(cell.kernel[-units:])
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
    options.setdefault("return_state", True)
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


@pytest.mark.parametrize("step", [gated, dropped])
def test_one_trace_serves_every_batch_size_and_compiles_nothing(step):
    stock, ours, x = pair(step, (4, 6, 2))
    trace = tf.function(ours).get_concrete_function(tf.TensorSpec([None, None, 2]))
    functions = trace.graph.as_graph_def().library.function
    assert not any(function.attr["_XlaMustCompile"].b for function in functions)
    assert not any("Random" in node.op for function in functions for node in function.node_def)
    for batch in (4, 1, 0):
        support.assert_same(trace(x[:batch]), stock(x[:batch]), 1e-5)


@pytest.mark.parametrize("derivative", [second_order, jacobian])
@pytest.mark.slow
def test_other_derivatives(derivative):
    stock, ours, x = pair(gated, (2, 5, 2), return_state=False)
    support.assert_same(derivative(ours, x), derivative(stock, x), 1e-4)


@pytest.mark.parametrize(("step", "shape"), [(dropped, [None, None, 2]), (noisy, [3, 19, 2])])
def test_stock_layers_in_chunks_of_time(step, shape, is_scripted):
    def gradients(decorate):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.RNN(Cell(step, 8), return_sequences=True) for _ in range(2)]
        model = keras.Sequential([keras.Input(shape[1:]), *layers, keras.layers.Dense(30)])
        function = tf.function(decorate(steps.gradient_step(model)), [tf.TensorSpec(shape)])
        return [function(steps.normal(3, 19, 2)) for _ in range(2)]

    with forced_chunks(size=4) as chunks:
        ours = gradients(ms.checkpoint_gradients)
    assert is_scripted and all(is_scripted) and 1 in [own.axis for own in chunks]
    steps.assert_close(ours, gradients(lambda step: step), 1e-4)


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
