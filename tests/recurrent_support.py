"""Builds a stock Keras layer and ours with the same weights, and compares what they compute."""

import keras
import numpy as np
import tensorflow as tf

import tf_memsave as ms

OUR_OPTIONS = ("segment_length", "memory_budget", "swap_memory")
BATCH, FEATURES, UNITS = 3, 2, 4


@keras.saving.register_keras_serializable(package="tests")
class NormCell(keras.layers.Layer):
    """A cell with two states of different widths, and an output that is neither."""

    def __init__(self, units, rate=0.0, **kwargs):
        super().__init__(**kwargs)
        self.units, self.rate = units, rate
        self.state_size, self.output_size = [units, 1], units
        self.dense = keras.layers.Dense(units, dtype=self.dtype_policy)
        self.dropout = keras.layers.Dropout(rate, seed=3, dtype=self.dtype_policy)

    def build(self, shape):
        self.dense.build((shape[0], shape[-1] + self.units))

    def call(self, x, states, training=False):
        h, level = states
        z = self.dense(tf.concat([x, self.dropout(h, training=training)], 1))
        level = 0.5 * level + tf.reduce_mean(z * z, axis=1, keepdims=True)
        h = tf.tanh(z * tf.math.rsqrt(level + 1))
        return h + tf.sin(z), [h, level]

    def get_config(self):
        return {**super().get_config(), "units": self.units, "rate": self.rate}


class DoubledLSTMCell(keras.layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training=training)


def make_layer(library, kind, dtype="float64", **options):
    """`kind` is a layer's name, or the name of one of the cells below for `RNN`."""
    if library is keras.layers:
        options = {k: v for k, v in options.items() if k not in OUR_OPTIONS}
    if kind.startswith("Conv"):
        return getattr(library, kind)(2, 2, dtype=dtype, seed=1, **options)
    if hasattr(keras.layers, kind):
        return getattr(library, kind)(UNITS, dtype=dtype, seed=1, **options)
    drops = {k: options.pop(k) for k in ("dropout", "recurrent_dropout") if k in options}
    layers, common = keras.layers, {"dtype": dtype, "seed": 1, **drops}
    cell = {
        "stack": lambda: layers.StackedRNNCells(
            [
                layers.LSTMCell(5, **common),
                layers.GRUCell(3, **common),
                layers.SimpleRNNCell(UNITS, **common),
            ],
            dtype=dtype,
        ),
        "mixed stack": lambda: layers.StackedRNNCells(
            [layers.GRUCell(3, **common), NormCell(UNITS, dtype=dtype)], dtype=dtype
        ),
        "custom": lambda: NormCell(UNITS, drops.get("dropout", 0.0), dtype=dtype),
        "subclass": lambda: DoubledLSTMCell(UNITS, **common),
    }[kind]()
    return library.RNN(cell, dtype=dtype, **options)


def make_input(kind, steps, dtype="float64", batch=BATCH):
    space = [3] * int(kind[-2]) if kind.startswith("Conv") else []
    values = np.random.default_rng(steps).normal(size=[batch, steps, *space, FEATURES])
    return tf.constant(values, dtype)


def make_mask(steps):
    """Holes with left padding, right padding, and an empty row."""
    t = np.arange(steps)
    return tf.constant(np.stack([(t % 3 != 0), t < (steps + 1) // 2, t < 0]))


def share_weights(stock, ours, shape):
    draw = np.random.default_rng(0)
    for layer in (stock, ours):
        layer.build(tuple(shape))
    weights = [draw.normal(scale=0.4, size=w.shape) for w in stock.get_weights()]
    for layer in (stock, ours):
        layer.set_weights(weights)


def scalar_loss(results):
    """Weighs every element differently, so that a misplaced one shows."""
    total = 0
    for y in tf.nest.flatten(results):
        y = tf.cast(tf.reshape(y, [-1]), tf.float64)
        total += tf.reduce_sum(y * tf.cos(tf.cast(tf.range(tf.size(y)), tf.float64)))
    return total


def in_mode(mode, fn, *example):
    """`fn` in eager mode, a graph, a graph with unknown batch and length, or under XLA."""
    if mode == "eager":
        return fn

    def relaxed(x):
        unknown = min(2, x.shape.rank - 1) if x is example[0] else 1
        return tf.TensorSpec([None] * unknown + list(x.shape[unknown:]), x.dtype)

    signature = tf.nest.map_structure(relaxed, list(example)) if "dynamic" in mode else None
    return tf.function(fn, input_signature=signature, jit_compile="xla" in mode, autograph=False)


def results_and_gradients(layer, mode, x, state=(), calls=1, **call_options):
    def step(x, state):
        with tf.GradientTape() as tape:
            tape.watch([x, state])
            results = layer(x, initial_state=state or None, **call_options)
            loss = scalar_loss(results) + sum(tf.cast(v, tf.float64) for v in layer.losses)
        return results, tape.gradient(loss, [x, state, layer.trainable_weights])

    run = in_mode(mode, step, x, list(state))
    return [run(x, list(state)) for _ in range(calls)]


def assert_same(actual, expected, tolerance=1e-9):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected), (len(actual), len(expected))
    for i, (a, e) in enumerate(zip(actual, expected)):
        assert (a is None) == (e is None), f"result {i}: {a} against {e}"
        if e is not None:
            a, e = tf.convert_to_tensor(a), tf.convert_to_tensor(e)
            assert (a.dtype, a.shape) == (e.dtype, e.shape), f"result {i}: {a} against {e}"
            a, e = (tf.cast(v, tf.float64).numpy() for v in (a, e))
            np.testing.assert_allclose(
                a, e, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=f"result {i}"
            )


def compare(
    kind,
    mode="graph",
    steps=7,
    masked=False,
    with_state=False,
    training=False,
    calls=1,
    stock_mode="eager",
    tolerance=1e-9,
    **options,
):
    """Ours in `mode` against stock in `stock_mode`, over `calls` calls."""
    options.setdefault("return_state", True)
    if "memory_budget" not in options:
        options.setdefault("segment_length", 4)
    ours = make_layer(ms.layers, kind, **options)
    if options.get("go_backwards") and options.get("zero_output_for_mask"):
        options["unroll"] = False  # Keras' unrolled loop is wrong here.
    stock = make_layer(keras.layers, kind, **options)
    x = make_input(kind, steps, stock.variable_dtype)
    share_weights(stock, ours, x.shape)
    state = ()
    if with_state:
        state = tf.nest.map_structure(
            lambda s: s + tf.random.stateless_uniform(s.shape, [1, 2], dtype=s.dtype),
            stock.get_initial_state(BATCH),
        )
    mask = make_mask(steps) if masked is True else None if masked is False else masked
    call_options = {"mask": mask, "training": training}
    expected = results_and_gradients(stock, stock_mode, x, state, calls, **call_options)
    assert_same(
        results_and_gradients(ours, mode, x, state, calls, **call_options), expected, tolerance
    )
    assert_same(ours.variables, stock.variables, tolerance)
