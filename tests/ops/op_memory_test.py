"""Each op of many kinds of work, forward and backward, takes no more than the planner counts."""

import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import peak
from tests import processes
from tf_memsave._ops import table, traits
from tf_memsave._ops.record import Trait, copies_of_all
from tf_memsave._schedule import devices
from tf_memsave._tf import cloning

raw, nn, linalg, MiB = tf.raw_ops, tf.nn, tf.linalg, 2**20
ROWS, CUBE, IMAGES = (1024, 2048), (32, 256, 256), (4, 128, 128, 32)
VOLUMES, SQUARES = (2, 16, 64, 64, 16), (768, 768)
constant = tf.stop_gradient


def ids(count, *shape):
    return tf.reshape(tf.range(np.prod(shape)) * 7 % count, shape)


def ones(like, *shape):
    return tf.ones(shape, like.dtype) * like[(0,) * like.shape.rank]


def reductions(x):
    kinds = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min
    found = [reduce(x, axes) for reduce in kinds for axes in (0, -1, [*range(0, x.shape.rank, 2)])]
    flags = tf.concat([x > 0] * 4, 0)
    found += [constant(tf.reduce_prod(x, 1)), tf.argmax(x, 1), tf.argmin(x, -1)]
    return [*found, tf.reduce_all(flags, 1), tf.reduce_any(flags, 0)]


def layouts(x):
    margins = [[0, 0]] * (x.shape.rank - 1) + [[1, 1]]
    return [
        *(tf.pad(x, margins), tf.pad(x, margins, constant_values=1), tf.pad(x, margins, "REFLECT")),
        *(tf.transpose(x), tf.reverse(x, [1]), tf.roll(x, 1, 1), x[:, 1:], tf.stack([x, x], 1)),
        *(tf.concat([x, x], 1), tf.split(x, 2, 1), tf.split(x, [1, -1], -1)),
        *(tf.broadcast_to(x, [2, *x.shape]), tf.tile(x, [2] + [1] * (x.shape.rank - 1))),
    ]


def picks(x):
    rows = x.shape[0]
    return [
        *(tf.gather(x, ids(rows, rows)), tf.gather(x, ids(9, x.shape[1]), axis=1)),
        tf.gather_nd(x, ids(rows, rows, 1)),
        tf.math.unsorted_segment_sum(x, ids(rows, rows), rows),
        raw.Select(condition=x > 0, x=x, y=-x),
        tf.scatter_nd(ids(rows, rows, 1), x, x.shape),
        tf.tensor_scatter_nd_add(x, ids(rows, rows, 1), x),
        tf.tensor_scatter_nd_update(x, tf.range(rows)[:, None], x),
        tf.one_hot(ids(9, rows), x.shape[1], dtype=x.dtype),
    ]


def classes(x):
    labels = ids(9, x.shape[0])
    return [
        *(nn.softmax(x), nn.log_softmax(x), nn.bias_add(x, x[0]), constant(nn.top_k(x, 5).values)),
        raw.SoftmaxCrossEntropyWithLogits(features=x, labels=constant(x))[0],
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)[0],
        tf.math.in_top_k(labels, tf.cast(x, tf.float32), 5),
        *(tf.cumsum(x, 1), constant(tf.math.cumprod(x, 0))),
        *(draw(x.shape, dtype=x.dtype) for draw in (tf.random.uniform, tf.random.normal)),
        tf.random.stateless_uniform(x.shape, (1, 2), dtype=x.dtype),
        tf.random.stateless_normal(x.shape, (1, 2), dtype=x.dtype),
    ]


def pointwise(x):
    return tf.tanh(x * x[0] + 1) / nn.relu(x) - tf.where(x > 0, tf.exp(x), 0) + nn.gelu(x)


def pictures(x):
    depthwise = {"filter": ones(x, 3, 3, 32, 1), "strides": [1] * 4, "padding": "SAME"}
    return [
        *(nn.avg_pool2d(x, 2, 2, "SAME"), nn.max_pool2d(x, 3, 1, "SAME"), nn.depth_to_space(x, 2)),
        *(tf.image.resize(x, (150, 150), method) for method in ("bilinear", "nearest")),
        tf.space_to_batch(x, [2, 2], [[0, 0]] * 2),
        raw.DepthwiseConv2dNative(input=x, **depthwise),
    ]


def pooled_volumes(x):
    return nn.avg_pool3d(x, 2, 2, "SAME"), nn.max_pool3d(x, 2, 2, "SAME")


