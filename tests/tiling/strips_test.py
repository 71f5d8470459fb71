"""One large image, volume or signal runs in strips, with the gradients of the plain step."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_memsave as ms
from benchmarks import peak
from tests import processes
from tests.steps import assert_close, gradient_step, normal
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._tf import internals

L = keras.layers
WIDTH = 2


def random_network(rng, x, weights, depth=0):
    """Ops that keep the shape of `x`, around a network on a coarser scale."""

    def kernel(*shape):
        values = np.random.default_rng(rng.randrange(999)).normal(size=shape) / 2
        return weights(tf.constant(values, x.dtype))

    def square():
        return rng.randint(1, 5), rng.randint(1, 4)

    def convolved(h, stride=1):
        return tf.tanh(tf.nn.conv2d(h, kernel(*square(), h.shape[-1], WIDTH), stride, "SAME"))

    def resized(h, method):
        return tf.cast(tf.image.resize(tf.cast(h, tf.float32), x.shape[1:3], method), h.dtype)

    def noisy(h):
        return h * tf.cast(tf.random.stateless_uniform(tf.shape(h), [1, 2]), h.dtype)

    alike = [
        convolved,
        noisy,
        lambda h: tf.nn.depthwise_conv2d(h, kernel(*square(), WIDTH, 1), [1] * 4, "SAME"),
        lambda h: tf.nn.max_pool2d(h, square(), 1, "SAME"),
        lambda h: tf.nn.avg_pool2d(h, square(), 1, "SAME"),
        lambda h: h * tf.sigmoid(tf.reduce_mean(h, [1, 2], keepdims=True)),
        lambda h: tf.nn.bias_add(h, kernel(WIDTH)) @ kernel(WIDTH, WIDTH),
    ]
    h = convolved(x)
    for _ in range(rng.randint(0, 2)):
        h = rng.choice(alike)(h)
    if depth == 2:
        return h
    step = rng.choice([n for n in (2, 2, 3) if x.shape[1] % n == x.shape[2] % n == 0])
    down = [
        lambda h: convolved(h, step),
        lambda h: tf.nn.max_pool2d(h, step, step, "VALID"),
        lambda h: tf.nn.max_pool2d(h, step + 1, step, "SAME"),
        lambda h: tf.nn.avg_pool2d(h, step + 2, step, "SAME"),
        lambda h: tf.nn.space_to_depth(h, step),
    ]
    up = [
        lambda h: tf.nn.conv2d_transpose(h, kernel(*square(), WIDTH, WIDTH), tf.shape(skip), step),
        lambda h: L.UpSampling2D(step, dtype=h.dtype.name)(h),
        # XLA has no gradient for the first.
        lambda h: resized(h, "bilinear" if internals.in_xla_context() else "nearest"),
        lambda h: resized(h, "bilinear"),
        lambda h: tf.nn.depth_to_space(h @ kernel(WIDTH, WIDTH * step**2), step),
    ]
    skip = h
    h = rng.choice(up)(random_network(rng, rng.choice(down)(h), weights, depth + 1))
    return convolved(tf.concat([h, skip], -1))


def axis_counts(found):
    return [len(sweep.regions) for own in found for sweep in own.tiling.sweeps]


@pytest.mark.parametrize(
    ("seed", "across"), [*((n, None) for n in range(12)), *((n, 1 + n % 2) for n in range(12, 18))]
)
def test_random_networks(seed, across):
    """Strips and tiles of one to three positions are far narrower than their margins."""
    is_compiled, batch = seed % 4 == 3, None if seed % 3 == 1 else 2

    def step(x):
        made = []
        with tf.GradientTape() as tape:
            tape.watch(x)
            watched = lambda weight: (tape.watch(weight), made.append(weight), weight)[-1]
            y = random_network(random.Random(seed), x, watched)
            loss = tf.reduce_mean(tf.sin(y))
        return loss, tf.identity(y), tape.gradient(loss, [x, *made])

    shape = [2, 36 * (1 + seed % 5), 36, 1]
    x = tf.constant(np.random.default_rng(seed).normal(size=shape))
    options = {"jit_compile": is_compiled, "autograph": False}
    options["input_signature"] = [tf.TensorSpec([batch, *shape[1:]], tf.float64)]
    ours, plain = (tf.function(f, **options) for f in (ms.checkpoint_gradients(step), step))
    with forced_chunks(
        [1, 2, 3, 7][seed % 4], [1e-3, 1 / 5][seed % 7 == 0], in_strips=True, across=across
    ) as found:
        results = ours(x)
    assert found and all(own.axis for own in found)
    assert max(axis_counts(found)) == (3 if across else 1)
    resizes = any(
        "Resize" in op.type for op in plain.get_concrete_function().graph.get_operations()
    )
    assert_close(results, plain(x), 1e-4 if resizes else 1e-9)  # Those work in float32.


def uneven_network(rng, h, weights, takes_means=True):
    """Ops that change the length of axis 1 in any way."""

    def convolved(h, stride=1, padding="VALID", dilation=1):
        shape = rng.randint(2, 4), 1, h.shape[-1], WIDTH
        kernel = weights(
            tf.constant(np.random.default_rng(rng.randrange(999)).normal(size=shape) / 2)
        )
        return tf.tanh(tf.nn.convolution(h, kernel, [stride, 1], padding, dilations=[dilation, 1]))

    def padded(h, mode):
        return tf.pad(h, [[0, 0], [rng.randint(0, 3), rng.randint(0, 3)], [0, 0], [0, 0]], mode)

    layers = [
        convolved,
        lambda h: convolved(h, 2, rng.choice(["SAME", "VALID"])),
        lambda h: convolved(h, 1, rng.choice(["SAME", "VALID"]), rng.randint(2, 3)),
        lambda h: convolved(padded(h, rng.choice(["CONSTANT", "REFLECT", "SYMMETRIC"]))),
        lambda h: h[:, rng.randint(0, 3) : -rng.randint(1, 3)],
        lambda h: tf.nn.max_pool2d(h, [3, 1], [2, 1], "VALID"),
        lambda h: tf.repeat(h, 2, axis=1),
        lambda h: h - tf.reduce_mean(h, 1, keepdims=True),
    ]
    h = convolved(h, 1, "SAME")
    for layer in rng.sample(layers[: None if takes_means else -1], 4):
        h = layer(h)
    return h


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_at_odd_and_unknown_lengths(seed):
    is_known, is_compiled = seed % 2, seed % 6 in (2, 5)

    def step(x):
        made = []
        with tf.GradientTape() as tape:
            tape.watch(x)
            watched = lambda weight: (tape.watch(weight), made.append(weight), weight)[-1]
            y = uneven_network(random.Random(seed), x, watched)
            loss = tf.reduce_mean(tf.sin(y + 1))
        return loss, tf.identity(y), tape.gradient(loss, [x, *made])

    lengths = [101 + seed] if is_known or is_compiled else [101 + seed, 64, 55]
    options = {"jit_compile": is_compiled, "autograph": False}
    options["input_signature"] = [
        tf.TensorSpec([2, lengths[0] if is_known else None, 1, 2], tf.float64)
    ]
    ours, plain = (tf.function(f, **options) for f in (ms.checkpoint_gradients(step), step))
    with forced_chunks([1, 2, 5][seed % 3], 1e-3, in_strips=True) as found:
        for length in lengths:
            x = tf.constant(np.random.default_rng(seed).normal(size=[2, length, 1, 2]))
            assert_close(ours(x), plain(x), 1e-9)
    windows = [op for own in found for op, split in own.region.splits.items() if split.window]
    assert len(windows) > 3


@pytest.mark.parametrize("seed", range(6))
def test_tiles_of_random_networks_at_odd_and_unknown_sizes(seed):
    is_known, is_compiled, takes_means = seed % 2, seed == 2, seed == 5

    def step(x):
        made, rng = [], random.Random(seed)
        with tf.GradientTape() as tape:
            tape.watch(x)
            watched = lambda weight: (tape.watch(weight), made.append(weight), weight)[-1]
            y = uneven_network(rng, x, watched, takes_means)
            y = uneven_network(rng, tf.transpose(y, [0, 2, 1, 3]), watched, takes_means)
            loss = tf.reduce_sum(tf.square(tf.reduce_mean(tf.sin(y + 1), [1, 2])))
        return loss, tf.identity(y), tape.gradient(loss, [x, *made])

    shapes = [(3, 81 + seed, 75 - seed), (1, 55, 64)][: 1 if is_known or is_compiled else 2]
    spec = tf.TensorSpec([*(shapes[0] if is_known else [None] * 3), 2], tf.float64)
    options = {"jit_compile": is_compiled, "autograph": False, "input_signature": [spec]}
    ours, plain = (tf.function(f, **options) for f in (ms.checkpoint_gradients(step), step))
    with forced_chunks(7, 1e-3, in_strips=True, across=2 + seed % 3 * 3) as found:
        for shape in shapes:
            x = tf.constant(np.random.default_rng(seed).normal(size=[*shape, 2]))
            assert_close(ours(x), plain(x), 1e-9)
    # A mean along one side needs all of it, and an unknown length may be told too late.
    assert max(axis_counts(found)) in ([3 - takes_means] if is_known else [2, 3])


def unet(shape, width=4, normalise=None):
    convolution, pooling, transposed = (
        getattr(L, name.format(len(shape) - 1))
        for name in ("Conv{}D", "MaxPooling{}D", "Conv{}DTranspose")
    )

    def block(h, filters):
        h = convolution(filters, 3, padding="same", use_bias=not normalise)(h)
        return L.ReLU()(normalise()(h) if normalise else h)

    image = keras.Input(shape)
    top = block(block(image, width), width)
    h = L.Dropout(0.1)(block(pooling(2)(top), 2 * width))
    h = block(L.Concatenate()([transposed(width, 2, 2)(h), top]), width)
    return keras.Model(image, convolution(1, 1, activation="sigmoid")(h))


@pytest.mark.parametrize(
    ("shape", "normalise", "loss", "jit_compile"),
    [
        ((24, 8, 1), None, "binary_crossentropy", False),
        ((24, 8, 1), None, "dice", True),
        ((24, 8, 1), lambda: L.GroupNormalization(2), "mse", False),
        ((12, 4, 4, 1), L.BatchNormalization, "dice", False),
        ((64, 1), None, "mse", False),
    ],
)
def test_fit_with_validation_and_a_short_last_batch(shape, normalise, loss, jit_compile):
    x = np.random.default_rng(0).normal(size=(3, *shape)).astype("float32")

    def trained(convert):
        keras.utils.set_random_seed(0)
        model = convert(unet(shape, normalise=normalise))
        model.compile("sgd", loss, metrics=["binary_accuracy"], jit_compile=jit_compile)
        data = x, (x > 0).astype("float32")
        history = model.fit(*data, 2, validation_data=data, shuffle=False, verbose=0).history
        return history, model.get_weights()

    with forced_chunks(5, 0.01, in_strips=True) as found:
        ours = trained(ms.convert)
    assert found
    assert_close(ours, trained(lambda model: model), 1e-4)


@pytest.mark.parametrize(
    ("shape", "normalise", "loss"),
    [
        ((24, 20, 1), None, "sparse_categorical_crossentropy"),
        ((12, 10, 8, 1), L.BatchNormalization, "dice"),
    ],
)
def test_fit_in_tiles(shape, normalise, loss):
    x = np.random.default_rng(0).normal(size=(3, *shape)).astype("float32")

    def trained(convert):
        keras.utils.set_random_seed(0)
        model = unet(shape, normalise=normalise)
        if loss.startswith("sparse"):  # Both the layer and the loss merge the sides.
            model = keras.Sequential([model, L.Dense(3, "softmax")])
        convert(model).compile("sgd", loss, metrics=["accuracy"])
        data = x, (x > 0).astype("float32")
        history = model.fit(*data, 2, validation_data=data, shuffle=False, verbose=0).history
        return history, model.get_weights(), model.predict(x, verbose=0)

    with forced_chunks(5, 0.01, in_strips=True, across=1 + len(shape) % 2) as found:
        ours = trained(ms.convert)
    assert max(axis_counts(found)) == len(shape)
    assert_close(ours, trained(lambda model: model), 1e-4)


def _peaks(options):
    model, x = unet((2048, 256, 1), 8), tf.ones([1, 2048, 256, 1])

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x))
        return tape.gradient(loss, model.trainable_weights)

    steps = step, *(ms.checkpoint_gradients(step, **own) for own in options)
    calls = [functools.partial(tf.function(own), x) for own in steps]
    return [(call(), peak.resident_growth(call) / 2**20)[1] for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_one_image_takes_far_less_memory_and_holds_a_budget(onednn):
    env = {**peak.EAGER_RELEASE_ENVIRONMENT, "TF_ENABLE_ONEDNN_OPTS": onednn}
    stock, default, tight = processes.call(_peaks, [{}, {"memory_budget": "12MiB"}], env=env)
    assert default < stock / 5
    assert tight <= 12


def _sliced(x, w):
    """The size is -1, for all that is left, where the input has 9 rows."""
    return tf.slice(x * w, [0, 1, 0, 0], [-1, tf.shape(x)[1] - 10, -1, -1])


def _reshaped(x, w):
    return tf.reshape(
        x * w, [tf.shape(x)[0], tf.shape(x)[1] // 10 * (tf.shape(x)[1] + 1) - 1, 4, 2]
    )


def _pooled_to_nothing(x, w):
    return tf.nn.avg_pool2d(x * w, [12, 1], [2, 1], "VALID")


def _convolved_to_nothing(x, w):
    return w * tf.stop_gradient(tf.nn.conv2d(x[:, 9:], tf.ones([3, 3, 2, 2]) / 18, 1, "SAME"))


@pytest.mark.parametrize("in_strips", [False, True])
@pytest.mark.parametrize("layer", [_sliced, _reshaped, _pooled_to_nothing, _convolved_to_nothing])
def test_a_length_that_is_negative_or_zero_for_a_short_input(layer, in_strips):
    def step(x):
        with tf.GradientTape() as tape:
            w = tf.reduce_mean(x)
            tape.watch(w)
            y = tf.sin(tf.cos(layer(tf.nn.avg_pool2d(x * w, 3, 1, "SAME"), w)))
            loss = tf.reduce_sum(y * y)
        return loss, tf.shape(y), tape.gradient(loss, w)

    spec = [tf.TensorSpec([None, None, 4, 2])]
    ours, plain = (tf.function(f, spec) for f in (ms.checkpoint_gradients(step), step))
    with forced_chunks(2, 1e-3, in_strips=in_strips) as found:
        for rows in 19, 9:
            x = tf.random.stateless_normal([5, rows, 4, 2], (0, rows)) + 1
            expected = plain(x)
            assert_close(ours(x), expected, 1e-4)
    assert found


def _peaks_of_sides(sides):
    found = []
    for side in sides:
        model, x = (
            ms.convert(unet((side, side, 1), 8), memory_budget="12MiB"),
            tf.ones([2, side, side, 1]),
        )
        model.compile("sgd", "mse")
        step = functools.partial(model.train_step, (x, x))
        call = tf.function(step)
        found.append((call(), peak.resident_growth(call) / 2**20)[1])
    return found


@pytest.mark.slow
def test_tiles_hold_one_budget_however_large_the_images():
    peaks = processes.call(_peaks_of_sides, [512, 1536], env=peak.EAGER_RELEASE_ENVIRONMENT)
    assert max(peaks) <= 12


def _excited(x):
    return x * L.Dense(x.shape[-1], "sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(x))


def _with_reduction(reduction, side, filters):
    x = image = keras.Input((side, side, 2))
    x = L.Conv2D(filters, 3, padding="same", activation="tanh")(x)
    x = L.Concatenate()(
        [L.Conv2D(filters // 2, 3, padding="same", dilation_rate=n)(x) for n in (1, 2)]
    )
    return keras.Model(image, L.Conv2D(1, 3, padding="same")(L.Activation("tanh")(reduction(x))))


@pytest.mark.parametrize("reduction", [_excited, lambda x: L.GroupNormalization(4)(x)])
def test_a_reduction_keeps_no_tensor_whole_under_a_tight_budget(reduction):
    """The budget is less than one activation."""
    step, x = gradient_step(_with_reduction(reduction, 255, 16)), normal(1, 255, 255, 2)
    ours = tf.function(ms.checkpoint_gradients(step, memory_budget="3MiB"))
    assert_close(ours(x), tf.function(step)(x), 1e-3)


def _peak_with_huge_tensors():
    step, x = gradient_step(_with_reduction(_excited, 513, 32)), normal(1, 513, 513, 2)
    ours = tf.function(ms.checkpoint_gradients(step, memory_budget="100MiB"))
    return ms.measure(lambda: ours(x)).peak_bytes / 2**20


@pytest.mark.slow
def test_a_budget_of_three_tensors_is_held_in_the_pool_of_onednn():
    assert processes.call(_peak_with_huge_tensors, env={"TF_ENABLE_ONEDNN_OPTS": "1"}) <= 105
