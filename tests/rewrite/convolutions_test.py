"""oneDNN merges ops after the rewrite, so a careless order becomes a cycle. It is on by default."""

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, assert_same_when_rewritten, gradient_step, normal
from tf_memsave._tf.gradients import with_gradient

L = keras.layers


def vgg(h):
    for _ in range(2):
        h = L.Conv2D(8, 3, padding="same", activation="relu")(h)
    return L.UpSampling2D()(L.MaxPooling2D()(h))


def resnet(h):
    shortcut = L.Conv2D(8, 1)(h)
    h = L.ReLU()(L.BatchNormalization()(L.Conv2D(8, 3)(L.ZeroPadding2D()(h))))
    return L.ReLU()(L.Conv2D(8, 1)(h) + shortcut)


def same(layer, *args):
    return lambda h: layer(*args, padding="same", activation="relu")(h)


BLOCKS = {
    "plain": (same(L.Conv2D, 8, 3), 2),
    "vgg": (vgg, 2),
    "resnet": (resnet, 2),
    "causal": (lambda h: L.Conv1D(8, 3, padding="causal", activation="relu")(h), 1),
    "volume": (same(L.Conv3D, 4, 3), 3),
    "depthwise": (same(L.DepthwiseConv2D, 3), 2),
    "separable": (same(L.SeparableConv2D, 8, 3), 2),
    "transposed": (same(L.Conv2DTranspose, 8, 3), 2),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_convolutions_with_biases_train(name):
    block, rank = BLOCKS[name]
    shape = (*[{1: 256, 2: 16, 3: 8}[rank]] * rank, 4)

    def make_step():
        h = inputs = keras.Input(shape)
        for _ in range(3 if name in ("vgg", "resnet") else 6):
            h = block(h)
        return gradient_step(keras.Model(inputs, L.Dense(1)(h)))

    if name == "resnet":  # A bias before batch normalisation has a gradient of pure rounding.
        make_gradients = make_step

        def make_step():
            step = make_gradients()
            return lambda x: [g for g in step(x) if g.shape.rank > 1]

    assert_same_when_rewritten(make_step, normal(8, *shape), tolerance=1e-4)


def bfloat16_step(wrap=lambda block: block):
    """Unless oneDNN merges it into the filter's gradient, a bias's gradient is 80% off here."""
    keras.utils.set_random_seed(0)
    options = {"padding": "same", "activation": "relu", "dtype": "mixed_bfloat16"}
    blocks = [keras.Sequential([L.Conv2D(8, 3, **options) for _ in range(2)]) for _ in range(3)]
    head = [L.GlobalAveragePooling2D(), L.Dense(1)]
    return gradient_step(keras.Sequential([keras.Input((32, 32, 4)), *map(wrap, blocks), *head]))


@pytest.mark.parametrize("batch", [8, None])
def test_biases_in_bfloat16_get_the_stock_gradient(batch):
    function = {"input_signature": [tf.TensorSpec([batch, 32, 32, 4])]}
    x = normal(8, 32, 32, 4)
    options = {"memory_budget": "50%", "chunking": False}
    assert_same_when_rewritten(bfloat16_step, x, tolerance=2e-2, function=function, **options)


def test_biases_in_bfloat16_get_the_stock_gradient_inside_recompute():
    x = normal(8, 32, 32, 4)
    ours, stock = (
        tf.function(step)(x) for step in (bfloat16_step(ms.layers.Recompute), bfloat16_step())
    )
    assert_close(ours, stock, 2e-2)


@pytest.mark.filterwarnings("ignore:No plan")
@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_bias_does_not_get_the_gradient_of_another_layers(in_a_step):
    """Both gradients are outputs of one op, which is all that oneDNN checks before it merges."""
    kernel, bias = tf.Variable(normal(1, 1, 3, 3)), tf.Variable(normal(3))

    def step(x):
        with tf.GradientTape() as tape:
            inputs = [tf.nn.conv2d(x, kernel, 1, "SAME"), tf.nn.bias_add(x[:, 0, 0], bias)]
            loss = weighted_sums(*inputs) if in_a_step else sums_with_our_gradient(inputs)
        return tape.gradient(loss, [kernel, bias])

    @tf.function(jit_compile=True)
    def gradients_of(images, rows):
        return images * 2, rows * 3

    @tf.custom_gradient
    def weighted_sums(*inputs):
        return sum(map(tf.reduce_sum, inputs)), lambda _: gradients_of(*inputs)

    def sums_with_our_gradient(inputs):
        total = sum(map(tf.reduce_sum, inputs))
        return with_gradient([total], inputs, lambda *_: gradients_of(*inputs))[0]

    x = normal(4, 5, 5, 3)
    traced = tf.function(ms.checkpoint_gradients(step) if in_a_step else step)
    assert_close(traced(x), step(x))
