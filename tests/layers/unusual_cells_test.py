"""Cells that Keras runs although its documentation does not describe them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms
from tests import recurrent_support as support
from tests.recurrent_support import assert_same

X, MASK = support.make_input("RNN", 4), support.make_mask(4)


class SeveralOutputs(keras.Layer):
    state_size = support.FEATURES

    def __init__(self, outputs_of):
        super().__init__(dtype="float64")
        self.outputs_of = outputs_of

    def call(self, x, states):
        h = tf.sin(x + states[0])
        return self.outputs_of(h, h * x), [h]


class Thresholded(keras.Layer):
    state_size = support.FEATURES

    def build(self, shape):
        self.scale, self.threshold, self.frozen = (self.add_weight((), "ones") for _ in range(3))

    def call(self, x, states):
        h = tf.sin(self.scale * x + states[0] * tf.stop_gradient(self.frozen))
        return h * tf.cast(x < self.threshold, h.dtype), [h]


@pytest.mark.parametrize("options", [{}, {"unroll": True}, {"run_eagerly": True}])
def test_a_weight_that_no_gradient_reaches_decays_as_in_keras(options):
    x = tf.random.stateless_normal([4, 40, support.FEATURES], (0, 1))

    def trained(kind, prepare=lambda model: model):
        layer = kind(Thresholded(), unroll=options.get("unroll", False))
        model = prepare(keras.Sequential([keras.Input(x.shape[1:]), layer]))
        optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
        model.compile(optimizer, "mse", run_eagerly=options.get("run_eagerly", False))
        model.fit(x, x[:, 0], epochs=2, verbose=0)
        return model.get_weights()

    stock = trained(keras.layers.RNN)
    assert (stock[1] < 1) == (not options)
    np.testing.assert_allclose(trained(ms.layers.RNN), stock, 1e-4)
    if not options:
        np.testing.assert_allclose(trained(keras.layers.RNN, ms.convert), stock, 1e-4)


def with_gradient(fn, source):
    with tf.GradientTape() as tape:
        tape.watch(source)
        results = fn()
        loss = support.scalar_loss(results)
    return results, tape.gradient(loss, source)


class UnusualCellsTest(parameterized.TestCase):
    def both(self, outputs_of, **options):
        stock = keras.layers.RNN(SeveralOutputs(outputs_of), dtype="float64", **options)
        cell = SeveralOutputs(outputs_of)
        return ms.layers.RNN(cell, dtype="float64", segment_length=2, **options), stock

    @parameterized.parameters(
        ("eager", MASK, {"return_sequences": True, "zero_output_for_mask": True}),
        ("graph", MASK, {"return_state": True, "go_backwards": True}),
        ("eager", None, {"return_sequences": True, "unroll": True}),
    )
    def test_a_pair_of_outputs(self, mode, mask, options):
        ours, stock = self.both(lambda *pair: pair, **options)
        found = support.results_and_gradients(ours, mode, X, mask=mask)
        assert_same(found, support.results_and_gradients(stock, "eager", X, mask=mask))

    def test_outputs_of_different_shapes_for_a_subclass_that_calls_inner_loop(self):
        layers = self.both(lambda h, y: {"y": y, "parts": (h[:, :1], h)}, return_sequences=True)
        found, expected = (
            with_gradient(lambda layer=layer: layer.inner_loop(X, [X[:, 0]], MASK), X)
            for layer in layers
        )
        tf.nest.assert_same_structure(found[0][:2], expected[0][:2])
        assert_same(found, expected)

    @parameterized.parameters(
        ("recurrent_kernel", lambda w: w * tf.cast(w > 0, w.dtype)),
        ("kernel", tf.Variable),
        ("bias", lambda w: w[:1]),
    )
    def test_something_else_in_the_place_of_a_weight(self, name, replace):
        def run(layer):
            weight = getattr(layer.cell, name).value
            with tf.GradientTape() as tape:
                setattr(layer.cell, name, other := replace(weight))
                y = layer(X)
            return y, tape.gradient(y, other if isinstance(other, tf.Variable) else weight)

        layers = [support.make_layer(lib, "SimpleRNN") for lib in (ms.layers, keras.layers)]
        support.share_weights(*layers, X.shape)
        assert_same(*map(run, layers))


if __name__ == "__main__":
    absltest.main()
