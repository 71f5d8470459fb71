"""Code that a checkpointing wrapper must leave unchanged.

A case takes the wrapper and returns a step, the variables that it uses, and the strategy to run it
under if it has one. The step maps a (4, 3) tensor to values and gradients.
"""

import keras
import numpy as np
import tensorflow as tf

CASES = {}


def case(title):
    def register(function):
        CASES[title] = function
        return function

    return register


def weight(seed=0):
    return tf.Variable(np.random.default_rng(seed).normal(size=(3, 3)).astype("float32") / 2)


def dense(units=3, **options):
    initializer = keras.initializers.HeNormal(seed=units)
    return keras.layers.Dense(units, "tanh", kernel_initializer=initializer, **options)


def seeded(recurrent_layer, **options):
    initializer = keras.initializers.HeNormal(seed=1)
    return recurrent_layer(
        3, kernel_initializer=initializer, recurrent_initializer=initializer, **options
    )


def total(outputs):
    leaves = tf.nest.flatten(outputs, expand_composites=True)
    floats = [tf.cast(y, "float32") for y in leaves if tf.is_tensor(y) and y.dtype.is_floating]
    return tf.add_n([tf.reduce_sum(tf.sin(y)) for y in floats])


def training(forward, variables):
    """The usual step: the outputs of `forward`, and the gradients of a loss on all of them."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = forward(x)
            loss = total(outputs)
        return outputs, tape.gradient(loss, [x, *(v for v in variables if v.trainable)])

    return step, variables


def stack(wrap, *layers, shape=(3,), batch_size=None):
    model = keras.Sequential([keras.Input(shape, batch_size), *layers])
    block = wrap(lambda x: model(x, training=True))
    return training(lambda x: block(tf.reshape(x, (-1, *shape))), model.variables)


def drawing(wrap, draw):
    """The gradient of `x * noise` is the noise; two calls must not see the same noise."""
    block = wrap(lambda x: x * draw())

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = block(x)
        return tape.gradient(y, x) * x - y, tf.reduce_any(y != block(x))

    return step, []


@case("Plain layers")
def plain(wrap):
    return stack(wrap, dense(5), dense())


@case("Keras dropout")
def dropout(wrap):
    return stack(wrap, dense(), keras.layers.Dropout(0.5, seed=1), dense())


@case("RNN dropout")
def rnn_dropout(wrap):
    return stack(wrap, seeded(keras.layers.GRU, dropout=0.5, seed=1), shape=(2, 3))


@case("Seed generator")
def seed_generator(wrap):
    seeds = keras.random.SeedGenerator(1)
    block = wrap(lambda x: tf.sin(x * keras.random.normal(x.shape, seed=seeds)))
    return training(block, [seeds.state])


@case("`tf.random`")
def unseeded_random(wrap):
    return drawing(wrap, lambda: tf.nn.dropout(tf.random.normal([4, 3]), 0.5))


@case("`tf.random` with a seed")
def seeded_random(wrap):
    # In a graph two ops with one seed draw the same.
    seeds = iter(range(1, 200, 2))
    return drawing(wrap, lambda: tf.random.uniform([4, 3], seed=next(seeds)))


@case("`tf.random.Generator`")
def generator(wrap):
    rng = tf.random.Generator.from_seed(1)
    return training(wrap(lambda x: tf.sin(x * rng.normal(x.shape))), [rng.state])


@case("Batch normalisation")
def batch_normalization(wrap):
    return stack(wrap, dense(), keras.layers.BatchNormalization(momentum=0.5), dense())


@case("Stateful RNN")
def stateful_rnn(wrap):
    layer = seeded(keras.layers.SimpleRNN, stateful=True, seed=1)
    step, variables = stack(wrap, layer, shape=(2, 3), batch_size=2)
    return step, [*variables, *layer.states]


@case("Counter and metric")
def counter(wrap):
    calls, mean = tf.Variable(0.0, trainable=False), keras.metrics.Mean()

    def fn(x):
        mean.update_state(x)
        return tf.sin(x * calls.assign_add(1.0))

    return training(wrap(fn), [calls, *mean.variables])


@case("Variable assigned before the backward pass")
def assigned(wrap):
    w = weight()
    block = wrap(lambda x: tf.sin(x @ w))

    def forward(x):
        y = block(x)
        w.assign_add(tf.ones_like(w))
        return y

    return training(forward, [w])


class Penalised(keras.layers.Layer):
    def call(self, x):
        hidden = tf.sin(x)
        self.add_loss(tf.reduce_mean(tf.square(hidden)))
        return hidden * x


def with_losses(wrap, layer):
    model = keras.Sequential([keras.Input([3]), dense(), layer, dense()])
    block = wrap(lambda x: model(x))
    return training(lambda x: (block(x), model.losses), model.variables)


@case("`add_loss`")
def add_loss(wrap):
    return with_losses(wrap, Penalised())


@case("Activity regulariser")
def activity_regularizer(wrap):
    return with_losses(wrap, dense(activity_regularizer=keras.regularizers.L2(0.5)))


@case("Implicit Keras mask")
def mask(wrap):
    layer, pool = dense(), keras.layers.GlobalAveragePooling1D()
    layer.build((None, 2, 3))
    block = wrap(lambda x: (layer(x), pool(layer(x))))

    def forward(x):
        padded = tf.reshape(x, (2, 2, 3)) * [[1.0], [0.0]]
        sequence, pooled = block(keras.layers.Masking()(padded))
        return pool(sequence), pooled

    return training(forward, layer.variables)


@case("Mixed precision, scaled loss")
def mixed_precision(wrap):
    layers = [dense(units, dtype="mixed_float16") for units in (5, 3)]
    model = keras.Sequential([keras.Input([3]), *layers])
    block = wrap(lambda x: model(x))

    def step(x):
        with tf.GradientTape() as tape:
            loss = 64.0 * total(block(x))
        return [g / 64.0 for g in tape.gradient(loss, model.variables)]

    return step, model.variables


@case("Keyword arguments")
def keywords(wrap):
    block = wrap(lambda x, *, scale: tf.sin(x * scale))
    return training(lambda x: block(x, scale=tf.cos(x)), [])


@case("`None`, Python values, strings")
def python_values(wrap):
    def fn(x, bias, repeats, activation):
        for _ in range(repeats):
            x = getattr(tf, activation)(x if bias is None else x + bias)
        return x

    return training(lambda x: wrap(fn)(x, None, 2, "tanh"), [])


@case("Bool, integer and string tensors")
def other_dtypes(wrap):
    block = wrap(lambda x, keep, rows, name: (tf.gather(tf.where(keep, x * x, x), rows), name))
    return training(lambda x: block(x, x > 0, tf.constant([3, 0]), tf.constant("a"))[0], [])


@case("Nests, the same tensor twice")
def nests(wrap):
    block = wrap(lambda x, more: tf.sin(x * more["a"][0]) * more["b"])
    return training(lambda x: block(x, {"a": (x,), "b": tf.cos(x)}), [])


@case("Ragged tensors")
def ragged(wrap):
    block = wrap(lambda rows: tf.sin(rows * rows))
    return training(
        lambda x: block(tf.RaggedTensor.from_row_splits(x, [0, 1, 4], False)).values, []
    )


@case("Sparse tensors")
def sparse(wrap):
    w = weight()
    block = wrap(lambda s: tf.sin(tf.sparse.to_dense(s.with_values(tf.sin(s.values))) @ w))
    return training(lambda x: block(tf.SparseTensor([[0, 0], [0, 2], [1, 1]], x[0], [2, 3])), [w])


@case("Nested, unused and integer outputs")
def outputs(wrap):
    w, unused = weight(), weight(1)
    block = wrap(lambda x: {"y": [tf.sin(x @ w), x], "top": tf.argmax(x), "no": x @ unused})
    return training(lambda x: {k: v for k, v in block(x).items() if k != "no"}, [w, unused])


@case("Methods")
def method(wrap):
    class Block:
        w = weight()

        @wrap
        def apply(self, x):
            return tf.sin(x @ self.w)

    return training(Block().apply, [Block.w])


@case("Captured tensor")
def captured(wrap):
    def forward(x):
        scale = tf.cos(x)
        return wrap(lambda x: tf.sin(x * scale))(x)

    return training(forward, [])


@case("No input needs a gradient")
def no_inputs(wrap):
    w = weight()
    return training(lambda x: wrap(lambda: tf.sin(w @ w))(), [w])


@case("Layer builds on its first call")
def unbuilt(wrap):
    layer = dense()
    block = wrap(lambda x: layer(x))

    def step(x):
        with tf.GradientTape() as tape:
            y = block(x)
        return y, tape.gradient(y, layer.trainable_variables)

    return step, []


@case("Sparse embedding gradient")
def embedding(wrap):
    table = weight()
    layer = keras.layers.Embedding(3, 3, weights=[table.numpy()])
    block = wrap(lambda x: tf.sin(x * tf.gather(table, [2, 0, 0, 1]) * layer(tf.constant([1]))))
    return training(block, [table, *layer.variables])


@case("Unconnected gradient")
def unconnected(wrap):
    w = weight()
    return training(wrap(lambda x: tf.sin(w) * tf.stop_gradient(x[0])), [w])


@case("Second-order gradients")
def second_order(wrap):
    w = weight()
    inner, _ = training(wrap(lambda x: tf.sin(tf.tanh(x @ w) * x)), [w])
    return training(inner, [w])


@case("Persistent tape")
def persistent(wrap):
    w = weight()
    block = wrap(lambda x: (tf.sin(x @ w), tf.cos(x @ w)))

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            first, second = block(x)
        return [tape.gradient(y, w) for y in (first, second, first)]

    return step, [w]


@case("Nested wrappers")
def nested(wrap):
    w = weight()
    inner = wrap(lambda x: tf.sin(tf.tanh(x @ w)))
    return training(wrap(lambda x: inner(tf.cos(inner(x))) * x), [w])


@case("Inside `tf.while_loop`")
def inside_loop(wrap):
    w = weight()
    block = wrap(lambda x: tf.sin(tf.tanh(x @ w)))
    return training(
        lambda x: tf.while_loop(lambda x: True, lambda x: [block(x)], [x], maximum_iterations=3),
        [w],
    )


@case("Inside `tf.cond`")
def inside_cond(wrap):
    w = weight()
    block = wrap(lambda x: tf.sin(tf.tanh(x @ w)))
    return training(lambda x: tf.cond(x[0, 0] < 0, lambda: block(x), lambda: x * x), [w])


@case("`MirroredStrategy`")
def mirrored(wrap):
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
    with strategy.scope():
        step, variables = stack(wrap, dense(5), dense())
    return step, variables, strategy
