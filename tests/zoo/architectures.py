"""Small versions of the models that people write themselves, in stock Keras.

`benchmarks.budgets` builds those that take sizes at larger ones.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.zoo.task import (
    CLASSES,
    Task,
    classifier,
    floats,
    integers,
    logit_loss,
    padded_tokens,
)


def _convolutions(x, count, filters=8, activation="relu"):
    for _ in range(count):
        x = layers.Conv2D(filters, 3, padding="same", activation=activation)(x)
    return x


def _transformer_block(x, dropout=0.0, causal=False):
    width = x.shape[-1]
    h = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(2, width // 2, dropout=dropout)(h, h, use_causal_mask=causal)
    h = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
    return x + layers.Dropout(dropout)(layers.Dense(width)(h))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x):
        return x + self.table


def convnet(size=16, filters=8, depth=6):
    image = keras.Input((size, size, 3))
    model = keras.Model(image, layers.Conv2D(1, 1)(_convolutions(image, depth, filters)))
    return Task(model, floats(size, size, 3), floats(size, size, 1), "mse", ["mae"])


def unet(size=32, widths=(4, 8)):
    x = image = keras.Input((size, size, 3))
    skips = []
    for filters in widths:
        skips.append(_convolutions(x, 2, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = _convolutions(x, 1, 2 * widths[-1])
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = _convolutions(layers.Concatenate()([x, skip]), 2, skip.shape[-1])
    model = keras.Model(image, layers.Conv2D(CLASSES, 1, dtype="float32")(x))
    x, y = floats(size, size, 3), integers(CLASSES, size, size)
    return Task(model, x, y, logit_loss(), ["accuracy"])


def vit(size=24, patch=4, width=16, blocks=2):
    image = keras.Input((size, size, 3))
    patches = layers.Conv2D(width, patch, strides=patch)(image)
    x = Positions()(layers.Reshape(((size // patch) ** 2, width))(patches))
    for _ in range(blocks):
        x = _transformer_block(x, dropout=0.1)
    return classifier(image, layers.LayerNormalization()(x), floats(size, size, 3))


class TiedDecoder(keras.Model):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.embedding = layers.Embedding(vocabulary, width)
        embedded = keras.Input((length, width))
        x = Positions()(embedded)
        for _ in range(2):
            x = _transformer_block(x, causal=True)
        self.blocks = keras.Model(embedded, layers.LayerNormalization()(x))

    def call(self, tokens):
        x = self.blocks(self.embedding(tokens))
        return ops.matmul(x, ops.transpose(ops.cast(self.embedding.embeddings, x.dtype)))


def tied_decoder(vocabulary=50, length=32, width=16):
    tokens = padded_tokens(vocabulary, length + 1)
    x, y = tokens[:, :-1], tokens[:, 1:]
    model = TiedDecoder(vocabulary, length, width)
    model(x[:1])
    return Task(model, x, y, logit_loss(), ["accuracy"], (y > 0).astype("float32"))


def lora(length=32, width=16):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(50, width)(tokens)
    for _ in range(3):
        x = _transformer_block(x)
    for layer in keras.Model(tokens, x).layers:
        if isinstance(layer, layers.MultiHeadAttention):
            for projection in layer.query_dense, layer.value_dense:
                projection.enable_lora(2, b_initializer="random_normal")
            layer.key_dense.trainable = layer.output_dense.trainable = False
        elif isinstance(layer, layers.Dense):
            layer.enable_lora(2, b_initializer="random_normal")
        else:
            layer.trainable = False
    return classifier(tokens, x, integers(50, length))


def _image_decoder(latent_size):
    latent = keras.Input((latent_size,))
    x = layers.Reshape((8, 8, 2))(layers.Dense(128)(latent))
    x = layers.Conv2DTranspose(8, 3, strides=2, padding="same", activation="leaky_relu")(x)
    x = _convolutions(x, 4, activation="leaky_relu")
    return keras.Model(latent, layers.Conv2D(1, 1)(x))


def _image_encoder(outputs):
    image = keras.Input((16, 16, 1))
    x = layers.AveragePooling2D(4)(_convolutions(image, 4, activation="leaky_relu"))
    return keras.Model(image, layers.Dense(outputs)(layers.Flatten()(x)))


class Gan(keras.Model):
    """Two tapes and two optimizers: the generator meets a critic that has just been updated."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = _image_decoder(4), _image_encoder(1)
        self.critic_optimizer = keras.optimizers.SGD(0.05)
        self.seeds = keras.random.SeedGenerator(1)
        self.built = True

    def train_step(self, real):
        def fakes():
            latent = keras.random.normal((tf.shape(real)[0], 4), seed=self.seeds)
            return self.generator(latent, training=True)

        def doubt(images, sign):
            return ops.mean(ops.softplus(sign * self.critic(images, training=True)))

        fake = fakes()
        with tf.GradientTape() as tape:
            critic_loss = doubt(real, -1.0) + doubt(fake, 1.0)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = doubt(fakes(), -1.0)
        weights = self.generator.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"generator_loss": loss, "critic_loss": critic_loss}


