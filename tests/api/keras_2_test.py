"""TensorFlow Probability's layers need Keras 2, so `convert` takes its models too."""

import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal, recomputed_ops

tf_keras = pytest.importorskip("tf_keras")
tfp = pytest.importorskip("tensorflow_probability")


def test_a_model_with_a_distribution_trains_like_the_stock_one():
    x, results = np.asarray(normal(320, 8)), []
    for change in (lambda model: model, ms.convert):
        tf_keras.utils.set_random_seed(0)
        hidden = [tf_keras.layers.Dense(16, "tanh") for _ in range(12)]
        model = tf_keras.Sequential(
            [tf_keras.Input((8,)), *hidden, tfp.layers.IndependentNormal(8)]
        )
        change(model).compile("adam", lambda y, distribution: -distribution.log_prob(y))
        history = model.fit(x, x, batch_size=256, shuffle=False, verbose=0).history
        results.append((history["loss"], model.get_weights()))
    assert_close(results[1], results[0], 1e-4)
    batches = iter(tf.data.Dataset.from_tensor_slices((x, x)).batch(256))
    assert recomputed_ops(model.train_function, batches)


def test_a_tensor_of_unknown_rank_does_not_hide_the_savings():
    """The gradient of `set_diag` has one when the batch size is unknown."""
    widths = [8] * 24 + [5]
    hidden = [tf_keras.layers.Dense(width, "tanh") for width in widths]
    model = tf_keras.Sequential(
        [tf_keras.Input((2,)), *hidden, tfp.layers.MultivariateNormalTriL(2)]
    )
    ms.convert(model).compile("sgd", lambda y, distribution: -distribution.log_prob(y))
    batches = tf.data.Dataset.from_tensor_slices((normal(300, 2),) * 2).batch(256)
    assert recomputed_ops(model.make_train_function(), iter(batches))


def test_a_layer_is_refused_with_the_reason():
    with pytest.raises(TypeError, match="is a Keras 2 layer"):
        ms.layers.Recompute(tf_keras.layers.Dense(2))
    with pytest.raises(TypeError, match=r"is not a keras\.Model"):
        ms.convert(tf_keras.layers.Dense(2))
