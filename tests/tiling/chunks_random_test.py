"""Random graphs, some of whose ops mix positions, give the plain step's values in chunks."""

import random
import warnings

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_memsave as ms
from tests.steps import assert_close
from tests.tiling.chunks_support import forced_chunks

WIDTH = 5


@tf.custom_gradient
def doubled_gradient(x):
    return tf.tanh(x), lambda d: 2 * d * x


def attend(x, other, w):
    scores = tf.matmul(x @ w, other, transpose_b=True) / WIDTH
    return tf.nn.softmax(tf.linalg.band_part(scores, -1, 0)) @ other


def through_rows(x, w):
    return tf.reshape(tf.tanh(tf.reshape(x, [-1, WIDTH]) @ w), tf.shape(x))


def dropped(x):
    return tf.where(tf.random.stateless_uniform(tf.shape(x), (3, 4)) > 0.3, x, 0.0)


def swapped(x):
    batch, steps = tf.shape(x)[0], tf.shape(x)[1]
    return tf.transpose(tf.reshape(x, [steps, batch, WIDTH]), [1, 0, 2])


def convolved(x, w, dilation, before, after=0):
    padded = tf.pad(x, [[0, 0], [before * dilation, after * dilation], [0, 0]])
    return tf.nn.convolution(padded, tf.stack([w, w * w, -w]), dilations=dilation)


# Each takes two tensors of the shape (batch, steps, WIDTH), a weight and an axis.
LAYERS = (
    lambda x, y, w, axis: tf.tanh(x @ w),
    lambda x, y, w, axis: tf.einsum("btf,fg->btg", x, w) + y,
    lambda x, y, w, axis: x * tf.sigmoid(y) + w[0],
    lambda x, y, w, axis: through_rows(x, w),
    lambda x, y, w, axis: doubled_gradient(x),
    lambda x, y, w, axis: dropped(x),
    lambda x, y, w, axis: attend(x, y, w),
    lambda x, y, w, axis: tf.concat([x, y], -1)[..., 3 : 3 + WIDTH],
    lambda x, y, w, axis: tf.reverse(x, [axis]) + y,
    lambda x, y, w, axis: tf.cumsum(x, axis) / 3,
    lambda x, y, w, axis: tf.roll(x, 1, axis) * y,
    lambda x, y, w, axis: tf.nn.softmax(x, axis),
    lambda x, y, w, axis: x - tf.reduce_mean(y, axis, keepdims=True),
    lambda x, y, w, axis: x / (1 + tf.reduce_sum(y**2)) ** 0.25,
    lambda x, y, w, axis: x - tf.reduce_max(y, axis, keepdims=True),
    lambda x, y, w, axis: swapped(x) + y,
    lambda x, y, w, axis: x * y[:, :1],
    lambda x, y, w, axis: tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1] + y,
    lambda x, y, w, axis: convolved(x, w, axis + 1, before=2),
    lambda x, y, w, axis: convolved(x, w, axis + 1, before=1, after=1),
)


def random_step(rng):
    layers = [
        (rng.choice(LAYERS), rng.randrange(3), rng.random()) for _ in range(rng.randint(3, 6))
    ]
    values = np.random.default_rng(rng.randrange(99)).normal(size=(len(layers), WIDTH, WIDTH))
    weights = [tf.Variable(value / 2, dtype=tf.float32) for value in values]
    returns_sequence, is_penalised = rng.random() < 0.3, rng.random() < 0.2

    def step(x, scale):
        with tf.GradientTape() as tape, tf.GradientTape() as inner:
            tape.watch(x), inner.watch(x)
            made = [tf.sin(x @ weights[0])]
            for (layer, axis, pick), w in zip(layers, weights):
                made.append(layer(made[-1], made[int(pick * len(made))], w, axis))
            loss = tf.reduce_mean(tf.square(made[-1]) * scale)
            loss += tf.reduce_mean(made[-1][:, :-1] * made[0][:, 1:]) if len(layers) % 2 else 0
            with inner.stop_recording():
                penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2) if is_penalised else 0
                loss += penalty
        extra = made[-1] if returns_sequence else tf.reduce_sum(made[len(made) // 2] ** 2, -1)
        return loss, extra, tape.gradient(loss, [x, *weights])

    return step


class RandomGraphsTest(parameterized.TestCase):
    @parameterized.parameters(range(6))
    def test_values_and_gradients(self, seed):
        self.compare(seed)

    @parameterized.parameters(range(6, 24))
    @pytest.mark.slow
    def test_more_of_them(self, seed):
        self.compare(seed)

    def compare(self, seed):
        rng = random.Random(seed)
        step, is_compiled = random_step(rng), seed % 6 == 5
        batch, steps = rng.choice([(WIDTH, WIDTH), (1, 7), (4, 6), (3, WIDTH)])
        shapes = [(batch, steps, WIDTH), (batch, steps, 1)]
        inputs = [[np.random.default_rng(seed).random(shape, np.float32) for shape in shapes]]
        specs = None
        if seed % 2:
            specs = [tf.TensorSpec([None, None, shape[2]]) for shape in shapes]
        if seed % 2 and not is_compiled:
            # Another length, and then a dimension that is unknown and turns out to broadcast.
            inputs += [[x[:, :3] for x in inputs[0]], [inputs[0][0], inputs[0][1][:, :1]]]
        plain = tf.function(step, specs, autograph=False, jit_compile=is_compiled)
        ours = tf.function(ms.checkpoint_gradients(step), specs, jit_compile=is_compiled)
        share = rng.choice([0.01, 0.3, 0.9])
        with forced_chunks(rng.randint(1, 3), share, seed) as chunks, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No plan")
            try:
                ours.get_concrete_function(*inputs[0])
            except LookupError:
                self.assertRaises(LookupError, plain, *inputs[0])
                return
        self.assertNotEmpty(chunks)
        for arguments in inputs:
            assert_close(ours(*arguments), plain(*arguments), 2e-4)
