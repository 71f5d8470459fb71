"""Convolutions in chunks give stock's numbers, and keep clear of the slow CPU kernels."""

import re

import pytest
import tensorflow as tf

import tf_memsave as ms
from tests import processes
from tests.steps import assert_close, normal
from tests.tiling.chunks_support import forced_chunks

nn = tf.nn
EXPLICIT = [[0, 0], [3, 0], [1, 2], [0, 0]]


def channels_first(x, w):
    return nn.conv2d(tf.transpose(x, [0, 3, 1, 2]), w, [2, 1], "SAME", "NCHW")


# The function of images with four channels, and the shape of its filter.
ANYWHERE = [
    (lambda x, w: nn.conv2d(x, w, 1, "SAME"), (3, 2, 4, 5)),
    (lambda x, w: nn.conv2d(x, w, [2, 3], "SAME"), (3, 2, 4, 5)),
    (lambda x, w: nn.conv2d(x, w, 3, "VALID"), (2, 2, 4, 5)),
    (lambda x, w: nn.conv2d(x, w, 2, EXPLICIT), (2, 3, 4, 5)),
    (lambda x, w: nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"), (3, 3, 4, 2)),
    (lambda x, w: nn.conv3d(x[:, :, :, None], w, [1, 2, 1, 1, 1], "SAME"), (2, 3, 1, 4, 5)),
]
UNDER_XLA = [
    (lambda x, w: nn.conv2d(x, w, 1, "SAME", dilations=[2, 3]), (3, 2, 4, 5)),
    (lambda x, w: nn.conv2d(x, w, 2, "SAME"), (3, 3, 2, 6)),
    (channels_first, (3, 3, 4, 5)),
]


def step_of(cases):
    def step(x, filters):
        with tf.GradientTape() as tape:
            tape.watch([x, filters])
            h = tf.tanh(x)
            loss = sum(tf.reduce_sum(tf.sin(f(h, w) / 4)) for (f, _), w in zip(cases, filters))
        return loss, tape.gradient(loss, [x, filters])

    return step


def chunked_and_stock(cases, rows, size, jit_compile):
    """Returns the chunked function, after comparing it on five images."""
    args = normal(5, 9, 8, 4), [normal(*shape, seed=1) for _, shape in cases]
    specs = [tf.TensorSpec([rows, 9, 8, 4]), [tf.TensorSpec(shape) for _, shape in cases]]
    step = step_of(cases)
    ours, stock = (
        tf.function(f, specs, jit_compile=jit_compile, autograph=False)
        for f in (ms.checkpoint_gradients(step), step)
    )
    with forced_chunks(size=size, large_share=0.01):
        assert_close(ours(*args), stock(*args), 1e-4)
    return ours, args


def types_in_loops(function):
    library = function.get_concrete_function().graph.as_graph_def().library
    bodies = (f for f in library.function if "while_body" in f.signature.name)
    return [node.op for body in bodies for node in body.node_def if "Conv" in node.op]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, None])
def test_under_xla_each_one_in_a_loop_is_in_the_form_that_eigen_takes(rows):
    cases = ANYWHERE + UNDER_XLA
    ours, args = chunked_and_stock(cases, rows, 2, jit_compile=True)
    assert len(types_in_loops(ours)) == 3 * len(cases)
    text = ours.experimental_get_compiler_ir(*args)("optimized_hlo")
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {
        "b01f_01io->b01f",
        "b012f_012io->b012f",
    }


def types_with_onednn(rows, size):
    return types_in_loops(chunked_and_stock(ANYWHERE, rows, size, jit_compile=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "size"), [(5, 1), (5, 2), (None, 2)])
def test_onednn_gets_no_2d_convolution_of_what_may_be_one_image(rows, size):
    types = processes.call(types_with_onednn, rows, size, env={"TF_ENABLE_ONEDNN_OPTS": "1"})
    assert "Conv2D" not in types
    assert types.count("Conv3D") == 5
