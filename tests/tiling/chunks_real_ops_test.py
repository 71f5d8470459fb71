"""Regions go on through the ops that real models use, and training gives stock's weights."""

import json

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, normal
from tests.tiling.chunks_support import forced_chunks
from tf_memsave._schedule import costs

L = keras.layers


def types_in_chunks(make_layers, shape, optimizer="sgd", **options):
    """Compares two steps with stock's, and returns the types of op that the chunks run."""
    x = normal(*shape)

    def trained(convert):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(shape[1:]), *make_layers()])
        convert(model).compile(optimizer, "mse")
        y = normal(*model.compute_output_shape(shape), seed=1)
        step = tf.function(model.train_step, autograph=False, **options)
        step = step.get_concrete_function((x, y))
        return step, [step((x, y)), step((x, y)), model.get_weights()]

    with forced_chunks(size=2, large_share=0.01):
        step, ours = trained(ms.convert)
    assert_close(ours, trained(lambda model: model)[1], 1e-4)
    library = step.graph.as_graph_def().library.function
    return {node.op for f in library if "while_body" in f.signature.name for node in f.node_def}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_dilated_convolutions(jit_compile):
    def layers():
        first = L.Conv2D(4, 1, activation="tanh")
        return first, L.Conv2D(4, 3, padding="same", dilation_rate=(2, 3)), L.Activation("tanh")

    types = types_in_chunks(layers, (5, 7, 8, 3), jit_compile=jit_compile)
    assert {"SpaceToBatchND", "BatchToSpaceND"} <= types


def test_grouped_convolutions():
    def layers():
        return (
            L.Conv2D(8, 3, strides=2, padding="same", groups=4, activation="tanh"),
            L.Conv2D(6, 2, padding="same", groups=2, dilation_rate=2, activation="tanh"),
            L.Conv2D(6, 2, strides=(1, 2), groups=6, activation="tanh"),
            L.Reshape((-1, 6)),
            L.Conv1D(6, 3, padding="causal", groups=6),
        )

    types = types_in_chunks(layers, (5, 8, 8, 4))
    assert {"DepthwiseConv2dNativeBackpropFilter", "Conv2DBackpropFilter"} <= types


class RelativeAttention(L.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(5, 2))

    def call(self, x):
        positions = tf.range(x.shape[1])
        buckets = tf.clip_by_value(positions[:, None] - positions + 2, 0, 4)
        bias = tf.transpose(tf.gather(self.table, buckets), (2, 0, 1))
        scores = tf.einsum("bqhd,bkhd->bhqk", x, x) + bias
        return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), x)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_bias_for_relative_positions(monkeypatch, optimizer):
    monkeypatch.setattr(costs, "SMALLEST_SCATTER_TO_SUM", 0)
    types = types_in_chunks(lambda: [RelativeAttention()], (1, 24, 2, 3), optimizer)
    assert {"GatherV2", "UnsortedSegmentSum"} <= types


def test_a_convolutions_working_memory_is_not_blamed_on_its_weights():
    model = keras.Sequential([keras.Input((384, 384, 3)), L.Conv2D(3, 7, padding="same")])
    model.compile("sgd", "mse")
    report = ms.inspect(model.train_step, ((tf.TensorSpec([1, 384, 384, 3]),) * 2,))
    assert "weights" not in report.advice
    assert "smaller inputs" in report.advice


def test_a_joint_network_of_two_unknown_lengths_is_chunked_at_short_ones():
    head = normal(8, 1000)

    def step(audio, text):
        with tf.GradientTape() as tape:
            tape.watch(head)
            logits = tf.tanh(audio[:, :, None] + text[:, None]) @ head
            loss = tf.reduce_mean(tf.nn.log_softmax(logits)[..., 0])
        return tape.gradient(loss, head)

    args, logits_bytes = (normal(2, 200, 8), normal(2, 41, 8)), 2 * 200 * 41 * 1000 * 4
    ours = tf.function(ms.checkpoint_gradients(step), [tf.TensorSpec([None, None, 8])] * 2)
    assert_close(ours(*args), step(*args), 1e-4)
    assert ms.measure(ours, args).peak_bytes < logits_bytes / 2


def test_a_joint_network_whose_unknown_lengths_depend_on_each_other():
    """The text is one shorter than the states, which contradicts any lengths that are assumed."""
    kernel = tf.Variable(normal(8, 500))

    def step(audio, states, text):
        with tf.GradientTape() as tape:
            scores = tf.nn.log_softmax(tf.tanh(audio[:, :, None] + states[:, None]) @ kernel)
            wanted = tf.tile(text[:, None], [1, tf.shape(audio)[1], 1])
            loss = tf.reduce_mean(tf.gather(scores[:, :, :-1], wanted, batch_dims=3))
        return tape.gradient(loss, kernel)

    inputs = normal(2, 9, 8), normal(2, 5, 8, seed=1), tf.reshape(tf.range(8), [2, 4])
    specs = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in inputs]
    ours = tf.function(ms.checkpoint_gradients(step)).get_concrete_function(*specs)
    assert_close(ours(*inputs), step(*inputs), 1e-4)
    library = ours.graph.as_graph_def().library.function
    bodies = [f for f in library if "while_body" in f.signature.name]
    assert "UnsortedSegmentSum" in {node.op for f in bodies for node in f.node_def}


@pytest.mark.usefixtures("source_lines")
def test_the_report_names_the_op_that_ends_a_region():
    kernel = tf.Variable(normal(8, 512))

    def step(x):
        with tf.GradientTape() as tape:
            h = tf.sin(tf.tanh(tf.sigmoid(tf.nn.elu(x @ kernel))))
            loss = tf.reduce_sum(tf.math.bessel_i0e(h))
        return tape.gradient(loss, kernel)

    with forced_chunks():
        report = ms.inspect(step, (tf.TensorSpec([64, 8]),))
    [end] = {end for chunks in report.chunks for end in chunks.ends}
    assert (end.op, end.reason) == ("BesselI0e", "it has no rule for chunks, at these shapes")
    assert end.source == f"chunks_real_ops_test.py:{step.__code__.co_firstlineno + 3}"
    assert end.reason in str(report) and end.reason in json.dumps(report.to_dict())
