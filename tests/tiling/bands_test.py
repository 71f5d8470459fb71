"""Attention skips the keys that a chunk's mask rules out, with the numbers of the plain step."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._rewrite.chunks import keys

LENGTH = 37
_ROWS, _COLUMNS = np.ogrid[:LENGTH, :LENGTH]
MASKS = {
    "causal": _COLUMNS <= _ROWS,
    "window": abs(_COLUMNS - _ROWS) < 4,
    "padding": (_COLUMNS < 20) & (_ROWS < 20),
    "first row empty": _COLUMNS < _ROWS,
    "late keys": (_COLUMNS > 30) & (_ROWS >= 0),
    "nothing": _COLUMNS < -_ROWS,
    "everything": _COLUMNS >= -_ROWS,
}


@contextlib.contextmanager
def band_sizes():
    """Yields a list that gets the number of keys in each band that runs."""
    sizes, start = [], keys.Keys.__init__

    def noting(self, *args):
        start(self, *args)
        note = tf.numpy_function(lambda n: sizes.append(n) or n, [self.size], tf.int32, False)
        self.size = tf.ensure_shape(note, [])

    with mock.patch.object(keys.Keys, "__init__", noting):
        yield sizes


def _zeroed(scores, mask):
    return tf.where(mask, tf.nn.softmax(tf.where(mask, scores, -1e9)), 0), 0


def _plain(scores, mask):
    return tf.nn.softmax(tf.where(mask, scores / 3, -1e9)), 0


def _inverted_and_capped(scores, mask):
    return tf.nn.softmax(tf.where(~mask, np.float64(-1e30), 5 * tf.tanh(scores))), 0


def _with_entropy(scores, mask):
    weights, _ = _plain(scores, mask)
    return weights, tf.reduce_sum(weights * tf.math.log(weights + 1e-3))


def _with_mean_weight(scores, mask):
    weights, _ = _zeroed(scores, mask)
    return weights, tf.reduce_sum(tf.sin(tf.reduce_mean(weights * weights, -1)))


def _smoothed(scores, mask):
    """The masked keys get some weight."""
    return _zeroed(scores, mask)[0] + 0.01, 0


def _zeroed_by_another_mask(scores, mask):
    return tf.where(scores > -1, _plain(scores, mask)[0], 0), 0


def _with_peak_weight(scores, mask):
    weights, _ = _plain(scores, mask)
    return weights, tf.reduce_sum(tf.reduce_logsumexp(weights, -1))


def _biased_as_low(scores, mask):
    """The first queries have all their scores as low as the masked ones."""
    return _plain(scores * 0 + np.where(_ROWS < 9, -3e9, 0), mask)


def _with_all_scores(scores, mask):
    return _zeroed(scores, mask)[0], tf.reduce_sum(tf.cos(scores))


@pytest.mark.parametrize(
    ("weigh", "skips"),
    [
        *((own, True) for own in (_zeroed, _plain, _inverted_and_capped, _with_entropy)),
        *((own, True) for own in (_with_mean_weight, _smoothed, _zeroed_by_another_mask)),
        *((own, True) for own in (_with_peak_weight, _with_all_scores)),
        (_biased_as_low, False),
    ],
)
@pytest.mark.parametrize("is_known", [True, False])
def test_written_by_hand(weigh, skips, is_known):
    def step(qkv, mask):
        with tf.GradientTape() as tape:
            tape.watch(qkv)
            queries, keys, values = tf.unstack(qkv, 3)
            weights, extra = weigh(tf.matmul(queries, keys, transpose_b=True), mask)
            loss = tf.reduce_sum(tf.sin(weights @ values)) + extra
        return loss, tape.gradient(loss, qkv)

    n = LENGTH if is_known else None
    spec = [tf.TensorSpec([3, 1, n, 2], tf.float64), tf.TensorSpec([n, n], tf.bool)]
    ours, plain = (tf.function(f, spec) for f in (ms.checkpoint_gradients(step), step))
    qkv = tf.random.stateless_normal([3, 1, LENGTH, 2], (0, 1), dtype=tf.float64)
    with forced_chunks(5) as found, band_sizes() as sizes:
        for name, mask in MASKS.items():
            sizes.clear()
            assert_close(ours(qkv, mask), plain(qkv, mask), 1e-10)
            if name == ("window" if is_known else "late keys"):  # A short input is one chunk.
                assert found and (bool(sizes) and max(sizes) <= 20) == skips


@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("length", [LENGTH, None])
def test_keras_attention_in_fit_with_padding(dropout, length):
    lengths = np.array([25, 12, LENGTH, 3])[:, None]
    tokens = np.random.default_rng(0).integers(1, 9, (4, LENGTH)) * (lengths > _COLUMNS)

    def trained(prepare):
        keras.utils.set_random_seed(0)
        ids = keras.Input((length,), batch_size=1, dtype="int32")
        x = keras.layers.Embedding(9, 4, mask_zero=True)(ids)
        x += keras.layers.MultiHeadAttention(1, 2, dropout=dropout, use_bias=False)(
            x, x, use_causal_mask=True
        )
        model = prepare(keras.Model(ids, keras.layers.Dense(9, "softmax")(x)))
        model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
        data = tokens, tokens[:, ::-1]
        fitted = model.fit(*data, 1, validation_data=data, shuffle=False, verbose=0)
        return fitted.history, model.get_weights()

    with forced_chunks(5), band_sizes() as sizes:
        ours = trained(ms.convert)
    assert_close(ours, trained(lambda model: model), 1e-4)
    assert np.mean(sizes) < 0.9 * LENGTH
