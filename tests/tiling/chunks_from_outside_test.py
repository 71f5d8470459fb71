"""What the caller of a chunked step does with it afterwards gives stock's numbers."""

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal
from tests.tiling.chunks_support import forced_chunks

Z = normal(6, 3)


def step(z):
    with tf.GradientTape() as tape:
        tape.watch(z)
        loss = tf.reduce_sum(tf.reduce_logsumexp(tf.matmul(z, z, transpose_b=True), -1))
    return tape.gradient(loss, z)


def second_order(function):
    with tf.GradientTape() as tape:
        tape.watch(Z)
        penalty = tf.reduce_sum(function(Z) ** 2)
    return tape.gradient(penalty, Z)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tape_around_a_step_that_was_traced_before(jit_compile):
    ours = tf.function(ms.checkpoint_gradients(step), jit_compile=jit_compile)
    caller = tf.function(lambda z: ours(z), autograph=False)
    with forced_chunks() as chunks:
        chunked = ours.get_concrete_function(Z)
        caller(Z)
        assert chunks
        for function in (ours, caller, chunked):
            assert_close(second_order(function), second_order(step), 1e-4)
    assert ours.get_concrete_function(Z) is chunked
    without_tape = tf.function(lambda z: tf.gradients(ours(z), z), autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"chunking(=|_to_)False"):
        without_tape(Z)


def test_a_concrete_step_with_a_recurrent_layer_is_compiled_afterwards():
    own_step, x = recurrent_step(lambda tape, *args: tape.gradient(*args), []), normal(2, 80, 3)
    concrete = tf.function(ms.checkpoint_gradients(own_step)).get_concrete_function(x)
    assert_close(tf.function(lambda x: concrete(x), jit_compile=True)(x), own_step(x), 1e-4)


def recurrent_step(differentiate, aside):
    keras.utils.set_random_seed(0)
    recurrent, head = keras.layers.GRU(4, return_sequences=True), keras.layers.Dense(16)
    weights = keras.Sequential([keras.Input((None, 3)), recurrent, head]).trainable_weights

    def own_step(x):
        with tf.GradientTape() as tape:
            aside.append(tf.sin(recurrent(x)))
            loss = tf.reduce_sum(tf.square(head(aside[-1])))
        return differentiate(tape, loss, [weight.value for weight in weights])

    return own_step


@pytest.mark.parametrize(
    "differentiate",
    [lambda tape, *args: tape.gradient(*args), lambda _, *args: tf.gradients(*args)],
    ids=["tape", "tf.gradients"],
)
def test_a_recurrent_layer_whose_output_leaves_through_python(differentiate):
    def run(decorate):
        aside = []
        own_step = decorate(recurrent_step(differentiate, aside))
        return tf.function(lambda x: (own_step(x), aside[-1]))(normal(2, 80, 3))

    with forced_chunks() as chunks:
        assert_close(run(ms.checkpoint_gradients), run(lambda plain: plain), 1e-4)
    assert any(own.axis == 1 for own in chunks)


def test_fit_with_a_train_step_that_has_no_tape():
    class Model(keras.Sequential):
        def train_step(self, data):
            loss = tf.reduce_mean(tf.square(self(data)))
            weights = [weight.value for weight in self.trainable_weights]
            self.optimizer.apply(tf.gradients(loss, weights), self.trainable_weights)
            return {"loss": loss}

    def trained(convert):
        keras.utils.set_random_seed(0)
        layers = keras.layers.LSTM(4, return_sequences=True), keras.layers.Dense(16)
        model = convert(Model([keras.Input((80, 3)), *layers]))
        model.compile("sgd")
        model.fit(normal(4, 80, 3), batch_size=2, shuffle=False, verbose=0)
        return model.get_weights()

    with forced_chunks() as chunks:
        assert_close(trained(ms.convert), trained(lambda model: model))
    assert chunks
