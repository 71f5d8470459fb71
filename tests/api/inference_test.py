"""Validation, `evaluate`, `predict` and other steps that take no gradient are planned too."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.replicas import two_replicas
from tests.steps import assert_close, gradient_step, mlp, normal
from tests.tiling.chunks_support import forced_chunks

L = keras.layers
MiB = 2**20


def language_model(words, length, middle=list, **options):
    keras.utils.set_random_seed(0)
    embedding = L.Embedding(words, 8, mask_zero=True)
    model = keras.Sequential([keras.Input((length,), dtype="int32"), embedding, *middle()])
    model.add(L.Dense(words))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], **options)
    return model


def tokens(words, *shape):
    return np.random.default_rng(0).integers(0, words, shape, np.int32)


@pytest.mark.parametrize(
    ("rows", "options"), [(5, {}), (3, {"jit_compile": True}), (6, {"steps_per_execution": 2})]
)
def test_evaluate_and_predict_give_stocks_numbers(rows, options):
    def middle():
        return L.LSTM(6, return_sequences=True), L.Dropout(0.5), L.BatchNormalization()

    def results(convert):
        model, x = convert(language_model(30, 80, middle, **options)), tokens(30, rows, 80)
        logs = model.evaluate(x, x[::-1], batch_size=3, verbose=0)
        return logs, model.predict(x, batch_size=3, verbose=0)

    with forced_chunks() as chunks:
        assert_close(results(ms.convert), results(lambda model: model))
    assert any(own.axis == 1 for own in chunks)


def test_a_stateful_layer_carries_its_state_through_validation():
    def results(convert):
        keras.utils.set_random_seed(0)
        recurrent = L.GRU(4, return_sequences=True, stateful=True)
        model = keras.Sequential([keras.Input(batch_shape=(2, 80, 3)), recurrent, L.Dense(16)])
        convert(model).compile("sgd", "mse")
        x, y = normal(4, 80, 3), normal(4, 80, 16)
        logs = model.fit(x, y, 2, 2, 0, validation_data=(x, y), shuffle=False).history
        return logs, recurrent.states[0].numpy()

    with forced_chunks():
        assert_close(results(ms.convert), results(lambda model: model))


@pytest.mark.parametrize("memory_budget", ["8MiB", "8%"])
def test_validation_takes_no_more_than_training(memory_budget):
    model, x = language_model(2000, 512), tokens(2000, 8, 512)
    expected = model.test_on_batch(x, x)
    stock = ms.measure(model.test_on_batch, (x, x)).peak_bytes
    model.optimizer.learning_rate = 0.0
    ms.convert(model, memory_budget=memory_budget)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        training = ms.measure(model.train_on_batch, (x, x)).peak_bytes
        validation = ms.measure(model.test_on_batch, (x, x)).peak_bytes
    assert_close(model.test_on_batch(x, x), expected)
    assert validation < (8 * MiB if memory_budget == "8MiB" else training) + 4 * MiB < stock / 3


@pytest.mark.parametrize("jit_compile", [False, True])
def test_predictions_beyond_the_budget_come_with_one_warning(jit_compile):
    model, x = language_model(1000, 64, jit_compile=jit_compile), tokens(1000, 8, 64)
    expected = model.predict_on_batch(x)
    ms.convert(model, memory_budget="1MiB")
    with pytest.warns(UserWarning, match='too small for the step "predict_step"') as caught:
        assert_close(model.predict_on_batch(x), expected)
    assert len(caught) == 1


def test_a_small_model_validates_in_silence_whatever_the_checkpoints():
    model, x = ms.convert(language_model(5, 4), checkpoints=["block"]), tokens(5, 2, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_close(model.test_on_batch(x, x), language_model(5, 4).test_on_batch(x, x))


def scores(z):
    return tf.reduce_logsumexp(tf.matmul(z, z, transpose_b=True), -1)


def test_a_decorated_function_holds_its_budget_or_is_refused():
    z = normal(4096, 8)
    ours = ms.checkpoint_gradients(scores, memory_budget="8MiB")
    assert_close(ours(z), scores(z))
    assert ms.measure(ours, (z,)).peak_bytes < 12 * MiB
    with pytest.raises(ValueError, match="smallest budget that works"):
        ms.checkpoint_gradients(scores, memory_budget=100)(z)


def test_inspect_reports_on_validation():
    model, x = language_model(4000, 512), tokens(4000, 8, 512)
    report = ms.inspect(model.test_step, ((x, x),))
    assert report.peak_bytes_before > x.size * 4000 * 4 > 4 * report.peak_bytes_after
    assert report.chunks
    assert "gradient" not in report.advice


def test_a_tape_around_a_function_with_no_gradient_of_its_own():
    layer, x = L.LSTM(4), normal(2, 80, 3)
    layer.build(x.shape)

    def gradients(function):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(function(x) ** 2)
        return tape.gradient(loss, layer.trainable_weights)

    with pytest.warns(UserWarning, match="takes no gradient, and the tape around it"):
        assert_close(gradients(ms.checkpoint_gradients(lambda x: layer(x))), gradients(layer))
    traced_before = ms.checkpoint_gradients(lambda x: layer(x))
    traced_before(x)
    assert_close(gradients(traced_before), gradients(layer))


def test_a_frozen_recurrent_layer_is_chunked_with_what_trains_behind_it():
    def weights(convert):
        model = language_model(30, 80, lambda: [L.GRU(6, return_sequences=True, trainable=False)])
        x = tokens(30, 2, 80)
        model.layers[0].trainable = False
        convert(model).train_on_batch(x, x)
        return model.get_weights()

    with forced_chunks() as chunks:
        assert_close(weights(ms.convert), weights(lambda model: model), 1e-4)
    assert chunks


def test_two_replicas():
    def results(convert):
        with two_replicas().scope():
            model, x = convert(language_model(30, 16)), tokens(30, 4, 16)
            return model.evaluate(x, x, verbose=0), model.predict(x, verbose=0)

    with forced_chunks() as chunks:
        assert_close(results(ms.convert), results(lambda model: model))
    assert len({own.op.device for own in chunks}) == 2


def test_a_step_that_keras_does_not_call_stays_stock():
    model, x = mlp(2), normal(64, 8)

    def saliency():
        return tf.function(lambda x: tf.gradients(model.predict_step(x), x), autograph=False)(x)

    expected = saliency()
    ms.convert(model)
    with forced_chunks() as chunks:
        assert_close(saliency(), expected)
    assert not chunks


def test_a_validation_that_takes_a_gradient_needs_no_marks():
    class Model(keras.Sequential):
        def test_step(self, data):
            return {"slope": tf.norm(gradient_step(self)(data)[0])}

    model, x = Model(mlp(2).layers), normal(4, 8)
    model.compile("sgd", "mse")
    expected = model.evaluate(x, verbose=0)
    assert_close(ms.convert(model, checkpoints="marked").evaluate(x, verbose=0), expected)


@pytest.mark.parametrize(("steps", "loops"), [(100, 0), (2**16, 1)])
def test_a_cell_is_compiled_for_predictions_only_where_memory_is_at_stake(steps, loops):
    model = ms.convert(keras.Sequential([keras.Input((steps, 8)), L.SimpleRNN(32)]))
    assert len(ms.inspect(model.predict_step, (tf.TensorSpec([2, steps, 8]),)).loops) == loops
