"""Stock Keras models with their loss, metrics and batch. Only `convert` applies to them."""

import itertools

import keras
import numpy as np
from keras import layers

from benchmarks.workloads import attention_data
from benchmarks.workloads.problem import Training, normal


def convnet(batch=8, size=96, depth=12):
    hidden = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((size, size, 3)), *hidden, layers.Conv2D(1, 1)])
    images = normal(batch, size, size, 3)
    return Training(model, (images, images[..., :1]), {"loss": "mse"})


def large_image(side=768):
    def twice(x, filters):
        options = {"filters": filters, "kernel_size": 3, "padding": "same", "activation": "relu"}
        return layers.Conv2D(**options)(layers.Conv2D(**options)(x))

    images = normal(1, side, side, 3)
    inputs = keras.Input(images.shape[1:])
    features = _unet(inputs, twice, layers.MaxPooling2D, lambda _: layers.UpSampling2D())
    model = keras.Model(inputs, layers.Conv2D(1, 1)(features))
    return Training(model, (images, images[..., :1]), {"loss": "mse"})


def volume(side=64):
    def once(x, filters):
        return layers.ReLU()(layers.BatchNormalization()(layers.Conv3D(filters, 3, 1, "same")(x)))

    scans = normal(1, side, side, side, 1)
    inputs = keras.Input(scans.shape[1:])
    features = _unet(
        inputs,
        lambda x, filters: once(once(x, filters), filters),
        layers.MaxPooling3D,
        lambda filters: layers.Conv3DTranspose(filters, 2, strides=2),
    )
    model = keras.Model(inputs, layers.Conv3D(1, 1, activation="sigmoid")(features))
    return Training(model, (scans, np.float32(np.greater(scans, 0))), {"loss": keras.losses.Dice()})


def _unet(x, block, down, up, filters=16):
    x = block(x, filters)
    if filters == 64:
        return x
    coarse = _unet(down()(x), block, down, up, 2 * filters)
    return block(layers.Concatenate()([up(filters)(coarse), x]), filters)


def wavenet(batch=2, steps=16_000, blocks=20):
    samples = keras.Input((steps,), dtype="int32")
    x, gated = layers.Embedding(256, 32)(samples), []
    for block in range(blocks):
        dilated = {"kernel_size": 2, "padding": "causal", "dilation_rate": 2 ** (block % 10)}
        gate = layers.Conv1D(32, activation="sigmoid", **dilated)(x)
        gated.append(layers.Conv1D(32, activation="tanh", **dilated)(x) * gate)
        x += layers.Conv1D(32, 1)(gated[-1])
    skips = layers.ReLU()(layers.Add()([layers.Conv1D(64, 1)(own) for own in gated]))
    logits = layers.Conv1D(256, 1)(layers.Conv1D(256, 1, activation="relu")(skips))
    return _next_token(keras.Model(samples, logits), batch, steps)


def bilstm_stack(batch=16, steps=2048, units=96):
    both_ways = [layers.Bidirectional(layers.LSTM(units, return_sequences=True)) for _ in range(3)]
    start = [keras.Input((None,), dtype="int32"), layers.Embedding(256, 64)]
    return _next_token(keras.Sequential([*start, *both_ways, layers.Dense(256)]), batch, steps)


def speech(batch=16, steps=400, features=40, units=96, letters=30):
    model = keras.Sequential(
        [
            keras.Input((steps, features)),
            layers.Conv1D(units, 5, strides=2, padding="same", activation="relu"),
            *(layers.Bidirectional(layers.GRU(units, return_sequences=True)) for _ in range(3)),
            layers.Dense(letters),
        ]
    )
    transcripts = 1 + _tokens(letters - 1, batch, max(steps // 10, 1))  # 0 is CTC's blank.
    data = (normal(batch, steps, features), transcripts)
    return Training(model, data, {"loss": keras.losses.CTC()})


def padded(batch=8, steps=2000, width=128, depth=16):
    hidden = [layers.Conv1D(width, 3, padding="causal", activation="relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((None, 16)), *hidden, layers.Dense(1)])
    x = normal(batch, steps, 16)
    return Training(model, (x, x[..., :1]), {"loss": "mse"})


def char_stack(batch=16, steps=4096, units=256, vocabulary=256):
    model = keras.Sequential(
        [
            keras.Input((steps,), dtype="int32"),
            layers.Embedding(vocabulary, 64),
            layers.LSTM(units, return_sequences=True),
            layers.Dropout(0.2),
            layers.LSTM(units, return_sequences=True),
            layers.LayerNormalization(),
            layers.Dense(vocabulary),
        ]
    )
    return _next_token(model, batch, steps)


def long_attention(batch=1, steps=4096, dropout=0.1):
    x = inputs = keras.Input((steps, attention_data.WIDTH))
    for _ in range(attention_data.BLOCKS):
        x = _decoder_block(x, attention_data.HEADS, attention_data.FEED_FORWARD, dropout)
    model = keras.Model(inputs, x)
    values = itertools.chain(*attention_data.weights())
    for variable, value in zip(model.trainable_weights, values, strict=True):
        variable.assign(value.reshape(variable.shape))
    return Training(model, tuple(attention_data.inputs_and_targets(batch, steps)), {"loss": "mse"})


def decoder_lm(batch=2, steps=1024, width=256, blocks=4, vocabulary=32_000):
    tokens = keras.Input((steps,), dtype="int32")
    embedding = layers.ReversibleEmbedding(vocabulary, width)
    x = embedding(tokens)
    for _ in range(blocks):
        x = _decoder_block(x, heads=8, feed_forward=4 * width, dropout=0.0)
    model = keras.Model(tokens, embedding(layers.LayerNormalization()(x), reverse=True))
    text = _tokens(vocabulary, batch, steps + 1)
    lengths = np.linspace(steps, 0.75 * steps, batch)[:, None]
    not_padding = (np.arange(steps) < lengths).astype(np.float32)
    settings = {"loss": _cross_entropy(), "weighted_metrics": ["accuracy"]}
    return Training(model, (text[:, :-1], text[:, 1:], not_padding), settings)


def _decoder_block(x, heads, feed_forward, dropout):
    width, normalised = x.shape[-1], layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(heads, width // heads, dropout=dropout)
    x += attention(normalised, normalised, use_causal_mask=True)
    expanded = layers.Dense(feed_forward, "gelu")(layers.LayerNormalization()(x))
    return x + layers.Dense(width)(expanded)


def _next_token(model, batch, steps):
    text = _tokens(model.output_shape[-1], batch, steps + 1)
    settings = {"loss": _cross_entropy(), "metrics": ["accuracy"]}
    return Training(model, (text[:, :-1], text[:, 1:]), settings)


def _tokens(vocabulary, *shape):
    return np.random.default_rng(0).integers(vocabulary, size=shape, dtype=np.int32)


def _cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