def gan():
    return Task(Gan(), floats(16, 16, 1))


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        mean, log_variance = ops.split(x, 2, axis=-1)
        self.add_loss(0.5 * ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1))
        noise = ops.cast(keras.random.normal(ops.shape(mean), seed=self.seeds), x.dtype)
        return mean + ops.exp(0.5 * log_variance) * noise


def vae():
    model = keras.Sequential([_image_encoder(8), Sampling(), _image_decoder(4)])
    x = (floats(16, 16, 1) > 0.5).astype("float32")
    return Task(model, x, x, keras.losses.BinaryCrossentropy(from_logits=True))


def siamese():
    def contrastive(same, distance):
        return same * distance**2 + (1 - same) * ops.relu(1 - distance) ** 2

    # Without the tanh the last bias would cancel, and its gradient be nothing but rounding noise.
    tower = keras.Sequential([_image_encoder(8), layers.Activation("tanh")])
    pair = [keras.Input((16, 16, 1)) for _ in range(2)]
    squares = ops.sum(ops.square(tower(pair[0]) - tower(pair[1])), axis=1, keepdims=True)
    model = keras.Model(pair, ops.sqrt(ops.maximum(squares, 1e-7)))
    x = [floats(16, 16, 1), floats(16, 16, 1)]
    return Task(model, x, integers(2, 1).astype("float32"), contrastive)


def several_outputs(length=64, width=8):
    x = signal = keras.Input((length, 4))
    for rate in 1, 2, 4, 8:
        gate, value = (
            layers.Conv1D(width, 2, padding="causal", dilation_rate=rate, activation=activation)(x)
            for activation in ("sigmoid", "tanh")
        )
        x = layers.Dense(width, kernel_regularizer="l2")(gate * value) + (x if rate > 1 else 0)
    outputs = {
        "kind": layers.Dense(CLASSES, "softmax", name="kind")(layers.GlobalMaxPooling1D()(x)),
        "next": layers.Dense(4, name="next")(x),
    }
    y = {"kind": integers(CLASSES), "next": floats(length, 4)}
    losses = {"kind": "sparse_categorical_crossentropy", "next": "huber"}
    metrics = {"kind": ["accuracy"], "next": ["mae"]}
    return Task(keras.Model(signal, outputs), floats(length, 4), y, losses, metrics)


def ctc_speech(frames=96, units=16):
    model = keras.Sequential(
        [
            keras.Input((frames, 6)),
            layers.Conv1D(units, 5, strides=2, padding="same", activation="relu"),
            layers.Bidirectional(layers.GRU(units, return_sequences=True)),
            layers.Dense(8),
        ]
    )
    x, y = floats(frames, 6), padded_tokens(8, frames // 16)
    return Task(model, x, y, keras.losses.CTC(), learning_rate=1e-3)


def seq2seq(vocabulary=20, length=32, units=16):
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    embed = lambda tokens: layers.Embedding(
        vocabulary, units // 2, "random_normal", mask_zero=True
    )(tokens)
    memory, *state = layers.LSTM(units, return_sequences=True, return_state=True)(embed(source))
    queries = layers.LSTM(units, return_sequences=True)(embed(target), initial_state=state)
    context = layers.AdditiveAttention()([queries, memory])
    model = keras.Model(
        [source, target], layers.Dense(vocabulary)(layers.Concatenate()([queries, context]))
    )
    tokens = padded_tokens(vocabulary, length + 1)
    x = [padded_tokens(vocabulary, length + 8), tokens[:, :-1]]
    # Its first logits are nearly equal, so in bfloat16 an accuracy would turn on their rounding.
    metric = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)
    return Task(model, x, tokens[:, 1:], logit_loss(), [metric], learning_rate=0.5)


def video_lstm():
    clip = keras.Input((5, 16, 16, 1))
    frames = layers.TimeDistributed(_image_encoder(8))(clip)
    return classifier(clip, layers.LSTM(8)(frames), floats(5, 16, 16, 1))


def conv_lstm(size=8, filters=4):
    shape = 24, size, size, 1
    clip = keras.Input(shape)
    x = layers.ConvLSTM2D(filters, 3, padding="same", return_sequences=True)(clip)
    x = layers.Conv3D(1, 3, padding="same")(layers.BatchNormalization()(x))
    return Task(keras.Model(clip, x), floats(*shape), floats(*shape), "mse")


class MessagePassing(layers.Layer):
    def __init__(self, senders, receivers, width):
        super().__init__()
        self.senders, self.receivers = senders, receivers
        self.message, self.update = layers.Dense(width, "silu"), layers.Dense(width, "tanh")

    def call(self, nodes):
        ends = [tf.gather(nodes, end, axis=1) for end in (self.senders, self.receivers)]
        messages = tf.transpose(self.message(tf.concat(ends, -1)), [1, 0, 2])
        pooled = [
            tf.transpose(pool(messages, self.receivers, nodes.shape[1]), [1, 0, 2])
            for pool in (tf.math.unsorted_segment_mean, tf.math.unsorted_segment_max)
        ]
        return nodes + self.update(tf.concat(pooled, -1))


def graph_network(size=24, width=8):
    senders, receivers = np.random.randint(size, size=4 * size), np.arange(4 * size) % size
    x = nodes = keras.Input((size, width))
    for _ in range(4):
        x = MessagePassing(senders, receivers, width)(x)
    return classifier(nodes, x, floats(size, width))