def diagonals(x):
    return linalg.band_part(x, -1, 0), linalg.diag_part(x), linalg.set_diag(x, x[:, 0])


def solves(x):
    square = x + 2000 * tf.eye(x.shape[0], dtype=x.dtype)
    found = linalg.solve(square, x), linalg.triangular_solve(square, x), linalg.cholesky(square)
    found += linalg.inv(square), linalg.det(square), linalg.lu(square).lu, linalg.qr(square).q
    return [constant(y) for y in (*found, linalg.eigh(square)[1], linalg.svd(square)[1])]


def rarer_ops(x):
    lrn, spectra = nn.local_response_normalization(x), tf.signal.rfft(x)
    normalised = tf.compat.v1.nn.fused_batch_norm(x, ones(x, 32), ones(x, 32))[0]
    return [
        lrn,
        normalised,
        constant(tf.abs(spectra)),
        constant(tf.image.resize(x, (150, 150), "bicubic")),
    ]


def quantised(mode):
    layer = keras.layers.Dense(2048)
    layer.build((None, 2048))
    layer.quantize(mode)
    return lambda x: layer(x[:4])


HALVES = tf.float32, tf.bfloat16
CASES = [
    *((work, IMAGES, HALVES) for work in (reductions, layouts)),
    *((work, ROWS, HALVES[:1]) for work in (reductions, layouts)),
    *((work, ROWS, HALVES) for work in (picks, classes, pointwise)),
    (pictures, IMAGES, HALVES),
    (pooled_volumes, VOLUMES, HALVES[:1]),
    (diagonals, CUBE, HALVES[:1]),
    (solves, SQUARES, [tf.float64]),
    (rarer_ops, IMAGES, HALVES[:1]),
]


def ops_with_inputs(work, x):
    """The large ops of `work` and of its gradient, each with the values that it gets."""
    ops = []

    def traced(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            ys = [y for y in tf.nest.flatten(work(x)) if y.dtype.is_floating]
        tape.gradient(ys, x)
        kinds = {
            (op.type, *((t.dtype, str(t.shape)) for t in (*op.inputs, *op.outputs))): op
            for op in x.graph.get_operations()
            if any(size_of(t) > 2 * MiB for t in (*op.inputs, *op.outputs))
            if not traits.has(op, Trait.RESIDENT | Trait.VIEW | Trait.SHAPE | Trait.FORWARDS)
        }
        ops.extend(kinds.values())
        return [list(op.inputs) for op in ops]

    values = tf.function(traced, autograph=False)(x)
    return zip(ops, values)


def size_of(tensor):
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size


def excess_of(op, values):
    """The MiB that `op` takes beyond its results, as predicted and as measured."""
    alone = tf.function(lambda *inputs: cloning.clone(op, inputs).outputs, autograph=False)
    run = functools.partial(alone, *values)
    tensors = zip([*op.inputs, *op.outputs], [*values, *(results := run())])
    shapes, made = {id(x): tuple(value.shape) for x, value in tensors}, sum(map(size_of, results))
    predicted = table.scratch_of(op, lambda x: shapes[id(x)], devices.CPU)
    return predicted / MiB, (peak.resident_growth(run) - made) / MiB


def survey():
    gc.freeze()  # Each measurement starts with a collection.
    quantised_layers = [(quantised(mode), ROWS, HALVES[:1]) for mode in ("int8", "float8")]
    return [
        (op.type, dtype.name, [tuple(x.shape) for x in values], *excess_of(op, values))
        for work, shape, dtypes in CASES + quantised_layers
        for dtype in dtypes
        for op, values in ops_with_inputs(work, tf.random.uniform(shape, 0.5, 1, dtype, seed=0))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_no_op_takes_more_than_predicted(onednn):
    env = {**peak.EAGER_RELEASE_ENVIRONMENT, "TF_ENABLE_ONEDNN_OPTS": onednn}
    found = processes.call(survey, env=env)
    assert max(measured for *_, measured in found) > 8
    exceeded = [case for case in found if case[-1] > 1.05 * case[-2] + 3]
    assert not exceeded, "\n".join(map(str, exceeded))
    # Products and plain convolutions are in scratch_test.py, and pointwise ops share their code.
    apart = Trait.POINTWISE | Trait.VIEW | Trait.FORWARDS | traits.PRODUCT
    due = {name for name, own in table.RECORDS.items() if own.axes and not own.traits & apart}
    due -= {name for name, own in table.RECORDS.items() if own.scratch is copies_of_all}
    assert not due - {op_type for op_type, *_ in found}
