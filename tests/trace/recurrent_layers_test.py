"""A stock recurrent layer gives Keras' own results under the decorator, whatever it is given."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal
from tf_memsave._tf import placement

pytestmark = pytest.mark.filterwarnings("ignore:No plan|The loop|Layer .* mask")

BATCH, STEPS, UNITS = 8, 20, 64
X = normal(BATCH, STEPS, UNITS)
ANY_SEQUENCES = tf.TensorSpec([None, None, UNITS])


class Cell(keras.Layer):
    """Passes its state through `extra(cell, h)`."""

    state_size = UNITS

    def __init__(self, extra=lambda cell, h: h):
        super().__init__()
        self.extra, self.calls = extra, 0
        self.seeds = keras.random.SeedGenerator(1)

    def build(self, shape):
        self.w = self.add_weight(shape=(UNITS, UNITS))
        self.scale = self.add_weight(shape=(UNITS,), initializer="ones", trainable=False)

    def call(self, x, states):
        self.calls += 1
        h = self.extra(self, tf.tanh(x + states[0] @ self.w))
        return h, [h]


def step_of(layer, forward=lambda layer, x: layer(x)):
    layer.build(X.shape)

    def step(*args):
        with tf.GradientTape() as tape:
            y = forward(layer, *args)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, layer.trainable_weights)

    return step


def assert_as_stock(make_layer, *forward, args=(X,), signature=None):
    """Two calls give the same results and leave the same variables."""
    results = []
    for decorate in (lambda step: step, ms.checkpoint_gradients):
        keras.utils.set_random_seed(0)
        layer = make_layer()
        step = tf.function(decorate(step_of(layer, *forward)), input_signature=signature)
        results.append(
            [step(*args), step(*args), [tf.constant(v.numpy()) for v in layer.variables]]
        )
    assert_close(results[1], results[0], 1e-4)


def report_of(make_layer, *forward):
    return ms.inspect(step_of(make_layer(), *forward), (X,))


def seeded_dropout(cell, h):
    # It reads the state's shape, so the steps of Keras' loop draw one after another.
    noise_shape = tf.shape(h) + tf.cast(0 * h[0, 0], tf.int32)
    return h * tf.reshape(tf.random.uniform(noise_shape, seed=cell.calls), h.shape)


def numpy_gate(cell, h):
    gate = tf.numpy_function(lambda a: np.float32(a > 0), [h], tf.float32)
    return h * tf.ensure_shape(gate, h.shape)


def gate_among_side_effects(cell, h):
    cell.scale.assign(0.99 * cell.scale)
    h = keras.random.dropout(h, 0.2, seed=cell.seeds)
    return numpy_gate(cell, h) * cell.scale / cell.calls


def optimizer_op(cell, h):
    handle = cell.scale.value.handle
    tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=0.01, delta=h[0])
    return h * cell.scale


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (seeded_dropout, "seeded RandomUniform"),
        (gate_among_side_effects, "PyFunc"),
        (optimizer_op, "ResourceApplyGradientDescent"),
    ],
)
def test_a_cell_that_the_engine_cannot_take(extra, reason):
    def make_layer():
        return keras.layers.RNN(Cell(extra), return_sequences=True, name="rnn")

    assert_as_stock(make_layer)
    [said] = [line for line in report_of(make_layer).unhandled if '"rnn" runs Keras' in line]
    assert reason in said


def test_a_cell_with_seeded_draws_still_saves_memory():
    layer = keras.layers.RNN(Cell(lambda cell, h: tf.nn.dropout(h, 0.1, seed=1)))
    report = ms.inspect(step_of(layer), (tf.zeros([64, 400, UNITS]),))
    assert report.loops
    assert report.peak_bytes_after < 0.6 * report.peak_bytes_before


def test_a_plain_cell_stays_on_the_engine_at_unknown_shapes():
    step = step_of(keras.layers.RNN(Cell(), name="rnn"))
    report = ms.inspect(tf.function(step, input_signature=[ANY_SEQUENCES]), (X,))
    assert report.loops == ['RNN "rnn"']


def test_the_first_call_of_a_backward_layer_sees_time_zero():
    def remember(cell, h):
        cell.scale.assign_add(h[0])
        return h

    assert_as_stock(lambda: keras.layers.RNN(Cell(remember), go_backwards=True))


def test_an_unrolled_cell_runs_its_python_at_each_step():
    assert_as_stock(lambda: keras.layers.RNN(Cell(lambda cell, h: h / cell.calls), unroll=True))


def test_a_cell_that_assigns_inside_a_stateless_scope():
    def forward(layer, x):
        with keras.StatelessScope():
            return layer(x)

    def dropout(cell, h):
        return keras.random.dropout(h, 0.2, seed=cell.seeds)

    assert_as_stock(lambda: keras.layers.RNN(Cell(dropout)), forward)


def test_a_cell_that_pauses_the_tape():
    def forward(layer, x):
        def paused(cell, h):
            with tape.stop_recording():
                gain = tf.cos(h)
            return h * gain

        layer.cell.extra = paused
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return tf.stop_gradient(tape.gradient(y, x)[:, -2]) + y

    assert_as_stock(lambda: keras.layers.RNN(Cell()), forward)


def test_a_vectorized_map():
    def forward(layer, x):
        return tf.vectorized_map(layer, tf.stack([x, -x]))

    assert_as_stock(lambda: keras.layers.SimpleRNN(UNITS, unroll=True), forward)


def test_a_mask_with_a_units_axis():
    def make_layer():
        return keras.layers.LSTM(UNITS, dropout=0.2, name="lstm")

    def forward(layer, x):
        return layer(x, mask=x > 0, training=True)

    assert_as_stock(make_layer, forward)
    assert any('"lstm" runs Keras' in line for line in report_of(make_layer, forward).unhandled)


@pytest.mark.parametrize(("backwards", "signature"), [(False, None), (True, [ANY_SEQUENCES])])
def test_a_mask_longer_than_the_sequences(backwards, signature):
    assert_as_stock(
        lambda: keras.layers.GRU(UNITS, go_backwards=backwards),
        lambda layer, x: layer(x[:, :-1], mask=x[..., 0] > 0),
        signature=signature,
    )


def with_state_and_mask(layer, x, state, mask):
    return layer(x, initial_state=[state], mask=mask, training=True)


ONE_ROW = {
    "args": (X, normal(1, UNITS, seed=1), X[:1, :, 0] > -1),
    "signature": [
        ANY_SEQUENCES,
        tf.TensorSpec([None, UNITS]),
        tf.TensorSpec([None, None], tf.bool),
    ],
}


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: keras.layers.GRU(UNITS, recurrent_dropout=0.2, seed=1),
        lambda: keras.layers.RNN(Cell()),
    ],
)
def test_one_row_for_a_batch_of_unknown_size(make_layer):
    assert_as_stock(make_layer, with_state_and_mask, **ONE_ROW)


def scattering(cell, h):
    rows = tf.IndexedSlices(1 + 0.1 * h[0, :3], [0, 2, 0])
    cell.scale.value.scatter_mul(rows)
    cell.scale.value.scatter_div(tf.IndexedSlices(rows.values, [1, 1, 2]))
    return h * cell.scale


@pytest.mark.filterwarnings("ignore:.*Keras' own loop")
@pytest.mark.parametrize(
    ("make_layer", "arguments"),
    [
        (lambda layers: layers.GRU(UNITS), ONE_ROW),
        (lambda layers: layers.RNN(Cell()), ONE_ROW),
        (lambda layers: layers.RNN(Cell(scattering)), {}),
        (lambda layers: layers.RNN(Cell(optimizer_op)), {}),
    ],
)
def test_our_layers_take_the_same(make_layer, arguments):
    results = []
    for layers in (keras.layers, ms.layers):
        keras.utils.set_random_seed(0)
        layer = make_layer(layers)
        step = step_of(layer, *[with_state_and_mask] * bool(arguments))
        step = tf.function(step, input_signature=arguments.get("signature"))
        results.append(
            [step(*arguments.get("args", [X])), [*map(tf.constant, layer.get_weights())]]
        )
    assert_close(results[1], results[0], 1e-4)


def test_our_layer_says_that_it_saves_nothing_and_refuses_if_it_has_a_budget():
    placement.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="ResourceApplyGradientDescent.*saves no memory"):
        ms.layers.RNN(Cell(optimizer_op))(X)
    with pytest.raises(ValueError, match="ResourceApplyGradientDescent"):
        ms.layers.RNN(Cell(optimizer_op), memory_budget="1MiB")(X)
