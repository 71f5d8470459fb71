"""The working memory that a kernel is predicted to take covers what it really takes."""

import functools

import pytest
import tensorflow as tf

import tf_memsave as ms
from benchmarks import peak
from tests import processes
from tf_memsave._ops import table
from tf_memsave._schedule import devices

raw, MiB = tf.raw_ops, 2**20


def convolutions(images, kernel, dtype=tf.float32):
    n, features = len(images) - 2, (*images[:-1], kernel[-1])
    forward, to_input, to_filter = (
        getattr(raw, f"Conv{n}D{kind}{'V2' * (n == 3 and bool(kind))}")
        for kind in ("", "BackpropInput", "BackpropFilter")
    )
    same = {"strides": [1] * len(images), "padding": "SAME"}
    return [
        (lambda x, w: forward(input=x, filter=w, **same), dtype, images, kernel),
        (
            lambda w, d: to_input(input_sizes=images, filter=w, out_backprop=d, **same),
            *(dtype, kernel, features),
        ),
        (
            lambda x, d: to_filter(input=x, filter_sizes=kernel, out_backprop=d, **same),
            *(dtype, images, features),
        ),
    ]


def ctc(logits):
    places = [[row, i] for row in range(2) for i in range(200)]
    labels = {"labels_indices": places, "labels_values": [i % 7 for i in range(400)]}
    return raw.CTCLoss(inputs=logits, sequence_length=[2000] * 2, **labels)[1]


def channels_first(x, scale):
    return tf.compat.v1.nn.fused_batch_norm(x, scale, scale, data_format="NCHW")[0]


# A function whose last op is measured, the dtype and the shapes of its inputs.
CASES = [
    (tf.matmul, tf.float32, (32, 512), (512, 8000)),
    (tf.matmul, tf.float32, (1, 512), (512, 8000)),
    (tf.matmul, tf.float32, (16000, 256), (256, 8)),
    (tf.matmul, tf.float32, (2, 16, 256), (2, 256, 12000)),
    (tf.matmul, tf.float64, (16, 2048), (2048, 2048)),
    (tf.matmul, tf.bfloat16, (16, 2048), (2048, 2048)),
    (tf.matmul, tf.float16, (8, 512, 16), (8, 16, 512)),
    (lambda a, b: tf.matmul(a, b, True), tf.float16, (16, 2048), (16, 2048)),
    (lambda a, b: tf.einsum("...d,dv->...v", a, b), tf.float32, (2, 16, 256), (256, 16000)),
    (lambda a, b: tf.einsum("btd,vd->btv", a, b), tf.bfloat16, (2, 16, 256), (16000, 256)),
    *convolutions((1, 128, 128, 16), (3, 3, 16, 16)),
    *convolutions((2, 64, 64, 32), (3, 3, 32, 4), tf.bfloat16),
    *convolutions((1, 8, 64, 64, 4), (3, 3, 3, 4, 8)),
    *convolutions((2, 8, 16, 32, 16), (3, 3, 3, 16, 16)),
    (channels_first, tf.float32, (4, 32, 128, 128), (32,)),
    (ctc, tf.float32, (2000, 2, 32)),
]


def predicted_and_measured():
    found = []
    for function, dtype, *shapes in CASES:
        inputs = [tf.ones(shape, dtype) for shape in shapes]
        traced = tf.function(function, autograph=False).get_concrete_function(*inputs)
        [result] = traced.outputs[0].op.inputs
        shape_of = lambda x: tuple(x.shape if x.shape.rank else ())
        predicted = table.scratch_of(result.op, shape_of, devices.CPU)
        function(*inputs)
        growth = peak.resident_growth(functools.partial(function, *inputs))
        found.append((predicted, growth - result.shape.num_elements() * dtype.size))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_kernels_take_no_more_than_predicted(onednn):
    env = {**peak.EAGER_RELEASE_ENVIRONMENT, "TF_ENABLE_ONEDNN_OPTS": onednn}
    found = processes.call(predicted_and_measured, env=env)
    assert max(measured for _, measured in found) > 8 * MiB
    exceeded = [
        (case[1:], predicted, measured)
        for case, (predicted, measured) in zip(CASES, found)
        if measured > 1.05 * predicted + 4 * MiB
    ]
    assert not exceeded
    # Where the processor multiplies bfloat16 itself, oneDNN needs none of the copies.
    copied = [own for case, own in zip(CASES, found) if onednn == "0" or case[1] != tf.bfloat16]
    assert all(predicted < 2 * measured + 16 * MiB for predicted, measured in copied), found


def test_a_budget_counts_the_body_of_a_loop_that_takes_no_gradient():
    w = tf.Variable(1.0)

    def step(x):
        smooth = tf.map_fn(lambda a: tf.nn.softmax(a @ tf.transpose(a)) @ a, x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(smooth * w)
        return tape.gradient(loss, w)

    report = ms.inspect(step, (tf.TensorSpec([4, 4096, 16]),))
    assert report.peak_bytes_after >= 2 * 4096**2 * 4
