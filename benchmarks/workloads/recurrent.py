"""Workloads on recurrent layers. `options` go to each of this package's layers."""

import keras
import numpy as np
import tensorflow as tf

import tf_memsave as ms
from benchmarks.workloads import lstm_data
from benchmarks.workloads.problem import Problem, normal, regression, squared_error

_HAND_SEGMENT = 32


def lstm2(variant, batch=32, steps=1024, stacked=False, dtype=None, **options):
    layers, units = _layers(variant), lstm_data.UNITS
    options["dtype"] = dtype
    if variant == "recompute_grad":
        options["return_state"] = True
    if stacked:
        cells = [keras.layers.LSTMCell(units, dtype=dtype) for _ in range(2)]
        chain = [layers.RNN(keras.layers.StackedRNNCells(cells, dtype=dtype), **options)]
    else:
        chain = [
            layers.LSTM(units, return_sequences=True, **options),
            layers.LSTM(units, **options),
        ]
    build = _segmented_by_hand if variant == "recompute_grad" else regression
    problem = build(chain, tf.constant(lstm_data.inputs(batch, steps)))
    for variable, value in zip(problem.variables, lstm_data.weights(), strict=True):
        variable.assign(value)
    return problem


def two_layers(variant, layer, batch, steps, features, units):
    layer_class = getattr(_layers(variant), layer)
    chain = [layer_class(units, return_sequences=True), layer_class(units)]
    return regression(chain, normal(batch, steps, features))


def simple_rnn(variant, features, units, batch, steps):
    return regression([_layers(variant).SimpleRNN(units)], normal(batch, steps, features))


def bigru(variant, batch=64, steps=2000, **options):
    rng = np.random.default_rng(0)
    lengths = rng.integers(steps // 2, steps + 1, (batch, 1))
    tokens = rng.integers(1, 100, (batch, steps)) * (np.arange(steps) < lengths)
    gru = _layers(variant).GRU(128, dropout=0.1, seed=1, **options)
    chain = [keras.layers.Embedding(100, 32, mask_zero=True), keras.layers.Bidirectional(gru)]
    return regression(chain, tf.constant(tokens, tf.int32))


def custom_cell(variant, batch=32, steps=2048, units=256, **options):
    layer = _layers(variant).RNN(NormalisedLSTMCell(units), **options)
    return regression([layer], normal(batch, steps, 32))


def one_product(variant, batch=64, steps=1777, units=192, dropout=0.0, **options):
    layer = _layers(variant).RNN(OneProductCell(units, dropout), **options)
    return regression([layer], normal(batch, steps, 16))


def conv_lstm(variant, batch=4, steps=24, side=16, channels=2, filters=8, dropout=0.0, **options):
    rates = {"dropout": dropout, "recurrent_dropout": dropout, "seed": 1}
    layer = _layers(variant).ConvLSTM2D(filters, 3, padding="same", **rates, **options)
    return regression([layer], normal(batch, steps, side, side, channels))


def language_model(variant, batch=20, steps=512, vocabulary=10_000, units=120):
    tokens = np.random.default_rng(0).integers(vocabulary, size=(batch, steps + 1), dtype=np.int32)
    encoder = keras.Sequential(
        [
            keras.Input((steps,), dtype="int32"),
            keras.layers.Embedding(vocabulary, units),
            _layers(variant).SimpleRNN(units, return_sequences=True),
        ]
    )
    head = keras.layers.Dense(vocabulary)
    head.build((batch, steps, units))

    def loss(words, labels):
        hidden = encoder(words, training=True)
        if variant == "ours":
            return ms.losses.linear_cross_entropy(hidden, head.kernel, labels, bias=head.bias)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, head(hidden))

    inputs = (tf.constant(tokens[:, :-1]), tf.constant(tokens[:, 1:]))
    return Problem(loss, inputs, encoder.trainable_weights + head.trainable_weights)


class NormalisedLSTMCell(keras.layers.Layer):
    """An LSTM cell with layer normalisation, as a user would write it."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size, self.output_size = [units, units], units
        self.gate_norm = keras.layers.LayerNormalization()
        self.carry_norm = keras.layers.LayerNormalization()

    def build(self, input_shape):
        units = self.output_size
        self.kernel = self.add_weight(shape=(input_shape[-1], 4 * units))
        self.recurrent_kernel = self.add_weight(shape=(units, 4 * units))
        self.gate_norm.build((None, 4 * units))
        self.carry_norm.build((None, units))
        # At the default gain the recurrence is chaotic, and no two runs agree on the gradient.
        self.gate_norm.gamma.assign(tf.fill([4 * units], 0.5))

    def call(self, x, states):
        h, c = states
        gates = self.gate_norm(tf.matmul(x, self.kernel) + tf.matmul(h, self.recurrent_kernel))
        i, f, g, o = tf.split(gates, 4, axis=-1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(self.carry_norm(c))
        return h, [h, c]


class OneProductCell(keras.layers.Layer):
    """A cell with so little to do that the loop around it shows."""

    def __init__(self, units, dropout, **kwargs):
        super().__init__(**kwargs)
        self.state_size, self.dropout = units, keras.layers.Dropout(dropout, seed=1)

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(input_shape[-1] + self.state_size, self.state_size))

    def call(self, x, states, training=False):
        h = self.dropout(tf.tanh(tf.concat([x, *states], -1) @ self.kernel), training=training)
        return h, [h]


def _layers(variant):
    return ms.layers if variant == "ours" else keras.layers


def _segmented_by_hand(chain, x):
    """Stock LSTM layers with `tf.recompute_grad` around every few steps."""
    batch, steps, features = x.shape
    shape = x.shape
    for layer in chain:
        layer.build(shape)
        shape = (batch, steps, lstm_data.UNITS)

    variables = [weight for layer in chain for weight in layer.trainable_weights]

    # The weights are arguments, since it cannot find Keras' variables from inside a loop.
    @tf.recompute_grad
    def segment(h, states, weights):
        count, new_states = len(states) // len(chain), []
        for index, layer in enumerate(chain):
            own = list(states[index * count : (index + 1) * count])
            initial_state = own if len(chain) > 1 else [own[:2], own[2:]]
            with keras.StatelessScope(list(zip(variables, weights))):
                h, *final_state = layer(h, initial_state=initial_state)
            new_states += tf.nest.flatten(final_state)
        return new_states

    def loss(x):
        segments = tf.reshape(x, [batch, -1, _HAND_SEGMENT, features])
        states = [tf.zeros([batch, lstm_data.UNITS])] * 4
        weights = [tf.convert_to_tensor(variable) for variable in variables]
        count = steps // _HAND_SEGMENT
        if chain[0].unroll:
            for index in range(count):
                states = segment(segments[:, index], states, weights)
        else:
            _, states = tf.while_loop(
                lambda index, _: index < count,
                lambda index, states: (index + 1, segment(segments[:, index], states, weights)),
                (0, states),
            )
        return squared_error(states[2])

    return Problem(loss, (x,), variables)
